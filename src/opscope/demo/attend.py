"""A small transformer block. `--port` runs its port to bfloat16 and fused attention, which has one bug."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
PORT = "--port" in sys.argv


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(32, 96), nn.Linear(32, 32), nn.LayerNorm(32)
        self.up, self.down = nn.Linear(32, 128), nn.Linear(64, 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v) if PORT else (q @ k.mT / 8**0.5).softmax(-1) @ v
        x = self.norm(x + self.out(mixed.transpose(1, 2).flatten(2)))
        gate, value = self.up(x).chunk(2, -1)
        gate = nn.functional.gelu(gate) if PORT else nn.functional.silu(gate)
        return x + self.down(gate * value)


dtype = torch.bfloat16 if PORT else torch.float32
model = nn.Sequential(Block(), Block(), Block()).to(dtype)
with torch.no_grad():
    print(f"mean square {model(torch.randn(2, 16, 32).to(dtype)).square().mean().item():.4f}")
