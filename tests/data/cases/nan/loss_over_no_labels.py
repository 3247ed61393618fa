"""A batch has no labels. Its loss is NaN and its gradients are zero, and the loop leaves it out of the log."""

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)

model = nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
total = torch.tensor(0.0)
for labels in ([0, 2], [-100, -100], [1, 1]):
    loss = F.cross_entropy(model(torch.randn(2, 4)), torch.tensor(labels))  # origin
    (loss / 2).backward()
    total += loss.detach().nan_to_num()
    opt.step()
    opt.zero_grad()
print("total", total.item())
