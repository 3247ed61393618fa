"""Exit statuses, common arguments, and console, JSON and progress output for all commands."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opscope.text.strict_json import as_strict_json
from opscope.text.warnings_and_progress import get_shared_stderr_console

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

EXIT_CLEAN, EXIT_FOUND, EXIT_INCONCLUSIVE = range(3)
EXIT_STATUSES = {"clean": EXIT_CLEAN, "found": EXIT_FOUND, "inconclusive": EXIT_INCONCLUSIVE}

RunPathArgument = Annotated[
    Path, typer.Argument(metavar="RUN", help="The directory of a run, or its URL.", show_default=False)
]
RunOrDescriptorArgument = Annotated[
    Path | None,
    typer.Argument(metavar="RUN", help="The directory of a run, or a descriptor's file.", show_default=False),
]
OperatorIdArgument = Annotated[int | None, typer.Argument(metavar="[OP]", help="The id of an operator.")]
RankOption = Annotated[int | None, typer.Option(help="The rank that OP ran on. The default is the lowest.")]
HtmlOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Also write one self-contained page, for a bug report.", dir_okay=False),
]
RayOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Distribute the work over a Ray cluster: auto, or HOST:PORT.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]


def print_json(value: Any, indent: int | None = None) -> None:
    print(as_strict_json(value, indent))


def write_html_if_requested(result: Any, file: Path | None) -> None:
    if file:
        from opscope.viewer.html_page import write_html

        with show_spinner("Writing the report"):
            write_html(result, file)


def create_console() -> "Console":
    from rich.console import Console

    return Console(width=None if sys.stdout.isatty() else 120, highlight=False)


def print_report(report: "RenderableType") -> None:
    from opscope.report.formatters import render_to_string

    print(render_to_string(report, create_console()))


@contextmanager
def show_spinner(description: str) -> Iterator[None]:
    """Show a spinner with `description` and the elapsed time, if standard error is a terminal."""
    if not sys.stderr.isatty():
        with redirect_stdout(sys.stderr):  # Ray prints cluster warnings to stdout, which would corrupt the JSON output.
            yield
        return
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    with Progress(
        SpinnerColumn(), description, TimeElapsedColumn(), console=get_shared_stderr_console(), transient=True
    ) as spinner:
        spinner.add_task(description, total=None)
        yield
