"""Tanh, GELU and Mish written out in float16, where an overflow saturates to the right limit."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)

x = (torch.randn(8, 64) * 40).half()
tanh = 1 - 2 / (torch.exp(2 * x) + 1)
gelu = 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3))))
mish = x * torch.tanh(torch.log1p(x.exp()))
for result, expected in ((tanh, x.tanh()), (gelu, F.gelu(x)), (mish, F.mish(x))):
    torch.testing.assert_close(result, expected, rtol=0.01, atol=0.01)
    print(result.mean().item())
