"""The public `export` function, which writes a run or a dump in another tool's format."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opscope.errors import RunError, UsageError
from opscope.formats.arrays import array_writer, tensor_table_csv_writer
from opscope.formats.device_layout_conversion import to_device
from opscope.formats.exporter import export_directory
from opscope.formats.exporter.export_entry_selection import RankExport
from opscope.formats.exporter.export_options import (
    CONTENT_CHOICES,
    FORMATS_WITH_STATISTICS,
    HASH_CATEGORIES,
    ExportOptions,
    parse_net_name,
    parse_statistic_categories,
)
from opscope.formats.exporter.export_result import ExportResult
from opscope.formats.exporter.operator_aliases import LiveAliasFilter
from opscope.formats.exporter.tensor_loader import ExportTensorLoader
from opscope.formats.importer.api import open_run
from opscope.formats.mindspore import dump_tree_writer
from opscope.formats.mindspore.dump_names import STATISTIC_CATEGORIES
from opscope.formats.openvino import blob_dump_writer
from opscope.recording.operator_selection import OperatorSelection
from opscope.recording.options import EXPORT_FORMATS, RecordingOptions, make_choice_parser, parse_options
from opscope.store.local_and_remote_paths import reject_url_output_path
from opscope.store.run_reader import Run
from opscope.text.plurals_and_suggestions import format_suggestions
from opscope.text.warnings_and_progress import show_progress_bar

_WRITERS_BY_FORMAT = {
    "mindspore": dump_tree_writer.export_rank_as_mindspore_dump,
    "ieb": blob_dump_writer.export_rank_as_openvino_blobs,
    "ieb-text": blob_dump_writer.export_rank_as_openvino_blobs,
    "npy": array_writer.export_rank_as_npy_files,
    "safetensors": array_writer.export_rank_as_safetensors,
    "csv": tensor_table_csv_writer.write_csv,
}
_FILTER_NAMES = ("steps", "type", "name", "module", "ids", "phase", "io")


def _parse_option_or_raise_usage_error(option: str, value: Any, parse: Callable[[Any], Any]) -> Any:
    """Return `parse(value)`, or None if `value` is None. Raises a UsageError that names `option`."""
    try:
        return None if value is None else parse(value)
    except (ValueError, RunError) as error:
        raise UsageError(f"{option} cannot be {value!r}: {error}") from error


def _validate_device_layout_name(name: str) -> str:
    to_device(np.zeros((1, 1)), name)
    return name


def _parse_statistics_option(value: str | Iterable[str]) -> list[str]:
    return parse_statistic_categories(re.split("[,;]", value if isinstance(value, str) else ",".join(value)))


def export(
    run: str | os.PathLike[str] | Run,
    out: str | os.PathLike[str],
    *,
    format: str,
    rank: Any = None,
    content: str | None = None,
    statistics: str | Iterable[str] | None = None,
    layout: str | None = None,
    net_name: str | None = None,
    overwrite: bool = False,
    **filters: Any,
) -> ExportResult:
    """Write `run` into the directory `out`. `filters` are as in `record`: steps, type, name, module, ids, phase, io."""
    if unknown_names := [name for name in filters if name not in _FILTER_NAMES]:
        raise UsageError(
            f"{unknown_names[0]!r} is not an option of export.{format_suggestions(unknown_names[0], _FILTER_NAMES)}"
        )
    format = _parse_option_or_raise_usage_error("format", str(format), make_choice_parser(EXPORT_FORMATS))
    mindspore_options = {"statistics": statistics, "layout": layout, "net_name": net_name}
    if format != "mindspore" and (
        specified_names := [name for name, value in mindspore_options.items() if value is not None]
    ):
        raise UsageError(f"{specified_names[0]} is for the format mindspore, and not {format}")
    export_options = ExportOptions(
        format,
        Path(out).expanduser(),
        RecordingOptions(**parse_options(filters)),
        parse_options({"ids": rank}, lambda _: "rank").get("ids"),
        _parse_option_or_raise_usage_error("content", content, make_choice_parser(CONTENT_CHOICES)),
        overwrite,
        _parse_option_or_raise_usage_error("net_name", net_name, parse_net_name) or "Net",
        _parse_option_or_raise_usage_error("statistics", statistics, _parse_statistics_option),
        layout=_parse_option_or_raise_usage_error("layout", layout, _validate_device_layout_name),
    )
    reject_url_output_path(out)
    opened_run = open_run(run)
    if "dump" in opened_run.metadata and export_options.output_directory.resolve().is_relative_to(
        Path(str(opened_run.path)).resolve()
    ):
        raise UsageError(f"{out} is inside {opened_run.path}. Choose a directory outside it.")
    return export_run_in_selected_format(opened_run, export_options)


def _resolve_export_content_options(run: Run, export_options: ExportOptions) -> ExportOptions:
    """Return `export_options` with `content` and `categories` filled in from the format and from what `run`
    contains.
    """
    has_elements = run.has_tensors or export_options.only_raised or any(hit.saved for hit in run.hits)
    supports_statistics = export_options.format in FORMATS_WITH_STATISTICS
    if export_options.content == "statistics" and not supports_statistics:
        raise UsageError(f"{export_options.format} cannot store statistics: export them as csv or mindspore")
    defaults_to_statistics = export_options.format == "csv" or (
        supports_statistics and not has_elements and not export_options.layout
    )
    content = export_options.content or ("statistics" if defaults_to_statistics else "both")
    if not has_elements and (
        content != "statistics" or any(category in HASH_CATEGORIES for category in export_options.categories or ())
    ):
        raise RunError(
            f"{run.path} contains only statistics, and this export needs the tensors. Record with --tensors, "
            "or export the statistics: --format csv, or --format mindspore."
        )
    if export_options.layout and content == "statistics":
        raise UsageError("layout is for tensors, and the content is statistics")
    default_categories = [
        category
        for category in STATISTIC_CATEGORIES
        if category not in HASH_CATEGORIES or (run.has_tensors and content != "statistics")
    ]
    return replace(export_options, content=content, categories=export_options.categories or default_categories)


def export_run_in_selected_format(
    run: Run,
    export_options: ExportOptions,
    live_filter: LiveAliasFilter | None = None,
    ranks_to_clear: Sequence[int] = (),
) -> ExportResult:
    """Export `run` and return the result.

    With `export_options.overwrite`, remove the earlier export of `ranks_to_clear`, or of all ranks if it is empty.
    """
    export_options, selection = (
        _resolve_export_content_options(run, export_options),
        OperatorSelection(export_options.filter_options),
    )
    ranks = [rank for rank in run.ranks if export_options.ranks is None or rank in export_options.ranks]
    if run.ranks and not ranks:
        raise UsageError(f"{run.path} has no rank {export_options.ranks}: its ranks are {run.ranks}")
    rank_exports = [RankExport(run, rank, export_options, selection, live_filter) for rank in ranks]
    result = ExportResult(
        export_options.output_directory,
        export_options.format,
        sum(rank_export.operator_count for rank_export in rank_exports),
    )
    last_step, last_id = (
        max((getattr(rank_export, name) for rank_export in rank_exports), default=-1)
        for name in ("last_step", "last_id")
    )
    filter_notes = selection.describe_unmatched_filters(
        last_step + 1, last_id + 1, result.operators or sum(map(len, rank_exports))
    )
    result.notes = [note.text for note in filter_notes]
    if not any(map(len, rank_exports)):
        raise RunError(" ".join([f"nothing of {run.path} is selected.", *result.notes]))
    try:
        cleared_ranks = ranks_to_clear or sorted(
            {*ranks, *export_directory.list_exported_ranks(export_options.output_directory)}
        )
        export_directory.check_export_directory(export_options, cleared_ranks)
        for rank in cleared_ranks:
            export_directory.remove_rank_export(export_options.output_directory, rank)
        with show_progress_bar(f"Writing {export_options.format}", sum(map(len, rank_exports))) as report_progress:
            progress_counter = itertools.count(1)
            for rank_export in filter(len, rank_exports):
                rank_export.report_progress = lambda: report_progress(next(progress_counter))
                with closing(
                    export_directory.ExportDirectory(export_options.output_directory, rank_export.rank)
                ) as rank_directory:
                    _WRITERS_BY_FORMAT[export_options.format](
                        rank_export, ExportTensorLoader(run, rank_export.rank, result), rank_directory, export_options
                    )
                result.files += rank_directory.file_count
    except OSError as error:
        raise UsageError(f"cannot export into {export_options.output_directory}: {error.strerror or error}.") from error
    return result
