"""Install the MindSpore hooks for a recording. All of them are removed when the recording ends."""

from pathlib import Path

import mindspore

from opscope.adapters.mindspore.backward_tracer import MindSporeBackwardTracer
from opscope.adapters.mindspore.call_site_and_phase_state import MindSporeProgramState
from opscope.adapters.mindspore.dispatch_mode import MindSporeDispatchMode
from opscope.adapters.mindspore.graph_dump import GraphDumper
from opscope.adapters.mindspore.graph_tracer import MindSporeGraphTracer
from opscope.adapters.mindspore.step_tracker import MindSporeStepTracker
from opscope.adapters.mindspore.summary_collector import MindSporeSummaryCollector
from opscope.recording.recorder import Recorder
from opscope.recording.reversible_monkey_patches import PatchStack


class MindSporeAdapter:
    def __init__(self, recorder: Recorder, patches: PatchStack, main_path: Path | None) -> None:
        """`main_path` is the script or package under `opscope record`, and None in a `with` block."""
        self._program_state = program_state = MindSporeProgramState(recorder, main_path)
        self._step_tracker, graph_dumper = MindSporeStepTracker(program_state, patches), GraphDumper()
        backward_tracer = MindSporeBackwardTracer(
            program_state, graph_dumper, patches, self._step_tracker.on_backward_end
        )
        MindSporeGraphTracer(
            program_state,
            self._step_tracker,
            backward_tracer,
            graph_dumper,
            MindSporeSummaryCollector(program_state, patches),
            patches,
        )
        self._dispatch_mode = MindSporeDispatchMode(program_state, backward_tracer, patches)
        self._step_tracker.update_hooks = self._dispatch_mode.update_hooks
        if "framework" not in recorder.writer.metadata:
            self._set_run_framework()
        self.update_hooks()

    def _set_run_framework(self) -> None:
        self._program_state.recorder.writer.update_metadata(
            framework="mindspore", framework_version=mindspore.__version__, has_dataflow=True
        )

    def update_hooks(self) -> None:
        """Attach or detach the dispatch mode after the recorder has enabled or disabled tracing."""
        self._dispatch_mode.update_hooks()

    def finish_recording(self, results_unread: bool) -> None:
        program_state, recorder = self._program_state, self._program_state.recorder
        # A program may import a framework only to load data.
        if 2 * program_state.sink.operator_count > recorder.recorded_operator_count:
            self._set_run_framework()
            if recorder.options.check:
                recorder.add_note("MindSpore's operators cannot be rerun, so --check has checked none of them.")
        recorder.enable_final_non_finite_weight_scan()
        program_state.call_untraced_and_catch_errors(self._step_tracker.label_weights)
