"""The recorder, which selects the operators that adapters report, assigns their ids and writes them to a stream."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, Unpack

from opscope.recording.operator_call import OperatorCall, OperatorScope
from opscope.recording.options import RecordingOptions
from opscope.recording.recording_control_signals import start_untraced_thread
from opscope.recording.step_controller import StepController
from opscope.recording.tensor_scan_and_save import has_non_finite
from opscope.recording.tensor_storage_and_view_types import Storage, TensorRef, TensorValue
from opscope.store import journal, schema
from opscope.store.journal import pack_op
from opscope.store.schema import AnnotationRow
from opscope.store.stream_metadata_schema import RunMetadata
from opscope.store.stream_writer import StreamWriter

_FLUSH_INTERVAL_SECONDS = 0.4
_FLUSH_THRESHOLD_BYTES = 1 << 17
_MAX_SCANNED_LOOKUP_BYTES = 1 << 24


class Recorder(StepController):
    """Records operators, values and annotations. Callers hold `lock`, and pass any exception to `handle_error`.

    The state and the step logic are base classes rather than members, so that an operator costs no forwarding call.
    """

    def __init__(self, writer: StreamWriter, options: RecordingOptions, first_id: int = 0) -> None:
        super().__init__(writer, options, first_id)
        self._selected_operator: tuple[int, OperatorScope]
        self._is_final_check = False
        self._scans_inputs, self._scans_outputs = options.io != "outputs", options.io != "inputs"

    def start_periodic_flush_thread(self, poll: Callable[[], None] | None = None) -> None:
        """Flush every `_FLUSH_INTERVAL_SECONDS`, even while the program hangs, and call `poll` after each flush."""

        def run_flush_loop() -> None:
            while not self._stop_event.wait(_FLUSH_INTERVAL_SECONDS):
                self.call_locked_with_error_handling(self.capture.collect_finished_device_scans)
                self.call_locked_with_error_handling(self.writer.flush)
                self.call_locked_with_error_handling(self.writer.renew_lease)
                if poll:
                    poll()

        start_untraced_thread(run_flush_loop)

    def assign_operator_id_if_selected(
        self, call: OperatorCall, scope: OperatorScope, belongs_to_ended_step: bool = False
    ) -> int:
        """Return the operator id for `call`, or -1 if the step or operator filters exclude it.

        After -1, call `DataflowTracker.mark_storage_values_stale` for every storage that the operator writes.
        """
        if self.writer.deferred_open:
            self.writer.ensure_open()
        if self.has_step_ended and not belongs_to_ended_step:
            self.begin_step()
        if not self.is_recording:
            return -1
        operator_id = self.next_operator_id
        self.next_operator_id += 1
        if self.selection.has_operator_filters and not (
            self.selection.includes_operator(
                operator_id, call.row.type, scope.node, scope.site.module, scope.context.phase, scope.site.model
            )
            or (self.watchpoint_monitor and self.watchpoint_monitor.is_operator_required_by_rule(call, scope))
        ):
            self.dataflow.has_unrecorded_operators = True
            return -1
        self._selected_operator = operator_id, scope
        return operator_id

    def record_inputs(self, call: OperatorCall, tensor_refs: Sequence[TensorRef]) -> list[TensorValue]:
        """Return the scanned value of each input. Call this before the operator runs, since it may overwrite them."""
        if self.watchpoint_monitor:
            operator_id, scope = self._selected_operator
            self.watchpoint_monitor.copy_inputs_before_overwrite(operator_id, call, scope, tensor_refs)
        should_scan = call.reads_input
        if call.is_lookup and tensor_refs[0].view.layout.nbytes > _MAX_SCANNED_LOOKUP_BYTES:
            should_scan = [False, *should_scan[1:]]
        return list(map(self.dataflow.read_value, tensor_refs, should_scan if self._scans_inputs else repeat(False)))

    def record_operator(
        self,
        operator_id: int,
        call: OperatorCall,
        scope: OperatorScope,
        inputs: Sequence[TensorValue],
        outputs: Sequence[tuple[TensorRef, TensorValue | None]],
        start_ns: int,
        end_ns: int,
        random_state_id: int = -1,
        is_plain_transpose: bool = False,
        error: str | None = None,
    ) -> None:
        """Record an operator that has run. Each of `outputs` is a tensor with the input value that it is a view of, or
        None.
        """
        dataflow, rows = self.dataflow, self._rows
        output_values: list[TensorValue] = []
        for tensor_ref, base in outputs:
            if base is not None:
                value = dataflow.record_view_output_value(
                    tensor_ref, base, operator_id, len(output_values), is_plain_transpose
                )
            else:
                value = dataflow.record_operator_output_write(tensor_ref, operator_id, len(output_values))
                if self._scans_outputs and not call.has_lazy_outputs:
                    self.capture.scan_and_store_tensor_value(value, tensor_ref)
            output_values.append(value)
        row = pack_op(
            operator_id, self.step, rows.calls[call], rows.sites[scope.site], rows.nodes[scope.node],
            rows.contexts[scope.context], scope.forward_operator_id, random_state_id, start_ns, end_ns - start_ns,
            len(inputs), len(output_values),
        )  # fmt: skip
        input_ids, output_ids = [value.id for value in inputs], [value.id for value in output_values]
        # These three statements contain no call, so that Ctrl-C cannot separate a row from its input and output ids.
        rows.ops += row
        rows.inputs += input_ids
        rows.outputs += output_ids
        self.recorded_operator_count += 1
        if self.watchpoint_monitor:
            results = [(value, tensor_ref) for value, (tensor_ref, _) in zip(output_values, outputs, strict=True)]
            self.watchpoint_monitor.check_watchpoints_after_operator(operator_id, call, scope, inputs, results, error)
        if len(rows.ops) > _FLUSH_THRESHOLD_BYTES:
            self._flush_and_enforce_size_limits()

    def record_local_error_rows(self, operator_id: int, rows: Iterable[tuple[Any, ...]]) -> None:
        """Store the local errors of the outputs of operator `operator_id`."""
        self._rows.checks += b"".join(journal.pack_check(operator_id, *row) for row in rows)

    def write_value_annotation_row(self, value: TensorValue, label: AnnotationRow) -> None:
        self._rows.marks += journal.pack_mark(value.id, self.step, self.next_operator_id - 1, self._rows.labels[label])
        if self.watchpoint_monitor:
            self.watchpoint_monitor.track_annotation_if_non_finite(label, value)

    def record_named_tensor(self, tensor_ref: TensorRef, label: AnnotationRow) -> None:
        """Record that `tensor_ref` is a parameter, a buffer, a gradient or optimizer state."""
        is_requested = label.role in schema.WEIGHT_ROLES and self.selection.is_weight_matched_by_filter(
            label.name or ""
        )
        is_filtered_out = (
            self.selection.has_operator_filters
            and not self.dataflow.has_value_in_current_epoch(tensor_ref)
            and not is_requested
        )
        is_filtered_out = is_filtered_out and not (
            self.watchpoint_monitor
            and self.watchpoint_monitor.engine.get_named_tensor_rules(label.role, label.name or "")
        )
        if (is_filtered_out or not self.is_recording) and not (
            self._is_final_check and self.capture.contains_non_finite(tensor_ref)
        ):
            return
        value = self.dataflow.resolve_tensor_value_without_scan(tensor_ref)
        if value.label != label:
            if self._scans_inputs and (value.scan_owner or value).scan_record is None:
                value = self.dataflow.read_value(tensor_ref)
            value.label = label
            self.write_value_annotation_row(value, label)
        if self.watchpoint_monitor:
            self.watchpoint_monitor.check_watchpoints_on_named_tensor(label, value, tensor_ref, self._step_end_cause)

    def enable_final_non_finite_weight_scan(self) -> None:
        """Call when the run ends. From then on, weights that a filter excluded are scanned too, and recorded if
        non-finite.
        """
        self._is_final_check = True
        if not self.is_recording:
            self.invalidate_dataflow()

    def record_tensor_read_outside_operator(self, tensor_ref: TensorRef, label: AnnotationRow) -> None:
        """Record that the program used `tensor_ref` outside any operator, for example by printing it."""
        if self.selection.has_operator_filters and not self.dataflow.has_value_in_current_epoch(tensor_ref):
            # Its statistics still show whether a NaN reached this point.
            value = self.dataflow.resolve_tensor_value_without_scan(tensor_ref)
            self.capture.scan_and_store_tensor_value(value, tensor_ref, store_data=False)
        else:
            value = self.dataflow.read_value(tensor_ref)
        self.write_value_annotation_row(value, label)

    def annotate_live_non_finite_values(self, storages: Iterable[Storage]) -> None:
        """Annotate the non-finite values that the program still references, and may read after the recording ends."""
        for storage in storages:
            for value in storage.segments:
                if has_non_finite((value.scan_owner or value).scan_record):
                    self.write_value_annotation_row(value, AnnotationRow("alive"))

    def close(self, **metadata: Unpack[RunMetadata]) -> None:
        self.capture.wait_for_scans()
        self.summaries.schedule_step_summary_callbacks()
        if self.watchpoint_monitor:
            self.writer.update_metadata(**metadata)  # Whether the program failed affects which NaN counts as harmful.
            self.watchpoint_monitor.close()
        if metadata.get("failed"):
            self.writer.write_buffered_steps()
        self.notes += self.selection.describe_unmatched_filters(
            self.step + 1, self.next_operator_id - self._first_operator_id, self.recorded_operator_count
        )
        self.writer.close(**self._build_final_metadata() | metadata)
        self._mark_recording_stopped()
