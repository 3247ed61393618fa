"""List the streams that the child processes of a recording write, and wait for them to close."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

from opscope.errors import RunError
from opscope.store import run_layout

if TYPE_CHECKING:
    pass

_CLOSE_TIMEOUT_SECONDS = 10.0
_POLL_INTERVAL_SECONDS = 0.02


def list_descendant_streams(root_stream: Path) -> list[Path]:
    """Return the streams of the descendants of the process that writes `root_stream`."""
    try:
        return run_layout.list_process_tree_streams(root_stream)[1:]
    except (OSError, RunError):
        return []


def wait_for_descendant_streams(root_stream: Path) -> list[Path]:
    """Wait until the descendants have closed their streams or the timeout expires, and return the streams.

    Descendants of a `with` block close their streams now. Others, such as Lightning's ranks, are about to exit.
    """
    deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
    while (
        any(map(run_layout.is_stream_locked, streams := list_descendant_streams(root_stream)))
        and time.monotonic() < deadline
    ):
        time.sleep(_POLL_INTERVAL_SECONDS)
    return streams


def count_recorded_operators(streams: list[Path]) -> int:
    """Return the total operator count of `streams`, or 0 if the metadata of any is unreadable."""
    try:
        return sum(run_layout.read_stream_metadata(stream).get("operators_recorded", 0) for stream in streams)
    except RunError:
        return 0
