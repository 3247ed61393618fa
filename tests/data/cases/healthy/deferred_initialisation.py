"""A model built on the meta device, given uninitialised storage and then filled from a state dict."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
# This mode fills torch.empty with NaN, so the uninitialised contents are the same on every run.
torch.use_deterministic_algorithms(True)


def build():
    return nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 3))


with torch.device("meta"):
    net = build()
net.to_empty(device="cpu")
net.load_state_dict(build().state_dict())
opt = torch.optim.AdamW(net.parameters(), lr=1e-2, foreach=True)
for _ in range(3):
    loss = F.cross_entropy(net(torch.randn(8, 6)), torch.randint(3, (8,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
assert all(t.isfinite().all() for t in net.state_dict().values())
print("final loss", loss.item())
