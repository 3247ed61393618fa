"""The state that all parts of a recording share, and the handling of errors that occur while recording."""

import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opscope.recording.dataflow_tracker import DataflowTracker
from opscope.recording.operator_selection import OperatorSelection
from opscope.recording.options import RecordingOptions
from opscope.recording.tensor_scan_and_save import TensorCapture
from opscope.store.coded_user_notes import Note, NoteCode
from opscope.store.note_serialization import serialize_notes
from opscope.store.stream_metadata_schema import RunMetadata
from opscope.store.stream_writer import StreamWriter
from opscope.text.plurals_and_suggestions import format_count, pluralize_noun
from opscope.text.warnings_and_progress import print_warning

_MAX_NOTES = 20


class RecordingState:
    """Callers hold `lock`, and pass any exception to `handle_error`: recording must never terminate the job."""

    capture_class = TensorCapture

    def __init__(self, writer: StreamWriter, options: RecordingOptions, first_id: int = 0) -> None:
        self.lock = threading.RLock()
        self.options = options
        self.writer = writer
        self.selection = OperatorSelection(options)
        self.capture = self.capture_class(writer, options)
        self.dataflow = DataflowTracker(writer.rows, self.capture, first_id)
        self.notes: list[Note] = []
        self.unobserved_work: list[str] = []
        self.is_stopped = self.is_in_forked_child = False
        self.next_operator_id = self._first_operator_id = first_id
        self.recorded_operator_count = 0
        self.step = 0
        # Reads of a step's results still belong to it after it has ended. The next step begins with the first other
        # operator.
        self.has_step_ended = False
        self.is_recording = self.is_tracing_enabled = self.selection.includes_step(0)
        self.dataflow.has_unrecorded_operators = not self.is_recording
        self.deferred_actions: list[Callable[[], Any]] = []
        """Actions that may raise or block, such as user callbacks. An adapter calls `run_deferred_actions` where that
        is safe.
        """
        self._stop_event = threading.Event()

    def call_locked_with_error_handling(self, action: Callable[..., Any], *args: Any) -> None:
        """Call `action(*args)` with the lock held unless recording has stopped, and pass any exception to
        `handle_error`.
        """
        with self.lock:
            try:
                if not self.is_stopped:
                    action(*args)
            except Exception as error:
                self.handle_error(error)

    def run_deferred_actions(self) -> None:
        """Run and remove each of `deferred_actions`, without holding the lock."""
        while self.deferred_actions:
            with self.lock:
                next_actions, self.deferred_actions = self.deferred_actions[:1], self.deferred_actions[1:]
            for action in next_actions:
                action()

    def handle_error(self, error: Exception) -> None:
        """Stop recording after an `OSError`. After any other `error`, report unrecorded work and continue."""
        with self.lock:
            if isinstance(error, OSError):
                self._stop_recording_as_incomplete(
                    f"cannot write to {self.writer.stream_directory.parents[1]}: {error.strerror or error}",
                    can_write=False,
                )
                return
            frame = traceback.extract_tb(error.__traceback__)[-1]
            location = f"{Path(frame.filename).name}:{frame.lineno}"
            self.add_unobserved_work_note(f"Something was left unrecorded: {error!r} at {location}.")
            self.invalidate_dataflow()

    def add_note(self, text: str, code: NoteCode = NoteCode.GENERAL) -> None:
        if (note := Note(text, code)) not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.append(note)

    def add_unobserved_work_note(self, description: str) -> None:
        """Store that the program computed something that the run does not contain. No analysis then gives a passing
        verdict.
        """
        self.add_note(description, NoteCode.UNOBSERVED_WORK)
        if description not in self.unobserved_work and len(self.unobserved_work) < _MAX_NOTES:
            self.unobserved_work.append(description)
            self.call_locked_with_error_handling(self.writer.ensure_open)

    def invalidate_dataflow(self) -> None:
        """Invalidate every tracked value, because operators have run unrecorded."""
        self.dataflow.has_unrecorded_operators = True
        self.dataflow.invalidate_all_tracked_tensor_values()

    def _build_final_metadata(self) -> RunMetadata:
        if omitted_count := self.capture.omitted_tensor_count:
            tensors = format_count(omitted_count, "tensor was", "tensors were")
            self.add_note(
                f"{tensors} over a size limit; {pluralize_noun(omitted_count, 'its', 'their')} statistics are kept.",
                NoteCode.TENSOR_SIZE_LIMIT,
            )
        return serialize_notes(self.notes) | {
            "unobserved_work": self.unobserved_work,
            "last_step": self.step,
            "operators_seen": self.next_operator_id - self._first_operator_id,
            "operators_recorded": self.recorded_operator_count,
        }

    def _mark_recording_stopped(self) -> None:
        self.is_stopped = True
        self.is_recording = self.is_tracing_enabled = False
        self._stop_event.set()

    def _stop_recording_as_incomplete(self, reason: str, can_write: bool) -> None:
        """Stop recording for `reason`. Close the stream as incomplete if `can_write`, and abort it otherwise."""
        if self.is_stopped:
            return
        self._mark_recording_stopped()
        print_warning(f"recording stopped in step {self.step}: {reason}. The job continues; the run is incomplete.")
        if can_write:
            self.capture.wait_for_scans()
            self.writer.close(**self._build_final_metadata() | {"state": "incomplete", "reason": reason})
        else:
            self.writer.close_stream_as_incomplete(**self._build_final_metadata() | {"reason": reason})

    def stop_recording_without_writing(self) -> None:
        """Stop recording and release the stream, without writing anything more."""
        self._mark_recording_stopped()
        self.writer.deferred_open = None
        self.writer.release_resources()

    def detach_after_fork(self) -> None:
        """Call in a forked child. Replace the lock, which may never be released there, and leave the stream to the
        parent.
        """
        self.lock = threading.RLock()
        self._stop_event = threading.Event()
        self.is_in_forked_child, self.deferred_actions = True, []
        self.stop_recording_without_writing()
