"""Read and write raw tensor elements, validating the offsets and shapes that come from untrusted file headers."""

import math
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from opscope.dtypes import DTYPES
from opscope.errors import DumpError
from opscope.text.plurals_and_suggestions import format_count

MMAP_THRESHOLD_BYTES = 1 << 20
_MAX_AXES = 32
_MAX_ELEMENTS = 1 << 58

ByteBuffer = bytes | memoryview


@contextmanager
def wrap_read_errors_with_path(source_name: object) -> Iterator[None]:
    """Convert an OSError or a parser's ValueError to a DumpError that names `source_name`."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise DumpError(f"cannot read {source_name}: {getattr(error, 'strerror', None) or error}") from error


def get_file_size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def validate_shape(sizes: Sequence[int]) -> tuple[int, ...]:
    """Return `sizes` as a tuple, or raise ValueError if no array can have that shape.

    An empty tensor occupies no bytes, so the file size does not bound its other axes.
    """
    if len(sizes) > _MAX_AXES or min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) >= _MAX_ELEMENTS:
        raise ValueError(f"invalid array shape {list(sizes[: _MAX_AXES + 1])}")
    return tuple(sizes)


def read_bytes(path: Path, offset: int, size: int) -> ByteBuffer:
    """Return `size` bytes of `path` from `offset`. Ranges of at least `MMAP_THRESHOLD_BYTES` are memory-mapped."""
    with path.open("rb") as file:
        if offset + size > get_file_size(file):
            raise ValueError(
                f"it is truncated: it has {format_count(get_file_size(file), 'byte')} of {offset + size:,}"
            )
        if size >= MMAP_THRESHOLD_BYTES:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[offset : offset + size]
        file.seek(offset)
        return file.read(size)


def write_raw_array_bytes(file: BinaryIO, values: np.ndarray) -> int:
    """Write `values` in logical order and return the number of bytes written.

    They are written as raw bytes, since bfloat16 and float8 have no buffer protocol format.
    """
    return file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def decode_array_from_bytes(data: ByteBuffer, dtype: str, shape: Sequence[int]) -> np.ndarray:
    """Interpret `data` as an array of `dtype` and `shape`. Raises ValueError if its length does not match.

    `dtype` is a key of `DTYPES`, or int4 or uint4, which are packed low nibble first and are widened to 8 bits.
    """
    element_count, is_packed = math.prod(validate_shape(shape)), dtype in ("int4", "uint4")
    expected_bytes = (element_count + 1) // 2 if is_packed else element_count * DTYPES[dtype].itemsize
    if len(data) != expected_bytes:
        raise ValueError(
            f"{dtype} of the shape {list(shape)} takes {format_count(expected_bytes, 'byte')}, and not {len(data):,}"
        )
    if not is_packed:
        return np.frombuffer(data, DTYPES[dtype].numpy_dtype).reshape(shape)
    packed_bytes = np.frombuffer(data, np.uint8)
    nibbles = np.stack([packed_bytes << 4, packed_bytes], axis=1).view(dtype.replace("4", "8")) >> 4
    return nibbles.reshape(-1)[:element_count].reshape(shape)
