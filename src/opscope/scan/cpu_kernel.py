"""The compiled CPU scan kernel: one C function that any number of threads can call on the same job."""

import hashlib
from pathlib import Path
from typing import Any

import numba
import numpy as np

from opscope.scan import statistics_accumulator
from opscope.scan.block_decoder import hash_and_accumulate_elements
from opscope.scan.numba_intrinsics import allocate_on_stack, as_pointer, fetch_and_increment, jit_inline
from opscope.scan.record_format import BLOCK_LENGTH
from opscope.scan.strided_gather import copy_strided_range_to_buffer
from opscope.text.warnings_and_progress import warn_if_slow

# A job is an int64 array: these fields, then one accumulator per chunk.
DATA_ADDRESS, PLAN_ADDRESS, RECORD_ADDRESS, STARTED_COUNT, FINISHED_COUNT = range(5)
_HEADER_BYTES = 64
MAX_CHUNKS = 64
JOB_BYTES = _HEADER_BYTES + MAX_CHUNKS * statistics_accumulator.ACCUMULATOR_BYTES
# A plan is an int64 array: these fields, then a size and a stride per axis. RANK is 0 for contiguous elements.
DTYPE_CODE, ITEMSIZE, LENGTH, RANK, AXES = range(5)

MIN_CHUNK_LENGTH = 32 * BLOCK_LENGTH
_STAGING_BYTES = 128 * 1024


@jit_inline
def _accumulate_chunk_statistics(
    accumulator_address: int, address: int, plan_address: int, first_position: int, end_position: int
) -> None:
    plan = as_pointer(plan_address, np.int64)
    dtype_code, itemsize, rank = plan[DTYPE_CODE], plan[ITEMSIZE], plan[RANK]
    staging_address = allocate_on_stack(_STAGING_BYTES)
    staging_length = _STAGING_BYTES // itemsize
    statistics_accumulator.clear_accumulator(accumulator_address)
    for start in range(first_position, end_position, staging_length):
        length = min(staging_length, end_position - start)
        if rank:
            copy_strided_range_to_buffer(
                address, staging_address, itemsize, rank, as_pointer(plan_address + 8 * AXES, np.int64), start, length
            )
        hash_and_accumulate_elements(
            accumulator_address,
            staging_address if rank else address + start * itemsize,
            dtype_code,
            itemsize,
            start,
            length,
        )


@jit_inline
def _scan_and_merge_job_chunks(job_address: int) -> None:
    """Scan chunks of a job until none is left. Any number of threads may call this; the last to finish writes the
    record.

    The chunks depend only on the length and are merged in order, so the result is bit-identical for any thread count.
    """
    job = as_pointer(job_address, np.int64)
    length = as_pointer(job[PLAN_ADDRESS], np.int64)[LENGTH]
    chunk_count = min(max(length // MIN_CHUNK_LENGTH, 1), MAX_CHUNKS)
    block_count = (length + BLOCK_LENGTH - 1) // BLOCK_LENGTH
    accumulators_address = job_address + _HEADER_BYTES
    for _ in range(chunk_count):
        chunk_index = fetch_and_increment(as_pointer(job_address + 8 * STARTED_COUNT, np.int64))
        if chunk_index >= chunk_count:
            return
        first_position, end_position = (
            block_count * chunk_index // chunk_count * BLOCK_LENGTH,
            min(block_count * (chunk_index + 1) // chunk_count * BLOCK_LENGTH, length),
        )
        _accumulate_chunk_statistics(
            accumulators_address + chunk_index * statistics_accumulator.ACCUMULATOR_BYTES,
            job[DATA_ADDRESS],
            job[PLAN_ADDRESS],
            first_position,
            end_position,
        )
        if fetch_and_increment(as_pointer(job_address + 8 * FINISHED_COUNT, np.int64)) == chunk_count - 1:
            for other_index in range(1, chunk_count):
                statistics_accumulator.merge_accumulators(
                    accumulators_address, accumulators_address + other_index * statistics_accumulator.ACCUMULATOR_BYTES
                )
            statistics_accumulator.finalize_statistics_into_record(accumulators_address, job[RECORD_ADDRESS])


def _compile_scan_kernel(source_digest: str) -> Any:
    # Numba's cache is keyed by this file and by the closure, so the other kernel files must be in the closure.
    def run_job(job_address: int) -> None:
        _ = source_digest
        _scan_and_merge_job_chunks(job_address)

    with warn_if_slow("compiling the statistics kernel; this happens once"):
        return numba.cfunc("void(int64)", cache=True, error_model="numpy", _nrt=False)(run_job)


def hash_source_files(files: list[Path]) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


SOURCE_FILES = sorted(Path(__file__).parent.glob("*.py"))
scan_kernel = _compile_scan_kernel(hash_source_files(SOURCE_FILES))
