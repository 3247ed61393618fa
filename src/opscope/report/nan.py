"""Render the report of `opscope nan`."""

from rich.table import Table

from opscope.analysis.nan.result import NanResult, PathEntry
from opscope.report import formatters
from opscope.report.coverage_gaps import render_coverage_rows
from opscope.report.formatters import create_escaped_rich_text
from opscope.text.plurals_and_suggestions import format_count

_LEADING_PATH_ENTRIES, _TRAILING_PATH_ENTRIES = 4, 2


def _render_nan_propagation_table(path: list[PathEntry]) -> Table | None:
    entries = [entry for index, entry in enumerate(path) if entry.op.kind != "view" or index == 0]
    table = Table.grid(padding=(0, 2))
    omitted_count = len(entries) - _LEADING_PATH_ENTRIES - _TRAILING_PATH_ENTRIES
    for index, entry in enumerate(entries):
        if omitted_count < 2 or index < _LEADING_PATH_ENTRIES or index >= len(entries) - _TRAILING_PATH_ENTRIES:
            op = entry.op
            source_location = formatters.format_file_and_line(op)
            module_or_phase = formatters.get_module_name(op) if op.phase == "forward" else op.phase
            table.add_row(
                create_escaped_rich_text(op.type),
                create_escaped_rich_text(module_or_phase),
                create_escaped_rich_text(source_location, "dim"),
                create_escaped_rich_text(formatters.format_non_finite_counts(entry.tensor), "red"),
            )
        elif index == _LEADING_PATH_ENTRIES:
            table.add_row(create_escaped_rich_text(f"... {omitted_count:,} more", "dim"))
    return table if entries else None


def _format_no_harmful_nan_title(result: NanResult) -> str:
    finding = "harmful NaN or Inf" if result.non_finite_tensors else "NaN or Inf"
    if result.gaps:
        return f"Inconclusive: part of the program was not examined. The rest has no {finding}."
    if result.opaque_operators:
        regions = format_count(
            result.opaque_operators, "compiled region or opaque kernel was", "compiled regions or opaque kernels were"
        )
        return f"No {finding}; {regions} examined only at the boundary."
    return f"No {finding}."


def render_report(result: NanResult) -> formatters.VerdictReport:
    origin, tensor = result.origin, result.tensor
    coverage_rows = render_coverage_rows(result.coverage, result.gaps, origin is not None)
    if tensor is None:
        count = result.non_finite_tensors
        harmless_text = (
            f"{format_count(count, 'tensor')} contained harmless NaN or Inf: it was a mask, or it never changed "
            "a weight or anything that the program read."
        )
        rows = [("Harmless", harmless_text if count else None), *coverage_rows]
        return formatters.VerdictReport(
            _format_no_harmful_nan_title(result), False, rows, is_inconclusive=bool(result.gaps)
        )
    outcome_rows = [
        ("Path", _render_nan_propagation_table(result.path)),
        ("Harm", result.harm),
        ("Note", formatters.render_text_line_group(result.notes)),
        *coverage_rows,
    ]
    if origin is None:
        title = "A NaN or Inf is harmful, but its origin is not in this run."
        return formatters.VerdictReport(title, True, [("Cause", result.cause), *outcome_rows])
    value_kind = "Inf" if tensor.stats and not tensor.stats.nan else "NaN"
    origin_clause = f"originated in {origin.type}"
    if origin.kind in ("load", "view"):
        origin_clause = f"originated in {origin.name if origin.type == 'parameter' else 'the data'}"
    origin_rows = [
        ("Where", formatters.format_operator_location(origin, len(result.coverage.ranks) > 1)),
        ("Source", formatters.render_source_location(origin)),
        ("Cause", create_escaped_rich_text(result.cause, "bold")),
        ("Inputs", formatters.render_input_tensors(origin, origin.get_dependency_slots(tensor.slot or 0), max_count=6)),
        ("Arguments", formatters.format_arguments(origin) if origin.kind != "each" else None),
        ("Output", formatters.render_tensor_statistics_line(tensor)),
    ]
    return formatters.VerdictReport(f"{value_kind} {origin_clause}", True, [*origin_rows, *outcome_rows], result.replay)
