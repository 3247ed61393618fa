"""Half-precision attention under inference mode that scales its scores only after the product."""

import torch
from torch import nn

torch.manual_seed(0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(64, 192)
        self.out = nn.Linear(64, 4)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.mT  # origin
        weights = (scores / 8).float().softmax(-1).half()
        return self.out(weights @ v)


net = Attention().half().eval()
with torch.inference_mode():
    for magnitude in [1, 300]:
        logits = net((magnitude * torch.randn(2, 6, 64)).half())
        print(logits[0, -1])
