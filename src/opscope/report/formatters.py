"""Formatters shared by all reports: text, sections, operator locations, tensors, arguments and coverage."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from opscope.analysis.recorded_content_counts import Coverage
from opscope.operators.canonical_names import is_graph_runtime_operator_type
from opscope.store.op_and_tensor import INTERNAL_ARGUMENT_NAMES, Op, Tensor
from opscope.text.plurals_and_suggestions import format_count, pluralize_noun
from opscope.text.warnings_and_progress import escape_control_characters

SOURCE_STYLE = "yellow"
_RUN_STATE_MESSAGES = {
    "killed": "The program was killed, so its last operators may be missing.",
    "live": "The run is still being written.",
    "incomplete": "The run is incomplete.",
}


def create_escaped_rich_text(content: object, style: str = "") -> Text:
    """Return `content` as Rich text, with control characters escaped and no markup."""
    return Text(escape_control_characters(content), style, overflow="fold")


def render_to_string(report: RenderableType, console: Console | None = None) -> str:
    console = console or Console(width=120, highlight=False, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(report, crop=False)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def render_titled_row_grid(rows: Iterable[tuple[str | Text, RenderableType | None]]) -> Table:
    """Return a grid of titles and contents. Rows whose content is None are omitted."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for title, content in rows:
        if content is not None:
            table.add_row(title, create_escaped_rich_text(content) if isinstance(content, str) else content)
    return table


def render_text_line_group(items: Iterable[str | Text]) -> Group | None:
    """Return one line for each of `items`, or None if there are none."""
    rows = [item if isinstance(item, Text) else create_escaped_rich_text(item) for item in items]
    return Group(*rows) if rows else None


def render_replay_hint(command: str | None) -> list[str | Text]:
    """Return the lines that suggest the replay `command`. It is never wrapped, so that it can be copied."""
    line = Text.assemble(("Replay it: ", "dim"), escape_control_characters(command), no_wrap=True, overflow="ignore")
    return ["", line] if command else []


@dataclass(frozen=True)
class VerdictReport:
    """The title and rows that describe a result. The terminal, the viewer and notebooks all display it."""

    title: str
    is_finding: bool
    rows: Sequence[tuple[str, RenderableType | None]]
    replay: str | None = None
    is_inconclusive: bool = False

    def __rich__(self) -> Group:
        color = "red" if self.is_finding else "yellow" if self.is_inconclusive else "green"
        title = create_escaped_rich_text(self.title, f"bold {color}")
        return Group(title, "", render_titled_row_grid(self.rows), *render_replay_hint(self.replay))


def shorten_path(file: str) -> str:
    """Return `file` relative to site-packages or to the working directory, if it is inside either."""
    path = Path(file)
    if "site-packages" in path.parts:
        return str(Path(*path.parts[path.parts.index("site-packages") + 1 :]))
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file


def get_module_name(op: Op) -> str:
    """Return the module path of `op`, or the model's name if it ran in the root module."""
    return op.module or (op.model or "" if op.module == "" else "")


def format_operator_location(op: Op, with_rank: bool = False) -> str:
    clauses = [f"step {op.step}", op.phase + (f" ({op.name})" if op.name and op.phase == "backward" else "")]
    clauses += (
        [f"node {op.name}"] if op.name and op.phase != "backward" and is_graph_runtime_operator_type(op.type) else []
    )
    graph = f"graph {op.graph}" if op.graph and op.graph.isdecimal() else op.graph
    clauses += [f"in {graph}" + ("" if op.iteration is None else f", iteration {op.iteration}")] if op.graph else []
    clauses += [f"module {get_module_name(op)}"] if get_module_name(op) else []
    clauses += [f"rank {op.rank}"] if with_rank else []
    return ", ".join(clauses + ([] if op.id is None else [f"operator {op.id}"]))


class SourceFrame(NamedTuple):
    file: str
    line: int | None
    source: str | None


def list_source_frames(op: Op) -> list[SourceFrame]:
    """Return the source lines of `op`, innermost first: the library's line if it has one, then the user's."""
    frames = [SourceFrame(op.file, op.line, op.source)] if op.file else []
    # If the stack has no user code, `file` is already the library's.
    if op.library_file and op.library_file != op.file:
        frames.insert(0, SourceFrame(op.library_file, op.library_line, op.library_source))
    return frames


def format_file_and_line(op: Op) -> str:
    """Return the innermost source line of `op`, such as `model.py:12`, or "" if it has none."""
    return next((f"{Path(frame.file).name}:{frame.line}" for frame in list_source_frames(op)), "")


def render_source_location(op: Op) -> Group | None:
    rows = []
    for index, frame in enumerate(list_source_frames(op)):
        location = f"{shorten_path(frame.file)}:{frame.line}"
        rows.append(
            create_escaped_rich_text(f"called from {location}", "dim")
            if index
            else create_escaped_rich_text(location, "bold")
        )
        rows += [create_escaped_rich_text(f"    {frame.source}", SOURCE_STYLE)] if frame.source else []
    return render_text_line_group(rows)


def format_non_finite_counts(tensor: Tensor) -> str:
    stats = tensor.stats
    counts = ((stats.nan, "NaN"), (stats.pos_inf, "+Inf"), (stats.neg_inf, "-Inf")) if stats else ()
    return ", ".join(f"{count:,} {label}" for count, label in counts if count)


def render_tensor_statistics_line(tensor: Tensor, title: str = "", full: bool = False) -> Text:
    stats = tensor.stats
    fields = [title, f"{tensor.dtype}{list(tensor.shape)}", f"{tensor.role} {tensor.name}" if tensor.name else ""]
    if stats and stats.min is not None and stats.max is not None:
        fields.append(f"{stats.min:z.5g}" if stats.min == stats.max else f"{stats.min:z.5g} to {stats.max:z.5g}")
        if full and stats.min != stats.max:
            measures = {"mean": stats.mean, "std": stats.std, "L2": stats.l2}
            fields += [f"{name} {value:z.5g}" for name, value in measures.items() if value is not None]
        fields.append(format_count(stats.zeros, "zero") if stats.zeros and stats.zeros < tensor.size else "")
    fields.append(f"({tensor.note})" if tensor.note else "" if stats else "(not read)")
    return create_escaped_rich_text("  ".join(filter(None, fields))).append(
        f"  {format_non_finite_counts(tensor)}" if format_non_finite_counts(tensor) else "", "red"
    )


def render_input_tensors(op: Op, slots: Sequence[int], max_count: int, full: bool = False) -> Group | None:
    names, inputs = op.get_input_names(), op.inputs
    rows = [render_tensor_statistics_line(inputs[slot], names.get(slot, ""), full) for slot in slots[:max_count]]
    return render_text_line_group(
        rows
        + ([create_escaped_rich_text(f"and {len(slots) - max_count} more", "dim")] if len(slots) > max_count else [])
    )


def format_scalar_argument(value: Any) -> str | None:
    """Format the argument `value`, or return None if it contains tensors."""
    if isinstance(value, list):
        items = [format_scalar_argument(item) for item in value]
        return None if None in items else f"[{', '.join(map(str, items))}]"
    if isinstance(value, dict):
        return None if "tensor" in value else "".join(map(str, value.values()))
    return repr(value)


def format_arguments(op: Op) -> str | None:
    formatted_values = {
        name: format_scalar_argument(value)
        for name, value in op.arguments.items()
        if name not in INTERNAL_ARGUMENT_NAMES
    }
    return ", ".join(f"{name}={value}" for name, value in formatted_values.items() if value is not None) or None


def format_integer_ranges(numbers: Sequence[int]) -> str:
    """Format sorted `numbers` as ranges, such as "0-3,7". Eight or more ranges are abbreviated."""
    ranges = [
        [number for _, number in consecutive]
        for _, consecutive in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    labels = [
        str(consecutive[0]) if len(consecutive) == 1 else f"{consecutive[0]}-{consecutive[-1]}"
        for consecutive in ranges
    ]
    return ",".join(labels if len(labels) < 8 else [*labels[:4], "...", labels[-1]])


def format_step_and_rank_suffix(steps: Sequence[int], ranks: Sequence[int]) -> str:
    """Return a sentence suffix such as " in steps 0-3 on 4 ranks"."""
    steps_clause = f" in {pluralize_noun(len(steps), 'step')} {format_integer_ranges(steps)}" if steps else ""
    return steps_clause + (f" on {len(ranks)} ranks" if len(ranks) > 1 else "")


def describe_coverage(coverage: Coverage) -> Group | None:
    extent = format_step_and_rank_suffix(coverage.steps, coverage.ranks)
    rows = [f"{format_count(coverage.operators, 'operator')} and {format_count(coverage.tensors, 'tensor')}{extent}"]
    if coverage.filters:
        filter_values = {
            name: ",".join(map(str, value)) if isinstance(value, list) else value
            for name, value in coverage.filters.items()
        }
        rows.append(
            "Only what these filters selected: "
            + " ".join(f"--{name} {value}" for name, value in filter_values.items())
        )
    rows += [f"{format_count(coverage.unreadable, 'tensor')} could not be read."] if coverage.unreadable else []
    rows += [_RUN_STATE_MESSAGES[coverage.state]] if coverage.state in _RUN_STATE_MESSAGES else []
    return render_text_line_group(rows + coverage.notes)
