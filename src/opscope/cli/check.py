"""The `opscope check` command."""

import typer

from opscope.cli import output, table_output

_TERMINAL_COLUMNS = ["op", "step", "phase", "type", "module", "slot", "error", "peak", "allowed", "largest", "faulty"]


def run_check_command(
    run: output.RunPathArgument,
    table: table_output.TableOption = False,
    csv: table_output.CsvOption = None,
    parquet: table_output.ParquetOption = None,
    html: output.HtmlOption = None,
    ray: output.RayOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Rank the operators by their local error against float64. Record with --check or --tensors first."""
    with output.show_spinner("Rerunning the operators"):
        from opscope.analysis.check.api import check as check_run
        from opscope.report.check import render_report

        result = check_run(run, ray=ray)
    output.write_html_if_requested(result, html)
    table_output.print_result_and_write_tables(
        result, lambda: render_report(result), _TERMINAL_COLUMNS, as_json, table, csv, parquet
    )
    raise typer.Exit(output.EXIT_STATUSES[result.verdict])
