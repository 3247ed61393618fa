"""A GradScaler skips the steps in which clipping divides by an infinite norm."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

network = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
optimizer = torch.optim.AdamW(network.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
for _ in range(7):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(network(torch.randn(16, 8)), torch.randint(3, (16,)))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
assert 1 < scaler.get_scale() < 2.0**20
print("final loss", loss.item())
