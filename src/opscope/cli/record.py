"""The `opscope record` command."""

import atexit
import inspect
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from opscope.cli import model_options, output
from opscope.errors import UsageError
from opscope.recording.options import RecordingOptions
from opscope.recording.script_runner import ScriptRunner
from opscope.text.plurals_and_suggestions import format_count, format_suggestions
from opscope.text.warnings_and_progress import print_warning


def run_record_command(
    program: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT.py [ARGS]...", help="Or -m MODULE [ARGS]..., or a model file. Options come first."
        ),
    ],
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML or JSON file of options, or a MindSpore dump config.")
    ] = None,
    on: Annotated[
        str | None, typer.Option(metavar="TARGET", help="For a model: onnxruntime, openvino or reference.")
    ] = None,
    inputs: model_options.ModelInputsOption = None,
    sizes: model_options.InputSizesOption = None,
    seed: model_options.SeedOption = 0,
    **options: Any,
) -> None:
    """Run a Python program, or an .onnx or .xml model, and record its operators. Exits with the program's status.

    Each option can also be set in the config file, or as a variable such as OPSCOPE_MAX_SIZE.
    MINDSPORE_DUMP_CONFIG and the OV_CPU_BLOB_DUMP_* variables are followed too, unless --export is none.
    """
    from opscope.formats.exporter.post_recording_export_config import resolve_options_and_export_plan
    from opscope.session.api import Recording

    if program[0].startswith("-") and not program[0].startswith("-m"):
        flags = [_format_name_as_cli_flag(option.name) for option in fields(RecordingOptions)]
        raise UsageError(f"{program[0]} is not an option of record.{format_suggestions(program[0], flags, cutoff=0.6)}")
    if on or program[0].lower().endswith((".onnx", ".xml")):
        if len(program) > 1:
            raise UsageError(f"options come before the model, and {program[1]} follows it")
        with output.show_spinner("Recording the model"):
            from opscope.session.model_recording import record_model

            recording = record_model(
                program[0],
                on=on,
                config=config,
                **model_options.build_model_input_kwargs(inputs, sizes, seed),
                **options,
            )
        return _print_recording_summary(recording)
    if inputs or sizes:
        raise UsageError("--inputs and --size apply only to a model file, not to a script")
    target = ScriptRunner(program)
    resolved_options, export_plan = resolve_options_and_export_plan(options, config)
    recording = Recording(resolved_options, target.user_code_path, plan=export_plan).__enter__()

    def close_recording() -> None:
        if recording.close(failed=target.has_failed):
            _print_recording_summary(recording)

    # Close at exit, so that the program's threads and exit handlers are recorded completely.
    atexit.register(close_recording)
    target.run_program()


def _print_recording_summary(recording: Any) -> None:
    if recording.operators and not recording.options.flight:  # A flight recorder may have written no operators.
        run, command = shlex.quote(recording.out), "check" if recording.options.check else "nan"
        print_warning(
            f"recorded {format_count(recording.operators, 'operator')} into {run}. Next: opscope {command} {run}"
        )


def _format_name_as_cli_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _create_typer_option_parameter(option: Any) -> inspect.Parameter:
    """Return the Typer parameter for `option`, a field of the recording options."""
    name, metavar = option.name, option.metadata["metavar"]
    flags = (
        ["-o", "--out"]
        if name == "out"
        else [
            _format_name_as_cli_flag(name)
            if metavar
            else f"{_format_name_as_cli_flag(name)}/--no-{_format_name_as_cli_flag(name)[2:]}"
        ]
    )
    option_info = typer.Option(*flags, metavar=metavar, help=option.metadata["help"], show_default=False)
    value_type = (list[str] if option.metadata["repeats"] else str) | None if metavar else bool | None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[value_type, option_info]
    )


# Typer reads the signature, so add a parameter for each field of the recording options.
_declared_parameters = list(inspect.signature(run_record_command).parameters.values())[:-1]
run_record_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*_declared_parameters, *map(_create_typer_option_parameter, fields(RecordingOptions))]
)
run_record_command.__annotations__ = {
    name: parameter.annotation for name, parameter in inspect.signature(run_record_command).parameters.items()
}
