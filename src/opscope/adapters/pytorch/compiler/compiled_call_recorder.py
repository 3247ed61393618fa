"""Record the inputs and outputs of each compiled function, to detect a captured graph that differs from the source."""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from opscope.adapters.pytorch.private_api import tree_leaves
from opscope.adapters.pytorch.tracing import dispatch_mode_stack
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import hide_wrapper_frame, skip_dynamo_recursively
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.recording.reversible_monkey_patches import PatchStack

_MAX_RECORDED_CALLS, _MAX_TENSORS_PER_CALL = 2000, 64


class _CompiledCallDepth(threading.local):
    active_call_count = 0


class CompiledCallRecorder:
    """Patches `torch.compile`, and collects the value ids of each outermost compiled call in `calls`."""

    def __init__(self, tracer: DispatchTracer, patches: PatchStack) -> None:
        self._tracer, self._depth = tracer, _CompiledCallDepth()
        self.calls: list[dict[str, Any]] = []
        original = torch.compile

        @functools.wraps(original)
        def compile_and_wrap_with_recording(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(*args, **kwargs)
            compiled = original(*args, **kwargs)
            if isinstance(compiled, torch.nn.Module):
                compiled.forward = self.wrap_function(compiled.forward)
            elif hasattr(compiled, "_torchdynamo_orig_callable") and not isinstance(compiled, type):
                return self.wrap_function(compiled)
            return compiled

        patches.patch_attribute_until_closed(torch, "compile", hide_wrapper_frame(compile_and_wrap_with_recording))

    def wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @hide_wrapper_frame
        @functools.wraps(function)
        def call_and_record(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return function(*args, **kwargs)
            call_record = self._record_compiled_call_inputs((args, kwargs), sys._getframe())
            try:
                result = function(*args, **kwargs)
            finally:
                self._depth.active_call_count -= 1
            self._record_compiled_call_outputs(call_record, result)
            return result

        return call_and_record

    def _get_value_ids(self, values: Any, max_count: int | None = _MAX_TENSORS_PER_CALL) -> list[int]:
        tracer, value_ids = self._tracer, []  # type: ignore[var-annotated]
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)][:max_count]
        was_attached = dispatch_mode_stack.remove_dispatch_mode_from_stack(tracer)
        tracer.recorder.call_locked_with_error_handling(
            lambda: value_ids.extend(
                tracer.recorder.dataflow.read_value(tracer.tensor_resolver.resolve_tensor_to_storage_ref(tensor)).id
                for tensor in tensors
            )
        )
        if was_attached:
            dispatch_mode_stack.insert_dispatch_mode_at_bottom(tracer)
        return value_ids

    @skip_dynamo_recursively
    def _record_compiled_call_inputs(self, arguments: Any, frame: FrameType) -> dict[str, Any] | None:
        self._depth.active_call_count += 1
        if (
            self._depth.active_call_count > 1
            or self._tracer.scope_tracker.thread_local.state.in_dispatch
            or not self._is_below_recorded_call_limit()
        ):
            return None
        site = self._tracer.scope_tracker.get_source_site(frame)
        location = {
            "op": self._tracer.recorder.next_operator_id,
            "file": site.file,
            "line": site.line,
            "source": site.source,
        }
        return location | {"inputs": self._get_value_ids(arguments)}

    def _is_below_recorded_call_limit(self) -> bool:
        if len(self.calls) >= _MAX_RECORDED_CALLS:
            description = f"The results of compiled calls after the first {_MAX_RECORDED_CALLS:,} were not kept."
            self._tracer.recorder.add_unobserved_work_note(description)
        return len(self.calls) < _MAX_RECORDED_CALLS

    def record_backward_pass_gradients(self, gradients: Any, first_operator_id: int, frame: FrameType) -> None:
        """Record a finished backward pass as a call whose outputs are `gradients`."""
        if self._is_below_recorded_call_limit():
            site = self._tracer.scope_tracker.get_source_site(frame)
            location = {"op": first_operator_id, "file": site.file, "line": site.line, "source": site.source}
            self.calls.append(
                location | {"inputs": [], "outputs": self._get_value_ids(gradients, None), "is_backward": True}
            )

    @skip_dynamo_recursively
    def _record_compiled_call_outputs(self, call_record: dict[str, Any] | None, result: Any) -> None:
        if call_record:
            self.calls.append(call_record | {"outputs": self._get_value_ids(result)})
