"""Observe `Tensor.data_ptr()`, through which ctypes, cffi, CuPy and other launchers access a tensor's memory."""

import functools
import sys
from types import FrameType

import torch

from opscope.adapters.pytorch.external.kernel_call_wrapper import should_record_launch
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import hide_wrapper_frame, skip_dynamo_recursively
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.recording.reversible_monkey_patches import PatchStack


def _skip_accessor_frame(frame: FrameType | None) -> FrameType | None:
    """A function with one variable, such as `def get_pointer(tensor)`, only passes the address on to its caller."""
    return frame.f_back if frame and frame.f_code.co_nlocals == frame.f_code.co_argcount == 1 else frame


def _is_internal_call_via_torch_function(frame: FrameType | None) -> bool:
    """Under a function mode, such as `set_default_device`, opscope's own `data_ptr` calls come back to the wrapper."""
    if frame is None or frame.f_code.co_name != "__torch_function__":
        return False
    while frame is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("opscope.")


def install_data_ptr_hook(tracer: DispatchTracer, patches: PatchStack) -> None:
    original = torch.Tensor.data_ptr

    def track_data_ptr_as_kernel_operand(
        tensor: torch.Tensor, frame: FrameType | None, is_launch_observed: bool
    ) -> None:
        state, tensor_ref = (
            tracer.scope_tracker.thread_local.state,
            tracer.tensor_resolver.resolve_tensor_to_storage_ref(tensor),
        )
        is_in_flight = any(
            output.tensor_ref.storage is tensor_ref.storage for output in tracer.pending_collectives.outputs
        )
        if is_launch_observed and not is_in_flight and tensor_ref.content is not None:
            tracer.kernel_tracker.track_data_ptr_as_kernel_operand(
                state, tensor, tensor_ref, tracer.scope_tracker.build_current_operator_scope(state, frame, ())
            )
        else:
            tensor_ref.storage.may_be_modified = True

    @skip_dynamo_recursively
    def record_data_ptr_access(tensor: torch.Tensor) -> None:
        if _is_internal_call_via_torch_function(sys._getframe(1).f_back):
            return
        if not (
            tracer.scope_tracker.thread_local.state.in_dispatch
            or torch.nn.parameter.is_lazy(tensor)
            or torch.compiler.is_compiling()
        ):
            frame, is_launch_observed = _skip_accessor_frame(sys._getframe(1).f_back), should_record_launch(tracer)
            with tracer.suspend_tracing():
                tracer.recorder.call_locked_with_error_handling(
                    track_data_ptr_as_kernel_operand, tensor, frame, is_launch_observed
                )

    @hide_wrapper_frame
    @functools.wraps(original)
    def data_ptr(tensor: torch.Tensor) -> int:
        if not torch.compiler.is_dynamo_compiling() and tracer.recorder.is_tracing_enabled:
            record_data_ptr_access(tensor)
        return original(tensor)

    patches.patch_attribute_until_closed(torch.Tensor, "data_ptr", data_ptr)
