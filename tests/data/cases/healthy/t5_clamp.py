"""A float16 residual stream overflows, and is clamped as T5 does before a float32 norm."""

import torch

torch.manual_seed(0)

hidden = torch.randn(4, 16).half() * 20000
hidden = hidden + hidden
limit = torch.where(hidden.isinf().any(), torch.finfo(torch.float16).max - 1000, torch.finfo(torch.float16).max)
hidden = hidden.clamp(-limit, limit).float()
print("mean", (hidden * hidden.square().mean(-1, keepdim=True).rsqrt()).mean().item())
