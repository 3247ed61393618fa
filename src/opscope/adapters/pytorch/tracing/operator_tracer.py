"""Report a PyTorch operator to the recorder: its inputs before it runs, and its outputs and writes afterwards."""

from collections.abc import Sequence
from time import time_ns
from types import FrameType
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn import Parameter

from opscope.adapters.pytorch import kernel_settings, operator_traits
from opscope.adapters.pytorch.distributed.pending_collectives import PendingCollectives
from opscope.adapters.pytorch.external.kernel_write_tracker import KernelWriteTracker
from opscope.adapters.pytorch.tracing.call_parser import TorchCall, create_code_region_operator_call, flatten_tensors
from opscope.adapters.pytorch.tracing.scope_tracker import ScopeTracker, TracerThreadState
from opscope.adapters.pytorch.tracing.tensor_storage_resolver import ParameterMarkingResolver, TensorResolver
from opscope.operators.operator_spec import OperatorKind
from opscope.recording.operator_call import OperatorScope
from opscope.recording.recorder import Recorder
from opscope.recording.source_location import format_location
from opscope.recording.tensor_storage_and_view_types import TensorRef, TensorValue
from opscope.store.schema import AnnotationRow


class PendingTorchOperator(Struct):
    """An operator whose inputs have been recorded, but not yet its outputs."""

    operator_id: int
    call: TorchCall
    scope: OperatorScope
    input_tensors: list[torch.Tensor]
    input_refs: list[TensorRef]
    input_values: list[TensorValue]
    rng_state_id: int
    start_ns: int


class OperatorTracer:
    """Translates PyTorch calls and tensors into the recorder's operators and values. `DispatchTracer` intercepts the
    calls.
    """

    def __init__(self, recorder: Recorder, scope_tracker: ScopeTracker) -> None:
        self.recorder = recorder
        self.scope_tracker = scope_tracker
        self.tensor_resolver = TensorResolver() if recorder.options.weights else ParameterMarkingResolver()
        self.pending_collectives = PendingCollectives(recorder, self.tensor_resolver)
        self.kernel_tracker = KernelWriteTracker(self)
        recorder.before_step_end_callbacks.insert(0, self.kernel_tracker.record_all_pending_kernel_writes)
        self._thread_local = scope_tracker.thread_local

    def begin_operator(
        self,
        state: TracerThreadState,
        call: TorchCall,
        tensors: list[torch.Tensor],
        frame: FrameType | None,
        args: Any,
        kwargs: Any,
    ) -> PendingTorchOperator | None:
        """Record the inputs of `call`. Return None if the operator is not recorded."""
        recorder = self.recorder
        if state.mode_sensitive_output is not None:
            self._wrap_mode_sensitive_backward(state)
        if (state.expected_probe_operators or call.sets_storage) and _is_part_of_storage_byte_probe(
            state, call, tensors
        ):
            return None
        scope = self.scope_tracker.build_current_operator_scope(state, frame, tensors)
        with recorder.lock:
            input_refs = None
            if self.kernel_tracker.pending_operands:
                input_refs = list(map(self.tensor_resolver.resolve_tensor_to_storage_ref, tensors))
                self.kernel_tracker.record_kernel_writes_to_op_inputs(state, call, input_refs)
            operator_id = recorder.assign_operator_id_if_selected(
                call, scope, state.belongs_to_ended_step or call.is_host_read
            )
            if operator_id < 0:
                state.forward_links.link_new_autograd_nodes_to_operator(
                    scope.site, recorder.next_operator_id - 1 if recorder.is_recording else -1, tensors
                )
                if recorder.is_recording:
                    self._track_filtered_operator_effects(call, tensors, scope)
                return None
            state.forward_links.link_new_autograd_nodes_to_operator(scope.site, operator_id, tensors)
            input_refs = input_refs or [
                self.tensor_resolver.resolve_tensor_to_storage_ref(tensor) for tensor in tensors
            ]
            if self.pending_collectives.outputs:
                self.pending_collectives.scan_completed_collective_outputs(() if call.is_view else input_refs)
            if call.is_host_read and scope.context.phase != "optimizer":
                self.report_if_tensor_changed_unrecorded(
                    input_refs[0], f"A tensor that was read{format_location(scope.site)}"
                )
            inputs = recorder.record_inputs(call, input_refs)
            rng_state_id = self._record_rng_state(operator_id, args, kwargs, tensors) if call.is_random else -1
        return PendingTorchOperator(operator_id, call, scope, tensors, input_refs, inputs, rng_state_id, time_ns())

    def begin_recording_region_as_operator(
        self, type_name: str, values: Sequence[Any], frame: FrameType | None, kind: OperatorKind = "opaque"
    ) -> PendingTorchOperator | None:
        """Begin recording a code region as one operator with the inputs `values`."""
        if not self.recorder.is_tracing_enabled:
            return None
        return self.begin_recording_undispatched_call(
            create_code_region_operator_call(type_name, values, kind), flatten_tensors(values), frame
        )

    def begin_recording_undispatched_call(
        self, call: TorchCall, tensors: list[torch.Tensor], frame: FrameType | None
    ) -> PendingTorchOperator | None:
        """Begin recording an operator that does not pass through the dispatcher."""
        try:
            if self.recorder.is_tracing_enabled:
                return self.begin_operator(self._thread_local.state, call, tensors, frame, (), {})
        except Exception as error:
            self.recorder.handle_error(error)
        return None

    def _track_filtered_operator_effects(
        self, call: TorchCall, tensors: list[torch.Tensor], scope: OperatorScope
    ) -> None:
        """Invalidate the storages that a filtered-out operator writes, and record its host read, if any."""
        for slot in range(len(tensors)) if call.row.kind == "opaque" else call.written_slots:
            self.recorder.dataflow.mark_storage_values_stale(
                self.tensor_resolver.resolve_tensor_to_storage_ref(tensors[slot]).storage
            )
        if call.row.kind == "read" and scope.context.phase != "optimizer":
            self.recorder.record_tensor_read_outside_operator(
                self.tensor_resolver.resolve_tensor_to_storage_ref(tensors[0]),
                AnnotationRow("read", "item", scope.site.file, scope.site.line),
            )

    def _record_rng_state(self, operator_id: int, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> int:
        """Record the state of the operator's generator, and return its value id, or -1 during a CUDA graph capture."""
        device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return -1
        generators = (argument for argument in (*args, *kwargs.values()) if isinstance(argument, torch.Generator))
        state_tensor = (next(generators, None) or kernel_settings.get_default_rng_generator(device)).get_state()
        value = self.recorder.dataflow.read_value(
            tensor_ref := self.tensor_resolver.resolve_tensor_to_storage_ref(state_tensor)
        )
        if self.recorder.watchpoint_monitor:
            self.recorder.watchpoint_monitor.save_random_state(operator_id, value, tensor_ref)
        return value.id

    def finish_operator(
        self,
        state: TracerThreadState,
        pending_operator: PendingTorchOperator,
        result: Any,
        written_slots: Sequence[int] = (),
    ) -> None:
        """Record the outputs of `pending_operator`. `written_slots`, if not empty, overrides the writes that its call
        declares.
        """
        end_ns = time_ns()
        call, scope, tensors = pending_operator.call, pending_operator.scope, pending_operator.input_tensors
        input_refs, inputs = pending_operator.input_refs, pending_operator.input_values
        recorder = self.recorder
        with recorder.lock:
            if recorder.is_stopped:
                return
            try:
                results = [result] if type(result) is Tensor else flatten_tensors([result])
                overwritten_tensors = {}
                if call.may_write_undeclared:
                    written_slots = self._find_undeclared_writes(input_refs, inputs, results)
                for slot in written_slots or call.written_slots:
                    overwritten_tensors[id(tensors[slot])] = tensors[slot]
                outputs: list[tuple[TensorRef, TensorValue | None]] = []
                for tensor in results:
                    tensor_ref, base_value = self.tensor_resolver.resolve_tensor_to_storage_ref(tensor), None
                    if tensor_ref.storage.segments and overwritten_tensors.pop(id(tensor), None) is None:
                        base_value = _find_view_base(tensor_ref, input_refs, inputs)
                        if call.sets_storage and any(
                            stored_value.view.overlaps_view(tensor_ref.view)
                            for stored_value in tensor_ref.storage.segments
                        ):
                            # `set_` writes no elements, so the storage keeps its existing value.
                            base_value = recorder.dataflow.resolve_tensor_value_without_scan(tensor_ref)
                    outputs.append((tensor_ref, base_value))
                if overwritten_tensors:
                    result_ids = set(map(id, results))
                    outputs += [
                        (self.tensor_resolver.resolve_tensor_to_storage_ref(input_tensor), None)
                        for key, input_tensor in overwritten_tensors.items()
                        if key not in result_ids
                    ]
                is_routine_transpose = False
                if call.is_view and input_refs:  # A Python number may be passed instead of the tensor.
                    # In inference mode `reshape`, `contiguous` and `to` are not decomposed, and may copy.
                    first_output_ref, _ = outputs[0] if outputs else (None, None)
                    is_copy = first_output_ref and first_output_ref.storage is not input_refs[0].storage
                    if is_copy and results[0] is not tensors[0]:
                        call = call.convert_view_call_to_copy()
                        inputs = recorder.record_inputs(call, input_refs)
                    elif call.is_transpose:
                        # A transpose by autograd cannot be a user error, and a parameter's is the same in every step.
                        is_routine_transpose = scope.node.name is not None or type(tensors[0]) is Parameter
                elif call.needs_special_handling:
                    self._label_host_reads_and_sensitive_outputs(state, pending_operator, results)
                recorder.record_operator(
                    pending_operator.operator_id,
                    call,
                    scope,
                    inputs,
                    outputs,
                    pending_operator.start_ns,
                    end_ns,
                    pending_operator.rng_state_id,
                    is_routine_transpose,
                )
                if (state.running_launch or state.overwritten_operands or call.is_allocation) and not call.is_view:
                    self._track_allocations_and_kernel_writes(
                        state, call, call.list_results_and_mutated_inputs(tensors, results)
                    )
                if call.is_collective:
                    self.pending_collectives.track_pending_collective_outputs(
                        call, call.list_results_and_mutated_inputs(tensors, results), result
                    )
                elif call.waits_for_collective:
                    self.pending_collectives.scan_completed_collective_outputs(input_refs)
            except Exception as error:
                recorder.handle_error(error)

    def _find_undeclared_writes(
        self, input_refs: list[TensorRef], inputs: list[TensorValue], results: list[Tensor]
    ) -> list[int]:
        """Check the inputs that are uninitialized or returned, and all inputs of an operator that returns no tensor."""
        dataflow, result_storages = (
            self.recorder.dataflow,
            [self.tensor_resolver.resolve_tensor_to_storage_ref(tensor).storage for tensor in results],
        )
        return [
            slot
            for slot, (tensor_ref, value) in enumerate(zip(input_refs, inputs, strict=True))
            if (not results or tensor_ref.storage in result_storages or dataflow.is_uninitialized(tensor_ref))
            and (dataflow.is_uninitialized(tensor_ref) or dataflow.has_content_changed(tensor_ref, value))
        ]

    def _track_allocations_and_kernel_writes(
        self, state: TracerThreadState, call: TorchCall, outputs: list[Tensor]
    ) -> None:
        output_refs = list(map(self.tensor_resolver.resolve_tensor_to_storage_ref, outputs))
        for tensor_ref in output_refs if call.is_allocation else ():
            tensor_ref.storage.segments[-1].unwritten_ranges = ((tensor_ref.view.start, tensor_ref.view.end),)
        if state.running_launch or state.overwritten_operands:
            self.kernel_tracker.track_op_outputs_as_kernel_operands(state, list(zip(outputs, output_refs, strict=True)))

    def _label_host_reads_and_sensitive_outputs(
        self, state: TracerThreadState, pending_operator: PendingTorchOperator, results: list[torch.Tensor]
    ) -> None:
        """Label the inputs of a host read, or store the output of an operator with a mode-sensitive backward."""
        call, site, context = pending_operator.call, pending_operator.scope.site, pending_operator.scope.context
        if call.is_host_read:
            if context.phase != "optimizer":
                for value in pending_operator.input_values:
                    self.recorder.write_value_annotation_row(value, AnnotationRow("read", "item", site.file, site.line))
        elif call.has_opaque_backward:
            state.mode_sensitive_output = results[0]

    def _record_operator_error(self, pending_operator: PendingTorchOperator, error: Exception) -> None:
        call, scope, inputs = pending_operator.call, pending_operator.scope, pending_operator.input_values
        message = str(error).partition("\n")[0][:280]
        self.recorder.record_operator(
            pending_operator.operator_id, call, scope, inputs, (), pending_operator.start_ns, time_ns(), error=message
        )
        label = AnnotationRow("raised", f"{call.row.type}: {message}", scope.site.file, scope.site.line)
        for value, is_read in zip(inputs, call.reads_input, strict=True):
            if is_read:
                self.recorder.write_value_annotation_row(value, label)
        for slot in call.written_slots:
            pending_operator.input_refs[slot].storage.may_be_modified = True

    def record_tensor_access(self, tensor: torch.Tensor, label: AnnotationRow) -> None:
        """Record a use of `tensor` that is not an operator."""
        tensor_ref = self.tensor_resolver.resolve_tensor_to_storage_ref(tensor)
        self.kernel_tracker.record_kernel_writes_before_access(tensor_ref)
        if label.role == "read":
            self.pending_collectives.scan_completed_collective_outputs([tensor_ref])
            self.report_if_tensor_changed_unrecorded(tensor_ref, f"A tensor that was read{format_location(label)}")
        self.recorder.record_tensor_read_outside_operator(tensor_ref, label)

    def report_if_tensor_changed_unrecorded(self, tensor_ref: TensorRef, subject: str) -> None:
        """Report unrecorded work if `tensor_ref` has changed since its last scan. `subject` names the tensor in the
        message.
        """
        if self.recorder.dataflow.detect_unobserved_write(tensor_ref):
            self.recorder.add_unobserved_work_note(f"{subject} was changed by code that was not recorded.")

    def _wrap_mode_sensitive_backward(self, state: TracerThreadState) -> None:
        """Make the backward node of `state.mode_sensitive_output` run without the dispatch mode."""
        raise NotImplementedError


def _is_part_of_storage_byte_probe(state: TracerThreadState, call: TorchCall, tensors: list[torch.Tensor]) -> bool:
    """Return whether `call` is part of PyTorch's one-byte probe of a storage, and update the expected operators.

    The program never receives that byte, and multithreaded loaders probe in nondeterministic order.
    """
    expected, state.expected_probe_operators = state.expected_probe_operators, ()
    if not tensors or tensors[0].dtype is not torch.uint8:
        return False
    if call.sets_storage:
        state.expected_probe_operators = (
            operator_traits.STORAGE_PROBE_OPS if call.row.overload == "source_Storage" else ()
        )
        return False
    if call.row.type == expected[-1]:
        state.expected_probe_operators = expected[:-1]
        return True
    return False


def _find_view_base(output: TensorRef, input_refs: list[TensorRef], inputs: list[TensorValue]) -> TensorValue | None:
    """Return the input value that shares the storage of `output`, or None."""
    if input_refs and input_refs[0].storage is output.storage:
        return inputs[0]
    return next(
        (value for tensor_ref, value in zip(input_refs, inputs, strict=True) if tensor_ref.storage is output.storage),
        None,
    )
