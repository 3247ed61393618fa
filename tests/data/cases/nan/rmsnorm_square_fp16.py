"""A float16 RMSNorm whose square overflows on one outlier, so that its row becomes zero."""

import torch
from torch import nn

torch.manual_seed(0)

embedding, head = nn.Embedding(20, 64).half(), nn.Linear(64, 20).half()
with torch.no_grad():
    embedding.weight[3, 7] = 20000
    hidden = embedding(torch.arange(8).view(2, 4))
    squares = hidden.pow(2)  # origin
    variance = squares.mean(-1, keepdim=True)
    hidden = hidden * torch.rsqrt(variance + 1e-6)
    print("tokens", head(hidden).argmax(-1).tolist())
