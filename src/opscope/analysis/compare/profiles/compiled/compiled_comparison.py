"""Record a script or a function with and without torch.compile, and compare the two runs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from opscope.analysis.compare.profiles.compiled.result_builder import build_eager_vs_compiled_result
from opscope.analysis.compare.result import CompareResult
from opscope.analysis.suggested_commands import format_command, format_path_argument
from opscope.backend.runtime_target import RuntimeTarget
from opscope.errors import UsageError
from opscope.formats.importer.api import open_run
from opscope.session.eager_and_compiled_launcher import (
    SIDE_BY_TARGET,
    record_function_eager_and_compiled,
    record_script_eager_and_compiled,
)

_REPRODUCER_DIRECTORY = "reproducer"


def compare_eager_with_compiled(
    subject: Any,
    targets: list[RuntimeTarget],
    output_directory: Path,
    *,
    keeps_runs: bool,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    seed: int,
    exact: bool,
) -> CompareResult:
    if [target.name for target in targets] != list(SIDE_BY_TARGET):
        raise UsageError("a script or a function is compared --on eager --on inductor, in that order")
    reproducer = output_directory.absolute() / _REPRODUCER_DIRECTORY if keeps_runs else None
    if keeps_runs and output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise UsageError(f"{output_directory} is not empty. Pass a new or empty output directory.")
    args, failure, rerun_command = () if args is None else args, None, None
    if callable(subject):
        record_function_eager_and_compiled(subject, args, kwargs, output_directory, reproducer)
    else:
        script = Path(subject).expanduser()
        if not script.is_file() or script.suffix.lower() in (".onnx", ".xml"):
            explanation = f"{script} is a model file" if script.is_file() else f"there is no script {script}"
            raise UsageError(f"eager and inductor run a PyTorch script, and {explanation}")
        if kwargs or isinstance(args, str):
            raise UsageError("a script takes its arguments as a list in args")
        failure = record_script_eager_and_compiled(script, args, output_directory, reproducer, seed)
        options = ["--on", "eager", "--on", "inductor", "-o", "case", *([f"--seed={seed}"] if seed else [])]
        rerun_command = format_command(
            "compare", format_path_argument(script), *options, *(["--", *args] if args else [])
        )
    result = build_eager_vs_compiled_result(
        open_run(output_directory / "reference"), open_run(output_directory / "suspect"), failure, exact
    )
    is_reproducible = result.culprits and result.culprits[0].details.get("group") and not keeps_runs
    return (
        replace(result, replay=rerun_command and f"{rerun_command} && python case/{_REPRODUCER_DIRECTORY}/reproduce.py")
        if is_reproducible
        else result
    )
