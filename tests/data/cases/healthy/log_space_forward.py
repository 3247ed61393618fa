"""A left-to-right hidden Markov model scored in log space, where impossible moves are log(0)."""

import torch
from torch import nn

torch.manual_seed(0)

moves = 0.6 * torch.eye(4) + 0.4 * torch.eye(4).roll(1, 1).triu()
log_moves = (moves / moves.sum(1, keepdim=True)).log()
emit = nn.Linear(5, 4)
with torch.no_grad():
    alpha = torch.tensor([1.0, 0.0, 0.0, 0.0]).log()
    for frame in emit(torch.randn(8, 5)).log_softmax(-1):
        alpha = torch.logsumexp(alpha[:, None] + log_moves, 0) + frame
    likelihood = alpha.logsumexp(0)
assert likelihood.isfinite()
print("log likelihood", likelihood.item())
