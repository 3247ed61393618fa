"""The part of a recording that every process has: the recorder and one adapter per framework in use."""

import os
import sys
from abc import ABC, abstractmethod
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opscope import summary
from opscope.adapters import FRAMEWORK_PACKAGES, torch_version_check
from opscope.adapters.adapter_loader import load_adapter_class
from opscope.backend.adapter_protocol import Adapter
from opscope.errors import WatchpointError
from opscope.formats.mindspore.dump_config_translation import DUMP_CONFIG_VARIABLE as DUMP_VARIABLE
from opscope.recording.options import RecordingOptions
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.session.child_process_hooks import RecordingPropagator
from opscope.session.sigterm_handler import CLOSE_TIMEOUT_SECONDS
from opscope.store.coded_user_notes import Note
from opscope.store.signal_mask import block_signals
from opscope.store.stream_metadata_schema import ProcessMetadata, RunMetadata
from opscope.text.warnings_and_progress import print_warning
from opscope.version import __version__

if TYPE_CHECKING:
    from opscope.recording.recorder import Recorder


class BaseRecording(ABC):
    """Creates the recorder at first use and attaches the adapters. A subclass provides the stream."""

    def __init__(
        self, options: RecordingOptions, run_directory: Path, main_path: Path | None, attaches_frameworks: bool = True
    ) -> None:
        self.options, self._main_path, self._attaches_frameworks = options, main_path, attaches_frameworks
        self.path = run_directory
        self.patches = PatchStack()
        self.propagator: RecordingPropagator | None = None
        self._adapters: list[Adapter] = []
        self._recorder: Recorder | None = None
        self._process_metadata: ProcessMetadata = {}

    @property
    @abstractmethod
    def is_on(self) -> bool:
        """Whether the recording is active in this process."""

    @abstractmethod
    def _create_recorder(self) -> "Recorder": ...

    def attach_frameworks(self) -> None:
        """Attach an adapter to each framework once the program has imported it."""
        self.patches.patch_attribute_until_closed(summary, "_add_summary", self._add_summary)
        # MindSpore reads only one dump config per process, and the adapter must provide it.
        if dump_config := os.environ.pop(DUMP_VARIABLE, None):
            self.patches.callback(os.environ.setdefault, DUMP_VARIABLE, dump_config)
        for framework in FRAMEWORK_PACKAGES if self._attaches_frameworks else ():
            self.patches.call_after_import(framework, partial(self._attach_adapter, framework))

    def _add_summary(self, kind: str, tag: str, value: Any) -> None:
        recorder = self.start()
        recorder.call_locked_with_error_handling(recorder.writer.ensure_open)
        recorder.call_locked_with_error_handling(recorder.summaries.add_summary, kind, tag, lambda: value)

    def _build_metadata(self) -> RunMetadata:
        return {
            "opscope": __version__,
            "options": self.options.as_json(),
            "program": Path(sys.argv[0]).name,
            "process": self._process_metadata,
        }

    def start(self) -> "Recorder":
        """Return the recorder, and create it at the first call."""
        if self._recorder is None:
            with block_signals():  # NumPy and Arrow start threads as they load.
                import opscope.recording.recorder_factory  # noqa: F401
            self._recorder = self._create_recorder()
        return self._recorder

    def _attach_adapter(self, framework: str) -> None:
        recorder = self.start()

        def create_adapter() -> None:
            if framework == "torch" and (message := torch_version_check.describe_unsupported_torch()):
                print_warning(f"PyTorch is not recorded: {message}")
                recorder.add_unobserved_work_note(f"Nothing of torch was recorded: {message}")
                return
            try:
                adapter_class = load_adapter_class(framework)
            except ModuleNotFoundError as error:
                package = str(error.name).partition(".")[0]
                recorder.add_unobserved_work_note(
                    f"Nothing of {framework} was recorded. It needs: pip install {package}"
                )
            else:
                self._adapters.append(adapter_class(recorder, self.patches, self._main_path))
                self._install_additional_hooks(framework, self._adapters[-1])

        recorder.call_locked_with_error_handling(create_adapter)

    def _install_additional_hooks(self, framework: str, adapter: Adapter) -> None:  # noqa: B027
        """Called after `adapter` has been attached to `framework`. A subclass may override this."""

    def _run_final_deferred_actions(self, failed: bool) -> None:
        try:
            if self._recorder:
                self._recorder.run_deferred_actions()
        except WatchpointError as error:
            if not failed and self._main_path is None:
                raise
            print_warning(str(error))  # The program has ended, so the error cannot be raised in it.

    def _close_recorder(self, recorder: "Recorder", failed: bool) -> list[Note]:
        for adapter in self._adapters:
            recorder.call_locked_with_error_handling(adapter.finish_recording, failed or self._main_path is None)
        recorder.call_locked_with_error_handling(partial(recorder.close, failed=bool(failed)))
        return recorder.notes

    def _close_stream(self, failed: bool) -> None:
        """Close the stream. The adapters' hooks stay installed and forward every call."""
        if self._recorder:
            self._close_recorder(self._recorder, failed)

    def close_before_exit(self, failed: bool) -> None:
        """Close the stream before `os._exit`. A deadlocked process also exits that way, so the wait for the lock has a
        timeout.
        """
        if self.is_on and self._recorder and self._recorder.lock.acquire(timeout=CLOSE_TIMEOUT_SECONDS):
            self._close_stream(failed)

    def detach_after_fork(self) -> None:
        """Call in a forked child, to leave the stream to the parent."""
        if self._recorder:
            self._recorder.detach_after_fork()
        self._update_adapter_hooks()

    def _update_adapter_hooks(self) -> None:
        for adapter in self._adapters:
            adapter.update_hooks()
