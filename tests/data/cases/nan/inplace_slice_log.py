"""Box targets encoded in place through a slice; one box has its corners swapped."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def encode(corners):
    boxes = corners.clone()
    boxes[:, 2:] -= boxes[:, :2]
    boxes[:, 2:].log_()  # origin
    boxes[:, :2] /= 10
    return boxes


net = nn.Linear(8, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.05)
start = 10 * torch.rand(24, 2)
corners = torch.cat([start, start + 1 + torch.rand(24, 2)], 1)
corners[19] = corners[19].roll(2)
for batch in corners.split(8):
    loss = F.smooth_l1_loss(net(torch.randn(8, 8)), encode(batch))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
