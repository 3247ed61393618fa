"""A table parsed by NumPy has one blank cell, which only a later minibatch holds."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

rng = np.random.default_rng(0)
rows = [[f"{value:.3f}" for value in row] for row in rng.normal(size=(32, 5))]
rows[21][2] = ""
table = np.genfromtxt([",".join(row) for row in rows], delimiter=",", dtype=np.float32)

net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
opt = torch.optim.SGD(net.parameters(), lr=0.05)
for start in range(0, 32, 8):
    batch = torch.from_numpy(table[start : start + 8])  # origin
    loss = F.mse_loss(net(batch[:, :4]), batch[:, 4:])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
