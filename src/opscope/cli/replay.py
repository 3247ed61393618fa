"""The `opscope replay` command."""

from pathlib import Path
from typing import Annotated

import typer

from opscope.cli import model_options, output
from opscope.errors import UsageError


def run_replay_command(
    subject: output.RunOrDescriptorArgument = None,
    op: output.OperatorIdArgument = None,
    on: Annotated[
        str | None, typer.Option(metavar="TARGET", help="eager, inductor, onnxruntime, openvino or reference.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="Another device, such as cpu or cuda.")] = None,
    precision: Annotated[str | None, typer.Option(help="float64, float32, float16 or bfloat16.")] = None,
    out: Annotated[
        Path | None, typer.Option("-o", "--out", metavar="DIR", help="Write a reproducer that needs no opscope.")
    ] = None,
    shrink: Annotated[
        bool, typer.Option("--shrink", help="Minimize the inputs while the fault still reproduces.")
    ] = False,
    rank: output.RankOption = None,
    seed: model_options.SeedOption = 0,
    as_json: output.JsonOption = False,
) -> None:
    """Rerun an operator on its recorded inputs, and report the difference. Without OP, rerun all operators."""
    if subject is None:
        raise UsageError("replay takes RUN OP, RUN, or a descriptor's file")
    with output.show_spinner("Replaying"):
        from opscope.analysis.replay.api import replay as run_again
        from opscope.report.replay import render_report

        target_options = {"on": on, "device": device, "precision": precision}
        result = run_again(subject, op, out=out, shrink=shrink, rank=rank, seed=seed, **target_options)
    output.print_json(result.as_json()) if as_json else output.print_report(render_report(result))
    raise typer.Exit(output.EXIT_FOUND if result.verdict == "diverged" else output.EXIT_CLEAN)
