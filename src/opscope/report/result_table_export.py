"""Write the full table of a result as CSV or Parquet, or format it as text."""

import json
from pathlib import Path

import pyarrow as pa

from opscope.errors import UsageError
from opscope.text.csv_escape import escape_csv_cell
from opscope.text.warnings_and_progress import escape_control_characters


def _convert_column_for_csv(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Encode lists as JSON, since CSV has none, and escape strings that a spreadsheet would evaluate as formulas."""
    if pa.types.is_list(column.type):
        return pa.array([None if cell is None else json.dumps(cell) for cell in column.to_pylist()], pa.string())
    if column.type == pa.string():
        return pa.array([cell and escape_csv_cell(cell) for cell in column.to_pylist()], pa.string())
    return column


def write_table(table: pa.Table, path: Path, as_csv: bool) -> None:
    import pyarrow.csv
    import pyarrow.parquet

    try:
        with path.expanduser().open("wb") as file:
            if as_csv:
                pyarrow.csv.write_csv(
                    pa.table(list(map(_convert_column_for_csv, table.columns)), table.column_names), file
                )
            else:
                pyarrow.parquet.write_table(table, file)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from error


def format_aligned_table(table: pa.Table) -> list[str]:
    """Return the lines of `table` with aligned columns. Rich would take minutes to render a long table."""
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        cells = [
            name,
            *(
                ""
                if value is None
                else f"{value:.4g}"
                if isinstance(value, float)
                else escape_control_characters(value)
                for value in column.to_pylist()
            ),
        ]
        width, pad = max(map(len, cells)), str.rjust if pa.types.is_primitive(column.type) else str.ljust
        columns.append([pad(cell, width) for cell in cells])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
