"""A variational autoencoder given one batch of raw 16-bit pixels."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(16, 8)
        self.decode = nn.Linear(4, 16)

    def forward(self, x):
        mean, log_var = self.encode(x).chunk(2, -1)
        var = log_var.exp()  # origin
        z = mean + (var + 1e-6).sqrt() * torch.randn_like(mean)
        return self.decode(z), 0.5 * (var + mean.square() - 1 - log_var).mean()


net = VAE()
opt = torch.optim.Adam(net.parameters(), lr=1e-3)
for peak in [1, 1, 65535, 1]:
    x = peak * torch.rand(8, 16)
    rebuilt, kl = net(x)
    loss = F.mse_loss(rebuilt, x) + kl
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
