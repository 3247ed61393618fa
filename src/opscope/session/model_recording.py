"""Record an ONNX or OpenVINO IR model file on a target, without a user program."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opscope.adapters.runtime_loader import load_runtime
from opscope.backend.runtime_target import TORCH_TARGETS, NamedValues, RuntimeTarget, parse_runtime_target
from opscope.errors import UsageError
from opscope.formats.exporter.post_recording_export_config import ExportPlan, resolve_options_and_export_plan
from opscope.recording.options import RecordingOptions
from opscope.session.api import Recording

if TYPE_CHECKING:
    from opscope.adapters.onnx.model_inputs import InputSource
    from opscope.adapters.onnx.model_loading_and_subgraphs import OnnxModel


def validate_model_path_for_targets(model: str | os.PathLike[str], *targets: RuntimeTarget) -> Path:
    """Return the path of `model`. Raise `UsageError` unless it is a model file that all `targets` can run."""
    path = Path(model).expanduser()
    if not path.is_file():
        raise UsageError(f"there is no model file {model}")
    if path.suffix.lower() == ".py":
        raise UsageError(f"{model} is a script. Record it without --on, or compare it --on eager --on inductor.")
    for target in targets:
        if target.name in TORCH_TARGETS:
            raise UsageError(f"{target.name} is a target for a PyTorch script, and {model} is a model file")
    for target in targets if path.suffix.lower() == ".xml" else ():
        if target.name != "openvino":
            raise UsageError(f"{model} is OpenVINO IR, which {target.name} cannot run")
    return path


class ModelRunner:
    """A model loaded on one target. Its files go to `temporary_directory`, so that nothing is written beside the
    model.
    """

    def __init__(
        self, path: Path, target: RuntimeTarget, temporary_directory: Path, counterpart: "ModelRunner | None" = None
    ) -> None:
        """`counterpart` is the same model on another target. Its loaded source is reused."""
        temporary_directory.mkdir()
        self.path, self.target, self.runtime = path, target, load_runtime(target)
        from opscope.adapters.onnx.model_loading_and_subgraphs import load_onnx_model_unless_openvino_ir

        self.source: OnnxModel | None = (
            counterpart.source if counterpart else load_onnx_model_unless_openvino_ir(path, temporary_directory)
        )
        self.observer = self.runtime.create_observer(path, self.source, temporary_directory)
        self.batches: list[NamedValues] = []
        self.outputs: list[NamedValues] = []
        self._states: list[Any] = []

    def run_baseline_inference_batches(self, batches: list[NamedValues]) -> None:
        """Run `batches` without instrumentation, and keep the outputs and the initial state of each."""
        self.batches = batches
        for batch in batches:
            self._states.append(self.observer.state)
            self.outputs.append(self.observer.run_inference(batch))
        self.observer.release_resources()

    def record_batches(self, options: RecordingOptions, export_plan: ExportPlan | None = None) -> Recording:
        """Record each batch that was passed to `run_baseline_inference_batches` as one step."""
        from opscope.adapters.onnx.inference_recorder import InferenceRecorder

        with Recording(options, attaches_frameworks=False, plan=export_plan) as recording:
            if recording.is_on:
                recorder = recording.start()
                recorder.call_locked_with_error_handling(
                    lambda: recorder.writer.update_metadata(
                        program=self.path.name,
                        target=str(self.target),
                        framework=self.runtime.name,
                        framework_version=self.runtime.version,
                    )
                )
                reporter = InferenceRecorder(recorder, self.observer, self.path.name)
                for feeds, outputs, state in zip(self.batches, self.outputs, self._states, strict=True):
                    reporter.record_inference(feeds, outputs, state=state)
                    recorder.call_locked_with_error_handling(recorder.end_step, "model")
                    recorder.run_deferred_actions()
        return recording


def run_model_on_targets(
    path: Path,
    targets: Sequence[RuntimeTarget],
    temporary_directory: Path,
    inputs: "InputSource | Sequence[InputSource] | None",
    sizes: Mapping[str, Any] | None,
    seed: int,
) -> list[ModelRunner]:
    """Run the model at `path` on each of `targets` with the same batches, and return runners that can record them."""
    runners: list[ModelRunner] = []
    for index, target in enumerate(targets):
        runner = ModelRunner(path, target, temporary_directory / f"target-{index}", runners[0] if runners else None)
        # Imported after the runtime is loaded, which reports a missing `onnx` package.
        from opscope.adapters.onnx.model_inputs import load_input_batches

        runner.run_baseline_inference_batches(
            runners[0].batches if runners else load_input_batches(runner.observer.input_specs, inputs, sizes, seed)
        )
        runners.append(runner)
    return runners


def record_model(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    on: str | None = None,
    inputs: "InputSource | Sequence[InputSource] | None" = None,
    sizes: Mapping[str, Any] | None = None,
    seed: int = 0,
    config: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Recording:
    """Run an ONNX or OpenVINO IR file on the target `on`, and record each batch of `inputs` as a step.

    Without inputs, one batch is drawn from `seed`, with the dynamic `sizes`. The keywords are those of `record`.
    """
    recording_options, export_plan = resolve_options_and_export_plan({"out": out, **options}, config)
    Recording(recording_options)  # Rejects a missing output directory before the model is loaded.
    target = parse_runtime_target(on or ("openvino" if str(model).lower().endswith(".xml") else "onnxruntime"))
    with tempfile.TemporaryDirectory(prefix="opscope-") as temporary_directory:
        path = validate_model_path_for_targets(model, target)
        [runner] = run_model_on_targets(path, [target], Path(temporary_directory), inputs, sizes, seed)
        return runner.record_batches(recording_options, export_plan)
