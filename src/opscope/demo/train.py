"""A small model that learns distances between pairs, and gets a NaN when a pair has two equal items."""

import torch
from torch import nn

torch.manual_seed(0)


class Distance(nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (a - b).square().sum(-1).sqrt()


class Matcher(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))
        self.distance = Distance()

    def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return self.distance(self.encoder(left), self.encoder(right))


model = Matcher()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(6):
    left, right = torch.randint(20, (2, 8))
    loss = nn.functional.mse_loss(model(left, right), (left % 2 != right % 2).float())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}  loss {loss.item():.4f}")
