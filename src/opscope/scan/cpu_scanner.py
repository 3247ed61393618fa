"""Run the CPU scan kernel on host memory, on one thread or several."""

import ctypes
import os
import struct
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from types import ModuleType

import numpy as np

from opscope.dtypes import DTYPES, DType, get_array_dtype
from opscope.scan.record_format import SCAN_RECORD_DTYPE

ParallelRunner = Callable[[int, int], None]
"""Calls the C function at the first address, with the second as its argument, on several threads, and waits for
them.
"""

_JOB_HEADER = struct.Struct("5q")
_KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_int64)


@cache
def import_cpu_kernel_module() -> ModuleType:
    """Import and return the kernel module. Importing Numba takes half a second, so it is deferred until a process
    scans.
    """
    from opscope.scan import cpu_kernel

    return cpu_kernel


@cache
def _build_float8_table(dtype: DType) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtype.numpy_dtype).astype(np.float32)


@cache
def _get_dtype_code(dtype: DType) -> int:
    """Return the kernel's code for `dtype`. For a float8 dtype, this is the address of a table of its 256 values."""
    from opscope.scan.block_decoder import DTYPE_CODES

    return (
        DTYPE_CODES.index(dtype.component_name)
        if dtype.component_name in DTYPE_CODES
        else _build_float8_table(dtype).ctypes.data
    )


class ScanPlan:
    """The kernel's traversal parameters for one combination of dtype, shape and strides (in elements)."""

    __slots__ = ("_fields", "address", "scalar_count", "traversal")

    def __init__(self, dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> None:
        axes = [[dtype.component_count, 1]] if dtype.component_count > 1 else []
        self.scalar_count = dtype.component_count
        for size, stride in zip(reversed(shape), reversed(strides), strict=True):
            self.scalar_count *= size
            if axes and axes[-1][0] * axes[-1][1] == stride * dtype.component_count:
                axes[-1][0] *= size
            elif size != 1:
                axes.append([size, stride * dtype.component_count])
        if len(axes) == 1:
            axes = [] if axes[0][1] == 1 else [*axes, [1, 0]]
        header = [_get_dtype_code(dtype), dtype.itemsize // dtype.component_count, self.scalar_count, len(axes)]
        self.traversal = (*header, *(axis_field for axis in axes for axis_field in axis))
        self._fields = array("q", self.traversal)
        self.address = self._fields.buffer_info()[0]


def run_on_python_threads(function_address: int, argument: int) -> None:
    """The default `ParallelRunner`, which uses up to 8 threads including the caller's."""
    kernel_function = _KernelFunction(function_address)
    worker_count = min(os.cpu_count() or 1, 8) - 1
    with ThreadPoolExecutor(max(worker_count, 1)) as pool:
        for _ in range(worker_count):
            pool.submit(kernel_function, argument)
        kernel_function(argument)


class CpuScanner:
    """Owns the working memory for one scan at a time."""

    def __init__(self, parallel_runner: ParallelRunner | None = None) -> None:
        self.parallel_runner = parallel_runner or run_on_python_threads
        self._uses_python_threads = parallel_runner is None
        self._kernel_address = 0
        self._record = np.zeros(SCAN_RECORD_DTYPE.itemsize, np.uint8).data
        self._record_address = np.asarray(self._record).ctypes.data

    def _load_scan_kernel_and_job_buffer(self) -> None:
        kernel_module = import_cpu_kernel_module()
        # Starting threads costs as much as scanning a million elements, whereas a framework's threads are already
        # running.
        self._min_parallel_length = 2 * kernel_module.MIN_CHUNK_LENGTH * (64 if self._uses_python_threads else 1)
        self._job = np.empty(kernel_module.JOB_BYTES, np.uint8).data  # The kernel zeroes the part that it uses.
        self._job_address = np.asarray(self._job).ctypes.data
        # Holding the GIL is cheaper than releasing it for a microsecond.
        self._call_kernel_with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(kernel_module.scan_kernel.address)
        self._kernel_address = kernel_module.scan_kernel.address

    def scan_memory(self, address: int, plan: ScanPlan) -> bytes:
        """Return the scan record of the tensor whose first element is at `address`."""
        if not self._kernel_address:
            self._load_scan_kernel_and_job_buffer()
        _JOB_HEADER.pack_into(self._job, 0, address, plan.address, self._record_address, 0, 0)
        if plan.scalar_count < self._min_parallel_length:
            self._call_kernel_with_gil(self._job_address)
        else:
            self.parallel_runner(self._kernel_address, self._job_address)
        return self._record.tobytes()


@lru_cache(1 << 10)
def _get_scan_plan(dtype: str, shape: tuple[int, ...], byte_strides: tuple[int, ...]) -> ScanPlan:
    return ScanPlan(DTYPES[dtype], shape, [stride // DTYPES[dtype].itemsize for stride in byte_strides])


def compute_array_scan_record(values: np.ndarray, parallel_runner: ParallelRunner | None = None) -> np.void:
    """Return the scan record of `values` as a NumPy structured scalar."""
    values = np.require(values, requirements="A")
    plan = _get_scan_plan(get_array_dtype(values).name, values.shape, values.strides)
    return np.frombuffer(CpuScanner(parallel_runner).scan_memory(values.ctypes.data, plan), SCAN_RECORD_DTYPE)[0]
