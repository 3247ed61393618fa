"""A written-out softmax overflows in exp; its input also holds a harmless -inf causal mask."""

import torch

torch.manual_seed(0)
query, key = torch.randn(2, 3, 12, 8) * 4
scores = (query @ key.mT).masked_fill(torch.ones(12, 12, dtype=torch.bool).triu(1), -torch.inf)
weights = scores.exp()  # origin
probabilities = weights / weights.sum(-1, keepdim=True)
print(probabilities.sum().item())
