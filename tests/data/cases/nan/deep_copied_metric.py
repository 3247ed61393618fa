"""A callback takes a deep copy of the metrics, one of which is NaN."""

import copy

import torch

counts = torch.zeros(3)
metrics = {"recall": counts / counts.sum()}  # origin
print("recall", copy.deepcopy(metrics)["recall"].mean().item())
