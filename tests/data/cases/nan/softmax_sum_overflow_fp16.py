"""Each exponential of a written-out softmax fits float16, but one row's sum does not."""

import torch

torch.manual_seed(0)

scores = torch.randn(4, 64).half()
scores[2] += 8
weights = scores.exp()
totals = weights.sum(-1, keepdim=True)  # origin
context = (weights / totals) @ torch.randn(64, 8).half()
print("context norm", context.norm().item())
