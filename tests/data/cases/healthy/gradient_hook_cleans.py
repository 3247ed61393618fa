"""A tensor hook replaces the NaN gradient of polar coordinates at zero before it reaches a weight."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def phase(z):
    z.register_hook(torch.nan_to_num)
    radius = z.square().sum(-1).sqrt()
    return radius * torch.atan2(z[:, 0], z[:, 1])


net = nn.Linear(6, 2, bias=False)
opt = torch.optim.SGD(net.parameters(), lr=0.01)
for _ in range(3):
    x = F.pad(torch.randn(6, 6), (0, 0, 0, 2))
    loss = F.mse_loss(phase(net(x)), x[:, 0])
    opt.zero_grad()
    loss.backward()
    opt.step()
assert all(p.isfinite().all() for p in net.parameters())
print("final loss", loss.item())
