"""Read a stored tensor in chunks, so that memory use does not grow with its size."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from opscope.dtypes import DTYPES
from opscope.store.op_and_tensor import Tensor

ChunkIndex = tuple[slice, ...]

MAX_CHUNK_ELEMENTS = 1 << 21
_MAX_VERIFIED_BYTES = 64 << 20


class ChunkedTensorReader:
    def __init__(self, tensor: Tensor, shape: Sequence[int] | None = None) -> None:
        """Raise RunError if the run lacks the elements. A tensor of up to `_MAX_VERIFIED_BYTES` is verified against its
        hash.
        """
        self._tensor, self.shape = tensor, tuple(tensor.shape if shape is None else shape) or (1,)
        self.is_verified = (
            tensor.size * (DTYPES[tensor.dtype].itemsize if tensor.dtype in DTYPES else 1) <= _MAX_VERIFIED_BYTES
        )
        array = tensor.numpy(self.is_verified)
        self._cached_array = array.reshape(self.shape) if self.is_verified or not _is_memory_mapped(array) else None

    def __getitem__(self, chunk_index: ChunkIndex) -> np.ndarray:
        """Return one chunk. A large file is mapped again for each chunk, which releases the pages of the previous
        one.
        """
        return (self._tensor.numpy(False).reshape(self.shape) if self._cached_array is None else self._cached_array)[
            chunk_index
        ]


def _is_memory_mapped(values: np.ndarray) -> bool:
    """Return whether `values` is backed by a file mapping. Unpacked tensors and those converted from a device layout
    are not.
    """
    base: object = values
    while isinstance(base, np.ndarray | memoryview):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    return type(base).__name__ == "mmap"


def iterate_tensor_chunk_slices(shape: Sequence[int]) -> Iterator[ChunkIndex]:
    """Yield indices that split `shape` into chunks of at most `MAX_CHUNK_ELEMENTS`, in row-major order."""
    split_axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= MAX_CHUNK_ELEMENTS)
    step = MAX_CHUNK_ELEMENTS // (math.prod(shape[split_axis + 1 :]) or 1)
    inner_slices = tuple(slice(0, size) for size in shape[split_axis + 1 :])
    for *outer, start in itertools.product(*map(range, shape[:split_axis]), range(0, shape[split_axis], step)):
        yield (
            *(slice(index, index + 1) for index in outer),
            slice(start, min(start + step, shape[split_axis])),
            *inner_slices,
        )


def convert_chunk_index_to_tensor_index(chunk_index: ChunkIndex, local_index: Sequence[int]) -> list[int]:
    """Convert `local_index` within a chunk to an index in the whole tensor."""
    return [axis_slice.start + int(index) for axis_slice, index in zip(chunk_index, local_index, strict=True)]


def convert_to_real_float_array(values: np.ndarray) -> np.ndarray:
    """Convert `values` to float32 or float64, which are fast in NumPy. Complex numbers become their magnitudes."""
    if values.dtype.names:
        return np.hypot(values["real"], values["imag"], dtype=np.float32)
    if values.dtype.kind == "c":
        return np.abs(values)
    return values.astype(np.float64 if values.itemsize > 4 or values.dtype.kind in "iu" else np.float32, copy=False)
