"""Load one dense tensor written by `torch.save`. Its pickle is only scanned for numbers and names, never executed."""

import math
import pickletools
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from opscope.dtypes import DTYPES
from opscope.formats import zip_reader
from opscope.formats.binary_io import decode_array_from_bytes, validate_shape, wrap_read_errors_with_path
from opscope.store.stride_arithmetic import compute_storage_span_in_elements

_MAX_PICKLE_BYTES = 1 << 16
_MAX_EXPANDED_ELEMENTS = 1 << 22
"""An expanded tensor has more elements than its storage. msprobe does not save any, so the limit is low."""
_DTYPE_BY_STORAGE_TYPE = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip
_DTYPE_BY_PICKLE_GLOBAL = {f"torch {name}Storage": dtype for name, dtype in _DTYPE_BY_STORAGE_TYPE.items()} | {
    f"torch {name}": name for name in DTYPES
}
_REBUILD_FUNCTIONS = ("torch._utils _rebuild_tensor_v2", "torch._utils _rebuild_tensor_v3")
_INTEGER_OPCODES = ("BININT", "BININT1", "BININT2", "LONG1")


def _parse_pickled_offset_shape_strides(opcodes: list[tuple[str, Any]]) -> tuple[int, tuple[int, ...], list[int]]:
    """Return the offset, shape and strides, which the pickle stores between the storage and `requires_grad`."""
    opcode_names = [name for name, _ in opcodes]
    start = opcode_names.index("BINPERSID")
    end = next(
        (index for index in range(start, len(opcode_names)) if opcode_names[index] in ("NEWTRUE", "NEWFALSE")), start
    )
    integers = [value for name, value in opcodes[start:end] if name in _INTEGER_OPCODES]
    axis_count, is_odd = divmod(len(integers), 2)
    if not is_odd or not all(0 <= integer < 1 << 58 for integer in integers):
        raise ValueError("its sizes and strides are damaged")
    return integers[0], validate_shape(integers[1 : 1 + axis_count]), integers[1 + axis_count :]


def load_pt(path: Path) -> np.ndarray:
    with wrap_read_errors_with_path(path):
        members = {member.info.filename.partition("/")[2]: member for member in zip_reader.list_zip_members(path)}
        storages = [member for name, member in members.items() if name.startswith("data/")]
        if "data.pkl" not in members or members["data.pkl"].info.file_size > _MAX_PICKLE_BYTES or len(storages) != 1:
            raise ValueError("it does not contain one dense tensor")
        if "byteorder" in members and members["byteorder"].read_zip_member_bytes() != b"little":
            raise ValueError("it was saved on a big-endian machine")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Invalid escapes in the pickle's strings cause warnings.
            opcodes = [
                (opcode.name, value)
                for opcode, value, _ in pickletools.genops(bytes(members["data.pkl"].read_zip_member_bytes()))
            ]
        global_names = [str(value) for name, value in opcodes if name == "GLOBAL"]
        dtypes = [_DTYPE_BY_PICKLE_GLOBAL[name] for name in global_names if name in _DTYPE_BY_PICKLE_GLOBAL]
        # Not in a list or a dict.
        is_single_tensor = opcodes.count(("BINPERSID", None)) == 1 and opcodes[1][0] == "GLOBAL"
        if len(dtypes) != 1 or not set(global_names) & set(_REBUILD_FUNCTIONS) or not is_single_tensor:
            raise ValueError("it does not contain one dense tensor of a known type")
        (offset, shape, strides), data = (
            _parse_pickled_offset_shape_strides(opcodes),
            storages[0].read_zip_member_bytes(),
        )
        flat = decode_array_from_bytes(data, dtypes[0], [len(data) // DTYPES[dtypes[0]].itemsize])[offset:]
        if compute_storage_span_in_elements(shape, strides) > flat.size or math.prod(shape) > max(
            flat.size, _MAX_EXPANDED_ELEMENTS
        ):
            raise ValueError(f"the shape {list(shape)} with the strides {strides} does not fit its storage")
        strided_bytes = np.lib.stride_tricks.as_strided(
            flat.view(f"V{flat.itemsize}"), shape, [stride * flat.itemsize for stride in strides], writeable=False
        )
        values = strided_bytes.view(flat.dtype)
        for flag, apply_flag in (("conj", np.conj), ("neg", np.negative)):  # PyTorch applies these lazily.
            if ("BINUNICODE", flag) in opcodes and values.dtype.kind in "fc":
                values = np.asarray(apply_flag(values))
        return values
