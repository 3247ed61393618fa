"""A graph convolution that zeroes the infinite inverse degree of an isolated node in place."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

adjacency = (torch.rand(10, 10) < 0.4).float().triu(1)
adjacency = adjacency + adjacency.T
adjacency[7] = adjacency[:, 7] = 0
scale = adjacency.sum(1).pow(-0.5)
scale.masked_fill_(scale == torch.inf, 0)
propagate = scale[:, None] * adjacency * scale

net = nn.Linear(5, 3)
opt = torch.optim.Adam(net.parameters(), lr=1e-2)
x, y = torch.randn(10, 5), torch.randint(3, (10,))
for _ in range(3):
    loss = F.cross_entropy(propagate @ net(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
assert all(p.isfinite().all() for p in net.parameters())
print("final loss", loss.item())
