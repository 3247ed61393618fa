"""Read and write one .ieb file of OpenVINO's CPU plugin, binary or text. Both store the elements in logical order."""

import math
import re
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from opscope.dtypes import DTYPES
from opscope.errors import UsageError
from opscope.formats.binary_io import (
    ByteBuffer,
    decode_array_from_bytes,
    get_file_size,
    read_bytes,
    validate_shape,
    wrap_read_errors_with_path,
    write_raw_array_bytes,
)
from opscope.formats.openvino.ieb_precision_codes import (
    DTYPE_BY_PRECISION,
    NUMBERINGS,
    is_byte_size_valid_for_precision,
)
from opscope.text.plurals_and_suggestions import format_count

MAX_IEB_AXES = 7
TEXT_DIGITS = 6
PRECISION_BY_DTYPE = {dtype: precision for precision, dtype in DTYPE_BY_PRECISION.items()}

_MAGIC = b"IEB0"
# The last four fields were `unsigned long` in 2021, which has 32 bits on Windows.
_HEADER_STRUCTS_BY_SIZE = {72: struct.Struct("<4s4B7I4B4Q"), 56: struct.Struct("<4s4B7I4B4I")}
_NO_SCALES_AXIS = 255
_TEXT_HEADER_PATTERN = re.compile(rb"(?:\xef\xbb\xbf)?\s*(\w+) +(\d+)D +shape:([\d ]*)\((\d+)\)[^\n]*\n", re.IGNORECASE)
_PRINTABLE_PRECISIONS = frozenset({"f32", "bf16", "f16", "i32", "i64", "u32", "i16", "u16", "i8", "u8"})
_MAX_HEADER_BYTES = 1024
_LINES_PER_WRITE = 1 << 16


class IebHeader(NamedTuple):
    shape: tuple[int, ...]
    precisions: dict[str, str]
    """Maps each numbering that is compatible with the file to the precision under that numbering."""
    data_offset: int
    data_size: int
    is_text: bool = False
    has_scales: bool = False
    has_windows_line_ends: bool = False
    """The Windows writer of 2021 opened binary files in text mode, which put 0x0D before each 0x0A."""


def _read_ieb_header_size_field(prefix: bytes) -> int:
    return int.from_bytes(prefix[40:44], "little")


def _parse_binary_ieb_header(prefix: bytes, file_size: int, has_windows_line_ends: bool = False) -> IebHeader:
    header_struct = _HEADER_STRUCTS_BY_SIZE.get(_read_ieb_header_size_field(prefix))
    if header_struct is None or len(prefix) < header_struct.size:
        raise ValueError("its header is truncated or damaged")
    _, _, _, precision_code, axis_count, *dims, scales_axis, _, _, _, offset, size, scales_offset, scales_size = (
        header_struct.unpack_from(prefix)
    )
    if axis_count > MAX_IEB_AXES:
        raise ValueError(f"its header claims {axis_count} axes, of at most {MAX_IEB_AXES}")
    shape, has_scales = validate_shape(dims[:axis_count]), scales_axis != _NO_SCALES_AXIS
    if has_scales and (
        scales_axis != 1 or axis_count < 2 or (scales_offset, scales_size) != (offset + size, 4 * shape[1])
    ):
        raise ValueError(f"its scales do not fit the shape {list(shape)}")
    if (expected_size := offset + size + scales_size * has_scales) != file_size:
        raise ValueError(f"its header claims {expected_size:,} bytes, and it has {file_size:,}")
    precisions = {
        numbering: codes[precision_code]
        for numbering, codes in NUMBERINGS.items()
        if precision_code in codes and is_byte_size_valid_for_precision(codes[precision_code], math.prod(shape), size)
        if numbering == "A" or not (has_scales or offset == 56)
    }
    if not precisions:
        raise ValueError(
            f"no release has a precision {precision_code} that takes {size:,} bytes in the shape {list(shape)}"
        )
    return IebHeader(shape, precisions, offset, size, False, has_scales, has_windows_line_ends)


def _parse_text_ieb_header(prefix: bytes, file_size: int) -> IebHeader:
    match = _TEXT_HEADER_PATTERN.match(prefix)
    if not match:
        raise ValueError("it starts neither with IEB0 nor with a line such as `f32 2D shape: 1 8 (8)`")
    shape, declared_precision = validate_shape(list(map(int, match[3].split()))), match[1].decode().lower()
    if (len(shape), math.prod(shape)) != (int(match[2]), int(match[4])):
        declared_counts = f"{format_count(int(match[2]), 'axis', 'axes')} and {format_count(int(match[4]), 'element')}"
        raise ValueError(f"the shape {list(shape)} does not have {declared_counts}")
    precision = "boolean" if declared_precision == "bool" else declared_precision.replace("fp", "f")
    if not any(precision in codes.values() for codes in NUMBERINGS.values()):
        raise ValueError(f"OpenVINO has no precision {declared_precision}")
    return IebHeader(shape, dict.fromkeys(NUMBERINGS, precision), match.end(), file_size - match.end(), is_text=True)


def _undo_windows_line_ends(data: ByteBuffer) -> bytes:
    return bytes(data).replace(b"\r\n", b"\n")


def read_ieb_header(path: Path) -> IebHeader:
    with wrap_read_errors_with_path(path), path.open("rb") as file:
        prefix, file_size = file.read(_MAX_HEADER_BYTES), get_file_size(file)
        if not prefix.startswith(_MAGIC):
            return _parse_text_ieb_header(prefix, file_size)
        try:
            return _parse_binary_ieb_header(prefix, file_size)
        except ValueError:
            if _read_ieb_header_size_field(_undo_windows_line_ends(prefix)) != 56:
                raise
        restored_data = _undo_windows_line_ends(prefix + file.read())
        return _parse_binary_ieb_header(restored_data, len(restored_data), has_windows_line_ends=True)


def has_readable_elements(header: IebHeader, precision: str) -> bool:
    """Return whether the elements can be loaded. A text file has no values for a precision that OpenVINO cannot
    print.
    """
    lacks_values = header.is_text and not header.data_size and math.prod(header.shape) > 0
    return precision in DTYPE_BY_PRECISION and not (lacks_values and precision not in _PRINTABLE_PRECISIONS)


def _parse_text_lines_to_array(text: ByteBuffer, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    from pyarrow import csv

    dtype = {"int4": "int8", "uint4": "uint8"}.get(dtype, dtype)
    parse_dtype = np.dtype("float64" if DTYPES[dtype].is_float else dtype)
    values = np.empty(0, parse_dtype)
    if not re.fullmatch(rb"\s*", text):
        if text[-1] not in b"\r\n":
            raise ValueError("its last line has no newline, so its last number may be truncated")
        options = csv.ConvertOptions(column_types={"value": pa.from_numpy_dtype(parse_dtype)}, null_values=[])
        # Copy into a buffer that Arrow owns: its reader thread aborts the process if it frees a Python buffer at exit.
        (arrow_stream := pa.BufferOutputStream()).write(text)
        table = csv.read_csv(arrow_stream.getvalue(), csv.ReadOptions(column_names=["value"]), convert_options=options)
        values = table.column(0).to_numpy()
    if values.size != math.prod(shape):
        raise ValueError(
            f"it has {format_count(values.size, 'number')}, and the shape {list(shape)} needs {math.prod(shape):,}"
        )
    with np.errstate(over="ignore"):
        return values.astype(DTYPES[dtype].numpy_dtype).reshape(shape)


def read_ieb_elements(path: Path, header: IebHeader, precision: str, apply_scales: bool = True) -> np.ndarray:
    """Return the elements of `path`. If it has scales and `apply_scales` is set, multiply by them and return
    float32.
    """
    with wrap_read_errors_with_path(path):
        size = header.data_size + (4 * header.shape[1] if header.has_scales else 0)
        restored_data = (
            _undo_windows_line_ends(path.read_bytes())[header.data_offset :] if header.has_windows_line_ends else None
        )
        data = read_bytes(path, header.data_offset, size) if restored_data is None else restored_data
        if header.is_text:
            return _parse_text_lines_to_array(data, DTYPE_BY_PRECISION[precision], header.shape)
        values = decode_array_from_bytes(data[: header.data_size], DTYPE_BY_PRECISION[precision], header.shape)
        if not (header.has_scales and apply_scales):
            return values
        scales = decode_array_from_bytes(
            data[header.data_size :], "float32", (header.shape[1], *[1] * (values.ndim - 2))
        )
        with np.errstate(all="ignore"):
            return values.astype(np.float32) * scales


def _select_ieb_precision_for_array(values: np.ndarray, numbering: str) -> str:
    """Return the precision for `values`. Raises UsageError if an .ieb file cannot store their dtype or shape."""
    precision = PRECISION_BY_DTYPE.get(values.dtype.name, "")
    if precision not in NUMBERINGS[numbering].values():
        raise UsageError(f"an .ieb file in the numbering {numbering} cannot hold {values.dtype.name}")
    if values.ndim > MAX_IEB_AXES or max(values.shape, default=0) >> 32:
        raise UsageError(f"an .ieb file cannot hold the shape {list(values.shape)}")
    return precision


def write_binary_ieb(
    file: BinaryIO, values: np.ndarray, numbering: str = "D", scales: np.ndarray | None = None, header_size: int = 72
) -> None:
    """Write `values` as a binary .ieb file.

    Only numbering A supports `scales` (one for each index of axis 1) or a `header_size` of 56.
    """
    precision = _select_ieb_precision_for_array(values, numbering)
    if (scales is not None or header_size != 72) and numbering != "A":
        raise UsageError("only an .ieb file in the numbering A can have scales or a short header")
    if scales is not None and (values.ndim < 2 or scales.shape != values.shape[1:2]):
        raise UsageError(f"scales of the shape {list(scales.shape)} do not fit axis 1 of {list(values.shape)}")
    code = next(code for code, name in NUMBERINGS[numbering].items() if name == precision)
    dims, scales_bytes = (
        (*values.shape, *[0] * (MAX_IEB_AXES - values.ndim)),
        b"" if scales is None else scales.astype("<f4").data,
    )
    scales_axis, scales_range = (
        (_NO_SCALES_AXIS, (0, 0)) if scales is None else (1, (header_size + values.nbytes, 4 * scales.size))
    )
    fields = (_MAGIC, 0, 1, code, values.ndim, *dims, scales_axis, 0, 0, 0, header_size, values.nbytes, *scales_range)
    file.write(_HEADER_STRUCTS_BY_SIZE[header_size].pack(*fields))
    write_raw_array_bytes(file, values)
    file.write(scales_bytes)


def write_text_ieb(file: BinaryIO, values: np.ndarray, numbering: str = "D", digits: int = TEXT_DIGITS) -> None:
    """Write `values` as a text .ieb file with `digits` significant digits per float. OpenVINO itself writes six."""
    precision, flat = _select_ieb_precision_for_array(values, numbering), values.reshape(-1)
    if numbering == "A":
        precision = "BOOL" if precision == "boolean" else re.sub("^F", "FP", precision.upper())
    sizes = "".join(f"{size} " for size in values.shape)
    file.write(f"{precision} {values.ndim}D shape: {sizes}({values.size}) by address 0x0\n".encode())
    is_float = DTYPES[values.dtype.name].is_float
    for start_index in range(0, flat.size, _LINES_PER_WRITE):
        chunk = flat[start_index : start_index + _LINES_PER_WRITE]
        with np.errstate(invalid="ignore"):  # Casting a signaling NaN raises this warning.
            numbers = tuple((chunk.astype(np.float64) if is_float else chunk).tolist())
        file.write((b"%%.%dg\n" % digits if is_float else b"%d\n") * len(numbers) % numbers)
