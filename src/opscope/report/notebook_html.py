"""Display a result or a run from Python: as plain text, or as HTML for a notebook cell with a light or dark theme."""

import io
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.terminal_theme import TerminalTheme

from opscope.analysis.check.api import CheckResult
from opscope.analysis.compare.result import CompareResult
from opscope.analysis.nan.result import NanResult
from opscope.analysis.replay.result_types import ReplayResult, RunReplay
from opscope.analysis.run_overview import compute_run_overview
from opscope.analysis.stored_run_watchpoints import WatchResult
from opscope.report import check, compare, formatters, nan, replay
from opscope.report.integer_input_redaction import TextRedactor, create_redactor
from opscope.report.rich_redaction import redact_renderable
from opscope.report.run_operator_query_reports import render_operator_details, render_run_overview
from opscope.report.watch import format_watch_result_lines
from opscope.store.op_and_tensor import Op
from opscope.store.run_reader import Run

_GRAY, _VERMILION, _GREEN, _OCHRE, _BLUE = (128, 128, 128), (213, 94, 0), (0, 158, 115), (176, 128, 0), (30, 130, 200)
_THEME = TerminalTheme(_GRAY, _GRAY, [_GRAY, _VERMILION, _GREEN, _OCHRE, _BLUE, _BLUE, _BLUE, _GRAY])
_HTML_TEMPLATE = (
    '<pre style="font-family:ui-monospace,Menlo,Consolas,monospace;line-height:1.35;overflow-x:auto">{code}</pre>'
)


def _render_report_by_result_type(subject: object) -> RenderableType:
    match subject:
        case Run():
            return render_run_overview(compute_run_overview(subject))
        case Op():
            return render_operator_details(subject, False)
        case WatchResult():
            return formatters.render_text_line_group(format_watch_result_lines(subject)) or ""
        case NanResult():
            return nan.render_report(subject)
        case CompareResult():
            return compare.render_report(subject)
        case CheckResult():
            return check.render_report(subject)
        case ReplayResult() | RunReplay():
            return replay.render_report(subject)
    raise TypeError(f"there is no report for the type {type(subject).__name__}")


def format_plain_report(subject: object) -> str:
    """Return the text that the command prints for `subject` when standard output is not a terminal."""
    return formatters.render_to_string(_render_report_by_result_type(subject))


def _create_redacted_report(subject: Any) -> RenderableType:
    """Render `subject` with redaction, because a notebook is saved with its outputs and shared like an HTML report."""
    report = _render_report_by_result_type(subject)
    if isinstance(subject, Run):  # An overview contains counts and no tensor values.
        return report
    if isinstance(subject, Op):
        redactor = TextRedactor(any("int" in tensor.dtype for tensor in (*subject.inputs, *subject.outputs)))
    else:
        redactor = create_redactor(subject)
    redacted_report = redact_renderable(report, redactor)
    is_changed = formatters.render_to_string(redacted_report) != formatters.render_to_string(report)
    return (
        Group(redacted_report, "", formatters.create_escaped_rich_text(redactor.notice, "dim"))
        if is_changed
        else report
    )


def create_mime_bundle(subject: Any) -> dict[str, str]:
    """Include the plain text too, since a notebook would otherwise store `repr(subject)`, which is not redacted."""
    console = Console(file=io.StringIO(), record=True, width=110, highlight=False, force_jupyter=False)
    console.print(_create_redacted_report(subject), crop=False)
    return {
        "text/plain": console.export_text(clear=False),
        "text/html": console.export_html(theme=_THEME, code_format=_HTML_TEMPLATE, inline_styles=True),
    }
