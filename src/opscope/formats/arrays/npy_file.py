"""Read and write .npy files, including MindSpore's bfloat16, which NumPy rejects. Headers are validated, never
evaluated.
"""

import io
import math
import mmap
import re
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from opscope.dtypes import DTYPES
from opscope.errors import DumpError
from opscope.formats.binary_io import MMAP_THRESHOLD_BYTES, validate_shape, write_raw_array_bytes
from opscope.text.plurals_and_suggestions import format_count

_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 16
_BFLOAT16_DESCR = "<E2"
_HEADER_FIELD_PATTERNS = {
    "descr": r"""["']([<>|=]?[A-Za-z]\d*)["']""",
    "fortran_order": r"(True|False)",
    "shape": r"\(([\d\s,L]{0,1000})\)",
}


class NpyHeader(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    order: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def decode_array_from_buffer(self, buffer: bytes | mmap.mmap, offset: int = 0) -> np.ndarray:
        """Return the array that starts at `offset` in `buffer`, in native byte order."""
        flat = np.frombuffer(buffer, self.dtype, math.prod(self.shape), offset)
        native = flat if self.dtype.isnative else flat.astype(self.dtype.newbyteorder("="))
        return native.reshape(self.shape[::-1]).T if self.order == "F" else native.reshape(self.shape)


@lru_cache(1 << 12)
def _parse_npy_header(text: bytes) -> NpyHeader:
    matches = [
        re.search(rf"""["']{key}["']\s*:\s*{pattern}""", text.decode("latin-1"))
        for key, pattern in _HEADER_FIELD_PATTERNS.items()
    ]
    if not all(matches):
        raise ValueError("its header does not describe an array of plain numbers")
    descr, fortran_order, sizes = (match[1] for match in matches if match)
    dtype = DTYPES["bfloat16"].numpy_dtype if descr == _BFLOAT16_DESCR else np.dtype(descr)
    if dtype.name not in DTYPES:
        hint = ". NumPy drops the names of bfloat16 and float8: save those as .safetensors" * (dtype.kind == "V")
        raise ValueError(f"its dtype {descr} is not numeric{hint}")
    shape = validate_shape(list(map(int, re.findall(r"\d+", sizes))))
    return NpyHeader(dtype, shape, "F" if fortran_order == "True" else "C")


def read_npy_header(file: BinaryIO, file_size: int, source_name: object) -> NpyHeader:
    """Read the header, check that `file_size` bytes contain all elements, and leave `file` at the first element."""
    try:
        prefix = file.read(len(_MAGIC) + 2)
        if not prefix.startswith(_MAGIC) or prefix[-2] not in (1, 2, 3):
            raise ValueError("it does not start as an .npy file does" if prefix else "it is empty")
        header_length = int.from_bytes(file.read(2 if prefix[-2] == 1 else 4), "little")
        if header_length > min(file_size, _MAX_HEADER_BYTES):
            raise ValueError(f"its header claims {header_length:,} bytes, of {file_size:,} in all")
        header = _parse_npy_header(file.read(header_length))
        if header.nbytes > file_size - file.tell():
            required_bytes = format_count(header.nbytes, "byte")
            raise ValueError(
                f"the shape {list(header.shape)} needs {required_bytes}, and it has {file_size - file.tell():,}"
            )
    except (ValueError, TypeError) as error:
        raise DumpError(f"cannot read {source_name}: {error}") from error
    return header


def load_npy(path: Path | str) -> np.ndarray:
    """Return the array in `path`, memory-mapped if it is large. Raises DumpError."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123  A Path for each of 100,000 files costs more than reading them.
            size = file.seek(0, 2)
            file.seek(0)
            header = read_npy_header(file, size, path)
            if header.nbytes < MMAP_THRESHOLD_BYTES:
                return header.decode_array_from_buffer(file.read(header.nbytes))
            return header.decode_array_from_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), file.tell())
    except OSError as error:
        raise DumpError(f"cannot read {path}: {error.strerror}") from error


@lru_cache(1 << 12)
def _encode_npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    descr, header = _BFLOAT16_DESCR if dtype.name == "bfloat16" else np.lib.format.dtype_to_descr(dtype), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": descr, "fortran_order": False, "shape": shape})
    return header.getvalue()


def save_npy(file: BinaryIO, values: np.ndarray) -> None:
    """Write `values` in .npy format. bfloat16 is encoded as MindSpore encodes it on the CPU."""
    file.write(_encode_npy_header(values.dtype, values.shape))
    write_raw_array_bytes(file, values)
