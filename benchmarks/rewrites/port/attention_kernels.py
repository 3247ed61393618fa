"""Attention masks, and the fused and written-out attention of (batch, head, token, feature) tensors."""

import torch
import torch.nn.functional as F

from rewrites.precision import get_accumulation_dtype


def build_causal_mask(query_count, key_count, segments, variant):
    """Return a mask that is True for visible keys. `segments` separates packed sequences, or padding from tokens."""
    if variant.has_fault("missing_causal_mask"):
        return None
    mask = torch.ones(query_count, key_count, dtype=torch.bool)
    if variant.has_fault("mask_off_by_one"):
        mask = mask.tril(key_count - query_count + 1)  # blame: mask_off_by_one
    else:
        mask = mask.tril(key_count - query_count)
    if segments is not None and not variant.has_fault("missing_segment_mask"):
        mask = mask & (segments[:, None, :, None] == segments[:, None, None, :])
    return mask


def attend_fused(query, key, value, mask, scale, variant):
    options = {"attn_mask": mask, "enable_gqa": query.shape[1] != key.shape[1]}
    if scale != query.shape[-1] ** -0.5 or variant.uses("explicit_defaults"):
        options |= {"scale": scale, "dropout_p": 0.0}
    return F.scaled_dot_product_attention(query, key, value, **options)  # blame: mask, scale, swapped_key_and_value


def _apply_mask(scores, mask, variant):
    if variant.uses("additive_mask"):
        bias = torch.zeros(mask.shape, dtype=scores.dtype)
        bias = bias.masked_fill(~mask, torch.finfo(scores.dtype).min)  # blame: mask
        return scores + bias  # blame: mask
    return torch.where(mask, scores, -torch.inf)  # blame: mask


def _compute_probabilities(scores, variant):
    scores = scores.to(get_accumulation_dtype(scores))  # blame: missing_causal_mask
    if variant.has_fault("wrong_softmax_axis"):
        return scores.softmax(-2)  # blame: wrong_softmax_axis
    if not variant.uses("written_out_softmax"):
        return scores.softmax(-1)  # blame: missing_causal_mask
    scores = scores - scores.detach().amax(-1, keepdim=True)  # blame: missing_causal_mask
    exponentials = scores.exp()
    return exponentials / exponentials.sum(-1, keepdim=True)


def attend_written_out(query, key, value, mask, scale, variant):
    if variant.uses("einsum_attention"):
        scores = torch.einsum("bhqd,bhkd->bhqk", query, key)  # blame: swapped_key_and_value
    else:
        scores = query @ key.transpose(2, 3)  # blame: swapped_key_and_value
    if scale != 1:
        scores = scores * scale  # blame: scale
    if mask is not None:
        scores = _apply_mask(scores, mask, variant)
    probabilities = _compute_probabilities(scores, variant).to(value.dtype)
    if variant.uses("einsum_attention"):
        return torch.einsum("bhqk,bhkd->bhqd", probabilities, value)
    return probabilities @ value
