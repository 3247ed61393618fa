"""Angles between embeddings and their duplicates, read through NumPy; rounding puts a cosine above 1."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

encoder = nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 24)).eval()
gallery = torch.randn(64, 12)
queries = torch.cat([gallery[:48], torch.randn(16, 12)])
with torch.no_grad():
    a, b = F.normalize(encoder(gallery)), F.normalize(encoder(queries))
    cosine = (a * b).sum(1)
    angle = torch.acos(cosine)  # origin
print("mean angle in degrees", np.degrees(angle.numpy()).mean())
