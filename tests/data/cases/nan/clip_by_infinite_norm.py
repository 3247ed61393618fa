"""The gradient norm overflows float32, so clipping multiplies every finite gradient by zero."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

network = nn.Linear(4, 1)
optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
for step in range(3):
    x = torch.randn(8, 4)
    if step == 1:
        x[2, 1] = 1e25
    optimizer.zero_grad()
    F.l1_loss(network(x), torch.zeros(8, 1)).backward()
    nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)  # origin
    optimizer.step()
