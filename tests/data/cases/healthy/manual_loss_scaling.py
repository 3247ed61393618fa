"""Hand-written loss scaling that drops a step, and lowers the scale, when a gradient is not finite."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
opt = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
scale, skipped = 2.0**24, 0
for _ in range(8):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(net(torch.randn(16, 8)), torch.randint(3, (16,)))
    opt.zero_grad()
    (scale * loss).backward()
    for p in net.parameters():
        p.grad /= scale
    if nn.utils.clip_grad_norm_(net.parameters(), 1.0).isfinite():
        opt.step()
    else:
        scale, skipped = scale / 8, skipped + 1
assert 0 < skipped < 8
assert all(p.isfinite().all() for p in net.parameters())
print("final loss", loss.item())
