"""Every squared distance of one point overflows float16, so it is assigned to the first cluster."""

import torch

torch.manual_seed(0)

centers = torch.tensor([[0.0, 0.0], [40.0, 40.0], [90.0, 90.0]]).half()
points = torch.tensor([[5.0, 5.0], [400.0, 400.0]]).half()
distances = (points[:, None] - centers).square().sum(-1)  # origin
print("clusters", distances.argmin(1).tolist())
