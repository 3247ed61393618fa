"""Sides reference|healthy|faulty: faulty interleaves the rows of one weight, as a wrong checkpoint conversion does."""

import sys

import torch
from torch import nn

side = sys.argv[1]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))
inputs = torch.randn(8, 32)
with torch.no_grad():
    if side == "faulty":
        model[2].weight.copy_(model[2].weight.view(2, 16, 32).transpose(0, 1).reshape(32, 32))  # origin
    print(model(inputs).square().mean().item())
