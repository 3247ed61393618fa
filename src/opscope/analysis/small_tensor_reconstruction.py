"""Recover the elements of a small tensor from its sketch, in which each of up to 64 elements has its own bucket."""

import numpy as np

from opscope.dtypes import DTYPES
from opscope.scan.record_format import (
    KEY_WINDOW_COUNT,
    KEY_WINDOW_STEP,
    SKETCH_BUCKETS,
    SKETCH_SIGNS,
    compute_splitmix64,
)
from opscope.store.op_and_tensor import Tensor
from opscope.store.run_reader import Run


def decode_tensor_elements_from_sketch(run: Run, tensor: Tensor) -> np.ndarray | None:
    """Return the elements of `tensor` to float32 precision, or None if its sketch cannot be decoded."""
    scan, dtype, stats = run.find_scan(tensor), DTYPES.get(tensor.dtype), tensor.stats
    if (
        not (scan and dtype and stats)
        or dtype.component_count > 1
        or tensor.size > SKETCH_BUCKETS
        or scan["mask_sketch"]
    ):
        return None
    random_bits, element_indices = int(compute_splitmix64(np.zeros(1, np.uint64))[0]), np.arange(tensor.size)
    signs = SKETCH_SIGNS[(random_bits >> 8) % KEY_WINDOW_COUNT * KEY_WINDOW_STEP + element_indices] * (-1) ** (
        random_bits >> 63
    )
    bucket_sums = np.frombuffer(scan["sketch"], np.float32)[
        ((random_bits >> 16) % SKETCH_BUCKETS + element_indices) % SKETCH_BUCKETS
    ].astype(float)
    decoded = bucket_sums * signs * scan["sketch_norm"] + 0.0
    for extreme in (stats.min or 0.0, stats.max or 0.0):
        decoded[np.abs(decoded - extreme) <= 2.0**-23 * abs(extreme)] = extreme
    # The maximum int64, a common end index of slices, rounds up to a value that is out of range.
    if not dtype.is_float:
        max_integer = 1 if dtype.name == "bool" else np.iinfo(dtype.numpy_dtype).max
        decoded = np.array([min(round(element), max_integer) for element in decoded.tolist()], object)
    values = decoded.astype(dtype.numpy_dtype)
    return values.reshape(tensor.shape[::-1]).T if tensor.transposed else values.reshape(tensor.shape)


def matches_recorded_tensor_hash(run: Run, tensor: Tensor, values: np.ndarray) -> bool:
    """Return whether `values` has the hash that was recorded for `tensor`."""
    from opscope.scan.cpu_scanner import compute_array_scan_record

    scan = run.find_scan(tensor)
    has_same_size_and_dtype = scan and values.size == tensor.size and values.dtype == DTYPES[tensor.dtype].numpy_dtype
    return bool(
        has_same_size_and_dtype
        and scan
        and compute_array_scan_record(values.T if tensor.transposed else values)["hash"] == scan["hash"]
    )


def load_small_tensor(run: Run, tensor: Tensor) -> np.ndarray | None:
    """Return the exact elements of `tensor`, or None if it has more than 64 or they cannot be recovered exactly."""
    if tensor.size > SKETCH_BUCKETS:
        return None
    if run.has_stored_elements(tensor):
        return tensor.numpy(verify=False)
    values = decode_tensor_elements_from_sketch(run, tensor)
    return values if values is not None and matches_recorded_tensor_hash(run, tensor, values) else None
