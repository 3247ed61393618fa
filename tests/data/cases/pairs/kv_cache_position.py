"""Sides reference|healthy|faulty: full-sequence logits against KV-cache decoding, where faulty has position_ids off by one."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

side = sys.argv[1]
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=160,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.1,
)
model = LlamaForCausalLM(config).eval().requires_grad_(False)
tokens = torch.randint(1, 128, (1, 12))
if side == "reference":
    logits = model(tokens, use_cache=False).logits
else:
    output = model(tokens[:, :8])
    parts = [output.logits]
    for index in range(8, 12):
        position_ids = torch.tensor([[index - 1 if side == "faulty" else index]])  # origin
        output = model(tokens[:, index : index + 1], past_key_values=output.past_key_values, position_ids=position_ids)
        parts.append(output.logits)
    logits = torch.cat(parts, 1)
print(logits[0, -1, :4].tolist())
