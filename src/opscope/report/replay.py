"""Render the report of `opscope replay`."""

import shlex
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table

from opscope.analysis.replay.output_comparison import select_worst_output
from opscope.analysis.replay.reproducer_export import ReproducerInfo
from opscope.analysis.replay.result_types import ReplayResult, RunReplay
from opscope.report import formatters
from opscope.report.formatters import create_escaped_rich_text
from opscope.text.plurals_and_suggestions import format_count, pluralize_noun

_MAX_DISPLAYED_GROUPS, _MAX_DISPLAYED_INPUT_NAMES = 20, 6
_VERDICT_TITLES = {
    "identical": ("is bit-identical", "bold green"),
    "rounding": ("differs only by rounding", "bold green"),
    "diverged": ("gives a different result", "bold red"),
    "ran": ("ran", "bold"),
    "refused": ("could not be run", "bold"),
}


def _render_reproducer_command_and_result(reproducer: ReproducerInfo) -> Group | None:
    outcome = "It reproduces the fault" if reproducer.shows_fault else "It does not reproduce the fault here"
    reference_clause = f" against {reproducer.reference}" * (reproducer.reference != reproducer.suspect)
    rows = [create_escaped_rich_text(f"python {shlex.quote(str(reproducer.script))}", "bold")]
    rows.append(create_escaped_rich_text(f"{outcome}: {reproducer.suspect}{reference_clause}."))
    if reproducer.elements < reproducer.elements_before:
        rows.append(
            create_escaped_rich_text(
                f"Its inputs were reduced from {reproducer.elements_before:,} elements to {reproducer.elements:,}."
            )
        )
    return formatters.render_text_line_group(rows)


def _render_operator_replay(result: ReplayResult) -> RenderableType:
    op, (outcome, style) = result.op, _VERDICT_TITLES[result.verdict]
    difference = select_worst_output(result.outputs).difference if result.outputs else None
    names = ", ".join(result.made_inputs[:_MAX_DISPLAYED_INPUT_NAMES]) + " and more" * (
        len(result.made_inputs) > _MAX_DISPLAYED_INPUT_NAMES
    )
    generated_note = (
        f"Generated to match the statistics: {names}."
        + " Record with --tensors, and without --no-weights, to store the real ones." * bool(op)
    )
    values = [
        f"{value:.0f}" if value % 1 == 0 and abs(value) < 1e19 else f"{value:.9g}"
        for value in (difference.worst_values if difference else ())
    ]
    worst_element = (
        difference and difference.differing and f"at {list(difference.worst)}: {values[1]} against {values[0]}"
    )
    outcome = "gives the same shape and strides" if result.verdict == "identical" and not result.outputs else outcome
    rows: list[Any] = [
        ("Where", op and formatters.format_operator_location(op)),
        ("Source", op and formatters.render_source_location(op)),
        ("Result", create_escaped_rich_text(result.reason, "bold")),
        ("Worst", worst_element or None),
        ("Inputs", generated_note if result.made_inputs else "As recorded." if op else None),
        ("Note", formatters.render_text_line_group(result.notes)),
        ("Reproducer", result.reproducer and _render_reproducer_command_and_result(result.reproducer)),
    ]
    return Group(
        create_escaped_rich_text(f"{result.type} {outcome} on {result.target}", style),
        "",
        formatters.render_titled_row_grid(rows),
    )


def _render_run_replay(result: RunReplay) -> RenderableType:
    identical_count = result.counts["identical"]
    title = (
        f"{identical_count:,} of {format_count(result.total, 'operator')} "
        f"{pluralize_noun(identical_count, 'replays', 'replay')} bit for bit"
    )
    table = Table.grid(padding=(0, 2))
    for group in result.groups[:_MAX_DISPLAYED_GROUPS]:
        style = "red" if group.verdict == "diverged" else ""
        cells = (group.verdict, f"{group.count:,}", group.type, f"operator {group.op}: {group.reason}")
        table.add_row(*map(create_escaped_rich_text, cells), style=style)
    omitted_count = len(result.groups) - _MAX_DISPLAYED_GROUPS
    footer = (
        [create_escaped_rich_text(f"and {format_count(omitted_count, 'more type')}; --json lists them", "dim")]
        if omitted_count > 0
        else []
    )
    return Group(
        create_escaped_rich_text(title, _VERDICT_TITLES[result.verdict][1]),
        *([""] if result.groups else []),
        table,
        *footer,
    )


def render_report(result: ReplayResult | RunReplay) -> RenderableType:
    return _render_run_replay(result) if isinstance(result, RunReplay) else _render_operator_replay(result)
