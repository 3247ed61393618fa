"""The explicit recording of this process, from `opscope.record` or `opscope record`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opscope.session.base_recording import BaseRecording

active_recordings: list["BaseRecording"] = []
"""At most one entry. An inherited recording belongs to its `ChildSession` and is not listed."""
