"""Mean IoU in which absent classes give 0/0 and are left out by nanmean."""

import torch
from torch import nn

torch.manual_seed(0)

net = nn.Conv2d(3, 6, 1)
with torch.no_grad():
    net.bias[4:] = -50
    predicted = net(torch.randn(2, 3, 8, 8)).argmax(1)
truth = torch.randint(4, (2, 8, 8))
confusion = torch.bincount((truth * 6 + predicted).flatten(), minlength=36).view(6, 6).float()
iou = confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())
mean_iou = iou.nanmean()
assert iou.isnan().any() and mean_iou.isfinite()
print("mean IoU", mean_iou.item())
