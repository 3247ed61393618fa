"""Exact infinities from division by zero: a bandit's unexplored arms and a harmonic mean with a zero."""

import torch

torch.manual_seed(0)

counts, rewards = torch.zeros(4), torch.zeros(4)
for _ in range(6):
    arm = (rewards / counts.clamp(min=1) + (2 / counts).sqrt()).argmax().item()
    counts[arm] += 1
    rewards[arm] += torch.rand(())
precision, recall = torch.tensor([0.5, 0.0, 0.9]), torch.tensor([0.4, 0.0, 0.8])
print("counts", counts.tolist(), "F1", (2 / (1 / precision + 1 / recall)).tolist())
