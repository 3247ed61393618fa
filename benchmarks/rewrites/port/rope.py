"""Rotary position embeddings in the half-split, interleaved and complex forms."""

import torch

from rewrites.precision import get_accumulation_dtype
from rewrites.reference.attention import ROPE_THETA


def choose_rope_form(variant):
    return variant.choose_rewrite("sliced_rope", "interleaved_rope", "complex_rope")


def convert_rope_rows(weight, head_size, variant):
    """Permute the rows of a query or key `weight` if the RoPE form rotates adjacent features."""
    if choose_rope_form(variant) not in ("interleaved_rope", "complex_rope"):
        return weight
    if variant.has_fault("inverse_rope_permutation"):
        weight = weight.unflatten(0, (-1, head_size // 2, 2))  # blame: inverse_rope_permutation
        return weight.transpose(1, 2).flatten(0, 2)  # blame: inverse_rope_permutation
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def compute_angles(positions, query, variant):
    head_size = query.shape[-1]
    theta = 500000.0 if variant.has_fault("wrong_theta") else ROPE_THETA
    exponents = torch.arange(head_size // 2, dtype=get_accumulation_dtype(query)) * (-2 / head_size)
    frequencies = theta**exponents  # blame: wrong_theta
    return positions[:, None, :, None] * frequencies  # blame: position_offset


def apply_rope(x, angles, variant):
    form = choose_rope_form(variant)
    if form == "complex_rope":
        pairs = torch.view_as_complex(x.to(angles.dtype).unflatten(-1, (-1, 2)).contiguous())
        pairs = pairs * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(pairs).flatten(-2).to(x.dtype)
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    first, second = (x[..., 0::2], x[..., 1::2]) if form == "interleaved_rope" else x.chunk(2, -1)
    if form is None:
        if variant.has_fault("wrong_rope_sign"):
            rotated = torch.cat([second, -first], -1)  # blame: wrong_rope_sign
        else:
            rotated = torch.cat([-second, first], -1)
        return x * torch.cat([cos, cos], -1) + rotated * torch.cat([sin, sin], -1)
    real = first * cos - second * sin
    imaginary = second * cos + first * sin
    if form == "interleaved_rope":
        return torch.stack([real, imaginary], -1).flatten(-2)
    return torch.cat([real, imaginary], -1)
