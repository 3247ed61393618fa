"""Track the tensors that kernels outside the dispatcher have access to, and find the ones that they wrote.

An operand is pending from the moment a kernel can reach it until it has been checked. It is checked before an operator
or the program uses its memory, when a wrapped call returns, and at the end of the step. Memory that was written through
a raw pointer stays pending, since the program may launch again with the same address.
"""

from collections.abc import Hashable, Sequence
from time import time_ns
from typing import Protocol

import torch

from opscope.adapters.pytorch.external.launch_and_operand_types import (
    ExternalKernelLaunch,
    KernelOperand,
    copy_elements_if_non_finite,
    get_baseline_scan_for_write_check,
)
from opscope.adapters.pytorch.external.launch_recording import record_launch_as_opaque_operator
from opscope.adapters.pytorch.private_api import get_next_sequence_number, is_forward_grad_enabled
from opscope.adapters.pytorch.tracing.call_parser import TorchCall
from opscope.adapters.pytorch.tracing.scope_tracker import ScopeTracker, TracerThreadState
from opscope.adapters.pytorch.tracing.tensor_storage_resolver import TensorResolver
from opscope.adapters.pytorch.tracing.weak_tensor_ref import WeakTensorRef
from opscope.recording.operator_call import OperatorScope
from opscope.recording.recorder import Recorder
from opscope.recording.tensor_storage_and_view_types import Storage, TensorRef

POINTER_WRITE_TYPE = "native.pointer_write"
MAX_PENDING_COUNT = 1 << 14
MAX_OPERANDS_PER_STORAGE = 256
# These prepare arguments, as `contiguous()` and `zeros()` do, and may run between two `data_ptr()` calls of one launch.
_PREPARING_KINDS = ("view", "allocate", "fill", "move", "load")


class TracerContext(Protocol):
    """The attributes of the tracer that `KernelWriteTracker` uses. A DataLoader worker replaces `recorder` and
    `TensorResolver` for each batch, so they are read at each use.
    """

    recorder: Recorder
    tensor_resolver: TensorResolver
    scope_tracker: ScopeTracker


class KernelWriteTracker:
    """Every call requires that the recorder's lock is held and the dispatch mode is detached."""

    def __init__(self, tracer: TracerContext) -> None:
        self._tracer = tracer
        self.pending_operands: dict[Storage, list[KernelOperand]] = {}
        self._output_parameters: set[Hashable] = set()

    def create_external_kernel_launch(
        self, type_name: str, arguments: dict[str, object], is_running: bool = False
    ) -> ExternalKernelLaunch:
        # Outside inference mode, only `Function.apply` turns forward-mode gradients off. It has just made its node.
        is_in_function = not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())
        sequence_number = get_next_sequence_number() - 1 if is_in_function else None
        return ExternalKernelLaunch(self._tracer.recorder, type_name, arguments, time_ns(), is_running, sequence_number)

    def track_kernel_operand_with_baseline(
        self,
        launch: ExternalKernelLaunch,
        tensor: torch.Tensor,
        tensor_ref: TensorRef,
        scope: OperatorScope,
        parameter_key: Hashable = None,
    ) -> None:
        recorder, dataflow = launch.recorder, launch.recorder.dataflow
        is_uninitialized = dataflow.is_uninitialized(tensor_ref)
        value = None
        if recorder.is_recording and (
            not recorder.selection.has_operator_filters or dataflow.has_value_in_current_epoch(tensor_ref)
        ):
            may_have_changed = tensor_ref.storage.is_volatile or tensor_ref.storage.may_be_modified
            is_scanned = may_have_changed or (launch.is_running and recorder.options.io != "outputs")
            value = dataflow.read_value(tensor_ref, is_scanned and not is_uninitialized)
        baseline = get_baseline_scan_for_write_check(recorder.capture, value, tensor_ref)
        initial_elements = copy_elements_if_non_finite(baseline, tensor_ref) if is_uninitialized else None
        weak_ref = WeakTensorRef(tensor, tensor_ref)
        self._add_pending_operand(
            KernelOperand(launch, weak_ref, scope, value, baseline, is_uninitialized, initial_elements, parameter_key)
        )

    def track_data_ptr_as_kernel_operand(
        self, state: TracerThreadState, tensor: torch.Tensor, tensor_ref: TensorRef, scope: OperatorScope
    ) -> None:
        """The program has taken the address of `tensor`. Consecutive addresses count as arguments of one launch."""
        if len(self.pending_operands) > MAX_PENDING_COUNT:
            self.record_all_pending_kernel_writes()
        for oldest in self.pending_operands.get(tensor_ref.storage, [])[:-MAX_OPERANDS_PER_STORAGE]:
            if oldest.is_pending and not oldest.launch.is_running:
                self._record_launch_if_operand_written(oldest, is_read=False)
        for operand in self._find_overlapping_operands(tensor_ref):
            is_repeated = operand.launch is state.pointer_launch and operand.scope.site == scope.site
            if is_repeated and operand.tensor_ref.view is tensor_ref.view and not operand.is_uninitialized:
                return
            if operand.is_pending and not operand.launch.is_running:
                self._record_launch_if_operand_written(operand, is_read=False)
        if state.pointer_launch is None or state.pointer_launch.recorder is not self._tracer.recorder:
            state.pointer_launch = self.create_external_kernel_launch(POINTER_WRITE_TYPE, {})
        self.track_kernel_operand_with_baseline(state.pointer_launch, tensor, tensor_ref, scope)
        tensor_ref.storage.may_be_modified = True  # For readers that do not come through this class.

    def record_kernel_writes_to_op_inputs(
        self, state: TracerThreadState, call: TorchCall, tensor_refs: Sequence[TensorRef]
    ) -> None:
        """Record the kernels that wrote to memory which `call` is about to use."""
        state.overwritten_operands = []
        for slot, tensor_ref in enumerate(tensor_refs):
            if tensor_ref.storage in self.pending_operands and (call.reads_input[slot] or slot in call.written_slots):
                for operand in self._find_overlapping_operands(tensor_ref):
                    if operand.is_pending:
                        self._record_launch_if_operand_written(
                            operand, call.reads_input[slot], is_unmodified=slot not in call.written_slots
                        )
                    is_overwritten = not call.reads_input[slot] and tensor_ref.view.covers_view(operand.tensor_ref.view)
                    if is_overwritten or (operand.launch.is_running and slot in call.written_slots):
                        state.overwritten_operands.append(operand)
        if call.row.kind not in _PREPARING_KINDS:
            state.pointer_launch = None

    def track_op_outputs_as_kernel_operands(
        self, state: TracerThreadState, outputs: Sequence[tuple[torch.Tensor, TensorRef]]
    ) -> None:
        """Keep tracking overwritten operands, whose addresses stay valid, and add `outputs` to a running extension's
        launch.
        """
        overwritten, state.overwritten_operands = state.overwritten_operands, []
        for operand in overwritten:
            inputs = operand.launch.repeated_inputs
            launch = operand.launch if inputs is None else self._create_launch_with_reused_pointers(inputs)
            self._add_pending_operand(self._create_operand_with_new_baseline(launch, operand.tensor_ref, operand.scope))
        if state.running_launch:
            launch, scope = state.running_launch
            for tensor, tensor_ref in outputs:
                if not any(operand.launch is launch for operand in self._find_overlapping_operands(tensor_ref)):
                    self.track_kernel_operand_with_baseline(launch, tensor, tensor_ref, scope)

    def record_kernel_writes_before_access(self, tensor_ref: TensorRef, is_read: bool = True) -> None:
        """Record the kernels that wrote to `tensor_ref`, before an access that is not an operator."""
        for operand in self._find_overlapping_operands(tensor_ref):
            if operand.is_pending:
                self._record_launch_if_operand_written(operand, is_read, is_unmodified=True)

    def record_all_pending_kernel_writes(self) -> None:
        for operand in [operand for operands in self.pending_operands.values() for operand in operands]:
            if operand.is_pending and not operand.launch.is_running:
                self._record_launch_if_operand_written(
                    operand, is_read=False, is_unmodified=len(self.pending_operands) <= MAX_PENDING_COUNT // 2
                )
        self._tracer.scope_tracker.thread_local.state.pointer_launch = None

    def record_writes_of_finished_launch(
        self, launch: ExternalKernelLaunch, scope: OperatorScope, results: Sequence[TensorRef], has_raised: bool
    ) -> None:
        """Record the writes of `launch`, whose wrapped call has ended, and stop tracking its operands."""
        launch.is_running = False
        try:
            written_operands = self._find_written_kernel_operands(launch, has_raised)
            new_outputs = [
                tensor_ref
                for tensor_ref in results
                if not tensor_ref.storage.segments and tensor_ref.storage not in self.pending_operands
            ]
            if written_operands or new_outputs:
                self._record_launch_and_link_autograd_node(launch, written_operands, scope, new_outputs)
        finally:
            for operand in launch.operands:
                self._remove_pending_operand(operand)
            launch.operands.clear()

    def _find_written_kernel_operands(self, launch: ExternalKernelLaunch, has_raised: bool) -> list[KernelOperand]:
        """Return the operands that count as outputs of `launch`.

        A kernel may store the bits that were already there, and must still yield an operator of the same signature. So
        uninitialized operands count as outputs, as does any parameter through which the kernel has written before.
        """
        pending = [operand for operand in launch.operands if operand.is_pending]
        written_operands = set()
        for operand in pending:
            is_output = operand.is_uninitialized or operand.parameter_key in self._output_parameters
            if self._was_operand_written_by_kernel(operand, is_output and not has_raised):
                written_operands.add(operand)
                is_aliased = len(self._find_overlapping_operands(operand.tensor_ref)) > 1
                if operand.parameter_key and not (operand.is_uninitialized or is_aliased):
                    self._output_parameters.add(operand.parameter_key)
        parameters = set() if has_raised else self._output_parameters
        return [operand for operand in pending if operand in written_operands or operand.parameter_key in parameters]

    def _find_overlapping_operands(self, tensor_ref: TensorRef | WeakTensorRef) -> list[KernelOperand]:
        return [
            operand
            for operand in self.pending_operands.get(tensor_ref.storage, ())
            if operand.tensor_ref.view.overlaps_view(tensor_ref.view)
        ]

    def _was_operand_written_by_kernel(self, operand: KernelOperand, is_output: bool = False) -> bool:
        if not operand.tensor_ref.is_alive:
            return False
        return is_output or operand.launch.recorder.capture.has_content_changed(
            operand.baseline, operand.tensor_ref.to_tensor_ref(self._tracer.tensor_resolver)
        )

    def _remove_pending_operand(self, operand: KernelOperand) -> None:
        if operand.is_pending:
            operand.is_pending, operand.initial_elements, storage = False, None, operand.tensor_ref.storage
            self.pending_operands[storage].remove(operand)
            if not self.pending_operands[storage]:
                del self.pending_operands[storage]

    def _clear_storage_modified_flag(self, operand: KernelOperand) -> None:
        storage, view = operand.tensor_ref.storage, operand.tensor_ref.view
        if all(view.covers_view(value.view) for value in storage.segments):
            storage.may_be_modified = False

    def _record_launch_if_operand_written(
        self, operand: KernelOperand, is_read: bool, is_unmodified: bool = False
    ) -> None:
        """Record the launch of `operand` if it was written. Uninitialized memory that is read counts as written.

        `is_unmodified` means that the caller does not write the memory, so the baseline remains valid for a later
        write.
        """
        launch = operand.launch
        if self._is_kernel_operand_stale(operand):
            self._remove_pending_operand(operand)
            return
        if self._was_operand_written_by_kernel(operand, is_read and operand.is_uninitialized):
            others = (other for other in launch.operands if other.is_pending and other is not operand)
            written_operands = {operand, *filter(self._was_operand_written_by_kernel, others)}
            self._record_writes_of_unfinished_launch(
                launch, [other for other in launch.operands if other in written_operands]
            )
        if not is_unmodified:
            for other in list(self.pending_operands.get(operand.tensor_ref.storage, ())):
                if other.tensor_ref is operand.tensor_ref:
                    self._remove_pending_operand(other)
        elif not launch.is_running and launch.repeated_inputs is None:
            self._remove_pending_operand(operand)
        self._clear_storage_modified_flag(operand)

    def _is_kernel_operand_stale(self, operand: KernelOperand) -> bool:
        """Return whether `operand` is freed, belongs to an earlier DataLoader batch, or may have been written by other
        code.
        """
        recorder, value = operand.launch.recorder, operand.value
        if recorder is not self._tracer.recorder or not operand.tensor_ref.is_alive:
            return True
        if value is None or operand.launch.repeated_inputs is None:
            return False
        if not recorder.dataflow.is_in_current_epoch(value):
            return recorder.dataflow.has_unrecorded_operators
        return operand.tensor_ref.storage.is_view_written_since_value_id(operand.tensor_ref.view, value.id + 1)

    def _record_writes_of_unfinished_launch(
        self, launch: ExternalKernelLaunch, written_operands: list[KernelOperand]
    ) -> None:
        """Record `written_operands` of a launch that is still running or whose end is unknown."""
        inputs = launch.repeated_inputs or []
        if launch.repeated_inputs is None:
            excluded = set(written_operands)
            inputs = [operand.tensor_ref for operand in launch.operands if operand not in excluded]
        else:
            launch.operands += [
                self._create_operand_with_new_baseline(launch, tensor_ref, written_operands[0].scope)
                for tensor_ref in inputs
                if tensor_ref.is_alive
            ]
        for scope in dict.fromkeys(operand.scope for operand in written_operands):
            outputs = [operand for operand in written_operands if operand.scope == scope]
            self._record_launch_and_link_autograd_node(launch, outputs, scope)
            for operand in outputs:
                self._remove_pending_operand(operand)
                self._clear_storage_modified_flag(operand)
        # The program may keep the addresses. An optimizer's weights are checked after each of its steps anyway.
        successor = launch if launch.is_running else self._create_launch_with_reused_pointers(inputs)
        for operand in written_operands:
            if launch.is_running or operand.scope.context.phase != "optimizer":
                self._add_pending_operand(
                    self._create_operand_with_new_baseline(successor, operand.tensor_ref, operand.scope)
                )
        state = self._tracer.scope_tracker.thread_local.state
        if state.pointer_launch is launch:
            # Addresses that were taken after the last output may be arguments of the next launch.
            state.pointer_launch = next_launch = self.create_external_kernel_launch(POINTER_WRITE_TYPE, {})
            next_launch.operands = launch.operands[launch.operands.index(written_operands[-1]) + 1 :]
            for operand in next_launch.operands:
                operand.launch = next_launch

    def _create_launch_with_reused_pointers(self, inputs: list[WeakTensorRef]) -> ExternalKernelLaunch:
        return ExternalKernelLaunch(self._tracer.recorder, POINTER_WRITE_TYPE, {}, time_ns(), repeated_inputs=inputs)

    def _create_operand_with_new_baseline(
        self, launch: ExternalKernelLaunch, weak_ref: WeakTensorRef, scope: OperatorScope
    ) -> KernelOperand:
        """Return an operand for the current contents of `weak_ref`."""
        tensor_ref, dataflow = weak_ref.to_tensor_ref(self._tracer.tensor_resolver), launch.recorder.dataflow
        value = (
            dataflow.resolve_tensor_value_without_scan(tensor_ref)
            if dataflow.has_value_in_current_epoch(tensor_ref)
            else None
        )
        baseline = get_baseline_scan_for_write_check(launch.recorder.capture, value, tensor_ref)
        return KernelOperand(launch, weak_ref, scope, value, baseline, is_pending=False)

    def _add_pending_operand(self, operand: KernelOperand) -> None:
        operand.is_pending = True
        operand.launch.operands.append(operand)
        self.pending_operands.setdefault(operand.tensor_ref.storage, []).append(operand)

    def _record_launch_and_link_autograd_node(
        self,
        launch: ExternalKernelLaunch,
        written_operands: list[KernelOperand],
        scope: OperatorScope,
        new_outputs: Sequence[TensorRef] = (),
    ) -> None:
        operator_id = record_launch_as_opaque_operator(
            launch, written_operands, scope, self._tracer.tensor_resolver, new_outputs
        )
        if launch.autograd_sequence_number is not None and scope.context.phase != "backward":
            self._tracer.scope_tracker.thread_local.state.forward_links.link_autograd_node_to_operator(
                launch.autograd_sequence_number, scope.site, operator_id
            )
