"""Logarithmic position buckets, as in T5: log(0) is cast to an integer, which `where` then does not select."""

import math

import torch

positions = torch.arange(12)
distances = (positions[None] - positions[:, None]).abs()
far_buckets = 8 + (torch.log(distances.float() / 8) / math.log(128 / 8) * 8).to(torch.long)
far_buckets = torch.min(far_buckets, torch.full_like(far_buckets, 15))
buckets = torch.where(distances < 8, distances, far_buckets)
print(torch.nn.Embedding(16, 4)(buckets).sum().item())
