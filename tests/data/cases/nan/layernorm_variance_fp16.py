"""A written-out float16 LayerNorm whose variance overflows, so that one row becomes the bias."""

import torch

torch.manual_seed(0)

x = torch.randn(6, 32).half()
x[4] *= 400
gain, bias = torch.rand(32).half(), torch.rand(32).half()
centered = x - x.mean(-1, keepdim=True)
variance = x.var(-1, keepdim=True, correction=0)  # origin
normalized = centered / (variance + 1e-5).sqrt()
print("mean", (normalized * gain + bias).mean().item())
