"""Export a run as a MindSpore dump directory tree."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from opscope.formats.arrays.npy_file import save_npy
from opscope.formats.device_layout_conversion import to_device
from opscope.formats.exporter.export_directory import ExportDirectory
from opscope.formats.exporter.export_entry_selection import ExportEntry, ExportSlot, RankExport
from opscope.formats.exporter.export_options import HASH_CATEGORIES, ExportOptions
from opscope.formats.exporter.tensor_loader import NUMPY_NATIVE_DTYPES, ExportTensorLoader
from opscope.formats.mindspore import statistics_reader
from opscope.formats.mindspore.dump_names import (
    DEFAULT_FORMAT,
    DTYPE_NAMES,
    MAX_FILE_NAME_BYTES,
    TensorFileName,
    escape_for_file_name,
)
from opscope.formats.mindspore.dumped_tensor_listing import MAPPING_FILE
from opscope.formats.mindspore.statistics_writer import format_statistics_csv_header, format_statistics_csv_row
from opscope.formats.protobuf_class_builder import build_protobuf_message_classes
from opscope.store.op_and_tensor import INTERNAL_ARGUMENT_NAMES, get_input_names
from opscope.text.csv_escape import escape_csv_cell
from opscope.version import __version__

_ExportedModelProto = build_protobuf_message_classes(
    "proto2",
    Model="4 graph Graph",
    Graph="1 nodes Node*, 2 name string, 3 parameters Name*",
    Node="1 inputs Name*, 2 name string, 3 type string",
    Name="1 name string",
)["Model"]


def _decode_argument(value: Any) -> Any:
    if isinstance(value, dict) and len(value) == 1:
        return next(iter(value.values()))
    return tuple(map(_decode_argument, value)) if isinstance(value, list) else value


def _stringify_non_tensor_arguments(op: dict[str, Any]) -> dict[str, str] | None:
    """Return the non-tensor arguments of `op` as strings, or None if it has none."""
    arguments = json.loads(op["arguments"] or "{}")
    excluded_names = {name.partition("[")[0] for name in get_input_names(arguments).values()} | {
        "inputs",
        *INTERNAL_ARGUMENT_NAMES,
    }
    return {
        name: str(_decode_argument(value)) for name, value in arguments.items() if name not in excluded_names
    } or None


def _is_layout_applicable(layout: str, axis_count: int) -> bool:
    return axis_count >= 2 if layout == "FRACTAL_NZ" else axis_count == (5 if re.search(r"D[CH]|3D", layout) else 4)


class _IterationDirectory:
    """The output directory of one graph in one step."""

    def __init__(self, destination: ExportDirectory, directory: str) -> None:
        self._destination, self._directory = destination, directory
        self._mapping_lines: list[str] = []
        self.statistics_lines: list[str] = []
        self.argument_file_names: set[str] = set()

    def create_file(self, name: str) -> BinaryIO:
        """Create the file `name`. A name that is too long is replaced by a number and listed in mapping.csv."""
        if len(name.encode()) > MAX_FILE_NAME_BYTES:
            short_name = f"{len(self._mapping_lines) + 1}.{name.rpartition('.')[2]}"
            self._mapping_lines.append(f"{short_name},{name}\n")
            name = short_name
        return self._destination.create_file(self._directory, name)

    def write_tables(self, statistics_header: str) -> None:
        """Write mapping.csv and statistic.csv, if they have any rows."""
        if self._mapping_lines:
            self._destination.write_text_file(self._directory, MAPPING_FILE, "".join(self._mapping_lines))
        if self.statistics_lines:
            self._destination.write_text_file(
                self._directory, statistics_reader.STATISTICS_FILE, "".join([statistics_header, *self.statistics_lines])
            )


class _DumpTreeWriter:
    """Writes the `rank_N` directory of one rank."""

    def __init__(
        self, loader: ExportTensorLoader, destination: ExportDirectory, export_options: ExportOptions, rank: int
    ) -> None:
        self._loader, self._destination, self._export_options, self._rank_directory = (
            loader,
            destination,
            export_options,
            f"rank_{rank}",
        )
        self._categories = list(export_options.categories or ())
        self._timestamp_us = 0
        self._graph_ids: dict[str | None, int] = {None: 0}
        self._execution_orders: dict[int, dict[str, None]] = defaultdict(dict)
        self._iterations_by_graph: dict[int, list[int]] = defaultdict(list)
        self._weight_names: dict[str, None] = {}
        self._device_target = "CPU"

    def write_entries_by_iteration_and_graph(self, entries: Iterable[ExportEntry]) -> None:
        export_options = self._export_options
        for step, step_entries in itertools.groupby(entries, lambda entry: entry.step):
            iteration, directories = step + export_options.first_iteration, {}
            for entry in step_entries:
                graph_id = self._get_or_assign_graph_id(entry)
                if graph_id not in directories:
                    directories[graph_id] = _IterationDirectory(
                        self._destination, f"{self._rank_directory}/{export_options.net_name}/{graph_id}/{iteration}"
                    )
                    self._iterations_by_graph[graph_id].append(iteration)
                (self._execution_orders[graph_id] if entry.op else self._weight_names)[entry.alias.full_name] = None
                self._write_operator_tensors_and_arguments(entry, directories[graph_id])
            for directory in directories.values():
                directory.write_tables(format_statistics_csv_header(self._categories))
        self._write_metadata()

    def _get_or_assign_graph_id(self, entry: ExportEntry) -> int:
        """Return the id of the entry's graph. MindSpore graphs keep their ids; other subgraphs are numbered
        sequentially.
        """
        name = (entry.op and entry.op["graph"]) or None
        if name not in self._graph_ids:
            match = re.fullmatch(r"(?:kernel_graph_|graph[ _])?([0-9]{1,9})", str(name))
            self._graph_ids[name] = int(match[1]) if match else max(self._graph_ids.values()) + 1
        return self._graph_ids[name]

    def _write_operator_tensors_and_arguments(self, entry: ExportEntry, directory: _IterationDirectory) -> None:
        op, name = entry.op, escape_for_file_name(entry.alias.full_name)
        for slot in entry.slots:
            # Readers sort by timestamp, so each timestamp must be unique.
            self._timestamp_us = max(self._timestamp_us + 1, (op["start_ns"] or 0) // 1000 if op else 0)
            stream = (op and op["device_stream"]) or 0
            file_name = TensorFileName(
                entry.alias.type, name, 0, stream, self._timestamp_us, slot.side, slot.slot_index
            )
            self._export_tensor_file_and_statistics(entry, slot, file_name, directory)
            self._device_target = "GPU" if slot.tensor["device"].startswith("cuda") else self._device_target
        if (
            op
            and self._export_options.kernel_args
            and (arguments_file_name := f"{entry.alias.type}.{name}.json") not in directory.argument_file_names
        ):
            directory.argument_file_names.add(arguments_file_name)  # All iterations of a loop have the same arguments.
            with directory.create_file(arguments_file_name) as file:
                file.write(json.dumps(_stringify_non_tensor_arguments(op), indent=4, sort_keys=True).encode())

    def _export_tensor_file_and_statistics(
        self, entry: ExportEntry, slot: ExportSlot, file_name: TensorFileName, directory: _IterationDirectory
    ) -> None:
        content, loader = self._export_options.content, self._loader
        needs_elements = content != "statistics" or any(category in HASH_CATEGORIES for category in self._categories)
        values = loader.load_elements(entry, slot) if needs_elements else None
        row = (
            None
            if content == "tensors"
            else loader.load_statistics(entry, slot, values, report_missing=not needs_elements)
        )
        if row:
            directory.statistics_lines.append(
                format_statistics_csv_row(file_name._replace(name=entry.alias.full_name), row, values, self._categories)
            )
        # MindSpore writes no file for an empty tensor, and msprobe fails on one. The statistics row describes it fully.
        if values is not None and values.size and content != "statistics":
            self._write_npy_file(values, slot.tensor["dtype"], file_name, directory)
        elif not row:
            if values is not None:
                loader.record_slot_omitted_from_export(entry, slot, "MindSpore has no file for an empty tensor")
            return
        loader.result.tensors += 1

    def _write_npy_file(
        self, values: np.ndarray, dtype: str, file_name: TensorFileName, directory: _IterationDirectory
    ) -> None:
        export_options, layout = self._export_options, DEFAULT_FORMAT
        if export_options.sample is not None and values.size > export_options.sample:
            values = np.asarray(values.flat[: export_options.sample])
        if export_options.layout and _is_layout_applicable(export_options.layout, values.ndim):
            values, layout = to_device(values, export_options.layout), export_options.layout
        # As MindSpore does on a device: widen to a NumPy dtype, and keep the low-precision dtype only in the file name.
        values = self._loader.convert_to_supported_dtype(values, NUMPY_NATIVE_DTYPES)
        full_file_name = file_name._replace(
            format=layout, dtype=DTYPE_NAMES[dtype] if dtype in NUMPY_NATIVE_DTYPES else dtype
        )
        with directory.create_file(str(full_file_name)) as file:
            save_npy(file, values)

    def _write_metadata(self) -> None:
        write_text_file, root, export_options = (
            self._destination.write_text_file,
            self._rank_directory,
            self._export_options,
        )
        for graph_id, iterations in self._iterations_by_graph.items():
            order = ["NodeExecutionOrder-FullNameWithScope", *map(escape_csv_cell, self._execution_orders[graph_id])]
            for name, lines in (
                (f"execution_order_graph_{graph_id}", order),
                (f"global_execution_order_graph_{graph_id}", iterations),
            ):
                write_text_file(f"{root}/execution_order", f"ms_{name}.csv", "".join(f"{line}\n" for line in lines))
        if self._weight_names:  # Only the graph file preserves the dots in weight names.
            model = _ExportedModelProto()
            model.graph.name = "kernel_graph_0"
            for name in self._weight_names:
                model.graph.parameters.add(name=name)
                model.graph.nodes.add(name=f"load:{name}", type="Load").inputs.add(name=name)
            with self._destination.create_file(f"{root}/graphs", "ms_output_trace_code_graph_0.pb") as file:
                file.write(model.SerializeToString())
        metadata = {
            "device_target": self._device_target,
            "ms_version": "2.10.0",
            "exported_by": f"opscope {__version__}",
        }
        write_text_file(f"{root}/.dump_metadata", "config.json", json.dumps(metadata, separators=(",", ":")))
        write_text_file(
            f"{root}/.dump_metadata",
            "data_dump.json",
            json.dumps(export_options.config or self._build_dump_config(), indent=2),
        )

    def _build_dump_config(self) -> dict[str, Any]:
        """Return the dump config with which MindSpore would have written this tree."""
        export_options, filter_options = self._export_options, self._export_options.filter_options
        is_filtered = bool(
            filter_options.type
            or filter_options.name
            or filter_options.module
            or filter_options.ids
            or filter_options.phase
        )
        common_settings = {
            "dump_mode": int(is_filtered),
            "path": str(export_options.output_directory),
            "net_name": export_options.net_name,
            "iteration": "|".join(
                map(
                    str,
                    sorted(
                        {iteration for iterations in self._iterations_by_graph.values() for iteration in iterations}
                    ),
                )
            ),
            "saved_data": {"tensors": "tensor", "statistics": "statistic"}.get(str(export_options.content), "full"),
            "statistic_category": self._categories,
            "input_output": ("both", "inputs", "outputs").index(filter_options.io),
            "kernels": [name for order in self._execution_orders.values() for name in order if is_filtered],
            "support_device": list(range(8)),
        }
        e2e_settings = {
            "enable": True,
            "trans_flag": not export_options.layout,
            "save_kernel_args": export_options.kernel_args,
        }
        return {"common_dump_settings": common_settings, "e2e_dump_settings": e2e_settings}


def export_rank_as_mindspore_dump(
    rank_export: RankExport, loader: ExportTensorLoader, destination: ExportDirectory, export_options: ExportOptions
) -> None:
    _DumpTreeWriter(loader, destination, export_options, rank_export.rank).write_entries_by_iteration_and_graph(
        rank_export
    )
