"""Nearest upsampling by a factor too small to change the height.

Runs eagerly and compiled, and prints the largest difference. `# origin` marks the miscompiled line.
"""

import torch
import torch.nn.functional as F
from torch import nn

CULPRIT = "aten.upsample_nearest2d"
REFERENCE = "eager"
SUSPECT = "torch.compile (inductor)"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.Tanh())
        self.head = nn.Sequential(nn.Conv2d(6, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(120, 4))

    def forward(self, x):
        h = self.stem(x)
        h = F.interpolate(h, scale_factor=(1.2, 2.0), mode="nearest")  # origin
        return self.head(h)


def build():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(1, 3, 4, 6),)


if __name__ == "__main__":
    with torch.no_grad():
        net, args = build()
        expected = net(*args)
        net, args = build()
        actual = torch.compile(net)(*args)
    print("max difference", (expected - actual).abs().max().item())
