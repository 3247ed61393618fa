"""Track the current cell, source line and phase of the recorded program, and call the recorder without affecting the
program.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import mindspore
from mindspore.graph.api import _pynative_executor

from opscope.adapters.mindspore.live_dataflow_builder import LiveOperatorSink
from opscope.adapters.mindspore.tensor_conversion import collect_tensors, to_tensor_source
from opscope.recording.dump_item_types import TensorSource
from opscope.recording.recorder import Recorder
from opscope.recording.source_location import (
    LIBRARY_CODE,
    NO_SOURCE_LINE,
    USER_CODE,
    SourceFileClassifier,
    SourceSiteCache,
)
from opscope.store.schema import AnnotationRow, CallSite, GraphNodeRow


class ForwardOperatorRef(NamedTuple):
    """The forward operator of a backward node. `id` is -1 if it was not recorded."""

    site: CallSite
    id: int = -1
    inputs: tuple[TensorSource, ...] = ()


class RunningBackwardNode(NamedTuple):
    node: GraphNodeRow
    forward_operator: ForwardOperatorRef


class MindSporeProgramState:
    def __init__(self, recorder: Recorder, main_path: Path | None) -> None:
        self.recorder, self.sink = recorder, LiveOperatorSink(recorder)
        self.phase = "setup" if main_path else "forward"
        self.cell_stack: list[tuple[str | None, str | None]] = []
        """The model name and the module path of each cell that is being called."""
        self.backward_node: RunningBackwardNode | None = None
        """The most recent autograd node during a backward pass, with its forward operator."""
        self.backward_frame: Any = None
        self.weight_names: set[str] = set()
        self.is_suspended = False
        """True inside an operator, a graph, the compiler or the recorder."""
        self._thread_id = threading.get_ident()
        self._file_kinds = SourceFileClassifier(Path(mindspore.__file__).parent, [main_path] if main_path else [])
        self._sites = SourceSiteCache()

    @property
    def is_recorded_thread(self) -> bool:
        return threading.get_ident() == self._thread_id

    @property
    def is_tracing(self) -> bool:
        return not self.is_suspended and not self.recorder.is_stopped and self.is_recorded_thread

    def report_work_on_unrecorded_thread(self, description: str) -> None:
        """Report `description` as unobserved work if the caller is not on the recorded thread."""
        if not self.is_recorded_thread:
            self.recorder.call_locked_with_error_handling(self.recorder.add_unobserved_work_note, description)

    @contextmanager
    def suspend_tracing(self) -> Iterator[None]:
        previous_value, self.is_suspended = self.is_suspended, True
        try:
            yield
        finally:
            self.is_suspended = previous_value

    @contextmanager
    def enter_phase(self, phase: str) -> Iterator[None]:
        previous_phase, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = "forward" if previous_phase == "setup" else previous_phase

    def end_setup_phase(self) -> None:
        self.phase = "forward" if self.phase == "setup" else self.phase

    def call_untraced_and_catch_errors[Result](self, action: Callable[..., Result], *args: Any) -> Result | None:
        """Call `action` under the recorder's lock with tracing suspended. An exception is passed to the recorder
        instead of the program, and None is returned.
        """
        recorder = self.recorder
        if recorder.is_recording:
            # An error of an earlier kernel belongs to the program, so it must be raised outside the `try` below.
            _pynative_executor.sync()
        with recorder.lock, self.suspend_tracing():
            try:
                return None if recorder.is_stopped else action(*args)
            except Exception as error:
                recorder.handle_error(error)
                return None

    def run_deferred_actions(self) -> None:
        if self.recorder.deferred_actions:
            with self.suspend_tracing():
                self.recorder.run_deferred_actions()

    def get_current_site(self) -> CallSite:
        """Return the current module and source line. A backward operator gets the site of its forward operator, unless
        user code runs it.
        """
        frame: Any = sys._getframe(1)
        library_location, boundary_frame = NO_SOURCE_LINE, self.backward_frame if self.backward_node else None
        while (
            frame is not boundary_frame and frame and (kind := self._file_kinds[frame.f_code.co_filename]) != USER_CODE
        ):
            if kind == LIBRARY_CODE and library_location is NO_SOURCE_LINE:
                library_location = frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        if self.backward_node and frame is boundary_frame:
            return self.backward_node.forward_operator.site
        model, module_path = (
            (self.backward_node.forward_operator.site.model, self.backward_node.forward_operator.site.module)
            if self.backward_node
            else self.cell_stack[-1]
            if self.cell_stack
            else (None, None)
        )
        return self._sites[
            model,
            module_path,
            (frame.f_code.co_filename, frame.f_lineno) if frame else NO_SOURCE_LINE,
            library_location,
        ]

    def record_tensor_read_by_program(self, tensor: Any, role: str, name: str) -> None:
        if self.recorder.is_recording:
            site = self.get_current_site()
            self.sink.record_tensor_read_by_program(
                to_tensor_source(tensor), AnnotationRow(role, name, site.file, site.line)
            )

    def check_loss_against_watchpoints(self, result: Any) -> None:
        """Pass the loss to the `on loss` rules. The loss is the first tensor in `result`, if it has one element."""
        for tensor in collect_tensors(result)[:1] if self.recorder.is_recording else ():
            if tensor.size == 1:
                self.sink.check_loss_against_watchpoints(
                    to_tensor_source(tensor), AnnotationRow("loss", f"loss@{self.get_current_site().line}")
                )

    def label_weight(self, weight: Any) -> None:
        self.weight_names.add(weight.name)
        # Reading a lazily initialized weight would change the order in which random numbers are drawn.
        if not weight.has_init:
            tensor_source = to_tensor_source(weight)
            self.sink.label_tensor(tensor_source, AnnotationRow(tensor_source.role, tensor_source.name))

    def label_gradients(self, weights: Any, gradients: Any) -> None:
        for weight, gradient in zip(weights, gradients, strict=False) if self.recorder.is_recording else ():
            if isinstance(weight, mindspore.Parameter) and gradient.shape == weight.shape:
                self.sink.label_tensor(to_tensor_source(gradient), AnnotationRow("gradient", weight.name))
