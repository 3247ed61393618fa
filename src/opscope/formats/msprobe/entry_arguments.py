"""Extract the tensors and the other arguments from an entry of dump.json."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opscope.dtypes import DTYPES
from opscope.errors import DumpError
from opscope.formats.arrays.npy_file import load_npy
from opscope.formats.binary_io import validate_shape
from opscope.formats.mindspore.statistics_reader import infer_non_finite_counts
from opscope.formats.msprobe.pt_file import load_pt
from opscope.recording.dump_item_types import TensorSource, TensorStatistics

_MEASURE_BY_FIELD = {"Max": "max", "Min": "min", "Mean": "mean", "Norm": "l2"}
_DTYPE_BY_NORMALIZED_NAME = {name.replace("_", ""): name for name in DTYPES}
_MAX_NESTING_DEPTH = 50

MsprobeTensorEntry = dict[str, Any]


def find_tensor_entries(value: Any, depth: int = 0) -> Iterator[MsprobeTensorEntry]:
    """Yield the tensor entries in `value`, at any depth of nested lists and dictionaries."""
    if depth > _MAX_NESTING_DEPTH:
        raise ValueError(f"its arguments are nested over {_MAX_NESTING_DEPTH} deep")
    if isinstance(value, dict) and isinstance(value.get("dtype"), str) and "shape" in value:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from find_tensor_entries(item, depth + 1)


def _to_strict_json(value: Any) -> Any:
    """Unwrap msprobe's `{"type": ..., "value": ...}` objects in `value`, and convert non-finite floats to strings."""
    if isinstance(value, dict) and isinstance(value.get("type"), str) and "value" in value:
        return _to_strict_json(value["value"])
    if isinstance(value, dict):
        return {key: _to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_to_strict_json, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def extract_non_tensor_arguments(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `entry` that contain no tensor, as strict JSON."""
    positional, keywords = entry.get("input_args"), entry.get("input_kwargs")
    arguments = {f"arg{index}": item for index, item in enumerate(positional if isinstance(positional, list) else [])}
    arguments |= keywords if isinstance(keywords, dict) else {}
    return {name: _to_strict_json(item) for name, item in arguments.items() if not any(find_tensor_entries(item))}


def compute_tensor_statistics_fingerprint(tensor: MsprobeTensorEntry) -> str:
    """Return a string that is equal for tensors with the same dtype, shape and statistics."""
    return repr([tensor.get(key) for key in ("dtype", "shape", *_MEASURE_BY_FIELD)])


def _load_elements(file: Path, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    values = load_pt(file) if file.suffix == ".pt" else load_npy(file)
    if values.shape != shape:
        raise DumpError(f"{file} has the shape {list(values.shape)}, and dump.json says {list(shape)}")
    is_widened = values.dtype == np.float32 and dtype.startswith(("bfloat16", "float8"))
    with np.errstate(all="ignore"):
        return values.astype(DTYPES[dtype].numpy_dtype) if is_widened else values


def make_tensor_source(tensor: MsprobeTensorEntry, directory: Path) -> TensorSource:
    """Return the source of the elements or statistics of `tensor`. Raises ValueError.

    `directory` is the dump_tensor_data beside dump.json; the path recorded in dump.json is ignored.
    """
    sizes, name = tensor["shape"], tensor.get("data_name")
    if not isinstance(sizes, list) or not all(type(size) is int for size in sizes):
        raise ValueError(f"{str(sizes)[:80]} is not a shape")
    shape = validate_shape(sizes)
    dtype = _DTYPE_BY_NORMALIZED_NAME.get(tensor["dtype"].rpartition(".")[2].lower().replace("_", ""), "unknown")
    is_saved = isinstance(name, str) and name.endswith((".pt", ".npy"))
    if is_saved and any(character in str(name) for character in "/\\\0"):
        raise ValueError(f"the data_name {str(name)[:200]!r} is not the name of a file in {directory.name}")
    if is_saved and dtype in DTYPES and (file := directory / str(name)).is_file():
        return TensorSource(partial(_load_elements, file, dtype, shape))
    measures = {}
    # Complex statistics describe magnitudes.
    for field_name, measure in _MEASURE_BY_FIELD.items() if "complex" not in dtype else ():
        if tensor.get(field_name) is not None:
            measures[measure] = float(str(tensor[field_name]).replace("True", "1").replace("False", "0"))
    if "l2" in measures:  # For a scalar, msprobe gives the value itself.
        measures["l2"] = abs(measures["l2"])
    if not measures and 0 not in shape:
        return TensorSource(shape=shape)
    statistics, note = infer_non_finite_counts(measures, {}, math.prod(shape))
    return TensorSource(
        statistics=TensorStatistics(dtype, shape, statistics),
        note=note or ("its file is missing" if is_saved else None),
    )
