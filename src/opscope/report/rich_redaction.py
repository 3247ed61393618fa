"""Apply a `TextRedactor` to a report that is built from Rich's renderables, and keep its layout and styles."""

import copy
import re
from dataclasses import replace

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from opscope.report import formatters
from opscope.report.integer_input_redaction import TextRedactor, redact_source_integer_literals

_LOCATION_TITLES = ("Where", "where", "operator")
_MODULE_INDEX = re.compile(r"\d{1,2}(\.\d{1,2})*( |$)")


def _redact_styled_rich_text(text: Text, redactor: TextRedactor, start_index: int = 0) -> Text:
    if text.style == formatters.SOURCE_STYLE:
        return formatters.create_escaped_rich_text(redact_source_integer_literals(text.plain), formatters.SOURCE_STYLE)
    redacted, position = text.blank_copy(), 0
    for start, end, replacement in redactor.iter_redaction_replacements(text.plain):
        if start >= start_index:
            redacted.append_text(text[position:start]).append(replacement)
            position = end
    return redacted.append_text(text[position:])


def _redact_table(table: Table, redactor: TextRedactor) -> Table:
    """The table is either a list of titled sections, or one of operators whose second column starts with a module."""
    titles = [str(cell) for cell in table.columns[0].cells] if table.columns else []

    def redact_cell(cell: RenderableType, column_index: int, row_index: int) -> RenderableType:
        if {titles[row_index], str(table.columns[column_index].header)} & set(_LOCATION_TITLES):
            return cell
        if len(table.columns) > 2 and column_index == 1 and isinstance(cell, Text):
            module_match = _MODULE_INDEX.match(cell.plain)
            return _redact_styled_rich_text(cell, redactor, module_match.end() if module_match else 0)
        return redact_renderable(cell, redactor)

    redacted = copy.copy(table)
    redacted.columns = [
        replace(column, _cells=[redact_cell(cell, index, row_index) for row_index, cell in enumerate(column.cells)])
        for index, column in enumerate(table.columns)
    ]
    return redacted


def redact_renderable(report: RenderableType, redactor: TextRedactor) -> RenderableType:
    if isinstance(report, formatters.VerdictReport):
        body = redact_renderable(replace(report, replay=None).__rich__(), redactor)
        return Group(body, *formatters.render_replay_hint(report.replay))
    if isinstance(report, Group):
        return Group(*(redact_renderable(item, redactor) for item in report.renderables))
    if isinstance(report, Table):
        return _redact_table(report, redactor)
    return _redact_styled_rich_text(
        report if isinstance(report, Text) else Text(formatters.render_to_string(report)), redactor
    )
