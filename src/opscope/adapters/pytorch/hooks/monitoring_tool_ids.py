"""Acquire and release `sys.monitoring` tool ids."""

import sys
from collections.abc import Callable
from typing import Any

_UNASSIGNED_TOOL_IDS = (4, 3)  # The others are assigned to debuggers, coverage, profilers and optimizers.


def acquire_sys_monitoring_tool_id(event: int, callback: Callable[..., Any]) -> int | None:
    """Register `callback` for `event` under a free tool id. Return None if there is none."""
    tool_id = next((tool_id for tool_id in _UNASSIGNED_TOOL_IDS if sys.monitoring.get_tool(tool_id) is None), None)
    if tool_id is not None:
        sys.monitoring.use_tool_id(tool_id, "opscope")
        sys.monitoring.register_callback(tool_id, event, callback)
    return tool_id


def release_sys_monitoring_tool_id(tool_id: int, event: int) -> None:
    sys.monitoring.set_events(tool_id, 0)
    sys.monitoring.register_callback(tool_id, event, None)
    sys.monitoring.free_tool_id(tool_id)
