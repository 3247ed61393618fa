"""Hooks for the ways a program reads, loads, copies or waits for a tensor without dispatching an operator on it."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from opscope.adapters.pytorch.tracing import dispatch_mode_stack
from opscope.adapters.pytorch.tracing.call_parser import CallParser
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import hide_wrapper_frame, skip_dynamo_recursively
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.store.schema import AnnotationRow

_ACCESS_KIND_BY_METHOD = {
    "tolist": "tolist",
    "numpy": "numpy",
    "__repr__": "print",
    "__reduce_ex__": "save",
    "__dlpack__": "dlpack",
}


def install_host_read_hooks(tracer: DispatchTracer, patches: PatchStack) -> None:
    def record_read(tensor: torch.Tensor, access_kind: str, frame: FrameType | None) -> None:
        site = tracer.scope_tracker.get_source_site(frame)
        tracer.record_tensor_access(tensor, AnnotationRow("read", access_kind, site.file, site.line))
        if access_kind == "dlpack":  # The consumer can write to the memory at any time.
            tracer.tensor_resolver.resolve_tensor_to_storage_ref(tensor).storage.is_volatile = True

    @skip_dynamo_recursively
    def record_host_read_with_mode_detached(tensor: torch.Tensor, access_kind: str) -> None:
        state = tracer.scope_tracker.thread_local.state
        if not state.in_dispatch and not torch.nn.parameter.is_lazy(tensor) and not torch.compiler.is_compiling():
            was_attached = dispatch_mode_stack.remove_dispatch_mode_from_stack(tracer)
            try:
                tracer.recorder.call_locked_with_error_handling(record_read, tensor, access_kind, sys._getframe(1))
            finally:
                if was_attached:
                    dispatch_mode_stack.insert_dispatch_mode_at_bottom(tracer)

    def wrap_tensor_host_read_method(method: Callable[..., Any], access_kind: str) -> Callable[..., Any]:
        @hide_wrapper_frame
        @functools.wraps(method)
        def record_host_read_and_call_method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and tracer.recorder.is_recording:
                record_host_read_with_mode_detached(tensor, access_kind)
            return method(tensor, *args, **kwargs)

        return record_host_read_and_call_method

    for name, access_kind in _ACCESS_KIND_BY_METHOD.items():
        patches.patch_attribute_until_closed(
            torch.Tensor, name, wrap_tensor_host_read_method(getattr(torch.Tensor, name), access_kind)
        )


def install_collective_wait_hook(tracer: DispatchTracer, patches: PatchStack) -> None:
    """Suspend tracing in `Work.wait`. A backend may run operators there, which belong to the collective."""
    if not torch.distributed.is_available():
        return
    original = torch.distributed.Work.wait

    @skip_dynamo_recursively
    def wait_and_scan_collective_outputs(work: Any, *args: Any, **kwargs: Any) -> Any:
        with tracer.suspend_tracing():
            result = original(work, *args, **kwargs)
            tracer.recorder.call_locked_with_error_handling(
                tracer.pending_collectives.scan_completed_collective_outputs
            )
        return result

    @hide_wrapper_frame
    def wait_for_collective_work(work: Any, *args: Any, **kwargs: Any) -> Any:
        return (wait_and_scan_collective_outputs if tracer.pending_collectives.outputs else original)(
            work, *args, **kwargs
        )

    patches.patch_attribute_until_closed(torch.distributed.Work, "wait", wait_for_collective_work)


def install_frombuffer_hook(tracer: DispatchTracer, patches: PatchStack) -> None:
    original = torch.frombuffer

    @skip_dynamo_recursively
    def record_frombuffer_operator(tensor: torch.Tensor) -> None:
        state = tracer.scope_tracker.thread_local.state
        if not state.in_dispatch and (
            pending_operator := tracer.begin_recording_region_as_operator(
                "torch.frombuffer", (), sys._getframe(1), "load"
            )
        ):
            tracer.finish_operator(state, pending_operator, tensor)

    @hide_wrapper_frame
    @functools.wraps(original)
    def call_frombuffer_and_record(*args: Any, **kwargs: Any) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        tensor = tracer.trampolines.call_via_call_site_trampoline(original, args, kwargs)
        record_frombuffer_operator(tensor)
        return tensor

    patches.patch_attribute_until_closed(torch, "frombuffer", call_frombuffer_and_record)


def install_deepcopy_hook(tracer: DispatchTracer, patches: PatchStack) -> None:
    """Record `deepcopy` of a tensor as a clone. It copies the storage as bytes, which would break the dataflow."""
    original = torch.Tensor.__deepcopy__
    clone_call, _ = CallParser().parse_dispatched_operator_call(torch.ops.aten.clone.default, (torch.Tensor(),), {})

    @skip_dynamo_recursively
    def copy_and_record_clone(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
        state = tracer.scope_tracker.thread_local.state
        if state.in_dispatch or not state.is_attached or type(tensor) is not torch.Tensor:
            return original(tensor, memo)
        with tracer.suspend_tracing():
            copy = original(tensor, memo)
            if pending_operator := tracer.begin_recording_undispatched_call(clone_call, [tensor], sys._getframe(1)):
                tracer.finish_operator(state, pending_operator, copy)
        return copy

    @hide_wrapper_frame
    @functools.wraps(original)
    def deepcopy_tensor(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
        return (original if torch.compiler.is_dynamo_compiling() else copy_and_record_clone)(tensor, memo)

    patches.patch_attribute_until_closed(torch.Tensor, "__deepcopy__", deepcopy_tensor)
