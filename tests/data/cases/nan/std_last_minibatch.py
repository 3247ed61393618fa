"""Advantages normalised per minibatch, where the last minibatch holds one sample."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

policy = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.Adam(policy.parameters(), lr=3e-4)
obs, actions, advantages = torch.randn(33, 4), torch.randint(3, (33,)), torch.randn(33)
for rows in torch.randperm(33).split(8):
    adv = advantages[rows]
    spread = adv.std()  # origin
    adv = (adv - adv.mean()) / (spread + 1e-8)
    loss = (F.cross_entropy(policy(obs[rows]), actions[rows], reduction="none") * adv).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
