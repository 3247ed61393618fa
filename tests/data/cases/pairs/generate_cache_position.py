"""Sides reference|healthy|faulty: generate() without and with a KV cache, where faulty shifts position_ids by one in decode steps."""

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
model = LlamaForCausalLM(config).eval()


def shift_positions(module, args, kwargs):
    if kwargs["position_ids"].shape[1] == 1:
        kwargs["position_ids"] = kwargs["position_ids"] - 1  # origin
    return args, kwargs


if side == "faulty":
    model.model.register_forward_pre_hook(shift_positions, with_kwargs=True)
tokens = torch.randint(3, 128, (2, 8))
output = model.generate(
    tokens,
    attention_mask=torch.ones_like(tokens),
    max_new_tokens=4,
    do_sample=False,
    pad_token_id=0,
    use_cache=side != "reference",
    output_logits=True,
    return_dict_in_generate=True,
)
print(output.sequences[:, 8:].tolist(), output.logits[1][0, :3].tolist())
