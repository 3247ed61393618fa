"""Run a function that launches kernels, and record what it wrote outside the dispatcher."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from opscope.adapters.pytorch.tracing import dispatch_mode_stack
from opscope.adapters.pytorch.tracing.call_parser import encode_argument, flatten_tensors
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import skip_dynamo_recursively
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.adapters.pytorch.tracing.scope_tracker import TracerThreadState


def should_record_launch(tracer: DispatchTracer) -> bool:
    """Return False while tracing is off, and inside a region recorded as one operator, such as a compiled graph."""
    if (
        not tracer.recorder.is_tracing_enabled
        or tracer.scope_tracker.thread_local.state.in_dispatch
        or torch.compiler.is_compiling()
    ):
        return False
    return dispatch_mode_stack.is_dispatch_mode_on_stack(tracer)


def _iter_tensors_with_keys(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[torch.Tensor, Hashable]]:
    """Yield each tensor with its parameter. Apex passes a list of lists, and each inner list is one parameter."""
    if isinstance(value, torch.Tensor):
        yield value, path
    elif isinstance(value, list | tuple):
        for index, element in enumerate(value):
            is_list_element = isinstance(value, list) and isinstance(element, torch.Tensor)
            yield from _iter_tensors_with_keys(element, path if is_list_element else (*path, index))


def _begin_external_kernel_launch(
    tracer: DispatchTracer,
    state: TracerThreadState,
    type_name: str,
    arguments: Mapping[str, Any],
    frame: FrameType | None,
) -> None:
    recorder, kernel_tracker, tensor_argument_names = tracer.recorder, tracer.kernel_tracker, list[str]()
    encoded = {name: encode_argument(value, tensor_argument_names, name) for name, value in arguments.items()}
    operands = [pair for name, value in arguments.items() for pair in _iter_tensors_with_keys(value, (type_name, name))]
    tensors = [tensor for tensor, _ in operands]
    scope = tracer.scope_tracker.build_current_operator_scope(state, frame, tensors)
    if tensors and recorder.has_step_ended:
        recorder.begin_step()
    tensor_refs = list(map(tracer.tensor_resolver.resolve_tensor_to_storage_ref, tensors))
    tracer.pending_collectives.scan_completed_collective_outputs(tensor_refs)
    for tensor_ref in tensor_refs:
        kernel_tracker.record_kernel_writes_before_access(tensor_ref, is_read=False)
    launch = kernel_tracker.create_external_kernel_launch(type_name, encoded, is_running=True)
    state.running_launch, state.pointer_launch = (launch, scope), None
    for (tensor, parameter_key), tensor_ref in zip(operands, tensor_refs, strict=True):
        kernel_tracker.track_kernel_operand_with_baseline(launch, tensor, tensor_ref, scope, parameter_key)


def _finish_external_kernel_launch(
    tracer: DispatchTracer, state: TracerThreadState, result: Any, has_raised: bool
) -> None:
    if state.running_launch:
        results = list(map(tracer.tensor_resolver.resolve_tensor_to_storage_ref, flatten_tensors([result])))
        tracer.kernel_tracker.record_writes_of_finished_launch(*state.running_launch, results, has_raised)


@skip_dynamo_recursively
def run_and_record_launch(
    tracer: DispatchTracer,
    type_name: str,
    arguments: Mapping[str, Any],
    frame: FrameType | None,
    run_kernel: Callable[[], Any],
) -> Any:
    """Return `run_kernel()`. `arguments` are the kernel's arguments by name, and `frame` is the frame that launches
    it.
    """
    state, recorder = tracer.scope_tracker.thread_local.state, tracer.recorder
    outer_launch, state.running_launch = state.running_launch, None
    result, has_raised = None, True
    try:
        with tracer.suspend_tracing():
            recorder.call_locked_with_error_handling(
                _begin_external_kernel_launch, tracer, state, type_name, arguments, frame
            )
        result, has_raised = run_kernel(), False
        return result
    finally:
        with tracer.suspend_tracing():
            recorder.call_locked_with_error_handling(_finish_external_kernel_launch, tracer, state, result, has_raised)
        state.running_launch = outer_launch
        if not has_raised:
            tracer.run_deferred_actions()
