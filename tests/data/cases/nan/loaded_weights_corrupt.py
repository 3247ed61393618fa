"""Inference from a flat weight file in which four bytes were overwritten."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)

blob = bytearray(np.random.default_rng(0).normal(size=27).astype(np.float32).tobytes())
blob[40:44] = b"\xff\xff\xff\xff"

net = nn.Linear(8, 3).eval()
flat = torch.frombuffer(blob, dtype=torch.float32)  # origin
net.load_state_dict({"weight": flat[:24].view(3, 8), "bias": flat[24:]})
with torch.no_grad():
    probs = net(torch.randn(4, 8)).softmax(-1)
print(f"confidence {probs.max():.3f}")
