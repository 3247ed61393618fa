"""Detect the updates of an optimizer whose kernels use addresses cached in an earlier step."""

from time import time_ns
from types import FrameType

import torch

from opscope.adapters.pytorch.external.launch_and_operand_types import ExternalKernelLaunch, KernelOperand
from opscope.adapters.pytorch.external.launch_recording import record_launch_as_opaque_operator
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.adapters.pytorch.tracing.weak_tensor_ref import WeakTensorRef
from opscope.recording.tensor_storage_and_view_types import TensorValue

OPTIMIZER_STEP_TYPE = "native.optimizer_step"


def record_undispatched_optimizer_writes(
    tracer: DispatchTracer, optimizer: torch.optim.Optimizer, first_value_id: int, frame: FrameType | None
) -> None:
    """Check the trainable parameters that have no value with an id from `first_value_id` on, and their state."""
    recorder, dataflow = tracer.recorder, tracer.recorder.dataflow
    tracer.kernel_tracker.record_all_pending_kernel_writes()
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        tensor_ref = tracer.tensor_resolver.resolve_tensor_to_storage_ref(parameter)
        if not (
            parameter.requires_grad and dataflow.has_value_in_current_epoch(tensor_ref)
        ) or tensor_ref.storage.is_view_written_since_value_id(tensor_ref.view, first_value_id):
            continue
        state = optimizer.state.get(parameter)
        candidates = {"parameter": parameter, "gradient": parameter.grad if parameter.is_leaf else None}
        candidates |= {f"state.{key}": tensor for key, tensor in state.items()} if isinstance(state, dict) else {}
        tensors = {name: tensor for name, tensor in candidates.items() if isinstance(tensor, torch.Tensor)}
        arguments = {name: {"tensor": slot} for slot, name in enumerate(tensors)}
        launch = ExternalKernelLaunch(recorder, OPTIMIZER_STEP_TYPE, arguments, time_ns())
        scope, written_operands = (
            tracer.scope_tracker.build_current_operator_scope(tracer.scope_tracker.thread_local.state, frame, ()),
            [],
        )
        for tensor in tensors.values():
            tensor_ref = tracer.tensor_resolver.resolve_tensor_to_storage_ref(tensor)
            value = (
                dataflow.resolve_tensor_value_without_scan(tensor_ref)
                if dataflow.has_value_in_current_epoch(tensor_ref)
                else None
            )
            operand = KernelOperand(
                launch, WeakTensorRef(tensor, tensor_ref), scope, value, value or TensorValue(-1, tensor_ref.view, 0)
            )
            launch.operands.append(operand)
            if dataflow.has_content_changed(tensor_ref, operand.baseline):
                written_operands.append(operand)
        if written_operands:
            record_launch_as_opaque_operator(launch, written_operands, scope, tracer.tensor_resolver)
