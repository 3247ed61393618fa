"""Calibration with min-max observers, whose buffers start at +inf and -inf."""

import torch
from torch import nn
from torch.ao.quantization import MinMaxObserver

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 12), MinMaxObserver(), nn.ReLU(), nn.Linear(12, 3), MinMaxObserver()).eval()
with torch.no_grad():
    for _ in range(3):
        net(torch.randn(8, 6))
assert all(b.isfinite().all() for b in net.buffers())
print("scales", [net[i].calculate_qparams()[0].item() for i in (1, 4)])
