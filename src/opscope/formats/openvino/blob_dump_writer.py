"""Export a run as an OpenVINO blob dump, binary or text, with the precision numbering of current releases."""

import numpy as np

from opscope.dtypes import DTYPES
from opscope.formats.exporter.export_directory import ExportDirectory
from opscope.formats.exporter.export_entry_selection import RankExport
from opscope.formats.exporter.export_options import ExportOptions
from opscope.formats.exporter.operator_aliases import sanitize_name
from opscope.formats.exporter.tensor_loader import ExportTensorLoader
from opscope.formats.openvino import ieb_file
from opscope.formats.openvino.ieb_file_names import IebFileName, format_ieb_file_name


def _convert_dtype_and_axes_for_ieb(values: np.ndarray, loader: ExportTensorLoader) -> np.ndarray:
    """Convert `values` to a dtype that .ieb supports, and merge its leading axes if it has too many."""
    values = loader.convert_to_supported_dtype(values, ieb_file.PRECISION_BY_DTYPE)
    if values.ndim > ieb_file.MAX_IEB_AXES:
        loader.result.convert(f"{values.ndim} axes to {ieb_file.MAX_IEB_AXES}, by merging the first ones")
        merged_axis_count = values.ndim - ieb_file.MAX_IEB_AXES + 1
        return values.reshape(int(np.prod(values.shape[:merged_axis_count])), *values.shape[merged_axis_count:])
    return values


def export_rank_as_openvino_blobs(
    rank_export: RankExport, loader: ExportTensorLoader, destination: ExportDirectory, export_options: ExportOptions
) -> None:
    """Write one rank as .ieb files. Their names encode no step or rank, so multiple steps or ranks get
    subdirectories.
    """
    is_flat = export_options.only_last or (rank_export.selected_steps == {0} and rank_export.is_single_rank)
    used_names: set[tuple[str, str]] = set()
    for entry in rank_export:
        directory = (
            rank_export.get_step_directory(entry.step)
            if not is_flat
            else f"rank_{rank_export.rank}" * bool(rank_export.rank)
        )
        alias, iteration = entry.alias, entry.op and entry.op["iteration"]
        for slot in entry.slots:
            if (values := loader.load_elements(entry, slot)) is None:
                continue
            if max(values.shape, default=0) >> 32:
                loader.record_slot_omitted_from_export(
                    entry, slot, "an axis of an .ieb file must have fewer than 2**32 elements"
                )
                continue
            node_name, side = sanitize_name(alias.node_name.replace(":", "-")), slot.side.removesuffix("put")
            name = IebFileName(alias.order, alias.node_type, node_name, side, slot.slot_index, iteration)  # type: ignore[arg-type]
            while (key := (directory, format_ieb_file_name(name).casefold())) in used_names:
                name = name._replace(node=f"{name.node}~{entry.op and entry.op['id']}")
            used_names.add(key)
            values = _convert_dtype_and_axes_for_ieb(values, loader)
            with destination.create_file(directory, format_ieb_file_name(name)) as file:
                if export_options.format == "ieb":
                    ieb_file.write_binary_ieb(file, values)
                else:
                    round_trip_digits = 17 if DTYPES[values.dtype.name].itemsize == 8 else 9
                    ieb_file.write_text_ieb(file, values, digits=export_options.digits or round_trip_digits)
            loader.result.tensors += 1
