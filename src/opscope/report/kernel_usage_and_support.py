"""Render the report of `opscope describe`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType

from opscope.analysis.describe.kernel_inventory import KernelUsage
from opscope.report import formatters
from opscope.text.plurals_and_suggestions import format_count
from opscope.text.warnings_and_progress import escape_control_characters

if TYPE_CHECKING:
    from opscope.analysis.replay.target_support import Support

_MAX_DISPLAYED_INPUTS = 3


def format_kernel_table(kernels: list[KernelUsage]) -> Iterator[str]:
    width = max((len(kernel.type) for kernel in kernels), default=0)
    yield f"{'count':>7}  {'first':>7}  {'hash':16}  {'type':{width}}  inputs"
    for row in (kernel.as_json() for kernel in kernels):
        omitted_inputs = [f"and {len(row['inputs']) - _MAX_DISPLAYED_INPUTS} more"] * (
            len(row["inputs"]) > _MAX_DISPLAYED_INPUTS
        )
        inputs = ", ".join(row["inputs"][:_MAX_DISPLAYED_INPUTS] + omitted_inputs)
        yield escape_control_characters(
            f"{row['count']:7,}  {row['op']:7}  {row['hash']}  {row['type']:{width}}  {inputs}".rstrip()
        )
    operator_count = sum(kernel.count for kernel in kernels)
    yield f"\n{format_count(len(kernels), 'distinct kernel')} in {format_count(operator_count, 'operator')}"


def render_target_support_report(support: "Support") -> RenderableType:
    title = f"{support.target} {'runs' if support.supported else 'does not run'} {support.type} as it is described."
    rows = [("Cause", support.reason), ("Runs in", ", ".join(support.dtypes) or None)]
    rows.append(("Not in", ", ".join(support.refused) or None))
    return Group(
        formatters.create_escaped_rich_text(title, "bold green" if support.supported else "bold red"),
        "",
        formatters.render_titled_row_grid(rows),
    )
