"""Export a run as CSV: one table per rank with a row per tensor, and optionally a file of each tensor's elements."""

import csv
import io
from typing import Any, BinaryIO

import numpy as np

from opscope.dtypes import DTYPES
from opscope.formats.arrays.array_writer import assign_unique_file_stems
from opscope.formats.exporter.export_directory import ExportDirectory
from opscope.formats.exporter.export_entry_selection import RankExport
from opscope.formats.exporter.export_options import ExportOptions
from opscope.formats.exporter.tensor_loader import ExportTensorLoader
from opscope.text.csv_escape import escape_csv_cell

_OPERATOR_COLUMNS = ("type", "name", "module", "phase", "file", "line")
_STATISTICS_COLUMNS = ("min", "max", "mean", "std", "mean_abs", "l2", "nan", "pos_inf", "neg_inf", "zeros", "negatives")
_COLUMNS = (
    "rank",
    "step",
    "op",
    *_OPERATOR_COLUMNS,
    "io",
    "slot",
    "tensor",
    "tensor_name",
    "dtype",
    "shape",
    *_STATISTICS_COLUMNS,
)
_REAL_DTYPES = {name for name, dtype in DTYPES.items() if dtype.component_count == 1}
_CHUNK_ELEMENTS = 1 << 16


def _write_tensor_elements_as_csv(file: BinaryIO, values: np.ndarray) -> None:
    """Write `values` with the last axis as the columns, using enough digits to round-trip every number."""
    dtype, row_length = DTYPES[values.dtype.name], values.shape[-1] if values.ndim else 1
    cell_format = b"%d" if not dtype.is_float else b"%.17g" if dtype.itemsize == 8 else b"%.9g"
    flat = values.reshape(-1)
    for start in range(0, flat.size, _CHUNK_ELEMENTS):
        chunk = flat[start : start + _CHUNK_ELEMENTS]
        cell_formats = np.where(
            np.arange(start + 1, start + 1 + chunk.size) % row_length, cell_format + b",", cell_format + b"\n"
        )
        with np.errstate(invalid="ignore"):  # Casting a signaling NaN raises this warning.
            numbers = (chunk.astype(np.float64) if dtype.is_float else chunk).tolist()
        file.write(b"".join(cell_formats.tolist()) % tuple(numbers))


def write_csv(
    rank_export: RankExport, loader: ExportTensorLoader, destination: ExportDirectory, export_options: ExportOptions
) -> None:
    has_elements = export_options.content != "statistics"
    binary_file = destination.create_file("", f"rank_{rank_export.rank}.csv")
    with io.TextIOWrapper(binary_file, "utf-8", "replace", newline="") as file:
        table_writer = csv.writer(file)
        table_writer.writerow([*_COLUMNS, "elements", "note"])
        for entry, slot, name in assign_unique_file_stems(rank_export):
            op, tensor, elements_path = entry.op or {"type": "parameter"}, slot.tensor, None
            values = loader.load_elements(entry, slot) if has_elements else None
            statistics = loader.load_statistics(entry, slot, values, report_missing=not has_elements) or {}
            if values is not None:
                elements_path = f"{rank_export.get_step_directory(entry.step)}/{name}.csv"
                with destination.create_file(
                    rank_export.get_step_directory(entry.step), f"{name}.csv"
                ) as elements_file:
                    _write_tensor_elements_as_csv(
                        elements_file, loader.convert_to_supported_dtype(values, _REAL_DTYPES)
                    )
            cells: list[Any] = [
                rank_export.rank,
                entry.step,
                op.get("id"),
                *map(op.get, _OPERATOR_COLUMNS),
                slot.side,
                slot.slot_index,
            ]
            cells += [tensor["id"], tensor["name"], tensor["dtype"], str(tensor["shape"])]
            cells += [*map(statistics.get, _STATISTICS_COLUMNS), elements_path, tensor["note"]]
            table_writer.writerow([escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in cells])
            loader.result.tensors += bool(statistics)
