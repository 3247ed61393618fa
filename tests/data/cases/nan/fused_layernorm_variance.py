"""The variance overflows inside a fused bfloat16 LayerNorm, and no tensor holds an Inf."""

import torch
from torch import nn

torch.manual_seed(0)

norm, head = nn.LayerNorm(32).bfloat16(), nn.Linear(32, 2).bfloat16()
x = torch.randn(4, 32).bfloat16()
x[1, 5] = 1e21
hidden = norm(x)  # origin
print("logits", head(hidden).tolist())
