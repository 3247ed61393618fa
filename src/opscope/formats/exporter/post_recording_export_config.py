"""Merge opscope's options with another tool's dump settings, and plan the export that follows a recording.

This module does not import NumPy until the export is written, so a script can still set the environment variables that
NumPy reads.
"""

import itertools
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opscope.errors import OpscopeError, UsageError
from opscope.formats.exporter import export_directory
from opscope.formats.exporter.export_options import (
    FORMATS_WITH_STATISTICS,
    HASH_CATEGORIES,
    ExportOptions,
    TranslatedDumpSettings,
)
from opscope.formats.exporter.operator_aliases import AliasFilter, LiveAliasFilter
from opscope.formats.mindspore import dump_config_translation as mindspore
from opscope.formats.openvino import dump_environment_variables as openvino
from opscope.recording.options import RecordingOptions, load_config, merge_option_sources, read_json_or_toml_config
from opscope.store.distributed_job_detection import detect_distributed_job_and_rank
from opscope.text.warnings_and_progress import print_warning

if TYPE_CHECKING:
    from opscope.formats.exporter.export_result import ExportResult
    from opscope.recording.recorder import Recorder

_OPERATOR_FILTERS = ("type", "name", "module", "ids")


@dataclass
class ExportPlan:
    """The export to run when a recording ends."""

    export_options: ExportOptions
    filters: Sequence[AliasFilter] = ()
    notes: Sequence[str] = ()
    _live_filter: LiveAliasFilter | None = None

    def print_notes_and_check_export_directory(self) -> None:
        """Print the notes and check the output directory, so that a conflict is reported before the job runs."""
        for note in self.notes:
            print_warning(note)
        try:
            export_directory.check_export_directory(self.export_options, [detect_distributed_job_and_rank()[1]])
        except UsageError as error:
            raise UsageError(
                f"{error}\n--export-to selects another directory, and --export none exports nothing."
            ) from error

    def install_alias_filters_on_recorder(self, recorder: "Recorder") -> None:
        """Restrict `recorder` to the operators that match `filters`."""
        if self.filters:
            self._live_filter = LiveAliasFilter(self.filters, recorder.writer.metadata, lambda: recorder.step)
            recorder.selection.set_additional_operator_filter(self._live_filter)

    def export_recorded_ranks_or_warn(
        self, run_directory: Path, stream_directories: list[Path]
    ) -> "ExportResult | None":
        """Export the ranks of this process's `stream_directories`. On failure, warn and return None so the job does not
        fail.
        """
        from opscope.formats.exporter.api import export_run_in_selected_format
        from opscope.store.run_reader import Run

        try:
            ranks = (run := Run(run_directory)).get_stream_ranks(stream_directories)
            result = export_run_in_selected_format(
                run, replace(self.export_options, ranks=ranks), self._live_filter, ranks_to_clear=ranks
            )
        except OpscopeError as error:
            print_warning(
                f"the export into {self.export_options.output_directory} failed: {error} The run is in "
                f"{shlex.quote(str(run_directory))}."
            )
            return None
        for line in result.lines():
            print_warning(line)
        return result


def _load_options_and_dump_config(
    arguments: Mapping[str, Any], config: Any
) -> tuple[dict[str, Any], tuple[dict[str, Any], str] | None]:
    """Return the explicitly set options, and the content and path of `config` if it is a MindSpore dump config."""
    content, path = load_config(config)
    if mindspore.is_mindspore_dump_config(content):
        return merge_option_sources(arguments, {}, ""), (content, path)
    return merge_option_sources(arguments, content, path), None


def resolve_options_without_export(
    arguments: Mapping[str, Any], config: str | os.PathLike[str] | None = None
) -> RecordingOptions:
    """Return the options for an internal recording, which exports nothing and ignores other tools' dump settings."""
    return replace(RecordingOptions(**_load_options_and_dump_config(arguments, config)[0]), export=None, export_to=None)


def _read_environment_dump_settings() -> TranslatedDumpSettings | None:
    try:
        if path := os.environ.get(mindspore.DUMP_CONFIG_VARIABLE):
            content = read_json_or_toml_config(Path(path).expanduser(), "MindSpore dump config", is_json=True)
            return mindspore.translate_dump_config_to_options(
                content, f"{mindspore.DUMP_CONFIG_VARIABLE}={path}", os.environ
            )
        return openvino.translate_openvino_env_to_options(os.environ)
    except UsageError as error:
        raise UsageError(f"{error}\nTo record without the dump settings in the environment: --export none") from error


def _to_absolute_path(path: str) -> Path:
    """Resolve `path` immediately, because the program may change its working directory."""
    return Path(path).expanduser().resolve()


def _choose_default_run_directory(export_directory: Path, overwrite: bool) -> str:
    """Return a run directory in the working directory, named after `export_directory`.

    Inside the export it would keep readers from recognizing the dump. All ranks must choose the same name without
    communicating.
    """
    names = (f"{export_directory.name or 'dump'}.run{index if index > 1 else ''}" for index in itertools.count(1))
    reuses_existing_name = overwrite or os.environ.get("WORLD_SIZE", "1") != "1"
    return next(name for name in names if reuses_existing_name or not os.path.lexists(name))


def _drop_overridden_dump_settings(
    dump_settings: TranslatedDumpSettings, explicit_options: dict[str, Any]
) -> list[str]:
    """Remove the `dump_settings` that `explicit_options` override, and return a note for each override."""
    overriding_names = [
        name
        for name in dump_settings.recording_options
        if name in explicit_options and explicit_options[name] != dump_settings.recording_options[name]
    ]
    if (
        "io" in explicit_options
        and dump_settings.export_options.pop("io", explicit_options["io"]) != explicit_options["io"]
    ):
        overriding_names.append("io")
    if dump_settings.filters and (filter_names := [name for name in _OPERATOR_FILTERS if name in explicit_options]):
        overriding_names, dump_settings.filters = overriding_names + filter_names, []
    if "steps" in explicit_options or "every" in explicit_options or "last" in explicit_options:
        dump_settings.export_options.pop("only_last", None)
    return [f"The option {name} overrides the setting in {dump_settings.source}." for name in overriding_names]


def _load_dump_settings(
    explicit_options: dict[str, Any], dump_config_translation: tuple[dict[str, Any], str] | None
) -> TranslatedDumpSettings:
    """Return the MindSpore or OpenVINO dump settings that apply, or empty settings if there are none."""
    if explicit_options.get("export") == "none":
        return TranslatedDumpSettings("", {}, {})
    dump_settings = (
        mindspore.translate_dump_config_to_options(*dump_config_translation, os.environ)
        if dump_config_translation
        else _read_environment_dump_settings()
    )
    if dump_settings is None:
        for note in openvino.describe_ineffective_dump_env_variables(os.environ):
            print_warning(note)
        return TranslatedDumpSettings("", {}, {})
    dump_settings.notes += _drop_overridden_dump_settings(dump_settings, explicit_options)
    if "config" in dump_settings.export_options and (
        ignored_variables := openvino.get_blob_dump_environment_variables(os.environ)
    ):
        dump_settings.notes.append(
            f"Ignored, because a MindSpore dump config takes precedence: {', '.join(ignored_variables)}."
        )
    return dump_settings


def _align_tensor_storage_with_export(
    merged_options: dict[str, Any], explicit_options: dict[str, Any], export_options: dict[str, Any]
) -> None:
    """Update both option sets so that the recording stores what the export needs, and the export requests no more."""
    format = merged_options["export"]
    if format not in FORMATS_WITH_STATISTICS:
        export_options["content"] = "tensors"
        if not (explicit_options.get("tensors", True) or merged_options.get("watch")):
            raise UsageError(f"an export as {format} needs tensors. Enable them, or pass --export none.")
        merged_options["tensors"] = explicit_options.get("tensors", not export_options.get("only_raised"))
    elif explicit_options.get("tensors") is False and not export_options.get("only_raised"):
        export_options["content"] = "statistics"
        export_options["categories"] = [
            category for category in export_options.get("categories", ()) if category not in HASH_CATEGORIES
        ]
    else:
        merged_options.setdefault("tensors", format != "csv")


def resolve_options_and_export_plan(
    arguments: Mapping[str, Any], config: str | os.PathLike[str] | None
) -> tuple[RecordingOptions, ExportPlan | None]:
    """Return the recording options, and the export plan if there is one.

    opscope's options take precedence over a MindSpore dump config and OpenVINO's environment variables.
    """
    explicit_options, dump_config_translation = _load_options_and_dump_config(arguments, config)
    if config and dump_config_translation and explicit_options.get("export") == "none":
        raise UsageError(f"{config} requests a dump, but export is none: remove one of them")
    dump_settings = _load_dump_settings(explicit_options, dump_config_translation)
    merged_options, export_options = (
        dump_settings.recording_options | explicit_options,
        dict(dump_settings.export_options),
    )
    if merged_options.get("export", "none") == "none":
        if "export_to" in explicit_options and "export" not in explicit_options:
            raise UsageError("export_to needs a format: also set export")
        return RecordingOptions(**merged_options), None
    _align_tensor_storage_with_export(merged_options, explicit_options, export_options)
    if "export_to" not in merged_options and "out" not in merged_options:
        raise UsageError(
            mindspore.MISSING_PATH_MESSAGE
            if dump_settings.source
            else "missing output directory: pass -o RUN, or --export-to DIR"
        )
    default_export_directory = f"{_to_absolute_path(merged_options.get('out', ''))}-{merged_options['export']}"
    export_directory = _to_absolute_path(merged_options.setdefault("export_to", default_export_directory))
    is_run_directory_default = "out" not in merged_options
    merged_options.setdefault(
        "out", _choose_default_run_directory(export_directory, merged_options.get("overwrite", False))
    )
    if dump_settings.source:
        filter_note = " Its filters also apply to the run." * bool(
            dump_settings.filters or "steps" in dump_settings.recording_options
        )
        dump_settings.notes.insert(
            0,
            f"following {dump_settings.source}: files go to {export_directory}, the run to "
            f"{merged_options['out']}.{filter_note}",
        )
    elif is_run_directory_default:
        dump_settings.notes.append(f"the run goes to {merged_options['out']}")
    options = RecordingOptions(**merged_options)
    filter_options = RecordingOptions(io=export_options.pop("io", options.io))
    planned_options = ExportOptions(
        merged_options["export"], export_directory, filter_options, overwrite=options.overwrite, **export_options
    )
    return options, ExportPlan(planned_options, dump_settings.filters, dump_settings.notes)
