"""A detector that averages its box loss over positive anchors and stops once the loss is NaN."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

net = nn.Linear(8, 5)
opt = torch.optim.SGD(net.parameters(), lr=0.05)
for step, objects in enumerate([3, 2, 0, 4]):
    features, boxes = torch.randn(12, 8), torch.rand(12, 4)
    positive = torch.arange(12) < objects
    out = net(features)
    error = (out[:, 1:] - boxes).abs()[positive]
    box_loss = error.mean()  # origin
    loss = box_loss + F.binary_cross_entropy_with_logits(out[:, 0], positive.float())
    if torch.isnan(loss):
        print("loss is nan, stopping at step", step)
        break
    opt.zero_grad()
    loss.backward()
    opt.step()
