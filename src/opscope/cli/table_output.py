"""The `--table`, `--csv` and `--parquet` options, which output the full table of a result."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opscope.cli import output

if TYPE_CHECKING:
    from rich.console import RenderableType

TableOption = Annotated[bool, typer.Option("--table", help="Print the full table too.")]
CsvOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the full table as CSV.", dir_okay=False)]
ParquetOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the full table as Parquet.", dir_okay=False)
]


def print_result_and_write_tables(
    result: Any,
    render_report: Callable[[], "RenderableType"],
    terminal_columns: list[str],
    as_json: bool,
    show_table: bool,
    csv_path: Path | None,
    parquet_path: Path | None,
) -> None:
    """Write the requested table files, then print `result` as JSON or as a report.

    With `show_table`, the `terminal_columns` of the table are printed before the report.
    """
    if show_table or csv_path or parquet_path:
        from opscope.report.result_table_export import format_aligned_table, write_table

        with output.show_spinner("Building the table"):
            table = result.table()
        for path, as_csv in ((csv_path, True), (parquet_path, False)):
            if path:
                write_table(table, path, as_csv)
    if as_json:
        output.print_json(result.as_json() | ({"table": table.to_pylist()} if show_table else {}))
        return
    if show_table:
        print(*format_aligned_table(table.select(terminal_columns)), "", sep="\n")
    output.print_report(render_report())
