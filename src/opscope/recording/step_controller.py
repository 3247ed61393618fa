"""Begin and end steps: decide whether each is recorded, rotate segments and enforce the size limit."""

import time
from collections import deque
from collections.abc import Callable

from opscope.recording.options import RecordingOptions
from opscope.recording.recording_state import RecordingState
from opscope.recording.summary_collector import SummaryCollector
from opscope.recording.watchpoint_monitor import WatchpointMonitor
from opscope.store import journal, schema
from opscope.store.stream_writer import StreamWriter


class StepController(RecordingState):
    """Adds step boundaries to the state, with the summary collector and the watchpoint monitor that act on them."""

    def __init__(self, writer: StreamWriter, options: RecordingOptions, first_id: int = 0) -> None:
        super().__init__(writer, options, first_id)
        self.has_manual_steps = options.manual_steps
        self.before_step_end_callbacks: list[Callable[[], None]] = []
        self.after_step_end_callbacks: list[Callable[[], None]] = []
        self.watchpoint_monitor: WatchpointMonitor | None = None
        self.summaries = SummaryCollector(self, self.begin_step)
        self._step_end_cause: str | None = None
        self._rows = writer.rows
        self._step_segments = deque([0] if self.is_recording else [])

    @property
    def will_record_next_operator(self) -> bool:
        """Whether the step of the next operator is recorded. Once a step has ended, that is the following step."""
        return self.is_tracing_enabled if self.has_step_ended else self.is_recording

    def begin_step(self) -> None:
        self.summaries.schedule_step_summary_callbacks()
        self.has_step_ended = False
        self.step = self.dataflow.step = self.step + 1
        self._update_is_recording_for_step()
        if self.is_recording and (self.options.last or self.options.flight):
            # Each step is then self-contained, so any of them can be dropped.
            self._wait_for_scans_and_rotate_segment(seal=False)
            self.dataflow.invalidate_all_tracked_tensor_values()
            self._step_segments.extend([self.writer.segment_index] if self.options.last else [])

    def begin_step_at_index(self, step: int) -> None:
        """Begin the step with index `step`, for sources such as dumps whose steps are already numbered."""
        self.step = step - 1
        self.begin_step()

    def end_step(self, ended_by: str) -> None:
        """End the current step. `ended_by` is the cause; in manual mode every cause except "manual" is ignored."""
        if ended_by == "manual" and not self.has_manual_steps:
            self._switch_to_manual_steps()
        elif self.has_manual_steps and ended_by != "manual":
            return
        if "has_steps" not in self.writer.metadata:
            self.writer.ensure_open()
            self.writer.update_metadata(has_steps=True)
        if self.has_step_ended:
            self.begin_step()
        if self.is_recording:
            self._step_end_cause = ended_by
            try:
                for callback in self.before_step_end_callbacks:
                    callback()
            finally:
                self._step_end_cause = None
            self.capture.wait_for_scans()
            self._rows.steps += journal.pack_step(self.step, schema.STEP_END_REASONS.index(ended_by), time.time_ns())
            while self.options.last and len(self._step_segments) > self.options.last:
                self._step_segments.popleft()
                self.writer.delete_segments_before(self._step_segments[0])
            self._flush_and_enforce_size_limits()
        if self.watchpoint_monitor:
            self.watchpoint_monitor.handle_step_end(ended_by)
        for callback in self.after_step_end_callbacks:
            callback()
        self.has_step_ended = True
        self.is_tracing_enabled = not self.is_stopped and (
            self.is_recording or self.selection.includes_step(self.step + 1)
        )
        if ended_by == "manual":
            self.begin_step()

    def set_enabled(self, is_enabled: bool) -> None:
        """Enable or disable recording immediately, even in the middle of a step."""
        self.selection.is_enabled, self.selection.triggered_steps = is_enabled, range(0)
        if self.has_step_ended:
            self.is_recording &= is_enabled
            self.is_tracing_enabled = not self.is_stopped and self.selection.includes_step(self.step + 1)
        else:
            self._update_is_recording_for_step()

    def enable_recording_for_current_step(self) -> None:
        """Record the rest of the current step, in addition to the steps that a hit has triggered."""
        self.selection.triggered_steps = range(self.step, max(self.selection.triggered_steps.stop, self.step + 1))
        self._update_is_recording_for_step()

    def _update_is_recording_for_step(self) -> None:
        was_recording = self.is_recording
        self.is_recording = self.is_tracing_enabled = not self.is_stopped and self.selection.includes_step(self.step)
        if self.is_recording and not was_recording:
            self.invalidate_dataflow()

    def _switch_to_manual_steps(self) -> None:
        """Merge the automatically detected steps into step 0, which the first `step()` call ends."""
        self.has_manual_steps = True
        if not (self.step or self.has_step_ended):
            return
        self.capture.wait_for_scans()
        self.writer.events.reassign_all_to_step_zero()
        self.summaries.reassign_all_to_step_zero()
        if self.watchpoint_monitor:
            self.watchpoint_monitor.reassign_all_to_step_zero()
        is_step_selected = self.selection.includes_step(0)
        if is_step_selected:
            self.writer.reassign_all_to_step_zero()
            if self.writer.metadata["first_segment"] or not all(
                map(self.selection.includes_step, range(self.step + 1))
            ):
                self.add_note(
                    "Step 0 is incomplete: its end was inferred before step() was called. Pass manual_steps=True."
                )
                self.invalidate_dataflow()
        else:
            self.writer.rotate_segment(seal=False)
            self.writer.delete_segments_before(self.writer.segment_index)
            self.recorded_operator_count = 0
        self._step_segments = deque([self.writer.metadata["first_segment"]] if is_step_selected else [])
        self.step = self.dataflow.step = 0
        self.has_step_ended = False
        self.is_recording = self.is_tracing_enabled = is_step_selected

    def _flush_and_enforce_size_limits(self) -> None:
        self.writer.flush()
        size_limit_bytes = self.options.size_limit_bytes
        if size_limit_bytes is not None and self.writer.size_bytes > size_limit_bytes:
            self._stop_recording_as_incomplete(
                f"the run reached its size limit of {size_limit_bytes:,} bytes", can_write=True
            )
        elif self.writer.is_segment_full:
            self._wait_for_scans_and_rotate_segment(seal=True)

    def _wait_for_scans_and_rotate_segment(self, seal: bool) -> None:
        self.capture.wait_for_scans()
        self.writer.rotate_segment(seal)
