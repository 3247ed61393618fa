"""Early stopping that starts its best loss at infinity, held in a tensor."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

net = nn.Linear(6, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
x = torch.randn(32, 6)
best, stale = torch.tensor(torch.inf), 0
for _ in range(6):
    loss = F.mse_loss(net(x), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
    stale = 0 if loss < best - 1e-4 else stale + 1
    best = torch.minimum(best, loss.detach())
    if stale == 2:
        break
assert all(p.isfinite().all() for p in net.parameters())
assert best.isfinite()
print("best loss", best.item())
