"""List the tensors in one directory of a MindSpore dump, and group them by kernel launch."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opscope.dtypes import DTYPES
from opscope.errors import DumpError
from opscope.formats.arrays.npy_file import load_npy
from opscope.formats.device_layout_conversion import ROW_MAJOR_LAYOUTS, LayoutError, to_logical
from opscope.formats.mindspore import statistics_reader
from opscope.formats.mindspore.csv_reader import read_csv_rows
from opscope.formats.mindspore.dump_names import TensorFileName, escape_for_file_name, parse_tensor_file_name
from opscope.formats.mindspore.graph_file_parser import OptionalShape
from opscope.recording.dump_item_types import TensorSource, TensorStatistics

MAPPING_FILE = "mapping.csv"
_MAX_SLOTS = 10_000
_MAX_JSON_BYTES = 16 << 20


class DumpedTensor(NamedTuple):
    """One tensor: a file, a row of statistics, or both."""

    name: TensorFileName
    file: str | None
    statistics: TensorStatistics | None = None
    note: str | None = None

    def to_tensor_source(self, shape: OptionalShape, keep_device_layout: bool) -> TensorSource:
        """`shape` is the shape in the graph. The file may have the shape from before a reshape, or the device shape."""
        if self.file is None:
            return TensorSource(statistics=self.statistics, note=self.note)
        layout, note = self.name.format, None
        shape = self.statistics.shape if shape is None and self.statistics else shape
        if layout not in ROW_MAJOR_LAYOUTS and (
            keep_device_layout or shape is None or not _can_convert_to_logical_layout(self.file, layout, shape)
        ):
            layout, shape, note = "ND", None, f"in the device layout {layout}"
        elif str(self.name.dtype).lower() in ("int4", "uint1"):
            note = f"{str(self.name.dtype).lower()}, unpacked"
        return TensorSource(
            partial(_load_elements, self.file, layout, shape, str(self.name.dtype).lower() == "bfloat16"), note=note
        )


def _can_convert_to_logical_layout(file: str, layout: str, shape: tuple[int, ...]) -> bool:
    try:
        to_logical(load_npy(file), layout, shape)
    except LayoutError:
        return False
    except DumpError:
        pass  # The error is reported when the tensor is loaded.
    return True


def _load_elements(file: str, layout: str, shape: OptionalShape, is_bfloat16: bool) -> np.ndarray:
    values = load_npy(file)
    if is_bfloat16 and values.dtype == np.float32:  # Devices dump bfloat16 as float32.
        values = values.astype(DTYPES["bfloat16"].numpy_dtype)
    if shape is None:
        return values
    if layout not in ROW_MAJOR_LAYOUTS:
        return to_logical(values, layout, shape)
    return values.reshape(shape) if values.size == math.prod(shape) else values


@dataclass(eq=False, slots=True)
class DumpedKernelLaunch:
    """The tensors of one execution of one operator, or of one parameter."""

    type: str
    name: str
    timestamp_us: int
    inputs: dict[int, DumpedTensor] = field(default_factory=dict)
    outputs: dict[int, DumpedTensor] = field(default_factory=dict)

    @property
    def first_tensor_file_name(self) -> TensorFileName:
        return next(iter((self.inputs or self.outputs).values())).name


def read_shortened_file_name_mapping(directory: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the original name of each shortened file name, from mapping.csv. An original name may have unquoted
    commas.
    """
    mapping_files = [directory / name for name in names if name.lower() == MAPPING_FILE]
    return {
        row[0]: ",".join(filter(None, row[1:])) for mapping_file in mapping_files for row in read_csv_rows(mapping_file)
    }


def list_dumped_tensors(directory: Path, names: list[str]) -> list[DumpedTensor]:
    """Return the tensors in the files `names` of `directory`, merging each file with its row of statistic.csv."""
    original_names, path_prefix = read_shortened_file_name_mapping(directory, names), f"{directory}{os.sep}"
    tensors = [
        DumpedTensor(parsed_name, path_prefix + name)
        for name in names
        if (parsed_name := parse_tensor_file_name(original_names.get(name, name)))
    ]
    if unmapped_names := [name for name in names if re.fullmatch(r"\d+\.npy", name) and name not in original_names]:
        raise DumpError(
            f"{directory / unmapped_names[0]} is a shortened file name, but {MAPPING_FILE} has no entry for it"
        )
    indices = {
        (escape_for_file_name(tensor.name.name), tensor.name.side, tensor.name.slot): index
        for index, tensor in enumerate(tensors)
    }
    for statistics_file in (name for name in names if name.lower() == statistics_reader.STATISTICS_FILE):
        for name, tensor_statistics, note in statistics_reader.read_statistics_csv(directory / statistics_file):
            index = indices.get((escape_for_file_name(name.name), name.side, name.slot))
            if index is None:
                tensors.append(DumpedTensor(name, None, tensor_statistics, note))
            else:  # The table has the unescaped name and the logical shape.
                full_name = tensors[index].name._replace(name=name.name)
                tensors[index] = tensors[index]._replace(name=full_name, statistics=tensor_statistics)
    return tensors


def group_tensors_by_kernel_launch(tensors: list[DumpedTensor]) -> Iterator[DumpedKernelLaunch]:
    """Group `tensors` by kernel launch. Each file has its own timestamp, so a repeated slot starts a new launch."""
    latest_launches: dict[tuple[str, str], DumpedKernelLaunch] = {}
    for tensor in sorted(tensors, key=lambda tensor: (tensor.name.timestamp_us, tensor.name.side, tensor.name.slot)):
        name = tensor.name
        if name.slot >= _MAX_SLOTS:
            raise DumpError(f"{name.name} has the slot index {name.slot}. The limit is {_MAX_SLOTS:,}.")
        launch = latest_launches.get(key := (name.type, escape_for_file_name(name.name)))
        if launch is None or name.slot in (launch.inputs if name.side == "input" else launch.outputs):
            launch = latest_launches[key] = DumpedKernelLaunch(name.type, name.name, name.timestamp_us)
            yield launch
        (launch.inputs if name.side == "input" else launch.outputs)[name.slot] = tensor


def read_json_object(file: Path) -> dict[str, Any]:
    """Read a small JSON file of operator arguments or dump metadata. Return {} if it is not an object, such as
    `null`.
    """
    try:
        if file.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError("it is larger than 16 MiB")
        content = json.loads(file.read_bytes(), parse_constant=str)
    except (OSError, ValueError, RecursionError) as error:
        raise DumpError(f"cannot read {file}: {error}") from error
    return content if isinstance(content, dict) else {}
