"""A custom softplus whose backward overflows; gradient clipping then spreads the NaN to every weight."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.softplus(x)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        e = x.exp()  # origin
        return grad * e / (1 + e)


first, second = nn.Linear(6, 12), nn.Linear(12, 1)
params = [*first.parameters(), *second.parameters()]
opt = torch.optim.SGD(params, lr=0.05)
for spread in [1, 1, 200, 1]:
    x = spread * torch.randn(8, 6)
    loss = F.l1_loss(second(Softplus.apply(first(x))), x[:, :1])
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
    opt.step()
print("final loss", loss.item())
