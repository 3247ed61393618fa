"""A polynomial decay computed in NumPy runs past its last step and hands the optimizer a NaN learning rate."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: float(np.power(1 - step / 4, 0.9)))
for _ in range(8):
    x = torch.randn(8, 6)
    loss = F.mse_loss(net(x), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()  # origin
    schedule.step()
print("final loss", loss.item())
