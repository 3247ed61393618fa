"""The sketch and the hash of one shard, computed from each element's position in the full tensor. Those of all shards
add up.
"""

from collections.abc import Sequence

import numba
import numpy as np

from opscope.dtypes import DTYPES, get_array_dtype
from opscope.scan import record_format
from opscope.scan.record_format import (
    BLOCK_LENGTH,
    HASH_KEYS,
    KEY_WINDOW_COUNT,
    KEY_WINDOW_STEP,
    MASK_BUCKETS,
    SCAN_RECORD_DTYPE,
    SKETCH_BUCKETS,
    SKETCH_SIGNS,
)

_compute_splitmix64 = numba.njit(record_format.compute_splitmix64)


@numba.njit(cache=True, nogil=True)
def _hash_and_sketch_shard_rows(
    elements: np.ndarray, bits: np.ndarray, row_positions: np.ndarray, mask_threshold: float, bucket_sums: np.ndarray
) -> np.uint64:
    """Add the rows of `elements` to `bucket_sums` and return their hash.

    Each row is a contiguous range of the full tensor. `bucket_sums` holds the sketch's buckets, then the mask sketch's.
    """
    hash_sum = np.uint64(0)
    for row in range(len(row_positions)):
        processed_count = 0
        while processed_count < elements.shape[1]:
            block, block_offset = divmod(row_positions[row] + processed_count, BLOCK_LENGTH)
            length = min(BLOCK_LENGTH - block_offset, elements.shape[1] - processed_count)
            block_seed = _compute_splitmix64(np.uint64(block))
            key_index = np.int64(block_seed >> np.uint64(8)) % KEY_WINDOW_COUNT * KEY_WINDOW_STEP + block_offset
            rotation, block_sign = (
                np.int64(block_seed >> np.uint64(16)) % SKETCH_BUCKETS + block_offset,
                -1.0 if block_seed >> np.uint64(63) else 1.0,
            )
            block_hash = np.uint64(0)
            for index in range(length):
                element, word = (
                    np.float64(elements[row, processed_count + index]),
                    np.uint64(bits[row, processed_count + index]),
                )
                block_hash += (word ^ word >> np.uint64(32)) * np.uint64(HASH_KEYS[key_index + index])
                sign, bucket = block_sign * SKETCH_SIGNS[key_index + index], (rotation + index) & (SKETCH_BUCKETS - 1)
                if abs(element) < mask_threshold:
                    bucket_sums[bucket] += sign * element
                else:
                    bucket_sums[SKETCH_BUCKETS + bucket % MASK_BUCKETS] += sign * (
                        3.0 if element != element else np.sign(element)
                    )
            hash_sum += block_hash * (block_seed | np.uint64(1))
            processed_count += length
    return hash_sum


def compute_shard_global_hash_and_sketch(
    record: bytes, values: np.ndarray, first_position: int, strides: Sequence[int]
) -> bytes:
    """Return `record`, the shard's local scan record, with the sketch and the hash for its position in the full tensor.

    Element `index` of `values` is at `first_position + sum(index * strides)` in the full tensor.
    """
    dtype, shape, bucket_sums = get_array_dtype(values), values.shape, np.zeros(SKETCH_BUCKETS + MASK_BUCKETS)
    outer_axis_count, row_length = len(shape), 1
    while outer_axis_count and (strides[outer_axis_count - 1] == row_length or shape[outer_axis_count - 1] == 1):
        outer_axis_count, row_length = outer_axis_count - 1, row_length * shape[outer_axis_count - 1]
    row_positions = np.full(1, first_position, np.int64)
    for size, stride in zip(shape[:outer_axis_count], strides, strict=False):
        row_positions = (row_positions[:, None] + np.arange(size) * stride).reshape(-1)
    scan = np.frombuffer(record, SCAN_RECORD_DTYPE).copy()
    if values.size:
        rows = np.ascontiguousarray(values).reshape(len(row_positions), row_length)
        rows = rows.view(DTYPES[dtype.component_name].numpy_dtype) if dtype.component_count > 1 else rows
        elements = (
            rows
            if rows.dtype in (np.float32, np.float64)
            else rows.astype(np.float32 if dtype.is_float else np.float64)
        )
        mask_threshold = (
            record_format.MASK_THRESHOLD_FLOAT16 if dtype.component_name == "float16" else record_format.MASK_THRESHOLD
        )
        scan["hash"] = _hash_and_sketch_shard_rows(
            elements, rows.view(f"u{rows.itemsize}"), row_positions * dtype.component_count, mask_threshold, bucket_sums
        )
    scan["sketch"], scan["mask_sketch"] = (
        bucket_sums[:SKETCH_BUCKETS] / (scan["sketch_norm"][0] or 1.0),
        bucket_sums[SKETCH_BUCKETS:],
    )
    return scan.tobytes()
