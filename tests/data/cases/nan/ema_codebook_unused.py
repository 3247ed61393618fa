"""A codebook buffer updated by moving averages; a code that nothing picks has a count of zero."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(16, 4))
        self.register_buffer("counts", torch.zeros(16))
        self.register_buffer("sums", torch.zeros(16, 4))

    @torch.no_grad()
    def forward(self, z):
        picked = F.one_hot(torch.cdist(z, self.codes).argmin(1), 16).float()
        quantised = picked @ self.codes
        self.counts.lerp_(picked.sum(0), 0.1)
        self.sums.lerp_(picked.T @ z, 0.1)
        means = self.sums / self.counts[:, None]  # origin
        self.codes.copy_(means)
        return quantised


encoder, codebook = nn.Linear(6, 4), Codebook()
opt = torch.optim.SGD(encoder.parameters(), lr=0.05)
z = encoder(torch.randn(10, 6))
loss = F.mse_loss(z, codebook(z))
loss.backward()
opt.step()
print("final loss", loss.item())
