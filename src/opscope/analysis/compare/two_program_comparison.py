"""Record two scripts, or two modules or functions, with what a comparison needs, and compare the runs."""

import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opscope.analysis.compare.output_directory import require_empty_directory
from opscope.analysis.suggested_commands import format_command, format_path_argument
from opscope.errors import RunError, UsageError, require_packages
from opscope.formats.importer.api import open_run
from opscope.recording.options import RecordingOptions, load_config, merge_option_sources
from opscope.session.script_launcher import record_script
from opscope.store.local_and_remote_paths import reject_url_output_path
from opscope.store.run_reader import Run

if TYPE_CHECKING:
    from opscope.analysis.compare.result import CompareResult

_SIDES = ("reference", "suspect")
_SUGGESTED_DIRECTORY = "case"
_INHERITED_OPTION_NAMES = ("weights", "max_size", "max_tensor")
_SIZE_LIMIT_FRACTION_OF_FREE_SPACE = 0.25
"""A recording reserves half of the free space, so that with this limit both runs have the same room."""


def build_recording_options(output_directory: Path, explicit_options: Mapping[str, Any]) -> RecordingOptions:
    """Return the options of both recordings. Of the variables and the config file, only the size options apply."""
    inherited_options = merge_option_sources({}, *load_config(None))
    options = {name: inherited_options[name] for name in _INHERITED_OPTION_NAMES if name in inherited_options}
    directory = output_directory.absolute()
    free_bytes = shutil.disk_usage(next(path for path in (directory, *directory.parents) if path.exists())).free
    default_options: dict[str, Any] = {
        "tensors": True,
        "max_size": int(free_bytes * _SIZE_LIMIT_FRACTION_OF_FREE_SPACE),
    }
    return RecordingOptions(**default_options | options | dict(explicit_options))


@dataclass(frozen=True)
class ProgramComparison:
    output_directory: Path
    keeps_runs: bool
    explicit_options: Mapping[str, Any]
    """The parsed recording options that the caller passed."""
    compare_runs: Callable[[Run, Run], "CompareResult"]

    def _prepare_recording(self) -> RecordingOptions:
        reject_url_output_path(str(self.output_directory))
        require_empty_directory(self.output_directory)
        return build_recording_options(self.output_directory, self.explicit_options)

    def compare_scripts(self, programs: Sequence[list[str] | Run], seed: int) -> "CompareResult":
        """Each of `programs` is a script with its arguments, or an existing run."""
        options, runs = self._prepare_recording(), []
        for side, program in zip(_SIDES, programs, strict=True):
            directory = self.output_directory / side
            if not isinstance(program, Run):
                record_script(program, replace(options, out=str(directory.absolute())), seed, side)
            runs.append(program if isinstance(program, Run) else open_run(directory))
        result = self._compare_recorded_runs(*runs)
        if self.keeps_runs:
            return result
        run_arguments = [format_path_argument(run.path) for run in runs]
        arguments = [
            run_argument if isinstance(program, Run) else shlex.join(program)
            for program, run_argument in zip(programs, run_arguments, strict=True)
        ]
        arguments += [f"--seed={seed}"] * bool(seed) + ["--no-weights"] * (not options.weights)
        arguments += [f"--max-size={options.max_size}"] * ("max_size" in self.explicit_options)
        arguments += [f"--steps={options.steps}"] * bool(options.steps)
        record_command = format_command("compare", *arguments, "-o", _SUGGESTED_DIRECTORY)

        def rewrite_text(text: str) -> str:
            text = text.replace(
                format_command("compare", *run_arguments),
                format_command("compare", *arguments),
            )
            return self._rewrite_paths(text, f" (after {record_command})")

        replay = result.replay
        if replay and str(self.output_directory) in replay:
            # `compare` exits with 1 when it finds the culprit, so `&&` would skip the replay.
            replay = f"{record_command}; {replay.replace(str(self.output_directory), _SUGGESTED_DIRECTORY)}"
        return _rewrite_suggestions(result, replay, rewrite_text)

    def compare_functions(
        self, functions: Sequence[Callable[..., Any]], args: Any, kwargs: Mapping[str, Any] | None
    ) -> "CompareResult":
        require_packages("comparing two modules or functions", "torch")
        if not isinstance(kwargs, Mapping | None):
            raise UsageError(f"kwargs must be a mapping, got {type(kwargs).__name__}")
        from opscope.session.function_recording import record_function_calls

        record_function_calls(
            dict(zip(_SIDES, functions, strict=True)),
            () if args is None else tuple(args) if isinstance(args, list | tuple) else (args,),
            dict(kwargs or {}),
            self.output_directory,
            self._prepare_recording(),
        )
        result = self._compare_recorded_runs(*(open_run(self.output_directory / side) for side in _SIDES))
        if self.keeps_runs:
            return result
        hint = f'after opscope.compare(..., out="{_SUGGESTED_DIRECTORY}")'
        replay = result.replay and self._rewrite_paths(result.replay, f"  # {hint}")
        return _rewrite_suggestions(result, replay, lambda text: self._rewrite_paths(text, f" ({hint})"))

    def _compare_recorded_runs(self, reference: Run, suspect: Run) -> "CompareResult":
        try:
            return self.compare_runs(reference, suspect)
        except (RunError, UsageError) as error:
            if self.keeps_runs:
                raise
            raise type(error)(str(error).replace(f"{self.output_directory}/", "the ")) from error

    def _rewrite_paths(self, text: str, suffix: str) -> str:
        """If `text` names the temporary directory, name `_SUGGESTED_DIRECTORY` instead and append `suffix`."""
        rewritten_text = text.replace(str(self.output_directory), _SUGGESTED_DIRECTORY)
        return text if rewritten_text == text else rewritten_text + suffix


def _rewrite_suggestions(
    result: "CompareResult", replay: str | None, rewrite_text: Callable[[str], str]
) -> "CompareResult":
    """Return `result` with the command `replay`, and with `rewrite_text` applied to its remedies and notes."""
    return replace(
        result,
        replay=replay,
        gaps=[replace(gap, remedy=rewrite_text(gap.remedy)) for gap in result.gaps],
        coded_notes=[note._replace(text=rewrite_text(note.text)) for note in result.coded_notes],
    )
