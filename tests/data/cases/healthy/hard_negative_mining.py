"""Hard negative mining that hides same-class pairs behind +inf and pools padded points behind -inf."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(3, 12), nn.Tanh(), nn.Linear(12, 6))
opt = torch.optim.SGD(net.parameters(), lr=0.05)
labels = torch.arange(8) % 4
for _ in range(3):
    padding = torch.arange(5) >= torch.randint(1, 6, (8, 1))
    z = net(torch.randn(8, 5, 3)).masked_fill(padding[..., None], -torch.inf).amax(1)
    distance = (z[:, None] - z[None]).square().sum(-1)
    hardest = distance.masked_fill(labels[:, None] == labels, torch.inf).min(1).values
    loss = F.relu(1 + (z - z.roll(4, 0)).square().sum(-1) - hardest).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
assert all(p.isfinite().all() for p in net.parameters())
print("final loss", loss.item())
