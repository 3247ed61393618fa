"""`opscope.record` and the lifecycle of a recording: create the run, record into it, close it and export it."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from opscope.adapters import disable_telemetry, torch_version_check
from opscope.backend.adapter_protocol import StepGuardAdapter
from opscope.errors import UsageError, require_packages
from opscope.formats.exporter.post_recording_export_config import ExportPlan, resolve_options_and_export_plan
from opscope.recording.options import RecordingOptions
from opscope.recording.script_runner import is_exception_a_failure_exit
from opscope.session import child_process_session
from opscope.session.active_recordings import active_recordings
from opscope.session.base_recording import BaseRecording
from opscope.session.child_process_hooks import RecordingPropagator
from opscope.session.descendant_streams import (
    count_recorded_operators,
    list_descendant_streams,
    wait_for_descendant_streams,
)
from opscope.session.inherited_recording_suspension import SuspendedSession
from opscope.session.inherited_state import InheritedState
from opscope.session.os_exit_hook import install_exit_hook
from opscope.session.stream_setup import build_process_metadata, create_stream_and_inherited_state
from opscope.session.unrecorded_processes import PreexistingChildren
from opscope.store import run_layout
from opscope.store.coded_user_notes import UNMATCHED_CODES, Note, NoteCode
from opscope.store.directory_creation_and_deletion import delete_stream
from opscope.store.distributed_job_detection import JobLaunch, detect_distributed_job_and_rank
from opscope.store.local_and_remote_paths import reject_url_output_path
from opscope.store.note_serialization import serialize_notes
from opscope.store.stream_creation import StreamClaim
from opscope.store.stream_metadata_schema import RunMetadata
from opscope.text.warnings_and_progress import print_warning

if TYPE_CHECKING:
    from opscope.formats.exporter.export_result import ExportResult
    from opscope.recording.recorder import Recorder
    from opscope.store.hit_and_summary_events import Summary

_NO_FRAMEWORK_NOTE = "The program never imported torch, mindspore, onnxruntime or openvino, so nothing was recorded."
_PREEXISTING_CHILD_NOTE = (
    "A child process that was started before the `with` block ran during it, and was left unrecorded. "
    "Start it inside the block, or use `opscope record`."
)


def record(
    out: str | os.PathLike[str] | None = None, *, config: str | os.PathLike[str] | None = None, **options: Any
) -> "Recording":
    """Record the `with` block into the directory `out`. The keywords are the options of `opscope record`."""
    recording_options, plan = resolve_options_and_export_plan({"out": out, **options}, config)
    return Recording(recording_options, plan=plan)


def _is_restarted_job(launch_info: JobLaunch) -> bool:
    return bool(launch_info.requeue_count) or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


class Recording(BaseRecording):
    """The context manager that `record` returns. `path` is the run directory, and `exported` is the export result once
    the recording has ended.
    """

    records_children = True

    def __init__(
        self,
        options: RecordingOptions,
        main_path: Path | None = None,
        attaches_frameworks: bool = True,
        plan: ExportPlan | None = None,
    ) -> None:
        """With `attaches_frameworks`, attach an adapter to each framework that the program imports. Otherwise the
        caller reports operators to the recorder.
        """
        if options.out is None:
            raise UsageError("missing output directory: pass `--out DIRECTORY`, or `out=` to `opscope.record()`")
        reject_url_output_path(options.out)
        super().__init__(options, Path(options.out).expanduser().absolute(), main_path, attaches_frameworks)
        self.out = options.out
        self._export_plan = plan
        self.exported: ExportResult | None = None
        self._summary_callbacks: list[Callable[[list[Summary]], Any]] = []
        self._claim: StreamClaim | None = None
        self._preexisting_children: PreexistingChildren | None = None
        self._suspended_session: SuspendedSession | None = None
        """The recording that this process had inherited, which is suspended until this one ends."""
        self._is_descendant = self._is_forked_copy = False
        self._is_rank_selected = True
        self._descendant_operator_count = 0

    def __enter__(self) -> Self:
        if self._attaches_frameworks:
            torch_version_check.require_supported_torch(self._main_path)
        if active_recordings:
            raise UsageError(f"this process is already recording into {active_recordings[0].path}")
        self._adapters, self._recorder, self.propagator = [], None, None
        self._is_forked_copy, self._descendant_operator_count = False, 0
        require_packages("writing events", *["tensorboard"] * bool(self.options.tensorboard))
        disable_telemetry()
        try:
            self._claim_stream_and_attach_frameworks()
        except BaseException:
            self.close(failed=True)
            raise
        return self

    def _claim_stream_and_attach_frameworks(self) -> None:
        launch_info = detect_distributed_job_and_rank()
        ancestor = self._suspend_inherited_recording(launch_info)
        self._is_descendant = ancestor is not None
        self._is_rank_selected = not self.options.ranks or launch_info.rank in self.options.ranks
        # Any other process may be a launcher, whose children have the selected ranks.
        if not self._is_rank_selected and (
            ancestor or not self._attaches_frameworks or launch_info.rank_source not in (None, "task")
        ):
            self._warn_rank_not_selected(launch_info.rank)
            return
        if self._export_plan and not ancestor and not _is_restarted_job(launch_info):
            self._export_plan.print_notes_and_check_export_directory()
        try:
            self._claim, inheritance = create_stream_and_inherited_state(
                self.path, self.options, self._main_path, launch_info, ancestor
            )
        except OSError as error:
            if error.errno not in run_layout.NO_SPACE_ERRNOS:
                raise UsageError(f"cannot record into {self.path}: {error.strerror}") from error
            print_warning(f"cannot record into {self.path}: {error.strerror}. The job continues unrecorded.")
            return
        active_recordings.append(self)
        self._process_metadata = build_process_metadata(inheritance, launch_info)
        self._write_metadata_without_recorder({"state": "open"})
        if self._attaches_frameworks and self.records_children:
            self._preexisting_children = PreexistingChildren() if self._main_path is None else None
            self.propagator = RecordingPropagator(inheritance, self.patches)
        if self._is_rank_selected:
            install_exit_hook(self.patches, self.close_before_exit)
            self.attach_frameworks()

    def _warn_rank_not_selected(self, rank: int) -> None:
        if not rank:
            print_warning(f"rank 0 is not recorded, since ranks={self.options.ranks}.")

    def _suspend_inherited_recording(self, launch_info: JobLaunch) -> InheritedState | None:
        """Close the inherited recording. Return its state if this recording joins the same run, or None."""
        session = child_process_session.close_child_session()
        self._suspended_session = SuspendedSession(session, self.path, self._main_path) if session else None
        if self._suspended_session is None:
            return None
        self._suspended_session.delete_streams_if_root_script_rerun()
        return self._suspended_session.find_inherited_state_if_same_run(launch_info)

    def _resume_inherited_recording(self) -> None:
        session, self._suspended_session = self._suspended_session, None
        if session:
            session.resume_session(has_separate_operators=bool(self.operators) and not self._is_descendant)

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close(failed=is_exception_a_failure_exit(error))

    @property
    def is_on(self) -> bool:
        return self in active_recordings

    def step(self) -> None:
        """End the current step. From the first call on, steps are no longer found automatically."""
        if self.is_on and self._is_rank_selected:
            recorder = self.start()
            recorder.call_locked_with_error_handling(recorder.end_step, "manual")
            self._update_adapter_hooks()
            recorder.run_deferred_actions()

    def pause(self) -> None:
        """Record no operator until `resume`. Steps are still counted, and summaries are still stored."""
        self._set_recording_enabled(False)

    def resume(self) -> None:
        """Continue recording after `pause`."""
        self._set_recording_enabled(True)

    def _set_recording_enabled(self, is_enabled: bool) -> None:
        if self.is_on and self._is_rank_selected:
            recorder = self.start()
            recorder.call_locked_with_error_handling(recorder.set_enabled, is_enabled)
            self._update_adapter_hooks()

    def on_summaries(self, callback: Callable[[list["Summary"]], Any]) -> None:
        """Call `callback` with the summaries of each step, once the next step begins or the recording ends."""
        if not callable(callback):
            raise UsageError(f"on_summaries: callback must be callable, got {callback!r}")
        self._summary_callbacks.append(callback)

    def guard(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the training function `step`. If a light mode rule aborts it, it is run again under full recording."""
        if not self.options.light:
            raise UsageError("guard requires light mode: record with light=True")
        guards = (adapter.guard_step for adapter in self._adapters if isinstance(adapter, StepGuardAdapter))
        return next(guards, lambda step: step)(step)

    def _write_metadata_without_recorder(self, changes: RunMetadata) -> None:
        """Write the metadata of a stream that has no recorder."""
        assert self._claim is not None
        with contextlib.suppress(OSError):
            run_layout.write_json(
                self._claim.stream_directory / run_layout.METADATA_FILE_NAME,
                self._build_metadata() | {"rank": self._claim.rank} | changes,
            )

    def _create_recorder(self) -> "Recorder":
        # Loaded this late so that a script can still set the variables that NumPy reads as it loads.
        from opscope.recording.recorder_factory import create_recorder, open_stream

        assert self._claim is not None
        stream, rank = self._claim.stream_directory, self._claim.rank
        recorder = create_recorder(
            self.options, stream, rank, self._build_metadata(), self.patches, self._summary_callbacks
        )
        open_stream(recorder, self._claim, self.patches)
        if self._export_plan:
            self._export_plan.install_alias_filters_on_recorder(recorder)
        return recorder

    def close(self, failed: bool = False) -> bool:
        """End the recording. Return False if it was not active in this process."""
        if self._is_forked_copy:
            child_process_session.close_child_session(failed)
            return False
        try:
            if was_on := self.is_on:
                self._close_and_export_recording(failed)
        finally:
            self._resume_inherited_recording()
        return was_on

    def _close_and_export_recording(self, failed: bool) -> None:
        try:
            unobserved_work = [_PREEXISTING_CHILD_NOTE] if self._has_unrecorded_preexisting_child() else []
            if self._recorder:
                for description in unobserved_work:
                    self._recorder.add_unobserved_work_note(description)
                notes = self._close_recorder(self._recorder, failed)
            else:
                notes = self._close_stream_without_recorder(failed, unobserved_work)
            if self._claim and not self._is_descendant:
                descendant_streams = wait_for_descendant_streams(self._claim.stream_directory)
                self._descendant_operator_count = count_recorded_operators(descendant_streams)
            self._print_filtered_notes_as_warnings(notes)
            if not self._is_rank_selected and len(streams := self._list_own_and_descendant_streams()) == 1:
                delete_stream(streams[0])
        finally:
            active_recordings.remove(self)
            try:
                self._run_final_deferred_actions(failed)
            finally:
                self.patches.close()
                if (
                    self._export_plan
                    and not self._is_descendant
                    and (self._recorder or self._descendant_operator_count)
                ):
                    self.exported = self._export_plan.export_recorded_ranks_or_warn(
                        self.path, self._list_own_and_descendant_streams()
                    )

    def _has_unrecorded_preexisting_child(self) -> bool:
        """Return whether a child that predates the `with` block ran during it without writing to this run.

        Lightning's other ranks also predate the block, but record into this run with their own blocks.
        """
        pids = self._preexisting_children.list_pids_with_cpu_activity() if self._preexisting_children else set()
        if not pids or self.options.ranks:
            return False
        return not pids <= run_layout.list_local_writer_pids(self.path)

    def _list_own_and_descendant_streams(self) -> list[Path]:
        """Return this process's stream, and those of its descendants unless it is one itself."""
        assert self._claim is not None
        stream = self._claim.stream_directory
        return [stream] if self._is_descendant else [stream, *list_descendant_streams(stream)]

    def _print_filtered_notes_as_warnings(self, notes: list[Note]) -> None:
        assert self._claim is not None
        recorder = self._recorder
        if len(self._list_own_and_descendant_streams()) > 1 and not (
            recorder and (recorder.next_operator_id or recorder.step or recorder.has_step_ended)
        ):
            notes = [note for note in notes if note.code is NoteCode.UNOBSERVED_WORK]
        elif self._descendant_operator_count and recorder:  # A filter need not match in every process.
            notes = [note for note in notes if note.code not in UNMATCHED_CODES]
        elif not self._is_rank_selected:
            self._warn_rank_not_selected(self._claim.rank)
        for note in notes:
            print_warning(note.text)

    def _close_stream_without_recorder(self, failed: bool, unobserved_work: list[str]) -> list[Note]:
        assert self._claim is not None
        notes = [Note(_NO_FRAMEWORK_NOTE)] * self._is_rank_selected
        notes += [Note(description, NoteCode.UNOBSERVED_WORK) for description in unobserved_work]
        self._write_metadata_without_recorder(
            serialize_notes(notes) | {"state": "complete", "failed": bool(failed), "unobserved_work": unobserved_work}
        )
        os.close(self._claim.lease_descriptor)
        return notes

    @property
    def operators(self) -> int:
        """The number of recorded operators. Those of child processes are included once the recording has ended."""
        return (self._recorder.recorded_operator_count if self._recorder else 0) + self._descendant_operator_count

    def detach_after_fork(self) -> None:
        active_recordings.remove(self)
        self._suspended_session, self._is_forked_copy = None, True
        if self._claim and not self._recorder:
            os.close(self._claim.lease_descriptor)
            self.patches.close()
        super().detach_after_fork()


child_process_session.install_fork_handler()
