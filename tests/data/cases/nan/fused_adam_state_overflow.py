"""One huge gradient overflows the second moment of fused AdamW; the weights stay finite but stop learning."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

net = nn.Linear(4, 1)
opt = torch.optim.AdamW(net.parameters(), lr=1e-2, fused=True)
for step in range(5):
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    if step == 2:
        x[3, 1] = 1e30  # A sensor's code for a missing reading.
    loss = F.l1_loss(net(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()  # origin
print("final loss", loss.item())
