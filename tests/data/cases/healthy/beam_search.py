"""Beam search whose spare beams start at -inf, with argmax choosing the first token among allowed ones."""

import torch
from torch import nn

torch.manual_seed(0)

net = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12), nn.LogSoftmax(-1))
with torch.no_grad():
    first = net(torch.tensor(0)).masked_fill(torch.arange(12) < 4, -torch.inf).argmax().item()
    beams, scores = torch.full((3, 1), first), torch.tensor([0.0, -torch.inf, -torch.inf])
    for _ in range(4):
        scores, best = (scores[:, None] + net(beams[:, -1])).flatten().topk(3)
        beams = torch.cat([beams[best // 12], best[:, None] % 12], 1)
assert first >= 4 and scores.isfinite().all()
print("beams", beams.tolist(), "scores", scores.tolist())
