"""The `opscope query` command."""

from typing import Annotated

import typer

from opscope.cli import output

_MAX_DISPLAYED_ROWS = 200


def run_query_command(
    run: output.RunPathArgument,
    sql: Annotated[str, typer.Argument(metavar="SQL", help="One SELECT statement.", show_default=False)],
    as_json: output.JsonOption = False,
) -> None:
    """Run SQL on the tables ops, tensors, inputs, marks, steps and checks."""
    with output.show_spinner("Running the query"):
        from opscope.formats.importer.api import open_run

        rows = open_run(run).query(sql)
    if as_json:
        output.print_json(rows.to_pylist())
    else:
        from opscope.report.run_operator_query_reports import render_query_rows

        output.print_report(render_query_rows(rows, _MAX_DISPLAYED_ROWS, output.create_console().width))
