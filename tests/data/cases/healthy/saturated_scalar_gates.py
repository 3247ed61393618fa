"""Gates whose every element saturates, so the whole result is zero to within rounding."""

import torch

torch.manual_seed(0)

for dtype in (torch.float16, torch.float32):
    logit = torch.tensor(-200.0, dtype=dtype)
    logits = -torch.linspace(9, 3000, 50).to(dtype)
    print((1 / (1 + (-logit).exp())).item(), (logits / (1 + (-logits).exp())).sum().item())
