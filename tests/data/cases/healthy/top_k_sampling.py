"""Top-k and nucleus sampling that rule tokens out with -inf."""

import torch
from torch import nn

torch.manual_seed(0)

embed, cell, head = nn.Embedding(20, 12), nn.GRUCell(12, 12), nn.Linear(12, 20)
token, state, tokens = torch.tensor([1]), None, []
with torch.inference_mode():
    for _ in range(6):
        state = cell(embed(token), state)
        logits = head(state) / 0.7
        logits[:, 0] = -torch.inf
        logits[logits < logits.topk(8).values[:, -1:]] = -torch.inf
        ranked, order = logits.sort(descending=True)
        shares = ranked.softmax(-1)
        probs = ranked.masked_fill(shares.cumsum(-1) - shares > 0.9, -torch.inf).softmax(-1)
        assert probs.isfinite().all()
        token = order.gather(1, torch.multinomial(probs, 1))[0]
        tokens.append(token.item())
assert 0 not in tokens
print("tokens", tokens)
