"""A finfo.min mask overflows harmlessly to -inf, and a later bias overflows one score to +inf."""

import torch

torch.manual_seed(0)

scores = (torch.randn(6, 6) * 100).half()
scores[5, 1] = 40000
scores = scores + torch.full((6, 6), torch.finfo(torch.float16).min).half().triu(1)
scores = scores + 6000 * torch.arange(6).half()[:, None]  # origin
print("attention", scores.softmax(-1).sum().item())
