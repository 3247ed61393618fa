"""Sides reference|faulty: two iteration orders of a set of loss names, as with two PYTHONHASHSEED values; expected: the first operator whose bits differ."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

side = sys.argv[1]
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(128, 32), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 128))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
loss_names = ["entropy", "z_loss", "magnitude"] if side == "reference" else ["magnitude", "z_loss", "entropy"]
for step in range(8):
    tokens = torch.randint(128, (8, 12))
    logits = model(tokens).flatten(0, 1)
    losses = {
        "entropy": F.cross_entropy(logits, tokens.flatten()),
        "z_loss": 0.01 * logits.logsumexp(-1).square().mean(),
        "magnitude": 0.1 * logits.abs().mean(),
    }
    loss = sum(losses[name] for name in loss_names)  # origin
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item(), end=" ")
