"""Render the reports of `opscope show` and `opscope query`."""

import numpy as np
import pyarrow as pa
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table

from opscope.analysis.run_overview import RunOverview
from opscope.report import formatters
from opscope.report.formatters import create_escaped_rich_text
from opscope.store.op_and_tensor import Op, Tensor
from opscope.text.plurals_and_suggestions import format_count

_MAX_DISPLAYED_TENSORS = 16


def _format_top_counts(counts: dict[str, int], max_count: int) -> str | None:
    labels = [f"{name} {count:,}" for name, count in list(counts.items())[:max_count]]
    return ", ".join(labels + ([f"and {len(counts) - max_count} more"] if len(counts) > max_count else [])) or None


def render_run_overview(overview: RunOverview) -> RenderableType:
    non_finite_count = overview.non_finite_tensors
    rows = [
        ("Program", ", ".join(filter(None, (overview.program, overview.framework, overview.created)))),
        ("Contents", formatters.describe_coverage(overview.coverage)),
        ("Size", f"{decimal(overview.bytes)}, {'with tensors' if overview.has_tensors else 'statistics only'}"),
        ("Phases", _format_top_counts(overview.phases, 4)),
        ("Types", _format_top_counts(overview.types, 8)),
        ("Summaries", _format_top_counts(overview.summaries, 8)),
        (
            "NaN or Inf",
            f"in {format_count(non_finite_count, 'tensor')}; `opscope nan` reports whether it is harmful"
            if non_finite_count
            else "none",
        ),
    ]
    return Group(create_escaped_rich_text(overview.path, "bold"), "", formatters.render_titled_row_grid(rows))


def _format_element_preview(tensor: Tensor) -> list[str]:
    values = tensor.numpy()
    leading_index = (0,) * (values.ndim - 2) if values.size > 24 else ()
    preview = np.array2string(values[leading_index], threshold=24, edgeitems=2, precision=5, max_line_width=100)
    return [f"at [{'0, ' * len(leading_index)}:, :]"] * bool(leading_index) + preview.splitlines()


def render_operator_details(op: Op, has_tensors: bool) -> RenderableType:
    outputs = op.outputs
    rows = [
        ("Where", formatters.format_operator_location(op)),
        ("Source", formatters.render_source_location(op)),
        ("Kernel", op.kernel),
        ("Fused", ", ".join(op.fused or ()) or None),
        ("Forward", None if op.forward is None else f"operator {op.forward}"),
        ("Arguments", formatters.format_arguments(op)),
        ("Inputs", formatters.render_input_tensors(op, range(len(op.input_ids)), _MAX_DISPLAYED_TENSORS, full=True)),
        (
            "Producers",
            ", ".join(
                "-" if tensor.op is None else f"operator {tensor.op}" for tensor in op.inputs[:_MAX_DISPLAYED_TENSORS]
            )
            or None,
        ),
        (
            "Outputs",
            formatters.render_text_line_group(
                formatters.render_tensor_statistics_line(tensor, full=True)
                for tensor in outputs[:_MAX_DISPLAYED_TENSORS]
            ),
        ),
        ("Elements", formatters.render_text_line_group(_format_element_preview(outputs[0])) if has_tensors else None),
    ]
    overload = f".{op.overload}" if op.overload not in (None, "default") else ""
    return Group(create_escaped_rich_text(op.type + overload, "bold"), "", formatters.render_titled_row_grid(rows))


def _format_cell(value: object) -> str:
    if isinstance(value, bytes):
        return f"<{format_count(len(value), 'byte')}>"
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def render_query_rows(rows: pa.Table, max_row_count: int, width: int) -> RenderableType:
    """Render `rows` as a table, or as one block per row if the table would exceed `width`."""
    cells = [[_format_cell(value) for value in column.to_pylist()] for column in rows[:max_row_count].columns]
    truncation_prefix = f"the first {max_row_count} of " if len(rows) > max_row_count else ""
    footer = create_escaped_rich_text(
        truncation_prefix + format_count(len(rows), "row") + ("; --json prints all" if truncation_prefix else ""),
        "dim",
    )
    widths = [max(map(len, [name, *column])) for name, column in zip(rows.column_names, cells, strict=True)]
    if sum(min(column_width, 24) + 2 for column_width in widths) > width:
        non_empty_rows = (
            [(create_escaped_rich_text(name), cell) for name, cell in zip(rows.column_names, row, strict=True) if cell]
            for row in zip(*cells, strict=True)
        )
        return Group(*(Group(formatters.render_titled_row_grid(row), "") for row in non_empty_rows), footer)
    table = Table(box=None, pad_edge=False)
    for column in rows.schema:
        is_numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        table.add_column(
            create_escaped_rich_text(column.name), justify="right" if is_numeric else "left", overflow="fold"
        )
    for row in zip(*cells, strict=True):
        table.add_row(*map(create_escaped_rich_text, row))
    return Group(table, footer)
