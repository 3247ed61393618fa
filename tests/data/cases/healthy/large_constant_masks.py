"""Masks of -1e9 and 1e9 overflow float16, and exclude candidates from argmax and argmin."""

import torch

torch.manual_seed(0)

scores = torch.randn(8, 6).half()
is_excluded = (torch.arange(6) >= 3).expand(8, 6).half()
best, worst = (scores + is_excluded * -1e9).argmax(-1), (scores + is_excluded * 1e9).argmin(-1)
assert best.max() < 3 and worst.max() < 3
print("best", best.tolist(), "worst", worst.tolist())
