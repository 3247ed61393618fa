"""The float16 denominator of linear attention overflows on a long sequence, and the outputs become zero."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)

query, key = (F.elu(torch.randn(2, 4096, 32)) + 1).half()
value = torch.randn(4096, 8).half()
numerator = query @ (key.T @ value)
denominator = torch.einsum("nd,d->n", query, key.sum(0))  # origin
print("output norm", (numerator / denominator[:, None]).float().norm().item())
