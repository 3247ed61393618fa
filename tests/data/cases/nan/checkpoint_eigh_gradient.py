"""A checkpointed whitening layer whose covariance has repeated eigenvalues, as two channels are pruned."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


def whiten(h):
    covariance = h.T @ h / len(h) + 1e-3 * torch.eye(h.shape[1])
    values, vectors = torch.linalg.eigh(covariance)  # origin
    return h @ (vectors * values.rsqrt()) @ vectors.T


stem, head = nn.Linear(6, 4), nn.Linear(4, 3)
kept = torch.tensor([1.0, 1.0, 0.0, 0.0])
opt = torch.optim.SGD([*stem.parameters(), *head.parameters()], lr=0.05)
x, y = torch.randn(32, 6), torch.randint(3, (32,))
h = checkpoint(whiten, stem(x) * kept, use_reentrant=False)
loss = F.cross_entropy(head(h), y)
opt.zero_grad()
loss.backward()
opt.step()
print("weight norm", stem.weight.norm().item())
