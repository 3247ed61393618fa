"""Build the observed copy of a program's `InferenceSession`."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from opscope.adapters.onnx.model_loading_and_subgraphs import OnnxModel
from opscope.adapters.onnxruntime.initializer_overrides import InitializerOverrides
from opscope.adapters.onnxruntime.numpy_session import NumpyInferenceSession
from opscope.adapters.onnxruntime.runtime_backend import OPTIMIZATION_LEVELS, OnnxRuntimeBackend, OnnxRuntimeObserver
from opscope.errors import TargetError
from opscope.text.plurals_and_suggestions import parse_word_set

# Config entries cannot be enumerated. These affect the graph or its results, and none of them writes a file.
_CONFIG_KEYS = parse_word_set(
    """session.disable_prepacking session.set_denormal_as_zero session.disable_quant_qdq session.qdqisint8allowed
    session.disable_double_qdq_remover session.enable_quant_qdq_cleanup session.x64quantprecision
    session.disable_qdq_constant_folding session.enable_dq_matmulnbits_fusion session.qdq_matmulnbits_accuracy_level
    session.qdq_matmulnbits_block_size session.disable_aot_function_inlining session.graph_optimizations_loop_level
    session.gqa_value_layout session.allow_released_opsets_only session.use_deterministic_compute
    optimization.enable_gelu_approximation optimization.disable_specified_optimizers
    optimization.enable_cast_chain_elimination optimization.constant_folding_max_output_size_in_bytes
    mlas.enable_gemm_fastmath_arm64_bfloat16 mlas.disable_kleidiai mlas.use_lut_gemm mlas.qnbit.force_fp32
    mlas.nchwc_depthwise_sliding mlas.nchwc_pointwise_conv_max_input_channel_batch"""
)
_COPIED_ATTRIBUTES = ("execution_order", "use_deterministic_compute")
_WEIGHTS_DIRECTORY_KEY = "session.model_external_initializers_file_folder_path"
_ORT_FORMAT_IDENTIFIER = b"ORTM"


def _get_file_mtime_and_size(path: Path | None) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return (path.stat().st_mtime_ns, path.stat().st_size) if path else None
    return None


@dataclass
class SessionOrigin:
    """The arguments from which a session was created. They cannot be queried from the session later."""

    path: Path | None
    file_version: tuple[int, int] | None
    disabled_optimizers: set[str] = field(default_factory=set)
    overrides: InitializerOverrides = field(default_factory=InitializerOverrides)

    @classmethod
    def from_session(cls, session: Any) -> "SessionOrigin":
        path = Path(session._model_path).absolute() if session._model_path else None
        return cls(path, _get_file_mtime_and_size(path))


def _get_session_config_entry(options: onnxruntime.SessionOptions, key: str) -> str | None:
    with contextlib.suppress(RuntimeError):
        return str(options.get_session_config_entry(key))
    return None


def _create_backend_from_session_options(session: Any, origin: SessionOrigin) -> OnnxRuntimeBackend:
    options, runtime = session.get_session_options(), OnnxRuntimeBackend()
    runtime.optimization_level = next(
        name for name, level in OPTIMIZATION_LEVELS.items() if level == options.graph_optimization_level
    )
    runtime.thread_count, runtime.disabled_optimizers = options.intra_op_num_threads, origin.disabled_optimizers
    provider_options = session.get_provider_options()
    runtime.providers = [(name, provider_options.get(name, {})) for name in session.get_providers()]
    runtime.config_entries = {
        key: value for key in _CONFIG_KEYS if (value := _get_session_config_entry(options, key)) is not None
    }
    runtime.option_attributes = {name: getattr(options, name) for name in _COPIED_ATTRIBUTES}
    return runtime


def _is_ort_format(source: Path | bytes) -> bool:
    if isinstance(source, bytes):
        return source[4:8] == _ORT_FORMAT_IDENTIFIER
    with contextlib.suppress(OSError), source.open("rb") as file:
        return _is_ort_format(file.read(8))
    return False


def _convert_ort_format_to_onnx(source: Path | bytes, runtime: OnnxRuntimeBackend, temporary_directory: Path) -> Path:
    """Convert an ORT-format model to ONNX by making the runtime save the graph that it runs. Return the path of the new
    file.
    """
    options, path = (
        runtime.create_session_options(None, runtime.optimization_level),
        temporary_directory / "converted.onnx",
    )
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry("session.load_model_format", "ORT")
    NumpyInferenceSession(source if isinstance(source, bytes) else str(source), options, providers=runtime.providers)
    return path


def _apply_free_dimension_overrides(proto: onnx.ModelProto, session: Any) -> None:
    """Apply the session's free dimension overrides to `proto`, because they enable further optimizations. They are read
    from the session's input shapes.
    """
    shapes = {model_input.name: model_input.shape for model_input in session.get_inputs()}
    for model_input in proto.graph.input:
        for dimension, size in zip(
            model_input.type.tensor_type.shape.dim, shapes.get(model_input.name, ()), strict=False
        ):
            if isinstance(size, int):
                dimension.dim_value = size


def create_observer(session: Any, origin: SessionOrigin, temporary_directory: Path) -> OnnxRuntimeObserver:
    runtime, source = _create_backend_from_session_options(session, origin), origin.path or session._model_bytes
    if not source:
        raise TargetError("its session has neither a model file nor model bytes")
    if _get_file_mtime_and_size(origin.path) != origin.file_version:
        raise TargetError(f"{origin.path} was changed or removed after its session was created")
    if _is_ort_format(source):
        source, runtime.optimization_level = _convert_ort_format_to_onnx(source, runtime, temporary_directory), "none"

    def apply_session_overrides_to_model(proto: onnx.ModelProto) -> None:
        origin.overrides.apply_to(proto)
        _apply_free_dimension_overrides(proto, session)

    model = OnnxModel.from_source(source, temporary_directory, apply_session_overrides_to_model)
    model.weights_directory = model.weights_directory or Path(
        _get_session_config_entry(session.get_session_options(), _WEIGHTS_DIRECTORY_KEY) or "."
    )
    observer = OnnxRuntimeObserver(runtime, model, temporary_directory)
    observer.release_resources()
    observer.executor.caches_segments = True
    return observer
