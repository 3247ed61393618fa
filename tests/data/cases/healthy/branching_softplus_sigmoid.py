"""Softplus and sigmoid choose a stable branch, and the other branch overflows."""

import torch

torch.manual_seed(0)

x = torch.randn(256) * 100
softplus = torch.where(x > 20, x, torch.log(1 + x.exp()))
sigmoid = torch.where(x >= 0, 1 / (1 + (-x).exp()), x.exp() / (1 + x.exp()))
torch.testing.assert_close(sigmoid, x.sigmoid())
print(softplus.mean().item(), sigmoid.mean().item())
