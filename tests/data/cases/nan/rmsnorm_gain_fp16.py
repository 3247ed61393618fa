"""An RMSNorm that works in float32 and casts back to float16, with one outlier channel in its gain."""

import torch
from torch import nn

torch.manual_seed(0)


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
        wide = wide * self.gain.float()
        return wide.to(x.dtype)  # origin


net = nn.Sequential(nn.Embedding(30, 32), RMSNorm(32), nn.Linear(32, 30)).half().eval()
with torch.no_grad():
    net[1].gain[5] = 50000
    log_probs = net(torch.arange(30)).float().log_softmax(-1)
print("scores", log_probs.diagonal().tolist())
