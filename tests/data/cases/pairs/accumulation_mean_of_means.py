"""Gradient accumulation averages per-microbatch mean losses although the microbatches have different token counts."""

import sys

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

side = sys.argv[1]
torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
batches = torch.randint(0, 64, (3, 4, 12))
padding_mask = torch.arange(12) >= torch.tensor([[12], [10], [5], [3]])


def compute_logits(tokens):
    return model(tokens[:, :-1], use_cache=False).logits.flatten(0, 1)


def backpropagate_full_batch(tokens, labels):
    F.cross_entropy(compute_logits(tokens), labels.flatten()).backward()


def accumulate_token_sums(tokens, labels):
    token_count = (labels != -100).sum()
    for micro_tokens, micro_labels in zip(tokens.chunk(2), labels.chunk(2)):
        loss = F.cross_entropy(compute_logits(micro_tokens), micro_labels.flatten(), reduction="sum")
        (loss / token_count).backward()


def accumulate_means(tokens, labels):
    for micro_tokens, micro_labels in zip(tokens.chunk(2), labels.chunk(2)):
        loss = F.cross_entropy(compute_logits(micro_tokens), micro_labels.flatten())  # origin
        (loss / 2).backward()  # origin


backpropagate = {"reference": backpropagate_full_batch, "healthy": accumulate_token_sums, "faulty": accumulate_means}[
    side
]
for tokens in batches:
    optimizer.zero_grad()
    backpropagate(tokens, tokens.masked_fill(padding_mask, -100)[:, 1:])
    optimizer.step()
result = model.lm_head.weight.grad
print(result.norm().item())
