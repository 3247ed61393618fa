"""A streaming model shifts its history buffer by one frame.

Runs eagerly and compiled, and prints the largest difference. `# origin` marks the miscompiled line.
"""

import torch
from torch import nn

CULPRIT = "aten.copy_"
REFERENCE = "eager"
SUSPECT = "torch.compile (inductor)"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16))
        self.head = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
        self.register_buffer("memory", torch.randn(6, 16))

    def forward(self, x):
        h = self.stem(x)
        self.memory[1:] = self.memory[:-1].clone()  # origin
        return self.head(self.memory + h)


def build():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(1, 8),)


if __name__ == "__main__":
    with torch.no_grad():
        net, args = build()
        expected = net(*args)
        net, args = build()
        actual = torch.compile(net)(*args)
    print("max difference", (expected - actual).abs().max().item())
