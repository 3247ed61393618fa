"""Capture the data of MindSpore's four summary operators, whether or not the program has a SummaryRecord."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mindspore.ops.operations import debug_ops
from mindspore.train.callback import _callback

from opscope.adapters.mindspore.call_site_and_phase_state import MindSporeProgramState
from opscope.adapters.mindspore.tensor_conversion import to_numpy
from opscope.recording.reversible_monkey_patches import PatchStack


class MindSporeSummaryCollector:
    def __init__(self, program_state: MindSporeProgramState, patches: PatchStack) -> None:
        self._program_state = program_state
        self._pending_summaries: list[tuple[str, str, Any]] = []
        patches.wrap_function(debug_ops, "_cache_summary_data", self._capture_eager_summary_tensor)
        patches.wrap_function(_callback, "_cache_summary_tensor_data", self._queue_graph_summary_tensors)

    def _capture_eager_summary_tensor(self, original: Callable[..., Any], operator: str, tag: str, tensor: Any) -> Any:
        if self._program_state.is_tracing:
            self._pending_summaries.append((operator.removesuffix("Summary"), tag, tensor))
            self._program_state.call_untraced_and_catch_errors(self.flush_summaries)
        return original(operator, tag, tensor)

    def _queue_graph_summary_tensors(self, original: Callable[..., Any], summaries: list[dict[str, Any]]) -> Any:
        """MindSpore calls this from its runtime, with names such as `loss[:Scalar]`."""
        for summary in () if self._program_state.recorder.is_stopped else summaries:
            tag, _, kind = summary["name"].removesuffix("]").rpartition("[:")
            self._pending_summaries.append((kind, tag, summary["data"]))
        return original(summaries)

    def flush_summaries(self) -> None:
        pending_summaries, self._pending_summaries = self._pending_summaries, []
        for kind, tag, tensor in pending_summaries:
            self._program_state.recorder.summaries.add_summary(kind.lower(), tag, partial(to_numpy, tensor))
