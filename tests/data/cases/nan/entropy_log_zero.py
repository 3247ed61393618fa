"""A policy with an entropy bonus, fed observations that were never normalised."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

policy = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 5))
opt = torch.optim.SGD(policy.parameters(), lr=1e-3)
for spread in [1, 1, 900, 1]:
    obs, action = spread * torch.randn(8, 4), torch.randint(5, (8,))
    logits = policy(obs)
    probs = logits.softmax(-1)
    log_probs = probs.log()  # origin
    entropy = -(probs * log_probs).sum(-1)
    loss = F.cross_entropy(logits, action) - 0.01 * entropy.mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
