"""Sides reference (batch size 8)|faulty (4 x batch size 2): BatchNorm in training mode makes the outputs differ."""

import sys

import torch
from torch import nn

side = sys.argv[1]
torch.manual_seed(0)
normalization = nn.BatchNorm1d(32, track_running_stats=False)  # origin
model = nn.Sequential(nn.Linear(16, 32), normalization, nn.ReLU(), nn.Linear(32, 4)).requires_grad_(False)
inputs = torch.randn(8, 16)
outputs = model(inputs) if side == "reference" else torch.cat([model(part) for part in inputs.split(2)])
print(outputs[0].tolist())
