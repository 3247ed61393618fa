"""Distances hold a +inf mask on the diagonal, and scaling overflows other elements to +inf too."""

import torch

torch.manual_seed(0)

points = torch.randn(8, 4).half() * 30
distances = (points[:, None] - points).abs().sum(-1).masked_fill(torch.eye(8, dtype=torch.bool), torch.inf)
energies = distances * 900  # origin
weights = torch.exp(energies.amin(1, keepdim=True) - energies)
print("total", weights.sum().item())
