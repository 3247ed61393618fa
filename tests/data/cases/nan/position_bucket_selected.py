"""Logarithmic position buckets whose guard misses the distance 0, so that the cast of log(0) is selected."""

import torch

positions = torch.arange(12)
distances = (positions[None] - positions[:, None]).abs()
log_distances = distances.float().log2()  # origin
buckets = torch.where(distances == 1, distances, log_distances.to(torch.long)).remainder(16)
print(torch.nn.Embedding(16, 4)(buckets).sum().item())
