"""Parse one file of an asynchronous Ascend dump: a protobuf header, then one operator's tensors in device layouts."""

import re
import struct
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from opscope.dtypes import DTYPES
from opscope.formats.binary_io import decode_array_from_bytes, read_bytes, validate_shape, wrap_read_errors_with_path
from opscope.formats.device_layout_conversion import ROW_MAJOR_LAYOUTS, LayoutError, to_device, to_logical
from opscope.formats.dump_reader_options_and_result import ImportOptions
from opscope.formats.protobuf_class_builder import build_protobuf_message_classes, parse_protobuf_message
from opscope.recording.dump_item_types import DumpedOperator, TensorSource
from opscope.store.schema import GraphNodeRow
from opscope.store.tensor_note_codes import format_unreadable_tensor_note
from opscope.text.plurals_and_suggestions import format_count

_FILE_NAME_PATTERN = re.compile(r"([^.]+)\.(.+)\.([0-9]{1,19})\.([0-9]{1,19})\.([0-9]{10,19})", re.S)
_OVERFLOW_FILE_PREFIX = "Opdebug.Node_OpDebug."
_MAX_HEADER_BYTES = 4 << 20

_DTYPE_ENUM = """undefined float32 float16 int8 uint8 int16 uint16 int32 int64 uint32 uint64 bool float64 string
dual_sub_int8 dual_sub_uint8 complex64 complex128 qint8 qint16 qint32 quint8 quint16 resource string_ref dual variant
bfloat16 int4 uint1 int2 uint2 complex32 hifloat8 float8_e5m2 float8_e4m3fn float8_e8m0fnu float6_e3m2 float6_e2m3
float4_e2m1 float4_e1m2"""
_LAYOUT_ENUM = """NCHW NHWC ND NC1HWC0 FRACTAL_Z NC1C0HWPAD NHWC1C0 FSR_NCHW FRACTAL_DECONV C1HWNC0
    FRACTAL_DECONV_TRANSPOSE
FRACTAL_DECONV_SP_STRIDE_TRANS NC1HWC0_C04 FRACTAL_Z_C04 CHWN FRACTAL_DECONV_SP_STRIDE8_TRANS HWCN NC1KHKWHWC0
BN_WEIGHT FILTER_HWCK HASHTABLE_LOOKUP_LOOKUPS HASHTABLE_LOOKUP_KEYS HASHTABLE_LOOKUP_VALUE HASHTABLE_LOOKUP_OUTPUT
HASHTABLE_LOOKUP_HITS C1HWNCoC0 MD NDHWC FRACTAL_ZZ FRACTAL_NZ NCDHW DHWCN NDC1HWC0 FRACTAL_Z_3D CN NC DHWNC
FRACTAL_Z_3D_TRANSPOSE FRACTAL_ZN_LSTM FRACTAL_Z_G RESERVED ALL NULL ND_RNN_BIAS FRACTAL_ZN_RNN YUV YUV_A"""
_DTYPE_NAMES, _LAYOUT_NAMES = (dict(enumerate(names.split())) for names in (_DTYPE_ENUM, _LAYOUT_ENUM))
_CHANNELS_LAST_LAYOUTS = ("NHWC", "HWCN", "NDHWC", "DHWCN")

_TASK_FIELDS = ("model_id", "stream_id", "task_id", "task_type", "pc_start", "para_base")
_OVERFLOW_BLOCKS = {
    "DHA Atomic Add": (0, 512, ("status",)),
    "L2 Atomic Add": (128, 768, ("status",)),
    "AI Core": (256, 1024, ("kernel_code", "block_idx", "status")),
}
"""For each block of an overflow record: the offset of its task fields, and the offset and names of its other fields."""
_OVERFLOW_RECORD_BYTES = 1048


@cache
def _get_header_message_class() -> Any:
    common_fields = "1 data_type int32, 2 format int32, 3 shape Shape"
    return build_protobuf_message_classes(
        "proto3",
        DumpData="3 output Output*, 4 input Input*, 6 op_name bytes",
        Input=f"{common_fields}, 5 size uint64, 6 original_shape Shape, 7 sub_format int32",
        Output=f"{common_fields}, 4 original_op Original, 6 size uint64, 7 original_shape Shape, 8 sub_format int32",
        Shape="1 dim int64*",
        Original="1 name bytes, 4 format int32",
    )["DumpData"]


def is_ascend_file_name(name: str) -> bool:
    """Return whether `name` has the form `{type}.{name}.{task}.{stream}.{microseconds}`, as overflow records also
    do.
    """
    return bool(_FILE_NAME_PATTERN.fullmatch(name))


def is_overflow_file_name(name: str) -> bool:
    return name.startswith(_OVERFLOW_FILE_PREFIX) and is_ascend_file_name(name)


def _read_ascend_header_and_offsets(file: Path) -> tuple[Any, Iterator[tuple[Any, int]]]:
    """Return the header, and each input and then each output paired with the offset of its data."""
    header_length = int.from_bytes(read_bytes(file, 0, 8), "little")
    if not 0 < header_length <= _MAX_HEADER_BYTES:
        raise ValueError(f"it claims a header of {header_length:,} bytes")
    header = parse_protobuf_message(_get_header_message_class(), bytes(read_bytes(file, 8, header_length)), file)
    offsets = [8 + header_length]
    for tensor in (*header.input, *header.output):
        offsets.append(offsets[-1] + tensor.size)
    read_bytes(file, offsets[-1], 0)
    return header, zip((*header.input, *header.output), offsets, strict=False)


def _make_layout_converter(
    tensor: Any, layout: str, device_shape: tuple[int, ...]
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that converts `tensor` to logical order. Raises LayoutError if the header is insufficient."""
    shape, groups = tuple(tensor.original_shape.dim), max(tensor.sub_format, 1) if layout == "FRACTAL_Z" else 1
    if not tensor.HasField("original_shape"):
        raise LayoutError("its logical shape is not recorded")
    original_layout = _LAYOUT_NAMES.get(tensor.original_op.format, "") if hasattr(tensor, "original_op") else ""
    convert_layout: Callable[[np.ndarray], np.ndarray] = partial(to_logical, layout=layout, shape=shape, groups=groups)
    if original_layout in _CHANNELS_LAST_LAYOUTS and len(original_layout) == len(shape) and layout != "FRACTAL_NZ":
        # The model itself uses a channels-last layout, and the shape is in that order.
        channels_first_shape = [shape[original_layout.index(axis)] for axis in "NCDHW" if axis in original_layout]

        def convert_layout(values: np.ndarray) -> np.ndarray:
            return to_device(to_logical(values, layout, channels_first_shape, groups), original_layout)

    convert_layout(np.empty(device_shape, "V0"))  # A zero-size dtype validates the shapes without copying any data.
    return convert_layout


def _load_elements(
    file: Path,
    offset: int,
    size: int,
    dtype: str,
    shape: tuple[int, ...],
    convert_layout: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    with wrap_read_errors_with_path(file):
        return convert_layout(decode_array_from_bytes(read_bytes(file, offset, size), dtype, shape))


def _make_tensor_source(file: Path, tensor: Any, offset: int, keep_device_layout: bool) -> TensorSource:
    declared_dtype = _DTYPE_NAMES.get(tensor.data_type, f"the type {tensor.data_type}")
    layout, dtype = _LAYOUT_NAMES.get(tensor.format, f"number {tensor.format}"), declared_dtype.removeprefix("q")
    shape = validate_shape(tensor.shape.dim)
    if dtype not in DTYPES:
        return TensorSource(note=format_unreadable_tensor_note(f"{declared_dtype} of the shape {list(shape)}"))
    expected_bytes = int(np.prod(shape, dtype=np.int64)) * DTYPES[dtype].itemsize
    if expected_bytes and not tensor.size:
        return TensorSource()
    if expected_bytes > tensor.size:  # A larger buffer is valid: the device rounds buffer sizes up.
        raise ValueError(
            f"{dtype} of the shape {list(shape)} takes {format_count(expected_bytes, 'byte')}, and it has "
            f"{tensor.size:,}"
        )
    convert_layout: Callable[[np.ndarray], np.ndarray] = np.asarray
    note = None if layout in ROW_MAJOR_LAYOUTS else f"in the device layout {layout}"
    if note and not keep_device_layout:
        try:
            convert_layout, note = _make_layout_converter(tensor, layout, shape), None
        except LayoutError as error:
            note = f"{note}: {error}"
    return TensorSource(partial(_load_elements, file, offset, expected_bytes, dtype, shape, convert_layout), note=note)


def read_ascend_operator_file(file: Path, import_options: ImportOptions, name: str | None = None) -> DumpedOperator:
    """Return the operator in `file`. `name` is the original file name, if mapping.csv has replaced it."""
    with wrap_read_errors_with_path(file):
        match = _FILE_NAME_PATTERN.fullmatch(name or file.name)
        if not match:
            raise ValueError("its name is not {type}.{name}.{task}.{stream}.{timestamp}")
        header, tensors = _read_ascend_header_and_offsets(file)
        tensor_sources = [
            _make_tensor_source(file, tensor, offset, import_options.device_layout) for tensor, offset in tensors
        ]
    node, input_count = GraphNodeRow(header.op_name.decode(errors="replace") or match[2]), len(header.input)
    time_ns = int(match[5]) * 1000
    return DumpedOperator(
        f"mindspore.{match[1]}",
        tensor_sources[:input_count],
        tensor_sources[input_count:],
        node,
        time_ns=time_ns * (time_ns < 1 << 63),
    )


def parse_task_and_stream_ids(name: str) -> tuple[int, int]:
    """Return the task id and stream id in the file `name`, by which an overflow record identifies an operator."""
    task_id, stream_id, _ = name.rsplit(".", 3)[1:]
    return int(task_id), int(stream_id)


def read_ascend_overflow_records(file: Path) -> list[dict[str, dict[str, int]]]:
    """Return the blocks `DHA Atomic Add`, `L2 Atomic Add` and `AI Core` for each output slot of `file`."""
    records = []
    with wrap_read_errors_with_path(file):
        header, tensors = _read_ascend_header_and_offsets(file)
        for tensor, offset in list(tensors)[len(header.input) :]:
            if tensor.size < _OVERFLOW_RECORD_BYTES:
                raise ValueError(
                    f"an overflow record takes {_OVERFLOW_RECORD_BYTES:,} bytes, and it has {tensor.size:,}"
                )
            words = struct.unpack(f"<{_OVERFLOW_RECORD_BYTES // 8}Q", read_bytes(file, offset, _OVERFLOW_RECORD_BYTES))
            records.append(
                {
                    block: dict(
                        zip(
                            (*_TASK_FIELDS, *field_names),
                            words[task_offset // 8 :][: len(_TASK_FIELDS)] + words[fields_offset // 8 :],
                            strict=False,
                        )
                    )
                    for block, (task_offset, fields_offset, field_names) in _OVERFLOW_BLOCKS.items()
                }
            )
    return records
