"""Sides reference|healthy|faulty: unpacked against packed sequences, where faulty omits the position_ids that separate them."""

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
first, second = torch.randint(1, 128, (1, 7)), torch.randint(1, 128, (1, 12))
if side == "reference":
    logits = torch.cat([model(first).logits, model(second).logits], 1)
else:
    position_ids = None if side == "faulty" else torch.cat([torch.arange(7), torch.arange(12)])[None]  # origin
    logits = model(torch.cat([first, second], 1), position_ids=position_ids, use_cache=False).logits
print(logits[0, -1, :4].tolist())
