"""Instruction tuning in which truncation leaves one batch with no answer tokens; only the logged loss suffers."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

net = nn.Sequential(nn.Embedding(40, 16), nn.Linear(16, 40))
opt = torch.optim.AdamW(net.parameters(), lr=1e-3)
losses = []
for prompt_length in [3, 5, 12, 4]:
    tokens = torch.randint(40, (2, 9))
    labels = tokens[:, 1:].clone()
    labels[:, :prompt_length] = -100
    loss = F.cross_entropy(net(tokens[:, :-1]).mT, labels)  # origin
    opt.zero_grad()
    loss.backward()
    opt.step()
    losses.append(loss.detach())
print("epoch loss", torch.stack(losses).mean().item())
