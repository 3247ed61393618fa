"""The `opscope nan` command."""

import typer

from opscope.cli import output


def run_nan_command(
    run: output.RunPathArgument,
    html: output.HtmlOption = None,
    ray: output.RayOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Name the operator where a harmful NaN or Inf originated."""
    with output.show_spinner("Tracing the dataflow"):
        from opscope.analysis.nan.api import find_nan

        result = find_nan(run, ray=ray)
    output.write_html_if_requested(result, html)
    if as_json:
        output.print_json(result.as_json())
    else:
        from opscope.report.nan import render_report

        output.print_report(render_report(result))
    raise typer.Exit(output.EXIT_STATUSES[result.verdict])
