"""Sides reference (run first)|healthy|faulty: a resume at step 5, where faulty does not restore the optimizer state."""

import sys
import tempfile

import torch
import torch.nn.functional as F
from torch import nn

side = sys.argv[1]
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(128, 32), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 128))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
data = torch.randint(128, (8, 2, 4, 12))
checkpoint_path = f"{tempfile.gettempdir()}/resume_optimizer_state.pt"
if side != "reference":
    checkpoint = torch.load(checkpoint_path)
    model.load_state_dict(checkpoint["model"])
    if side != "faulty":  # origin
        optimizer.load_state_dict(checkpoint["optimizer"])
for step in range(0 if side == "reference" else 5, 8):
    if side == "reference" and step == 5:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_path)
    loss = F.cross_entropy(model(data[step, 0]).flatten(0, 1), data[step, 1].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
