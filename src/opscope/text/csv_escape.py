"""Escape CSV cells so that a spreadsheet does not evaluate them as formulas."""

_FORMULA_PREFIXES = tuple("=+-@\t\r")


def escape_csv_cell(text: str) -> str:
    return f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text
