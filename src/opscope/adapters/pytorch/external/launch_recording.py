"""Record the writes of a kernel launch as an operator of kind `opaque`."""

import json
from collections.abc import Sequence
from time import time_ns

from opscope.adapters.pytorch.external.launch_and_operand_types import ExternalKernelLaunch, KernelOperand
from opscope.adapters.pytorch.tracing.call_parser import TorchCall
from opscope.adapters.pytorch.tracing.tensor_storage_resolver import TensorResolver
from opscope.recording.operator_call import OperatorScope
from opscope.recording.recorder import Recorder
from opscope.recording.tensor_scan_and_save import has_non_finite
from opscope.recording.tensor_storage_and_view_types import TensorRef, TensorValue
from opscope.store.schema import CallRow


def record_launch_as_opaque_operator(
    launch: ExternalKernelLaunch,
    written_operands: Sequence[KernelOperand],
    scope: OperatorScope,
    tensor_resolver: TensorResolver,
    new_outputs: Sequence[TensorRef] = (),
) -> int:
    """Return the operator id, or -1 if a filter excludes it. `new_outputs` are results that no operator allocated."""
    recorder, operands = launch.recorder, launch.operands
    outputs = {operand: operand.tensor_ref.to_tensor_ref(tensor_resolver) for operand in written_operands}
    # NaN or Inf that the kernel left untouched in a `torch.empty` buffer must be traced to the allocation.
    partly_written = {
        operand for operand, tensor_ref in outputs.items() if operand.has_non_finite_only_from_allocation(tensor_ref)
    }
    is_read = [not operand.is_uninitialized or operand in partly_written for operand in operands]
    unread_slots = tuple(slot for slot, is_slot_read in enumerate(is_read) if not is_slot_read)
    row = CallRow(launch.type_name, None, "opaque", json.dumps(launch.arguments), unread_slots)
    call = TorchCall(row, is_read, [slot for slot, operand in enumerate(operands) if operand in outputs])
    all_refs = (*new_outputs, *outputs.values())
    output_refs = list({(tensor_ref.storage, tensor_ref.view): tensor_ref for tensor_ref in all_refs}.values())

    operator_id = recorder.assign_operator_id_if_selected(call, scope)
    if operator_id < 0:
        for tensor_ref in output_refs:
            recorder.dataflow.mark_storage_values_stale(tensor_ref.storage)
        return -1
    input_refs = [_get_operand_tensor_ref(operand, operand in outputs, tensor_resolver) for operand in operands]
    if recorder.watchpoint_monitor:
        recorder.watchpoint_monitor.copy_inputs_before_overwrite(operator_id, call, scope, input_refs)
    inputs = [
        _resolve_and_scan_operand_value(recorder, *entry) for entry in zip(operands, input_refs, is_read, strict=True)
    ]
    recorder.record_operator(
        operator_id, call, scope, inputs, [(tensor_ref, None) for tensor_ref in output_refs], launch.start_ns, time_ns()
    )
    if partly_written and not any(_is_non_finite_input(operand) for operand in operands):
        for operand in partly_written:
            recorder.dataflow.resolve_tensor_value_without_scan(outputs[operand]).is_partly_uninitialized = True
    return operator_id


def _get_operand_tensor_ref(operand: KernelOperand, is_written: bool, tensor_resolver: TensorResolver) -> TensorRef:
    """Return the reference to `operand`. It has content only if the storage still holds what the kernel read."""
    is_intact = operand.is_pending and not is_written
    return (
        operand.tensor_ref.to_tensor_ref(tensor_resolver)
        if is_intact
        else TensorRef(operand.tensor_ref.storage, operand.tensor_ref.view, None)
    )


def _resolve_and_scan_operand_value(
    recorder: Recorder, operand: KernelOperand, tensor_ref: TensorRef, is_read: bool
) -> TensorValue:
    value = operand.value
    if value is None or not recorder.dataflow.is_in_current_epoch(value):
        value = recorder.dataflow.resolve_tensor_value_without_scan(tensor_ref)
    if is_read and recorder.options.io != "outputs" and (value.scan_owner or value).scan_record is None:
        baseline = operand.baseline
        record = (baseline.scan_owner or baseline).scan_record
        if tensor_ref.content is not None:
            recorder.capture.scan_and_store_tensor_value(value, tensor_ref)
        elif record is not None and value.is_transposed == baseline.is_transposed:
            recorder.capture.add_scan_record(value, bytes(record))
    return value


def _is_non_finite_input(operand: KernelOperand) -> bool:
    return not operand.is_uninitialized and has_non_finite(
        (operand.baseline.scan_owner or operand.baseline).scan_record
    )
