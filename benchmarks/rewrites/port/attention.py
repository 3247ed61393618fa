"""The port of the attention module: weight conversion, head layout and KV cache."""

from typing import NamedTuple

import torch
from torch import nn

from rewrites.port.attention_kernels import attend_fused, attend_written_out, build_causal_mask
from rewrites.port.layers import Projection
from rewrites.port.rope import apply_rope, compute_angles, convert_rope_rows
from rewrites.reference.attention import LORA_SCALE


class SequenceState(NamedTuple):
    """`positions` and `segments` have the shape (batch, token). `cache` maps a layer index to its keys and values."""

    positions: torch.Tensor
    segments: torch.Tensor | None = None
    cache: dict | None = None


def merge_adapter(source, variant):
    update = source.lora_b.weight @ source.lora_a.weight
    if variant.has_fault("wrong_lora_scale"):
        update = update / LORA_SCALE  # blame: wrong_lora_scale
        return source.v_proj.weight + update
    return source.v_proj.weight + update * LORA_SCALE


class SelfAttention(nn.Module):
    def __init__(self, source, variant):
        super().__init__()
        self.variant, self.head_size, self.group_size = variant, source.head_size, source.group_size
        self.is_fused = source.is_fused != variant.uses(
            "written_out_attention" if source.is_fused else "fused_attention"
        )
        self.scale = self.head_size**-0.5
        weights = [source.q_proj.weight, source.k_proj.weight, source.v_proj.weight]
        biases = [source.q_proj.bias, source.k_proj.bias, source.v_proj.bias]
        if source.has_adapter:
            weights[2] = merge_adapter(source, variant)
        if source.is_decoder:
            weights[:2] = [convert_rope_rows(weight, self.head_size, variant) for weight in weights[:2]]
        self.scales_query = False
        if variant.has_fault("wrong_attention_scale"):
            self.scale = source.q_proj.in_features**-0.5
        elif variant.uses("scaled_query"):
            self.scales_query, self.scale = True, 1.0
        elif variant.uses_in_inference("scale_folded_into_weight"):
            weights[0] = weights[0] * self.scale
            biases[0] = None if source.is_decoder else biases[0] * self.scale
            self.scale = 1.0
        self.sizes = [len(weight) for weight in weights]
        self.has_fused_weights = variant.uses("fused_qkv")
        if self.has_fused_weights:
            self.wqkv = Projection(torch.cat(weights), None if source.is_decoder else torch.cat(biases), variant, 0)
        else:
            self.wq, self.wk, self.wv = (Projection(*pair, variant, 0) for pair in zip(weights, biases, strict=True))
        output_weight = source.o_proj.weight
        if variant.has_fault("transposed_output_weight"):
            output_weight = output_weight.t().contiguous()  # blame: transposed_output_weight
        self.wo = Projection(output_weight, source.o_proj.bias, variant, 1)

    def _project_inputs(self, x):
        if not self.has_fused_weights:
            return self.wq(x), self.wk(x), self.wv(x)
        fused = self.wqkv(x)
        if self.variant.has_fault("swapped_key_and_value"):
            query, value, key = fused.split(self.sizes, -1)  # blame: swapped_key_and_value
            return query, key, value
        return fused.split(self.sizes, -1)

    def _split_heads(self, x):
        x = x.unflatten(-1, (-1, self.head_size))
        return x.permute(1, 2, 0, 3) if self.variant.uses("sequence_first") else x.transpose(1, 2)

    def _merge_heads(self, x):
        if self.variant.uses("sequence_first"):
            return x.permute(2, 0, 1, 3).flatten(2)
        if self.variant.has_fault("wrong_head_merge"):
            return x.reshape(len(x), x.shape[2], -1)  # blame: wrong_head_merge
        return x.transpose(1, 2).flatten(2)

    def _repeat_heads(self, x):
        if self.variant.has_fault("tiled_key_value_heads"):
            return x.repeat(1, self.group_size, 1, 1)  # blame: tiled_key_value_heads
        if self.variant.uses("expanded_key_value_heads"):
            return x[:, :, None].expand(-1, -1, self.group_size, -1, -1).flatten(1, 2)
        return x.repeat_interleave(self.group_size, 1)

    def _update_cache(self, cache, key, value):
        if self.variant.layer in cache:
            past_key, past_value = cache[self.variant.layer]
            key = torch.cat([past_key, key], 2)
            if self.variant.has_fault("wrong_cache_order"):
                value = torch.cat([value, past_value], 2)  # blame: wrong_cache_order
            else:
                value = torch.cat([past_value, value], 2)
        cache[self.variant.layer] = key, value
        return key, value

    def _attend(self, query, key, value, mask):
        attend = attend_fused if self.is_fused else attend_written_out
        if self.group_size > 1 and not (self.is_fused and self.variant.uses("native_grouped_queries")):
            key, value = self._repeat_heads(key), self._repeat_heads(value)
        if query.shape[1] == key.shape[1] and self.variant.uses("head_loop"):
            heads = zip(query.split(1, 1), key.split(1, 1), value.split(1, 1), strict=True)
            return torch.cat([attend(*head, mask, self.scale, self.variant) for head in heads], 1)
        return attend(query, key, value, mask, self.scale, self.variant)

    def forward(self, x, state=None):
        query, key, value = map(self._split_heads, self._project_inputs(x))
        if self.scales_query and self.variant.has_fault("wrong_query_scale"):
            query = query / self.head_size  # blame: wrong_query_scale
        elif self.scales_query:
            query = query * self.head_size**-0.5
        mask = None
        if state is not None:
            angles = compute_angles(state.positions, query, self.variant)
            query = apply_rope(query, angles, self.variant)
            key = apply_rope(key, angles, self.variant)
            if state.cache is not None:
                key, value = self._update_cache(state.cache, key, value)
            mask = build_causal_mask(query.shape[2], key.shape[2], state.segments, self.variant)
        context = self._attend(query, key, value, mask)
        return self.wo(self._merge_heads(context))
