"""Read the CSV files of a dump, including those that a spreadsheet has re-saved."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path

from opscope.errors import DumpError

_MAX_FILE_BYTES = 4 << 30


def read_csv_rows(file: Path) -> Iterator[list[str]]:
    """Yield the non-empty rows of `file`, or nothing if it does not exist.

    The delimiter is the most frequent of comma, semicolon and tab in the first row.
    """
    if not file.is_file():
        return
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise DumpError(f"{file} is larger than 4 GiB")
    try:
        with file.open("rb") as binary_file:
            encoding = json.detect_encoding(binary_file.read(4))
        with file.open(encoding=encoding, newline="") as text_file:
            first_line = next((line for line in text_file if line.strip(" ,;\t\r\n")), "")
            text_file.seek(0)
            for row in csv.reader(text_file, delimiter=max(",;\t", key=first_line.count), skipinitialspace=True):
                if any(cells := [cell.strip() for cell in row]) and not cells[0].lower().startswith("sep="):
                    yield cells
    except (csv.Error, UnicodeError) as error:
        raise DumpError(f"cannot read {file} as a table: {error}") from error
