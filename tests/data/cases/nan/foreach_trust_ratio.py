"""A layer-wise optimizer built on foreach operators divides by the norm of a gradient that is all zeros."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Lars(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            params = group["params"]
            grads = [p.grad for p in params]
            weight_norms, grad_norms = torch._foreach_norm(params), torch._foreach_norm(grads)
            ratios = torch._foreach_div(weight_norms, grad_norms)  # origin
            torch._foreach_add_(params, torch._foreach_mul(grads, ratios), alpha=-group["lr"])


net = nn.Sequential(nn.Linear(6, 4, bias=False), nn.Linear(4, 3, bias=False))
nn.init.zeros_(net[1].weight)
opt = Lars(net.parameters(), lr=0.01)
for _ in range(3):
    loss = F.cross_entropy(net(torch.randn(8, 6)), torch.randint(3, (8,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
