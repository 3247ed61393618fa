"""Record one model file on two targets, and compare the two runs."""

import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opscope.analysis.suggested_commands import format_command, format_path_argument, format_replay_command
from opscope.backend.runtime_target import RuntimeTarget
from opscope.formats.importer.api import open_run
from opscope.recording.options import RecordingOptions
from opscope.session.model_recording import run_model_on_targets, validate_model_path_for_targets
from opscope.store.run_reader import Run

if TYPE_CHECKING:
    from opscope.analysis.compare.result import CompareResult

_CULPRIT_RUN_DIRECTORY = "culprit"


def _build_replay_command(
    result: "CompareResult", model: Path, targets: list[RuntimeTarget], keeps_runs: bool, inputs: Any,
    sizes: Mapping[str, Any] | None, seed: int,
) -> str | None:  # fmt: skip
    """Return the command that replays the faulty kernel. It records the kernel first, unless its tensors were saved."""
    op = result.culprit
    if op is None or op.id is None:
        return None
    is_swapped = result.culprits[0].in_reference
    other_target, culprit_target = targets[::-1] if is_swapped else targets
    if keeps_runs:
        return format_replay_command(result.reference if is_swapped else result.suspect, op, "--on", str(other_target))
    files = [] if inputs is None else inputs if isinstance(inputs, list | tuple) else [inputs]
    replay_step = format_replay_command(_CULPRIT_RUN_DIRECTORY, op, "--on", str(other_target))
    if not replay_step or not all(isinstance(input_path, str | os.PathLike) for input_path in files):
        return None
    options = [f"--inputs={input_path}" for input_path in files] + [f"--seed={seed}"] * bool(seed)
    options += [f"--size={name}={'x'.join(map(str, np.atleast_1d(size)))}" for name, size in (sizes or {}).items()]
    record_step = format_command(
        "record",
        "-o",
        _CULPRIT_RUN_DIRECTORY,
        "--tensors",
        "--ids",
        op.id,
        "--on",
        culprit_target,
        *options,
        format_path_argument(model),
    )
    return f"{record_step} && {replay_step}"


def compare_model_on_targets(
    model: str | os.PathLike[str],
    targets: list[RuntimeTarget],
    output_directory: Path,
    compare_runs: Callable[[Run, Run], "CompareResult"],
    *,
    keeps_runs: bool,
    inputs: Any,
    sizes: Mapping[str, Any] | None,
    seed: int,
    tensors: bool,
    verify_kernels: bool,
) -> "CompareResult":
    """Record `model` on both `targets` into `output_directory`, and compare the runs with `compare_runs`."""
    path = validate_model_path_for_targets(model, *targets)
    with tempfile.TemporaryDirectory(prefix="opscope-") as temporary_directory:
        directories = [output_directory / "reference", output_directory / "suspect"]
        runners = run_model_on_targets(path, targets, Path(temporary_directory), inputs, sizes, seed)
        for runner, directory in zip(runners, directories, strict=True):
            runner.record_batches(RecordingOptions(out=str(directory), tensors=tensors))
        result = compare_runs(*map(open_run, directories))
        if verify_kernels:
            from opscope.analysis.compare.profiles.cross_runtime.runtime_verifier import RuntimeVerifier

            result = RuntimeVerifier(
                result, runners[0], runners[1], Path(temporary_directory)
            ).verify_culprits_by_rerun_or_bisect()
    return replace(
        result, replay=_build_replay_command(result, path, targets, keeps_runs and tensors, inputs, sizes, seed)
    )
