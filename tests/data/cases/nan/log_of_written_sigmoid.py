"""A written-out sigmoid overflows to exactly 0, and the cross-entropy takes its logarithm."""

import torch

torch.manual_seed(0)

logits = (torch.randn(32) * 3).half()
logits[4] = -12
exponentials = torch.exp(-logits)  # origin
probabilities = 1 / (1 + exponentials)
print("loss", -probabilities.log().mean().item())
