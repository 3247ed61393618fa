"""A ray-box test in which axis-aligned rays divide by zero, and clamps and comparisons absorb the infinities."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

directions = torch.cat([torch.eye(3), F.normalize(torch.rand(9, 3) + 0.1)])
starts = torch.rand(12, 3) - 0.5 - 3 * directions
inverse = 1 / directions
low, high = (-1 - starts) * inverse, (1 - starts) * inverse
near = torch.minimum(low, high).clamp(min=0).amax(1)
far = torch.maximum(low, high).clamp(max=100).amin(1)
hit = near < far

net = nn.Sequential(nn.Linear(3, 12), nn.ReLU(), nn.Linear(12, 1), nn.Softplus())
opt = torch.optim.Adam(net.parameters(), lr=1e-2)
for _ in range(3):
    depth = torch.lerp(near, far, torch.rand(12))
    density = net(starts + depth[:, None] * directions).squeeze(1)
    loss = (-density * (far - near))[hit].exp().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
assert inverse.isinf().any() and hit.all()
assert all(p.isfinite().all() for p in net.parameters())
print("hits", hit.sum().item(), "final loss", loss.item())
