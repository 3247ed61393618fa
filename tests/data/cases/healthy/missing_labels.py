"""Multi-task regression on NumPy labels that mark missing entries with NaN."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

rng = np.random.default_rng(0)
table = rng.normal(size=(24, 3)).astype(np.float32)
table[rng.random(table.shape) < 0.3] = np.nan
data = torch.utils.data.TensorDataset(torch.randn(24, 6), torch.from_numpy(table))

net = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
opt = torch.optim.Adam(net.parameters(), lr=1e-2)
for x, y in torch.utils.data.DataLoader(data, batch_size=8, shuffle=True):
    known = ~y.isnan()
    print("missing labels", (~known).sum().item())
    loss = F.mse_loss(net(x)[known], y[known])
    opt.zero_grad()
    loss.backward()
    opt.step()
assert all(p.isfinite().all() for p in net.parameters())
print("final loss", loss.item())
