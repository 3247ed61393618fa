"""Two tensor-parallel shards, emulated in one process, do not sum the gradients of their replicated QK-norm weights."""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn

side = sys.argv[1]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(32, 32, bias=False) for _ in range(4))
        self.query_norm, self.key_norm = nn.RMSNorm(8), nn.RMSNorm(8)

    def forward(self, hidden):
        query, key, value = (
            layer(hidden).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        query, key = self.query_norm(query), self.key_norm(key)  # origin
        context = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.output(context.transpose(1, 2).flatten(2))


class ParallelAttention(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.shards = nn.ModuleList(copy.deepcopy(source) for _ in range(2))
        for rank, shard in enumerate(self.shards):
            for layer, dimension in ((shard.query, 0), (shard.key, 0), (shard.value, 0), (shard.output, 1)):
                layer.weight = nn.Parameter(layer.weight.detach().chunk(2, dimension)[rank].clone())

    def forward(self, hidden):
        return self.shards[0](hidden) + self.shards[1](hidden)

    def reduce_replicated_gradients(self):
        for name in ("query_norm", "key_norm"):
            gradients = [shard.get_submodule(name).weight.grad for shard in self.shards]
            total = gradients[0] + gradients[1]
            for gradient in gradients:
                gradient.copy_(total)


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(64, 32), Attention(), nn.GELU(), nn.Linear(32, 64))
batches = torch.randint(0, 64, (4, 4, 11))
if side != "reference":
    model[1] = ParallelAttention(model[1])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for tokens in batches:
    optimizer.zero_grad()
    result = model(tokens[:, :-1])
    F.cross_entropy(result.flatten(0, 1), tokens[:, 1:].flatten()).backward()
    if side == "healthy":
        model[1].reduce_replicated_gradients()
    optimizer.step()  # origin
print(result.norm().item())
