"""Sides reference|healthy: healthy runs in float16, so its mask value torch.finfo(dtype).min differs from the reference's. Record with --tensors."""

import sys

import torch
from torch import nn

dtype = torch.float32 if sys.argv[1] == "reference" else torch.float16
torch.manual_seed(0)
projection, inputs = nn.Linear(32, 96).to(dtype), torch.randn(3, 24, 32).to(dtype)
with torch.no_grad():
    query, key, value = projection(inputs).chunk(3, -1)
    causal_mask = torch.ones(24, 24, dtype=torch.bool).triu(1)
    scores = (query @ key.mT / 32**0.5).masked_fill(causal_mask, torch.finfo(dtype).min)
    print((scores.softmax(-1) @ value).float().square().mean().item())
