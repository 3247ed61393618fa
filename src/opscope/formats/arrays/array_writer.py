"""Export tensors as .npy or .safetensors files in `step_N/rank_N` directories."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from opscope.dtypes import DTYPES
from opscope.formats.arrays.array_reader import SAFETENSORS_DTYPES
from opscope.formats.arrays.npy_file import save_npy
from opscope.formats.binary_io import write_raw_array_bytes
from opscope.formats.exporter.export_directory import ExportDirectory
from opscope.formats.exporter.export_entry_selection import ExportEntry, ExportSlot, RankExport
from opscope.formats.exporter.export_options import ExportOptions
from opscope.formats.exporter.operator_aliases import sanitize_name
from opscope.formats.exporter.tensor_loader import NUMPY_NATIVE_DTYPES, ExportTensorLoader

_MAX_DESCRIPTION_BYTES = 180
_MAX_TENSORS_PER_FILE = 100_000
"""Keeps the header of a safetensors file below its limit of 100 MB."""
_SAFETENSORS_DTYPE_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}


def _build_tensor_file_stem(entry: ExportEntry, slot: ExportSlot) -> str:
    """Return the file name for `slot` without a suffix. It starts with the operator id, so names sort in execution
    order.
    """
    op = entry.op
    name_parts = (op["type"], op["module"], op["name"]) if op else (entry.alias.full_name,)
    description = (
        sanitize_name(".".join(part.strip("/") for part in name_parts if part)).replace("/", "_").replace(" ", "_")
    )
    description = description.encode()[-_MAX_DESCRIPTION_BYTES:].decode(errors="ignore")
    return (
        f"{op['id']:06}.{description}.{slot.side}.{slot.slot_index}"
        if op
        else f"{slot.tensor['role'] or 'weight'}.{description}"
    )


def assign_unique_file_stems(entries: Iterable[ExportEntry]) -> Iterator[tuple[ExportEntry, ExportSlot, str]]:
    """Yield each slot of `entries` with a file stem that is unique in its step, even on a case-insensitive file
    system.
    """
    for _, step_entries in itertools.groupby(entries, lambda entry: entry.step):
        used_names: set[str] = set()
        for entry in step_entries:
            for slot in entry.slots:
                name = _build_tensor_file_stem(entry, slot)
                while name.casefold() in used_names:
                    name += f"~{len(used_names)}"
                used_names.add(name.casefold())
                yield entry, slot, name


def export_rank_as_npy_files(
    rank_export: RankExport, loader: ExportTensorLoader, destination: ExportDirectory, export_options: ExportOptions
) -> None:
    for entry, slot, name in assign_unique_file_stems(rank_export):
        if (values := loader.load_elements(entry, slot)) is not None:
            with destination.create_file(rank_export.get_step_directory(entry.step), f"{name}.npy") as file:
                save_npy(file, loader.convert_to_supported_dtype(values, NUMPY_NATIVE_DTYPES))
            loader.result.tensors += 1


def _get_dtype_byte_alignment(slot: ExportSlot) -> int:
    dtype = DTYPES.get(slot.tensor["dtype"])
    return 1 if dtype is None else 8 if dtype.component_count == 2 else dtype.itemsize


def _estimate_header_entry_bytes(name: str, slot: ExportSlot) -> int:
    """Return an upper bound on the size of the tensor's entry in the safetensors header."""
    return len(json.dumps(name)) + len(str(slot.tensor["shape"])) + 104


def _write_safetensors_file(
    file: BinaryIO, tensors: list[tuple[ExportEntry, ExportSlot, str]], loader: ExportTensorLoader
) -> None:
    """Write `tensors` to `file`. The header precedes the data but depends on it, so it is reserved and padded with
    spaces.
    """
    header_capacity = (sum(_estimate_header_entry_bytes(name, slot) for _, slot, name in tensors) // 8 + 1) * 8
    header, end = {}, 0
    file.seek(8 + header_capacity)
    # The format allows no padding, so tensors are written in descending order of alignment.
    for entry, slot, name in sorted(tensors, key=lambda item: -_get_dtype_byte_alignment(item[1])):
        if (values := loader.load_elements(entry, slot)) is not None:
            values = loader.convert_to_supported_dtype(values, _SAFETENSORS_DTYPE_CODES)
            start, end = end, end + write_raw_array_bytes(file, values)
            header[name] = {
                "dtype": _SAFETENSORS_DTYPE_CODES[values.dtype.name],
                "shape": values.shape,
                "data_offsets": (start, end),
            }
    file.seek(0)
    file.write(
        header_capacity.to_bytes(8, "little")
        + json.dumps(header, separators=(",", ":")).encode().ljust(header_capacity)
    )
    loader.result.tensors += len(header)


def export_rank_as_safetensors(
    rank_export: RankExport, loader: ExportTensorLoader, destination: ExportDirectory, export_options: ExportOptions
) -> None:
    for step, step_entries in itertools.groupby(assign_unique_file_stems(rank_export), lambda item: item[0].step):
        for file_index, tensors in enumerate(itertools.batched(step_entries, _MAX_TENSORS_PER_FILE)):
            with destination.create_file(
                rank_export.get_step_directory(step), f"tensors-{file_index}.safetensors"
            ) as file:
                _write_safetensors_file(file, list(tensors), loader)
