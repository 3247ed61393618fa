"""The `opscope describe` command."""

from typing import Annotated

import typer

from opscope.cli import output
from opscope.errors import UsageError


def run_describe_command(
    subject: output.RunOrDescriptorArgument = None,
    op: output.OperatorIdArgument = None,
    rank: output.RankOption = None,
    tbe: Annotated[
        str | None, typer.Option(metavar="VARIANT", help="Print Ascend's TBE JSON: build, select or check.")
    ] = None,
    on: Annotated[
        str | None,
        typer.Option(metavar="TARGET", help="Check whether this target supports the operator, and for which dtypes."),
    ] = None,
    device: Annotated[str | None, typer.Option(help="With --on: the device to check.")] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON schema of descriptors.")] = False,
    as_json: output.JsonOption = False,
) -> None:
    """Print an operator's descriptor in JSON, or list the distinct kernels of a run."""
    from opscope.analysis.describe import api, descriptor

    if schema:
        return output.print_json(descriptor.build_json_schema(), indent=2)
    if subject is None or (tbe and on) or (device and not on):
        raise UsageError(
            "describe takes RUN, RUN OP or a descriptor's file, with --tbe VARIANT or --on TARGET or neither"
        )
    if on:
        from opscope.analysis.replay.target_support import supports
        from opscope.report.kernel_usage_and_support import render_target_support_report

        with output.show_spinner("Checking target support"):
            support = supports(subject, op, on=on, device=device, rank=rank)
        output.print_json(support.as_json()) if as_json else output.print_report(render_target_support_report(support))
        raise typer.Exit(output.EXIT_CLEAN if support.supported else output.EXIT_FOUND)
    with output.show_spinner("Reading the run"):
        description = api.describe(subject, op, rank=rank)
    if isinstance(description, descriptor.Descriptor):
        return output.print_json(description.as_tbe(tbe.lower()) if tbe else description.as_json(), indent=2)  # type: ignore[arg-type]
    if tbe:
        raise UsageError("--tbe requires one operator: pass its id after RUN")
    if as_json:
        return output.print_json([kernel.as_json() for kernel in description])
    from opscope.report.kernel_usage_and_support import format_kernel_table

    print(*format_kernel_table(description), sep="\n")
