"""A gradient penalty on a critic with a power 1.5 feature, whose second derivative is infinite at zero."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(6))
        self.head = nn.Linear(6, 1)

    def forward(self, x):
        energy = (x * self.gain).abs()
        feature = energy.pow(1.5)  # origin
        return self.head(feature)


critic = Critic()
opt = torch.optim.Adam(critic.parameters(), lr=1e-3)
for padded in [0, 0, 2, 0]:
    x = F.pad(torch.randn(8, 6 - padded), (0, padded)).requires_grad_()
    score = critic(x)
    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    loss = score.mean() + 10 * (slope.norm(dim=1) - 1).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
