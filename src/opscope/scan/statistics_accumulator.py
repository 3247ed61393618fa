"""The running totals of a scan: adding a block of elements, merging accumulators and writing the scan record."""

from typing import Any

import numpy as np

from opscope.scan import record_format, running_moments
from opscope.scan.numba_intrinsics import (
    allocate_on_stack,
    as_pointer,
    as_pointer_like,
    cast_like,
    jit_reassociate,
    jit_strict,
)
from opscope.scan.record_format import (
    BLOCK_LENGTH,
    KEY_WINDOW_COUNT,
    KEY_WINDOW_STEP,
    MASK_BUCKETS,
    SKETCH_BUCKETS,
    SKETCH_SIGNS,
)

# Byte offsets in an accumulator. Bucket arrays are twice their logical length, so that a rotation needs no wrap-around.
REGULAR_MOMENTS_OFFSET = 0
MASK_MOMENTS_OFFSET = REGULAR_MOMENTS_OFFSET + 8 * running_moments.FIELD_COUNT
COUNTS_OFFSET = MASK_MOMENTS_OFFSET + 8 * running_moments.FIELD_COUNT
NAN, POS_INF, NEG_INF, HASH = range(4)
SKETCH_OFFSET = 192
MASK_SKETCH_OFFSET = SKETCH_OFFSET + 16 * SKETCH_BUCKETS
ACCUMULATOR_BYTES = MASK_SKETCH_OFFSET + 16 * SKETCH_BUCKETS

_BLOCK_BYTES = 8 * BLOCK_LENGTH
_MASK_SCALE = 2.0**-15  # Lets a block of values near 1e308 be summed without overflow.
_RECORD_COUNTS_OFFSET = record_format.SCAN_RECORD_DTYPE.fields["nan"][1]  # type: ignore[index]
_RECORD_SKETCH_OFFSET = record_format.SCAN_RECORD_DTYPE.fields["sketch"][1]  # type: ignore[index]


@jit_strict
def get_hash_key_table_offset(block_seed: Any) -> Any:
    """Return the index at which the block's hash keys and sketch signs start in their tables."""
    return np.int64(block_seed >> np.uint64(8)) % KEY_WINDOW_COUNT * KEY_WINDOW_STEP


@jit_strict
def clear_accumulator(accumulator_address: int) -> None:
    words = as_pointer(accumulator_address, np.int64)
    for i in range(ACCUMULATOR_BYTES // 8):
        words[i] = 0


@jit_strict
def merge_into_stored_moments(address: int, new_moments: running_moments.Moments) -> None:
    """Merge `new_moments` into the moments stored at `address`."""
    fields = as_pointer(address, np.float64)
    running_moments.store_moments(
        fields, running_moments.merge_moments(running_moments.load_moments(fields), new_moments)
    )


@jit_reassociate
def _add_block_to_sketch_buckets(values: Any, block_seed: Any, sketch_address: int) -> None:
    signs = as_pointer(np.int64(SKETCH_SIGNS.ctypes.data) + 4 * get_hash_key_table_offset(block_seed), np.float32)
    buckets = as_pointer(sketch_address + 8 * (np.int64(block_seed >> np.uint64(16)) % SKETCH_BUCKETS), np.float64)
    block_sign = -1.0 if block_seed >> np.uint64(63) else 1.0
    lanes = as_pointer_like(values, allocate_on_stack(512))
    for lane in range(SKETCH_BUCKETS):
        total = cast_like(values, 0)
        for row in range(BLOCK_LENGTH // SKETCH_BUCKETS):
            total += values[row * SKETCH_BUCKETS + lane] * signs[row * SKETCH_BUCKETS + lane]
        lanes[lane] = total
    for lane in range(SKETCH_BUCKETS):
        buckets[lane] += block_sign * lanes[lane]


@jit_strict
def accumulate_block_statistics(
    accumulator_address: int, values: Any, count: int, block_seed: Any, mask_threshold: float
) -> None:
    """Add `count` values, padded with zeros to a whole block, to the accumulator."""
    total, abs_sum = running_moments.compute_sum_and_abs_sum(values, count)
    if abs_sum < 2.0**110:
        block_moments = running_moments.compute_moments(values, count, total, abs_sum)
        if (
            -mask_threshold < block_moments[running_moments.MINIMUM]
            and block_moments[running_moments.MAXIMUM] < mask_threshold
        ):
            merge_into_stored_moments(accumulator_address + REGULAR_MOMENTS_OFFSET, block_moments)
            if abs_sum > 0:
                _add_block_to_sketch_buckets(values, block_seed, accumulator_address + SKETCH_OFFSET)
            return
    float64_values = as_pointer(allocate_on_stack(_BLOCK_BYTES), np.float64)
    for i in range(BLOCK_LENGTH):
        float64_values[i] = values[i]
    _accumulate_block_with_non_finite(accumulator_address, float64_values, count, block_seed, mask_threshold)


@jit_strict
def _accumulate_block_with_non_finite(
    accumulator_address: int, values: Any, count: int, block_seed: Any, mask_threshold: float
) -> None:
    """Add a block that may contain NaN, Inf or values beyond `mask_threshold`."""
    regular = as_pointer(allocate_on_stack(_BLOCK_BYTES), np.float64)
    masks = as_pointer(allocate_on_stack(_BLOCK_BYTES), np.float64)
    mask_codes = as_pointer(allocate_on_stack(_BLOCK_BYTES), np.float64)
    regular_count = mask_count = np.int64(0)
    for i in range(count):
        abs_value = abs(values[i])
        regular[regular_count] = values[i]
        regular_count += abs_value < mask_threshold
        masks[mask_count] = values[i] * _MASK_SCALE
        mask_count += (abs_value >= mask_threshold) & (abs_value < np.inf)
    total, abs_sum = running_moments.compute_sum_and_abs_sum(regular, regular_count)
    merge_into_stored_moments(
        accumulator_address + REGULAR_MOMENTS_OFFSET,
        running_moments.compute_moments(regular, regular_count, total, abs_sum),
    )
    if mask_count:
        total, abs_sum = running_moments.compute_sum_and_abs_sum(masks, mask_count)
        merge_into_stored_moments(
            accumulator_address + MASK_MOMENTS_OFFSET,
            running_moments.scale_moments(
                running_moments.compute_moments(masks, mask_count, total, abs_sum), 1 / _MASK_SCALE
            ),
        )

    nan = pos_inf = neg_inf = 0
    for i in range(BLOCK_LENGTH):
        value = values[i]
        nan += value != value
        pos_inf += value == np.inf
        neg_inf += value == -np.inf
        regular[i] = value if abs(value) < mask_threshold else 0.0
        mask_codes[i] = (
            3.0 if value != value else 1.0 if value >= mask_threshold else -1.0 if value <= -mask_threshold else 0.0
        )
    counts = as_pointer(accumulator_address + COUNTS_OFFSET, np.int64)
    counts[NAN] += nan
    counts[POS_INF] += pos_inf
    counts[NEG_INF] += neg_inf
    _add_block_to_sketch_buckets(regular, block_seed, accumulator_address + SKETCH_OFFSET)
    _add_block_to_sketch_buckets(mask_codes, block_seed, accumulator_address + MASK_SKETCH_OFFSET)


@jit_strict
def merge_accumulators(accumulator_address: int, other_address: int) -> None:
    """Add the accumulator at `other_address` to the one at `accumulator_address`."""
    for moments_offset in (REGULAR_MOMENTS_OFFSET, MASK_MOMENTS_OFFSET):
        merge_into_stored_moments(
            accumulator_address + moments_offset,
            running_moments.load_moments(as_pointer(other_address + moments_offset, np.float64)),
        )
    for i in range(HASH + 1):
        as_pointer(accumulator_address + COUNTS_OFFSET, np.uint64)[i] += as_pointer(
            other_address + COUNTS_OFFSET, np.uint64
        )[i]
    for i in range(4 * SKETCH_BUCKETS):
        as_pointer(accumulator_address + SKETCH_OFFSET, np.float64)[i] += as_pointer(
            other_address + SKETCH_OFFSET, np.float64
        )[i]


@jit_strict
def finalize_statistics_into_record(accumulator_address: int, record_address: int) -> None:
    regular = running_moments.load_moments(as_pointer(accumulator_address + REGULAR_MOMENTS_OFFSET, np.float64))
    masks = running_moments.load_moments(as_pointer(accumulator_address + MASK_MOMENTS_OFFSET, np.float64))
    finite = running_moments.merge_moments(regular, masks)
    count, unit = finite[running_moments.COUNT], finite[running_moments.UNIT]
    sketch_norm = running_moments.compute_l2_norm(regular)

    statistics = as_pointer(record_address, np.float64)
    statistics[0] = finite[running_moments.MINIMUM] if count else np.nan
    statistics[1] = finite[running_moments.MAXIMUM] if count else np.nan
    statistics[2] = min(max(finite[running_moments.MEAN] * unit, statistics[0]), statistics[1]) if count else np.nan
    max_abs = max(abs(statistics[0]), abs(statistics[1]))  # Clamp to this, since rounding beyond it could overflow.
    statistics[3] = (
        min(np.sqrt(finite[running_moments.SQUARED_DEVIATION_SUM] / count) * unit, max_abs) if count else np.nan
    )
    statistics[4] = min(finite[running_moments.ABS_SUM] / count * unit, max_abs) if count else np.nan
    statistics[5] = running_moments.compute_l2_norm(finite)
    statistics[6] = sketch_norm

    counts, accumulated_counts = (
        as_pointer(record_address + _RECORD_COUNTS_OFFSET, np.int64),
        as_pointer(accumulator_address + COUNTS_OFFSET, np.int64),
    )
    counts[0], counts[1], counts[2] = accumulated_counts[NAN], accumulated_counts[POS_INF], accumulated_counts[NEG_INF]
    counts[3], counts[4], counts[5] = (
        finite[running_moments.ZEROS],
        finite[running_moments.NEGATIVES],
        masks[running_moments.COUNT],
    )
    counts[6] = accumulated_counts[HASH]

    sketch, bucket_sums = (
        as_pointer(record_address + _RECORD_SKETCH_OFFSET, np.float32),
        as_pointer(accumulator_address + SKETCH_OFFSET, np.float64),
    )
    divisor = sketch_norm if sketch_norm > 0 else 1.0
    for i in range(SKETCH_BUCKETS):
        sketch[i] = (bucket_sums[i] + bucket_sums[SKETCH_BUCKETS + i]) / divisor
    for i in range(MASK_BUCKETS):
        mask_bucket_sum = 0.0
        for fold in range(2 * SKETCH_BUCKETS // MASK_BUCKETS):
            mask_bucket_sum += bucket_sums[2 * SKETCH_BUCKETS + fold * MASK_BUCKETS + i]
        sketch[SKETCH_BUCKETS + i] = mask_bucket_sum
