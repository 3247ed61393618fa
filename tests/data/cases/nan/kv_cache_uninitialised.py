"""Sampling with a static cache whose unwritten values are multiplied by zero weights, until multinomial raises."""

import torch
from torch import nn

torch.manual_seed(0)
# This mode fills torch.empty with NaN, so the uninitialised contents are the same on every run.
torch.use_deterministic_algorithms(True)

embed, qkv, head = nn.Embedding(20, 8), nn.Linear(8, 24), nn.Linear(8, 20)
keys = torch.zeros(6, 8)
values = torch.empty(6, 8)  # origin
tokens = [1]
with torch.no_grad():
    for position in range(6):
        q, keys[position], values[position] = qkv(embed(torch.tensor(tokens[-1]))).chunk(3)
        scores = (keys @ q).masked_fill(torch.arange(6) > position, -torch.inf)
        probs = head(scores.softmax(-1) @ values).softmax(-1)
        tokens.append(torch.multinomial(probs, 1).item())
print("tokens", tokens)
