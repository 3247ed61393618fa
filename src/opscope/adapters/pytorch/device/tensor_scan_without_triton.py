"""The scan implemented with PyTorch operators, for a device without Triton.

No result is read on the host, and no shape depends on one. There is no unsigned arithmetic, and float64 is used only
for the dtypes that float32 cannot represent.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from opscope.scan.device import partial_result_layout
from opscope.scan.device.tensor_traversal import TensorTraversal
from opscope.scan.record_format import (
    BLOCK_LENGTH,
    HASH_KEYS,
    KEY_WINDOW_COUNT,
    KEY_WINDOW_STEP,
    MASK_BUCKETS,
    SKETCH_BUCKETS,
)

# This bounds the temporaries, and keeps each count exact in float32.
_BLOCKS_PER_ROW = 2048
INTEGER_DTYPES_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
FLOAT_DTYPES_BY_SIZE = {4: torch.float32, 8: torch.float64}


def _shift_right_logical(bits: Tensor, bit_count: int) -> Tensor:
    """Shift the int64 `bits` right as if they were unsigned."""
    return (bits >> bit_count) & ((1 << 64 - bit_count) - 1)


def _compute_splitmix64(index: Tensor) -> Tensor:
    bits = (index + 1) * (0x9E3779B97F4A7C15 - (1 << 64))
    bits = (bits ^ _shift_right_logical(bits, 30)) * (0xBF58476D1CE4E5B9 - (1 << 64))
    bits = (bits ^ _shift_right_logical(bits, 27)) * (0x94D049BB133111EB - (1 << 64))
    return bits ^ _shift_right_logical(bits, 31)


def _gather_element_bits_and_valid_mask(
    raw_elements: Tensor, traversal: TensorTraversal, blocks: range
) -> tuple[Tensor, Tensor]:
    """Return the bits at each position of `blocks`, 0 where there is no element, and the mask of valid positions."""
    remainder = torch.arange(
        blocks.start * BLOCK_LENGTH - traversal.first_position,
        blocks.stop * BLOCK_LENGTH - traversal.first_position,
        device=raw_elements.device,
    )
    is_in_bounds, offset = (
        (remainder >= 0) & (remainder < traversal.position_span),
        torch.zeros_like(remainder) if traversal.axes else remainder,
    )
    for size, step, stride in traversal.axes:
        index = remainder // step
        remainder, offset = remainder - index * step, offset + index * stride
        is_in_bounds &= index < size
    if traversal.axes:
        is_in_bounds &= remainder == 0
    return (raw_elements[offset * is_in_bounds] * is_in_bounds).view(-1, BLOCK_LENGTH), is_in_bounds.view(
        -1, BLOCK_LENGTH
    )


def _decode_elements(bits: Tensor, traversal: TensorTraversal, table: Tensor) -> tuple[Tensor, Tensor]:
    """Return the floating-point values of `bits`, and the words to hash."""
    component_dtype = traversal.component_dtype
    words = (
        bits ^ _shift_right_logical(bits, 32)
        if component_dtype.itemsize == 8
        else bits.long() & ((1 << 8 * component_dtype.itemsize) - 1)
    )
    if component_dtype.itemsize == 1:
        return table[HASH_KEYS.size :].view(torch.float32)[words], words
    values = words if component_dtype.name in ("uint16", "uint32") else bits.view(getattr(torch, component_dtype.name))
    return values.to(
        FLOAT_DTYPES_BY_SIZE[partial_result_layout.get_accumulation_float_itemsize(component_dtype)]
    ), words


def _compute_masked_value_statistics(values: Tensor, is_selected: Tensor) -> list[Tensor]:
    """Return the statistics of the selected `values`, in the field order of a scan row."""
    selected, count = values.where(is_selected, 0), is_selected.sum()
    shift, bias = (23, 127) if values.dtype == torch.float32 else (52, 1023)
    exponent = (selected.abs().max().view(INTEGER_DTYPES_BY_SIZE[values.itemsize]) >> shift).clamp(1, 2 * bias - 1)
    unit, scale = ((biased_exponent << shift).view(values.dtype) for biased_exponent in (exponent, 2 * bias - exponent))
    scaled = selected * scale
    pivot = scaled.sum() / count.clamp(min=1)
    deviations = (scaled - pivot).where(is_selected, 0)
    minimum, maximum = values.where(is_selected, torch.inf).min(), values.where(is_selected, -torch.inf).max()
    sums = deviations.sum(), deviations.square().sum(), scaled.abs().sum()
    return [count, minimum, maximum, unit, pivot, *sums, (is_selected & (values == 0)).sum(), (selected < 0).sum()]


def _compute_block_statistics_and_hash(
    raw_elements: Tensor, traversal: TensorTraversal, table: Tensor, blocks: range
) -> Tensor:
    device = raw_elements.device
    bits, is_in_bounds = _gather_element_bits_and_valid_mask(raw_elements, traversal, blocks)
    values, words = _decode_elements(bits, traversal, table)
    block_hashes = _compute_splitmix64(torch.arange(blocks.start, blocks.stop, device=device))[:, None]
    keys = table[: HASH_KEYS.size].unfold(0, BLOCK_LENGTH, KEY_WINDOW_STEP)[
        (block_hashes[:, 0] >> 8) & (KEY_WINDOW_COUNT - 1)
    ]
    digest = ((words * ((keys.long() & 0xFFFFFFFF) | 1)).sum(1, keepdim=True) * (block_hashes | 1)).sum()
    is_flipped = (keys & 1).bool() ^ (block_hashes < 0)
    rotated_buckets = (torch.arange(SKETCH_BUCKETS, device=device) - (block_hashes >> 16)) & (SKETCH_BUCKETS - 1)

    def compute_sketch(terms: Tensor) -> Tensor:
        return (
            torch.where(is_flipped, -terms, terms)
            .view(len(blocks), -1, SKETCH_BUCKETS)
            .sum(1)
            .gather(1, rotated_buckets)
            .sum(0)
        )

    is_ordinary, is_nan = (
        values.abs() < partial_result_layout.get_mask_threshold(traversal.component_dtype),
        values.isnan(),
    )
    codes = values.sign().masked_fill(is_ordinary, 0).masked_fill(is_nan, 3)
    fields = [
        *_compute_masked_value_statistics(values, is_ordinary & is_in_bounds),
        *_compute_masked_value_statistics(values, ~is_ordinary & values.isfinite() & is_in_bounds),
        *(mask.sum() for mask in (is_nan, values == torch.inf, values == -torch.inf)),
        (digest >> torch.arange(0, 64, 16, device=device)) & 0xFFFF,
        compute_sketch(codes).view(-1, MASK_BUCKETS).sum(0),
        compute_sketch(values.where(is_ordinary & is_in_bounds, 0)),
    ]
    return torch.cat([field.to(values.dtype).view(-1) for field in fields])


def iter_partial_scan_results(raw_elements: Tensor, traversal: TensorTraversal, table: Tensor) -> Iterator[Tensor]:
    """Yield the scan rows. `raw_elements` is the storage range that `traversal` covers, as integers."""
    for start in range(0, len(traversal.block_indices), _BLOCKS_PER_ROW):
        yield _compute_block_statistics_and_hash(
            raw_elements, traversal, table, traversal.block_indices[start : start + _BLOCKS_PER_ROW]
        )
