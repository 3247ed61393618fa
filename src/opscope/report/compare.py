"""Render the report of `opscope compare`."""

import math

import numpy as np
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from opscope.analysis.compare.attribution.culprits import Culprit
from opscope.analysis.compare.messages.finding_descriptions import format_relative_error
from opscope.analysis.compare.position_errors import PositionErrors
from opscope.analysis.compare.result import CompareResult
from opscope.analysis.compare.verdict.verdict_decision import find_recording_gaps
from opscope.report import formatters
from opscope.report.coverage_gaps import list_coverage_gap_remedies
from opscope.report.formatters import create_escaped_rich_text
from opscope.text.plurals_and_suggestions import format_count

_MAX_FURTHER_CULPRITS = 4
_PLOT_WIDTH = 64
_BAR_CHARACTERS = "▁▂▃▄▅▆▇█"
_DECADE_COUNT = 8


def _render_error_bars(errors: list[float]) -> Text:
    """Return one bar for each error, with one height per decade from 1e-8 to 1 and a dot for identical bits."""
    levels = (
        min(max(math.floor(math.log10(error)) + _DECADE_COUNT, 0), _DECADE_COUNT - 1) if error else None
        for error in errors
    )
    bars = create_escaped_rich_text(
        "".join("·" if level is None else _BAR_CHARACTERS[level] for level in levels), "cyan"
    )
    bars.append(f"  {_BAR_CHARACTERS[0]} 1e-8  {_BAR_CHARACTERS[4]} 1e-4  {_BAR_CHARACTERS[-1]} 0.1", "dim")
    return bars


def _render_error_plot(result: CompareResult) -> Group | None:
    """Plot the error along the run."""
    errors = result.profile(_PLOT_WIDTH)
    if not any(errors):
        return None
    bars = _render_error_bars(errors)
    if not result.culprits:
        return Group(bars)
    return Group(
        bars,
        create_escaped_rich_text(" " * int(result.culprit_at * len(errors) / len(result.pairs)) + "^ culprit", "red"),
    )


def _render_position_errors(positions: PositionErrors | None) -> Group | None:
    """Name the first token or sample whose output differs, and plot the largest error at each position."""
    if positions is None:
        return None
    errors, indices = np.reshape(positions.errors, (-1, positions.shape[-1])).max(axis=0), positions.differing_indices
    starts = np.unique(np.linspace(0, len(errors), _PLOT_WIDTH, endpoint=False).astype(int))
    first_index = min(indices, key=lambda index: index[::-1])
    side = "reference" if positions.in_reference else "suspect"
    summary = (
        f"{len(indices):,} of {format_count(len(positions.errors), 'row')} of the {side}'s output in step "
        f"{positions.step} differ, first at index {list(first_index)}"
    )
    return Group(create_escaped_rich_text(summary), _render_error_bars(np.maximum.reduceat(errors, starts).tolist()))


def _format_culprit_title(culprit: Culprit) -> str:
    op = culprit.op
    if op.kind == "opaque" or culprit.cause == "capture":
        return op.type
    if op.id is not None and op.name and op.phase != "backward":
        return f"{op.name} ({op.type})"
    return op.type if op.id is not None else f"{op.type} {op.name}" if op.name else "an input"


def _format_culprit_error(culprit: Culprit) -> str:
    """Return the relative error of `culprit`, or why it has none."""
    if culprit.measured_error is not None:
        return format_relative_error(culprit.measured_error)
    if culprit.tensor and culprit.reference_tensor:
        tensors = culprit.tensor, culprit.reference_tensor
        if culprit.tensor.shape != culprit.reference_tensor.shape:
            return "shapes differ"
        if len(set(map(formatters.format_non_finite_counts, tensors))) > 1:
            return "NaN/Inf pattern differs"
    return "unmeasured"


def _render_further_culprits(result: CompareResult) -> RenderableType | None:
    table = Table.grid(padding=(0, 2))
    for culprit in result.culprits[1 : _MAX_FURTHER_CULPRITS + 1]:
        op = culprit.op
        location = formatters.get_module_name(op) if op.id is not None else ""
        location = " ".join(
            filter(
                None,
                (location, op.phase if op.phase != "forward" else "", formatters.format_file_and_line(op)),
            )
        )
        table.add_row(
            create_escaped_rich_text(_format_culprit_title(culprit)),
            create_escaped_rich_text(location, "dim"),
            create_escaped_rich_text(culprit.cause),
            create_escaped_rich_text(_format_culprit_error(culprit), "red"),
        )
    omitted_count = result.culprit_count - _MAX_FURTHER_CULPRITS - 1
    footer = (
        [create_escaped_rich_text(f"and {omitted_count:,} more; --json lists them", "dim")] if omitted_count > 0 else []
    )
    return Group(table, *footer) if len(result.culprits) > 1 else None


def _format_error_and_worst_element(culprit: Culprit, uses_error_budget: bool) -> str | None:
    error = culprit.measured_error
    clauses = (
        [f"rounding explains {format_relative_error(culprit.allowed)}"]
        if uses_error_budget and culprit.allowed and error and error > culprit.allowed
        else []
    )
    difference = culprit.difference
    if difference and difference.differing:
        reference_value, suspect_value = difference.worst_values
        clauses.append(f"worst at {list(difference.worst)}: {suspect_value:z.6g} against {reference_value:z.6g}")
    error_text = _format_culprit_error(culprit) + ("" if error is None else " (relative L2)")
    return "; ".join([error_text, *clauses]) if clauses else None


def _render_compared_value_counts(result: CompareResult) -> Group | None:
    coverage = result.coverage
    extent = formatters.format_step_and_rank_suffix(coverage.steps, coverage.ranks)
    method = f"by {coverage.method}" + (f" and {format_count(coverage.reruns, 'rerun')}" if coverage.reruns else "")
    lower_bound_clause = f" ({coverage.weak:,} only by order-free statistics)" if coverage.weak else ""
    rows = [f"{coverage.compared:,} of {format_count(coverage.total, 'value')}{extent}, {method}{lower_bound_clause}"]
    if coverage.unverified and not result.culprits:
        rows.append(
            f"{format_count(coverage.unverified, 'further value differs', 'further values differ')} where no bound "
            f"applies."
        )
    return formatters.render_text_line_group([*rows, *result.notes])


def _format_within_bound_result_count(result: CompareResult) -> str | None:
    summary = result.results
    if not summary.verified_count:
        return None
    steps = summary.steps_before_first_unverified
    total = format_count(summary.verified_count + summary.unverified_count, "result")
    steps_clause = (
        f", including all those{formatters.format_step_and_rank_suffix(steps, [])}"
        if steps and summary.unverified_count
        else ""
    )
    return f"{summary.verified_count:,} of {total} within the rounding bound{steps_clause}"


def render_report(result: CompareResult) -> formatters.VerdictReport:
    is_one_run = result.reference is result.suspect and len(result.coverage.ranks) > 1
    subject = "The replicas" if is_one_run else "The runs"
    common_rows = [("Error", _render_error_plot(result)), ("Compared", _render_compared_value_counts(result))]
    if result.verdict == "inconclusive":
        reason_rows = [
            ("Reason", create_escaped_rich_text(result.reason, "bold")),
            (
                "Not verified",
                formatters.render_text_line_group(
                    gap.description for gap in result.gaps if gap.description not in result.reason
                ),
            ),
            ("Verified", _format_within_bound_result_count(result)),
            ("Next steps", formatters.render_text_line_group(list_coverage_gap_remedies(result.gaps))),
        ]
        return formatters.VerdictReport(
            "The comparison is inconclusive.", False, [*reason_rows, *common_rows], is_inconclusive=True
        )
    if not result.culprits:
        title = f"{subject} are identical." if result.verdict == "identical" else f"{subject} differ only by rounding."
        title = (
            "The runs agree under the given options." if result.is_lenient and result.verdict == "rounding" else title
        )
        return formatters.VerdictReport(title, False, [("Reason", result.reason), *common_rows])
    first_culprit = result.culprits[0]
    side_clause = " (in the reference)" if first_culprit.in_reference else ""
    occurrences_clause = f"; {first_culprit.occurrences:,} occurrences" if first_culprit.occurrences > 1 else ""
    tensor_rows: list[Text] = [
        formatters.render_tensor_statistics_line(tensor, f"rank {tensor.rank}" if is_one_run else title)
        for title, tensor in (("reference", first_culprit.reference_tensor), ("suspect  ", first_culprit.tensor))
        if tensor
    ]
    inherited_text = format_count(result.inherited, "value only inherits", "values only inherit")
    rows = [
        (
            "Where",
            formatters.format_operator_location(first_culprit.op, len(result.coverage.ranks) > 1)
            + side_clause
            + occurrences_clause,
        ),
        ("Source", formatters.render_source_location(first_culprit.op)),
        ("Reason", create_escaped_rich_text(first_culprit.reason, "bold")),
        ("Size", _format_error_and_worst_element(first_culprit, not result.tolerance)),
        (
            "Values",
            formatters.render_text_line_group(tensor_rows)
            if first_culprit.tensor is not first_culprit.reference_tensor
            else None,
        ),
        ("Positions", _render_position_errors(result.positions)),
        ("Other culprits", _render_further_culprits(result)),
        ("Inherited", f"{inherited_text} an error" if result.inherited else None),
        (
            "Not examined",
            formatters.render_text_line_group(
                gap.description for gap in find_recording_gaps(result.reference, result.suspect)
            ),
        ),
    ]
    return formatters.VerdictReport(
        f"{subject} diverge at {_format_culprit_title(first_culprit)}", True, [*rows, *common_rows], result.replay
    )
