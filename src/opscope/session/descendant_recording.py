"""The recording that a child process makes automatically into its ancestor's run."""

from pathlib import Path
from typing import TYPE_CHECKING

from opscope.backend.adapter_protocol import Adapter
from opscope.recording.options import RecordingOptions, deserialize_options
from opscope.session.base_recording import BaseRecording
from opscope.session.child_process_hooks import RecordingPropagator
from opscope.session.sigterm_handler import install_sigterm_stream_closer
from opscope.session.stream_setup import build_process_metadata
from opscope.session.unrecorded_processes import make_unique_child_stream_path
from opscope.store import run_layout
from opscope.store.coded_user_notes import Note, NoteCode
from opscope.store.directory_creation_and_deletion import delete_stream
from opscope.store.distributed_job_detection import detect_distributed_job_and_rank, hash_rank_environment_variables
from opscope.store.stream_creation import StreamClaim

if TYPE_CHECKING:
    from opscope.recording.recorder import Recorder


class DescendantRecording(BaseRecording):
    """The stream is created at the first operator, so a process that runs no operator creates no stream."""

    def __init__(self, propagator: RecordingPropagator, options: RecordingOptions | None, is_forked: bool) -> None:
        """If `options` is None, the options are read from the inherited state."""
        self._inheritance = inheritance = propagator.inheritance.append_current_process_to_lineage()
        self._option_notes = [] if options else [Note(text, NoteCode(code)) for text, code in inheritance.notes]
        options = options or deserialize_options(inheritance.options)
        super().__init__(options, inheritance.run_directory, Path(inheritance.main) if inheritance.main else None)
        self._is_forked = is_forked
        self.propagator = propagator
        self._stream_directory = make_unique_child_stream_path(inheritance)
        self._is_closed = False
        self._propagate_rank_variables()

    def _propagate_rank_variables(self) -> None:
        assert self.propagator
        self.propagator.export_inherited_state_to_environ(
            self._inheritance._replace(rank_variables=hash_rank_environment_variables())
        )

    @property
    def is_on(self) -> bool:
        return not self._is_closed

    def _create_recorder(self) -> "Recorder":
        from opscope.recording.recorder_factory import create_recorder

        metadata = self._build_metadata() | {"program": self._inheritance.program}
        recorder = create_recorder(self.options, self._stream_directory, 0, metadata, self.patches, [])
        recorder.writer.deferred_open = lambda: self._open_stream(recorder)
        return recorder

    def _install_additional_hooks(self, framework: str, adapter: Adapter) -> None:
        if self._is_forked and self._recorder:
            from opscope.scan.cpu_scanner import CpuScanner

            # GNU OpenMP deadlocks in a forked child if the parent has used its threads.
            self._recorder.capture.scanner = CpuScanner()

    def _open_stream(self, recorder: "Recorder") -> None:
        from opscope.recording.recorder_factory import open_stream

        inheritance, selected_ranks = self._inheritance, self.options.ranks
        if not inheritance.is_recording_active() or (
            selected_ranks and detect_distributed_job_and_rank().rank not in selected_ranks
        ):
            recorder.stop_recording_without_writing()
            return
        launch_info = detect_distributed_job_and_rank(
            reads_environment=hash_rank_environment_variables() != inheritance.rank_variables
        )
        self._propagate_rank_variables()
        recorder.writer.rank = launch_info.rank
        recorder.writer.update_metadata(rank=launch_info.rank, process=build_process_metadata(inheritance, launch_info))
        recorder.notes += self._option_notes
        try:
            descriptor = run_layout.create_stream_directory_with_lease(self._stream_directory)
        except OSError as error:
            recorder.handle_error(error)
            return
        claim = StreamClaim(
            self._stream_directory, launch_info.rank, descriptor, reserve_bytes=inheritance.reserve_bytes
        )
        open_stream(recorder, claim, self.patches, None if inheritance.main else self._close_stream_if_parent_ended)
        install_sigterm_stream_closer(recorder, self._close_stream, self.patches)

    def _close_stream_if_parent_ended(self) -> None:
        if not self._inheritance.is_recording_active():
            self._close_stream()

    def _close_stream(self, failed: bool = False) -> None:
        """Close the stream, from any thread. The adapters' hooks stay installed and forward every call."""
        if recorder := self._recorder:
            with recorder.lock:
                if recorder.writer.was_opened:
                    self._close_recorder(recorder, failed)
                else:
                    recorder.stop_recording_without_writing()

    def close(self, failed: bool = False) -> bool:
        was_on, self._is_closed = self.is_on, True
        if was_on:
            try:
                self._close_stream(failed)
                self._run_final_deferred_actions(failed=True)  # The program has ended, so a hit cannot be raised in it.
            finally:
                self.patches.close()
        return was_on

    def delete_streams(self) -> None:
        """Delete this process's streams. Call `close` first."""
        for stream in list(self._stream_directory.parent.glob(f"{self._stream_directory.name}*")):
            delete_stream(stream)

    def detach_after_fork(self) -> None:
        self._is_closed = True
        super().detach_after_fork()
