"""Merge a device's rows of partial results into a scan record: in order, in float64, with the CPU kernel's
arithmetic.
"""

import ctypes
from pathlib import Path
from typing import Any

import numba
import numpy as np

from opscope.scan import cpu_kernel, running_moments, statistics_accumulator
from opscope.scan.device import partial_result_layout
from opscope.scan.numba_intrinsics import allocate_on_stack, as_pointer, jit_strict
from opscope.scan.record_format import MASK_BUCKETS, SCAN_RECORD_DTYPE, SKETCH_BUCKETS
from opscope.text.warnings_and_progress import warn_if_slow

_ACCUMULATOR_BYTES = statistics_accumulator.ACCUMULATOR_BYTES


@jit_strict
def _convert_partial_sums_to_moments(fields: Any, offset: int) -> running_moments.Moments:
    """Return the moments of the element group that starts at `fields[offset]`."""
    count = np.float64(fields[offset + partial_result_layout.COUNT])
    if count == 0:
        return running_moments.EMPTY
    minimum, maximum = (
        np.float64(fields[offset + partial_result_layout.MINIMUM]),
        np.float64(fields[offset + partial_result_layout.MAXIMUM]),
    )
    zeros, negatives = (
        np.float64(fields[offset + partial_result_layout.ZEROS]),
        np.float64(fields[offset + partial_result_layout.NEGATIVES]),
    )
    # The unit of an all-zero group is arbitrary, and must not override the unit of tiny values in another chunk.
    unit = (
        running_moments.EMPTY[running_moments.UNIT]
        if zeros == count
        else np.float64(fields[offset + partial_result_layout.UNIT])
    )
    if minimum == maximum:
        return count, minimum, maximum, unit, minimum / unit, 0.0, abs(minimum) / unit * count, zeros, negatives
    deviation_sum = np.float64(fields[offset + partial_result_layout.DEVIATION_SUM])
    mean = fields[offset + partial_result_layout.PIVOT] + deviation_sum / count
    squared_deviation_sum = max(
        fields[offset + partial_result_layout.SQUARED_DEVIATION_SUM] - deviation_sum * deviation_sum / count, 0.0
    )
    return (
        count,
        minimum,
        maximum,
        unit,
        mean,
        squared_deviation_sum,
        np.float64(fields[offset + partial_result_layout.ABS_SUM]),
        zeros,
        negatives,
    )


@jit_strict
def _accumulate_partial_result_rows(accumulator_address: int, fields: Any, row_count: int) -> None:
    counts = as_pointer(accumulator_address + statistics_accumulator.COUNTS_OFFSET, np.uint64)
    sketch, mask_sketch = (
        as_pointer(accumulator_address + statistics_accumulator.SKETCH_OFFSET, np.float64),
        as_pointer(accumulator_address + statistics_accumulator.MASK_SKETCH_OFFSET, np.float64),
    )
    for offset in range(0, row_count * partial_result_layout.ROW_LENGTH, partial_result_layout.ROW_LENGTH):
        statistics_accumulator.merge_into_stored_moments(
            accumulator_address + statistics_accumulator.REGULAR_MOMENTS_OFFSET,
            _convert_partial_sums_to_moments(fields, offset + partial_result_layout.REGULAR_GROUP),
        )
        statistics_accumulator.merge_into_stored_moments(
            accumulator_address + statistics_accumulator.MASK_MOMENTS_OFFSET,
            _convert_partial_sums_to_moments(fields, offset + partial_result_layout.MASK_GROUP),
        )
        for i in range(3):
            counts[statistics_accumulator.NAN + i] += np.uint64(fields[offset + partial_result_layout.NAN + i])
        for i in range(4):
            counts[statistics_accumulator.HASH] += np.uint64(
                fields[offset + partial_result_layout.HASH + i]
            ) << np.uint64(16 * i)
        for i in range(SKETCH_BUCKETS):
            sketch[i] += fields[offset + partial_result_layout.SKETCH + i]
        for i in range(MASK_BUCKETS):
            mask_sketch[i] += fields[offset + partial_result_layout.MASK_SKETCH + i]


def _compile_merge_kernel(source_digest: str) -> Any:
    def merge_rows(address: int, byte_count: int, float_bytes: int, record_address: int) -> None:
        _ = source_digest  # Makes Numba's cache key depend on the sources, as in `cpu_kernel`.
        accumulator_address, row_count = (
            allocate_on_stack(_ACCUMULATOR_BYTES),
            byte_count // (float_bytes * partial_result_layout.ROW_LENGTH),
        )
        statistics_accumulator.clear_accumulator(accumulator_address)
        if float_bytes == 4:
            _accumulate_partial_result_rows(accumulator_address, as_pointer(address, np.float32), row_count)
        else:
            _accumulate_partial_result_rows(accumulator_address, as_pointer(address, np.float64), row_count)
        statistics_accumulator.finalize_statistics_into_record(accumulator_address, record_address)

    with warn_if_slow("compiling the kernel that merges device statistics; this happens once"):
        return numba.cfunc("void(int64, int64, int64, int64)", cache=True, error_model="numpy", _nrt=False)(merge_rows)


_merge_kernel = _compile_merge_kernel(
    cpu_kernel.hash_source_files([*cpu_kernel.SOURCE_FILES, Path(partial_result_layout.__file__)])
)
_call_merge_kernel = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 4)(_merge_kernel.address)
_RecordBuffer = ctypes.c_char * SCAN_RECORD_DTYPE.itemsize
_EmptyCharArray = ctypes.c_char * 0


def get_buffer_address(buffer: memoryview) -> int:
    return ctypes.addressof(_EmptyCharArray.from_buffer(buffer))


def merge_partials_into_scan_record(row_bytes: memoryview, float_bytes: int) -> bytes:
    """Return the scan record for `row_bytes`, which holds any number of rows of floats that are `float_bytes` wide."""
    record = _RecordBuffer()
    _call_merge_kernel(get_buffer_address(row_bytes), len(row_bytes), float_bytes, ctypes.addressof(record))
    return record.raw
