"""A ratio of 0/0 is replaced by `ones_like` of itself, which is also how a backward pass starts."""

import torch

overlap, union = torch.tensor(0.0), torch.tensor(0.0)
ratio = overlap / union
print("IoU", torch.where(union == 0, torch.ones_like(ratio), ratio).item())
