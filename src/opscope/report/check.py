"""Render the report of `opscope check`."""

from rich.console import RenderableType
from rich.table import Table

from opscope.analysis.check.api import MIN_UNDERFLOW_FRACTION, CheckResult, PrecisionRisk
from opscope.analysis.coverage_gaps import format_type_counts
from opscope.report import formatters
from opscope.report.coverage_gaps import render_coverage_rows
from opscope.report.formatters import create_escaped_rich_text
from opscope.store.op_and_tensor import Op
from opscope.text.plurals_and_suggestions import format_count, pluralize_noun

_MAX_RANKING_ROWS = 6
_LARGE_ERROR_THRESHOLD = 0.05
_CANCELLATION_NOTE = (
    "A large error is allowed where rounding the inputs changes the result as much, as in a sum that cancels."
)


def _format_module_or_file_line(op: Op) -> str:
    return formatters.get_module_name(op) or formatters.format_file_and_line(op)


def _render_local_error_ranking(result: CheckResult) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for title in ("operator", "type", "where", "error", "epsilons", "allowed"):
        table.add_column(title, justify="left" if title in ("type", "where") else "right", overflow="fold")
    for entry in result.ranking[:_MAX_RANKING_ROWS]:
        local_error = entry.own
        epsilons = f"{local_error.error / local_error.epsilon:.3g}" if local_error.epsilon else ""
        cells = (
            entry.op.id,
            entry.op.type,
            _format_module_or_file_line(entry.op),
            f"{local_error.error:.1e}",
            epsilons,
            f"{local_error.allowed:.1e}",
        )
        table.add_row(*map(create_escaped_rich_text, cells), style="red" if entry.is_faulty else "")
    return table


def _format_overflow_underflow_risk(risk: PrecisionRisk) -> str:
    clauses = []
    if op := risk.largest_op:
        clauses.append(f"{risk.overflowing:,} would overflow (up to {risk.largest:.3g}, operator {op.id})")
    if op := risk.lost_share_op:
        clauses.append(
            f"{risk.underflowing:,} would underflow (up to {risk.lost_share:.0%} of elements, operator {op.id})"
        )
    return "; ".join(clauses) or f"no overflow, and under {MIN_UNDERFLOW_FRACTION:.0%} underflow"


def render_report(result: CheckResult) -> formatters.VerdictReport:
    rows: list[tuple[str, RenderableType | None]] = [
        ("Local error", _render_local_error_ranking(result)),
        (
            "",
            _CANCELLATION_NOTE
            if any(
                not entry.is_faulty and entry.own.error > _LARGE_ERROR_THRESHOLD
                for entry in result.ranking[:_MAX_RANKING_ROWS]
            )
            else None,
        ),
        *((risk.dtype, _format_overflow_underflow_risk(risk)) for risk in result.risks),
        ("Checked", f"{format_count(result.checked, 'operator')} against float64"),
        ("Not checked", format_type_counts(result.unchecked) or None),
        *render_coverage_rows(result.coverage, result.gaps, result.culprit is not None),
    ]
    op = result.culprit
    if result.verdict == "inconclusive":
        title = "Inconclusive: part of the program was not checked. The rest is correct to within rounding."
        return formatters.VerdictReport(title, False, rows, is_inconclusive=True)
    if op is None:
        return formatters.VerdictReport("Every operator that was checked is correct to within rounding.", False, rows)
    local_error = result.ranking[0].own
    other_count = result.faulty - 1
    others_clause = f", and so {pluralize_noun(other_count, 'is', 'are')} {other_count:,} more" if other_count else ""
    error_text = (
        f"{local_error.error:.1e} (relative L2), and {local_error.peak:.1e} at its worst element; "
        f"rounding explains {local_error.allowed:.1e}"
    )
    if local_error.error == float("inf"):
        error_text = "Its NaN/Inf pattern differs from that of float64."
    culprit_rows = [
        ("Where", formatters.format_operator_location(op, len(result.coverage.ranks) > 1)),
        ("Source", formatters.render_source_location(op)),
        ("Error", error_text),
    ]
    return formatters.VerdictReport(
        f"{op.type} is wrong beyond rounding{others_clause}", True, [*culprit_rows, *rows], result.replay
    )
