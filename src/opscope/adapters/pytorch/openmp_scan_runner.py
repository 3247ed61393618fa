"""Run the scan kernel on PyTorch's OpenMP threads. Separate threads would compete with them while they spin-wait."""

import ctypes
import os
from functools import cache, partial

import torch

from opscope.adapters.pytorch.private_api import NATIVE_LIBRARY_PATH
from opscope.scan.cpu_scanner import ParallelRunner

_OMP_PAUSE_SOFT = 1


@cache
def _register_openmp_pause_before_fork() -> None:
    """Release GNU OpenMP's threads before each fork, or the child would deadlock on them. A scan may be what started
    them.
    """
    if pause_resources := getattr(ctypes.CDLL(NATIVE_LIBRARY_PATH), "omp_pause_resource_all", None):
        os.register_at_fork(before=partial(pause_resources, _OMP_PAUSE_SOFT))


def create_openmp_runner() -> ParallelRunner | None:
    """Return a function that runs a C function on PyTorch's OpenMP threads, or None if `GOMP_parallel` is
    unavailable.
    """
    # A library handle also resolves the symbols of its dependencies, whichever OpenMP runtime it links.
    gomp_parallel = getattr(ctypes.CDLL(NATIVE_LIBRARY_PATH), "GOMP_parallel", None)
    if gomp_parallel is None:
        return None
    _register_openmp_pause_before_fork()
    gomp_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    gomp_parallel.restype = None
    return lambda function, argument: gomp_parallel(function, argument, torch.get_num_threads(), 0)
