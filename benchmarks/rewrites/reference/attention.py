"""Multi-head attention. With `is_decoder`, it is causal, has grouped queries and RoPE, and has no biases."""

import torch
import torch.nn.functional as F
from torch import nn

from rewrites.precision import get_accumulation_dtype

HEAD_COUNT = 4
ROPE_THETA = 10000.0
LORA_RANK = 4
LORA_SCALE = 2.0


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


class Attention(nn.Module):
    def __init__(self, width, variant, is_decoder):
        super().__init__()
        self.is_decoder, self.head_size = is_decoder, width // HEAD_COUNT
        self.group_size = 2 if is_decoder else 1
        self.is_fused = variant.draw_flag("fused_reference_attention")
        self.q_proj = nn.Linear(width, width, bias=not is_decoder)
        self.k_proj = nn.Linear(width, width // self.group_size, bias=not is_decoder)
        self.v_proj = nn.Linear(width, width // self.group_size, bias=not is_decoder)
        self.o_proj = nn.Linear(width, width, bias=not is_decoder)
        self.has_adapter = variant.uses_in_inference("merged_lora")
        if self.has_adapter:
            self.lora_a = nn.Linear(width, LORA_RANK, bias=False)
            self.lora_b = nn.Linear(LORA_RANK, width // self.group_size, bias=False)

    def _apply_rope(self, query, key):
        dtype = get_accumulation_dtype(query)
        exponents = torch.arange(0, self.head_size, 2, dtype=dtype) / self.head_size
        frequencies = 1.0 / ROPE_THETA**exponents
        angles = torch.outer(torch.arange(query.shape[2], dtype=dtype), frequencies)
        angles = torch.cat([angles, angles], -1)
        cos = angles.cos().to(query.dtype)
        sin = angles.sin().to(query.dtype)
        query = query * cos + rotate_half(query) * sin
        key = key * cos + rotate_half(key) * sin
        return query, key

    def _attend(self, query, key, value):
        if self.is_fused:
            return F.scaled_dot_product_attention(query, key, value, is_causal=self.is_decoder)
        scores = query @ key.transpose(2, 3)
        scores = scores * self.head_size**-0.5
        if self.is_decoder:
            is_future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)  # blame: missing_causal_mask
            scores = scores.masked_fill(is_future, -torch.inf)  # blame: missing_causal_mask
        probabilities = scores.softmax(-1, dtype=get_accumulation_dtype(scores)).to(query.dtype)
        return probabilities @ value

    def forward(self, x):
        query = self.q_proj(x)
        key = self.k_proj(x)
        value = self.v_proj(x)
        if self.has_adapter:
            update = self.lora_a(x)
            update = self.lora_b(update)
            update = update * LORA_SCALE
            value = value + update
        query, key, value = (part.unflatten(-1, (-1, self.head_size)).transpose(1, 2) for part in (query, key, value))
        if self.is_decoder:
            query, key = self._apply_rope(query, key)
            key = key.repeat_interleave(self.group_size, 1)
            value = value.repeat_interleave(self.group_size, 1)
        context = self._attend(query, key, value)
        context = context.transpose(1, 2).flatten(2)
        return self.o_proj(context)
