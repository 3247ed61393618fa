"""Detect calls of an extension function through a reference that `replace_object_references_globally` could not
reach.
"""

import sys
from collections.abc import Mapping
from types import CodeType
from typing import Any

from opscope.adapters.pytorch.external.kernel_call_wrapper import should_record_launch
from opscope.adapters.pytorch.hooks.monitoring_tool_ids import (
    acquire_sys_monitoring_tool_id,
    release_sys_monitoring_tool_id,
)
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import skip_dynamo_recursively
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.recording.reversible_monkey_patches import PatchStack


def install_unwrapped_call_monitor(tracer: DispatchTracer, patches: PatchStack, names: Mapping[int, str]) -> None:
    """`names` maps the id of each such function to its operator type. The event lacks the arguments of the call."""
    event = sys.monitoring.events.CALL

    def report_unrecorded_extension_call(name: str) -> None:
        tracer.recorder.add_unobserved_work_note(
            f"A call of {name} was not recorded: the program stored the function before the recording began. "
            "Begin the recording earlier, or use `opscope record`."
        )
        tracer.recorder.invalidate_dataflow()

    @skip_dynamo_recursively
    def detect_unwrapped_extension_call(code: CodeType, offset: int, function: Any, first_argument: Any) -> Any:
        if id(function) not in names:
            return sys.monitoring.DISABLE  # Every other call site then raises only one event.
        if should_record_launch(tracer) and not tracer.scope_tracker.thread_local.state.running_launch:
            tracer.recorder.call_locked_with_error_handling(report_unrecorded_extension_call, names[id(function)])
        return None

    if (tool_id := acquire_sys_monitoring_tool_id(event, detect_unwrapped_extension_call)) is None:
        tracer.recorder.call_locked_with_error_handling(report_unrecorded_extension_call, min(names.values()))
        return
    sys.monitoring.set_events(tool_id, event)
    patches.callback(release_sys_monitoring_tool_id, tool_id, event)
