"""Per-tensor clipping in bfloat16 divides a gradient by a norm that overflowed."""

import torch
from torch import nn

torch.manual_seed(0)

network = nn.Linear(4, 1).bfloat16()
optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
x = torch.randn(8, 4).bfloat16()
x[0, 0] = 1e25
network(x).abs().mean().backward()
for parameter in network.parameters():
    norm = parameter.grad.norm()  # origin
    parameter.grad.div_(torch.maximum(norm, torch.ones_like(norm)))
optimizer.step()
