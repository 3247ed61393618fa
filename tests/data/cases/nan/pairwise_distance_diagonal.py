"""A contrastive loss over all pairwise distances, each point's distance to itself included."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def distances(z):
    squared = (z[:, None] - z[None]).square().sum(-1)
    return squared.sqrt()  # origin


net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
opt = torch.optim.RMSprop(net.parameters(), lr=1e-3)
for _ in range(3):
    x, y = torch.randn(10, 6), torch.randint(3, (10,))
    d = distances(net(x))
    loss = torch.where(y[:, None] == y[None], d, F.relu(1 - d)).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
