"""Base adapter that records each inference of a program's sessions by running it a second time on an observed copy."""

import functools
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opscope.adapters.onnx.inference_recorder import InferenceRecorder
from opscope.adapters.onnx.runtime_protocols import ModelObserver
from opscope.backend.runtime_target import NamedValues
from opscope.errors import OpscopeError, WatchpointError
from opscope.recording.recorder import Recorder
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.recording.source_location import USER_CODE, SourceFileClassifier, SourceSiteCache
from opscope.store.schema import CallSite


class GraphRuntimeAdapter:
    """Base class of the ONNX Runtime and OpenVINO adapters."""

    def __init__(self, recorder: Recorder, patches: PatchStack, main_path: Path | None, package: Any) -> None:
        self.recorder, self._package = recorder, package
        self._patches, self._sites = patches, SourceSiteCache()
        self._file_kinds = SourceFileClassifier(Path(package.__file__).parent, [main_path] if main_path else [])
        self._reporters: weakref.WeakKeyDictionary[Any, InferenceRecorder | None] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        self._in_inference = False

    def update_hooks(self) -> None:
        pass

    def finish_recording(self, results_unread: bool) -> None:
        self._reporters.clear()

    def _find_call_site(self) -> CallSite:
        """Return the site of the innermost stack frame in the user's code."""
        frame: Any = sys._getframe()
        while frame and self._file_kinds[frame.f_code.co_filename] != USER_CODE:
            frame = frame.f_back
        return (
            self._sites[None, None, (frame.f_code.co_filename, frame.f_lineno), (None, None)] if frame else CallSite()
        )

    def record_inference(
        self,
        owner: Any,
        model_name: str,
        create_observer: Callable[[Path], ModelObserver],
        get_values: Callable[[], tuple[NamedValues, NamedValues]],
        state: Any = None,
    ) -> None:
        """Record the inference that `owner` has just run, starting from `state`.

        `get_values` returns its inputs and outputs, and `create_observer` builds the observed copy of the model.
        """
        recorder = self.recorder
        with self._lock:
            if self._in_inference or recorder.is_stopped:
                return
            self._in_inference = True
            try:
                if recorder.has_step_ended:
                    recorder.call_locked_with_error_handling(recorder.begin_step)
                if recorder.is_recording and owner not in self._reporters:
                    self._reporters[owner] = None  # If creating the observer fails, it is not retried.
                    temporary_directory = self._patches.enter_context(tempfile.TemporaryDirectory(prefix="opscope-"))
                    self._reporters[owner] = InferenceRecorder(
                        recorder, create_observer(Path(temporary_directory)), model_name
                    )
                    self._set_run_framework()
                if recorder.is_recording and (reporter := self._reporters[owner]):
                    reporter.record_inference(*get_values(), self._find_call_site(), state)
            except WatchpointError:
                raise
            except OpscopeError as error:
                recorder.add_unobserved_work_note(f"An inference of {model_name} was left unrecorded: {error}")
            except Exception as error:
                recorder.handle_error(error)
            finally:
                self._in_inference = False
                recorder.call_locked_with_error_handling(recorder.end_step, "model")
            recorder.run_deferred_actions()

    def _set_run_framework(self) -> None:
        """Store this runtime as the run's framework. Importing alone does not count: a program may import a framework
        only to load data.
        """
        self.recorder.writer.update_metadata(
            framework=self._package.__name__, framework_version=self._package.__version__
        )

    def wrap_method_to_report_unrecorded(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an inference `method` that cannot be recorded, so that each call is reported as unobserved work."""

        @functools.wraps(method)
        def report_and_call(*args: Any, **kwargs: Any) -> Any:
            self.recorder.add_unobserved_work_note(f"Inferences through {method.__name__} were left unrecorded.")
            return method(*args, **kwargs)

        return report_and_call
