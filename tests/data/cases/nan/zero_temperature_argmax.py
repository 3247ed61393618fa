"""A generation loop given a temperature of zero; argmax hides the NaN and emits token 0 for ever."""

import torch
from torch import nn

torch.manual_seed(0)

embed, cell, head = nn.Embedding(20, 12), nn.GRUCell(12, 12), nn.Linear(12, 20)


@torch.no_grad()
def generate(temperature):
    token, state, tokens = torch.tensor([3]), None, []
    for _ in range(6):
        state = cell(embed(token), state)
        logits = head(state) / temperature  # origin
        probs = logits.softmax(-1)
        token = (probs / torch.empty_like(probs).exponential_()).argmax(-1)
        tokens.append(token.item())
    return tokens


for temperature in [1.0, 0.0]:
    print("temperature", temperature, "tokens", generate(temperature))
