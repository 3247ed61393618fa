"""Warnings and progress on the terminal, and escaping of control characters in text from a run."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL_CHARACTER_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}
_CONTROL_CHARACTER_ESCAPES |= {code: f"\\u{code:04x}" for code in (*range(0x202A, 0x202F), *range(0x2066, 0x206A))}


def escape_control_characters(text: object) -> str:
    """Return `str(text)` with control characters, bidirectional overrides and surrogates escaped."""
    return str(text).translate(_CONTROL_CHARACTER_ESCAPES).encode(errors="backslashreplace").decode()


def print_warning(message: str) -> None:
    with contextlib.suppress(OSError):  # Standard error may be redirected to a full disk.
        print(f"opscope: {escape_control_characters(message)}", file=sys.stderr)


@contextlib.contextmanager
def show_progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar if standard error is a terminal. Yield a function that sets the completed count."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda completed_count: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = description, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=get_shared_stderr_console(), transient=True) as bar:
        task = bar.add_task(description, total=total)
        yield lambda completed_count: bar.update(task, completed=completed_count)


@functools.cache
def get_shared_stderr_console() -> "Console":
    """Return the process-wide console for standard error. It is shared so that a bar can appear below a spinner."""
    from rich.console import Console

    return Console(stderr=True)


@contextlib.contextmanager
def warn_if_slow(message: str) -> Iterator[None]:
    """Print `message` if the block takes more than 2 seconds and standard error is a terminal."""
    timer = threading.Timer(2, print_warning, [message])
    if sys.stderr and sys.stderr.isatty():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
