"""Squared distances overflow float16, and a wide Gaussian kernel gives 0 where it should give about 0.5."""

import torch

torch.manual_seed(0)

points = (torch.rand(16) * 400).half()
squared_distances = (points[:, None] - points).square()  # origin
kernel = torch.exp(-squared_distances / (2 * 170.0**2))
print("density", kernel.mean(1).tolist())
