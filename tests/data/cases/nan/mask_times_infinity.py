"""An additive mask built by multiplying with -inf, after an earlier NaN that is cleaned and does no harm."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

counts = torch.randint(5, (3, 6, 8)).float()
counts[0, 2] = 0
shares = counts / counts.sum(-1, keepdim=True)
shares = shares.nan_to_num(0.0)

score, head = nn.Linear(8, 1), nn.Linear(8, 2)
opt = torch.optim.SGD([*score.parameters(), *head.parameters()], lr=0.05)
keep = (torch.arange(6) < torch.tensor([6, 4, 5])[:, None]).float()
for _ in range(3):
    bias = (1 - keep) * float("-inf")  # origin
    weights = (score(shares).squeeze(-1) + bias).softmax(-1)
    loss = F.cross_entropy(head((weights[..., None] * shares).sum(1)), torch.tensor([0, 1, 0]))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
