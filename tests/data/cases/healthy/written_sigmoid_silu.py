"""Sigmoid, SiLU and a gate written out in three types; exp overflows where the result is negligible."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)

for dtype in (torch.float16, torch.bfloat16, torch.float32):
    x = (torch.randn(16, 32) * 60).to(dtype)
    sigmoid = 1 / (1 + torch.exp(-x))
    silu = x / (1 + torch.exp(-x))
    gated = torch.randn(16, 32).to(dtype) * x * (1 + torch.exp(-1.702 * x)).reciprocal()
    torch.testing.assert_close(silu, F.silu(x), rtol=0.02, atol=1e-3)
    print(sigmoid.mean().item(), silu.mean().item(), gated.mean().item())
