"""Run and trace models on ONNX Runtime. The optimized graph is traced, because marking values of the user's graph as
outputs would prevent fusions.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime import GraphOptimizationLevel as Level

from opscope.adapters.onnx.model_inputs import get_input_specs
from opscope.adapters.onnx.model_loading_and_subgraphs import OnnxModel, get_control_flow_subgraphs
from opscope.adapters.onnx.runtime_protocols import KernelTrace
from opscope.adapters.onnx.segment_executor import SegmentExecutor
from opscope.adapters.onnx.trace_types import RuntimeValue
from opscope.adapters.onnxruntime.float16_overflow import Float16OverflowDetector
from opscope.adapters.onnxruntime.layout_decoder import OnnxRuntimeLayoutDecoder
from opscope.adapters.onnxruntime.numpy_session import NumpyInferenceSession
from opscope.adapters.onnxruntime.optimized_graph_mapping import OnnxRuntimeKernelPlanner
from opscope.backend.runtime_target import NamedValues, parse_choice, parse_thread_count
from opscope.errors import OpscopeError

OPTIMIZATION_LEVELS = {
    "none": Level.ORT_DISABLE_ALL,
    "basic": Level.ORT_ENABLE_BASIC,
    "extended": Level.ORT_ENABLE_EXTENDED,
    "layout": Level.ORT_ENABLE_LAYOUT,
    "all": Level.ORT_ENABLE_ALL,
}
_LOG_LEVEL_FATAL = 4
_EXTERNAL_INITIALIZERS_KEY_PREFIX = "session.optimized_model_external_initializers"


class OnnxRuntimeBackend:
    """The target `onnxruntime`. The parameters of the constructor are the target's options."""

    name, version = "onnxruntime", onnxruntime.__version__

    def __init__(self, opt: str = "all", provider: str = "cpu", threads: str = "0", disable: str = "") -> None:
        parse_choice("opt", opt, OPTIMIZATION_LEVELS)
        available_providers = {
            name.removesuffix("ExecutionProvider").lower(): name for name in onnxruntime.get_available_providers()
        }
        self.optimization_level, self.thread_count = opt.lower(), parse_thread_count(threads)
        selected_provider = parse_choice("provider", provider.removesuffix("ExecutionProvider"), available_providers)
        self.providers: list[Any] = list(dict.fromkeys([selected_provider, "CPUExecutionProvider"]))
        self.disabled_optimizers = set(filter(None, disable.split("+")))
        self.config_entries: dict[str, str] = {}
        self.option_attributes: dict[str, Any] = {}
        """Additional attributes to set on `SessionOptions`."""

    def create_session_options(self, weights_directory: Path | None, level: str) -> onnxruntime.SessionOptions:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level, options.intra_op_num_threads = OPTIMIZATION_LEVELS[level], self.thread_count
        options.log_severity_level, options.enable_cpu_mem_arena = _LOG_LEVEL_FATAL, False
        for name, value in self.option_attributes.items():
            setattr(options, name, value)
        entries = {"session.intra_op.allow_spinning": "0"} | self.config_entries
        if weights_directory:
            entries["session.model_external_initializers_file_folder_path"] = str(weights_directory.absolute())
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        return options

    def create_session(
        self, model: OnnxModel, options: onnxruntime.SessionOptions, *disabled_passes: str
    ) -> NumpyInferenceSession:
        disabled_optimizers = {*self.disabled_optimizers, *disabled_passes}
        return NumpyInferenceSession(
            model.proto.SerializeToString(), options, providers=self.providers, disabled_optimizers=disabled_optimizers
        )

    def compile_model(self, model: OnnxModel, level: str | None = None) -> Callable[[NamedValues], NamedValues]:
        return self.create_session(
            model, self.create_session_options(model.weights_directory, level or self.optimization_level)
        )

    def generate_source(self) -> tuple[str, list[str]]:
        disabled_argument = (
            f", disabled_optimizers={sorted(self.disabled_optimizers)!r}" if self.disabled_optimizers else ""
        )
        return "import onnxruntime", [
            "options = onnxruntime.SessionOptions()",
            f"options.graph_optimization_level = "
            f"onnxruntime.GraphOptimizationLevel.{OPTIMIZATION_LEVELS[self.optimization_level].name}",
            *([f"options.intra_op_num_threads = {self.thread_count}"] if self.thread_count else []),
            f"session = onnxruntime.InferenceSession(model, options, providers={self.providers!r}{disabled_argument})",
            "return session.run(None, {port.name: array for port, array in zip(session.get_inputs(), inputs)})",
        ]

    def create_observer(self, path: Path, model: OnnxModel, temporary_directory: Path) -> "OnnxRuntimeObserver":
        return OnnxRuntimeObserver(self, model, temporary_directory)


class OnnxRuntimeObserver:
    """Traces the optimized graph of one model."""

    state = None

    def __init__(self, runtime: OnnxRuntimeBackend, original_model: OnnxModel, temporary_directory: Path) -> None:
        self.input_specs = get_input_specs(original_model.proto.graph)
        first_provider = runtime.providers[0]
        provider = first_provider if isinstance(first_provider, str) else first_provider[0]
        self.settings: dict[str, Any] = {
            "opt": runtime.optimization_level,
            "provider": provider,
            "threads": runtime.thread_count,
        }
        self._session: NumpyInferenceSession | None = None
        traced_model, level = self._export_optimized_model(runtime, original_model, temporary_directory), "none"
        # Tracing the original graph may prevent fusions. The verification of the outputs detects any effect of that.
        if traced_model is None:
            traced_model, level = original_model, runtime.optimization_level
            self._session = runtime.create_session(
                original_model, runtime.create_session_options(original_model.weights_directory, level)
            )
        planner = OnnxRuntimeKernelPlanner(original_model, traced_model, provider.removesuffix("ExecutionProvider"))
        self.executor = SegmentExecutor(
            traced_model, planner.plan_kernels, lambda segment: runtime.compile_model(segment, level), original_model
        )
        self.executor.decode_outputs = OnnxRuntimeLayoutDecoder(original_model, temporary_directory).decode_outputs
        self._overflow_detector = Float16OverflowDetector(original_model)

    def _export_optimized_model(
        self, runtime: OnnxRuntimeBackend, original_model: OnnxModel, temporary_directory: Path
    ) -> OnnxModel | None:
        """Return the optimized model, or None if it cannot be saved, as with a compiling provider, or is invalid, as
        with some control-flow bodies.
        """
        options = runtime.create_session_options(original_model.weights_directory, runtime.optimization_level)
        options.optimized_model_filepath = str(temporary_directory / "optimized.onnx")
        # Without optimization the weights are unchanged and stay in their file. Otherwise they are saved to a new file.
        weights_directory = (
            original_model.weights_directory if runtime.optimization_level == "none" else temporary_directory
        )
        if weights_directory is temporary_directory:
            options.add_session_config_entry(f"{_EXTERNAL_INITIALIZERS_KEY_PREFIX}_file_name", "optimized.data")
            options.add_session_config_entry(f"{_EXTERNAL_INITIALIZERS_KEY_PREFIX}_min_size_in_bytes", "1024")
        try:
            self._session = runtime.create_session(original_model, options)
            optimized_model = OnnxModel.from_source((temporary_directory / "optimized.onnx").read_bytes())
            optimized_model.weights_directory = weights_directory
            if any(map(get_control_flow_subgraphs, optimized_model.proto.graph.node)):
                runtime.compile_model(optimized_model, "none")
        except OpscopeError:
            return None
        return optimized_model

    def run_inference(self, feeds: NamedValues) -> NamedValues:
        assert self._session
        return self._session(feeds)

    def release_resources(self) -> None:
        self._session = None

    def trace_kernels(self, feeds: Mapping[str, RuntimeValue], outputs: dict[str, RuntimeValue]) -> KernelTrace:
        for kernel, scope in self.executor.trace_kernels(dict(feeds), outputs):
            kernel.unobserved_work = kernel.unobserved_work or self._overflow_detector.describe_overflow(kernel, scope)
            yield kernel, scope
