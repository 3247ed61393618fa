"""Dispatch an operator case to the adapter that can run it, translating between ATen and ONNX operators where
necessary.
"""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from opscope.adapters import disable_telemetry
from opscope.adapters.runtime_loader import load_openvino_runtime
from opscope.backend.operator_case import (
    CaseResult,
    ExecutionConfig,
    FormalParameter,
    OperatorCase,
    ReproducerSource,
    UnsupportedCaseError,
)
from opscope.backend.runtime_target import TORCH_TARGETS
from opscope.errors import require_packages
from opscope.numerics.local_error import get_reduced_precision_dtype
from opscope.operators.canonical_names import find_aten_call_for_graph_type, is_graph_runtime_operator_type
from opscope.store.op_and_tensor import INTERNAL_ARGUMENT_NAMES


class _CaseBackend(NamedTuple):
    """The functions with which one adapter runs and exports an operator case."""

    run_case: Callable[[OperatorCase, ExecutionConfig], CaseResult]
    generate_reproducer_source: Callable[[OperatorCase, ExecutionConfig, str, Path], ReproducerSource]


def _disable_telemetry_require_packages(*packages: str) -> None:
    """Disable telemetry, and raise UsageError if any of `packages` is not installed."""
    disable_telemetry()
    require_packages("running this operator", *packages)


def _load_case_backend(config: ExecutionConfig) -> _CaseBackend:
    """Import the adapter that runs the target of `config`."""
    if config.target.name in TORCH_TARGETS:
        _disable_telemetry_require_packages("torch")
        from opscope.adapters.pytorch.replay import case_reproducer as torch_reproducer
        from opscope.adapters.pytorch.replay import case_runner as torch_runner

        return _CaseBackend(torch_runner.run_case, torch_reproducer.generate_reproducer_source)
    _disable_telemetry_require_packages("onnx")
    from opscope.adapters.onnx import case_reproducer, case_runner

    return _CaseBackend(case_runner.run_case, case_reproducer.generate_reproducer_source)


def _translate_to_aten(case: OperatorCase) -> OperatorCase:
    name = case.type.rpartition(".")[2]
    inputs = [reference for reference in case.arguments.get("inputs", ()) if reference]
    attributes = [
        value for key, value in case.arguments.items() if key not in ("inputs", "sources", *INTERNAL_ARGUMENT_NAMES)
    ]
    if name == "Div" and case.operands[0].values.dtype.kind not in "iu":
        name = "RealDiv"
    if not any(attributes) and not case.is_fused and (translation := find_aten_call_for_graph_type(name)):
        aten_name, call = translation
        if len(inputs) == len(call.parameter_names):
            arguments = dict(zip(call.parameter_names, inputs, strict=True))
            return replace(case, type=f"aten.{aten_name}", overload=call.overload, arguments=arguments)
    raise UnsupportedCaseError(
        f"{case.type} has no translation to ATen: only elementwise operators and MatMul without attributes do"
    )


def translate_case_between_aten_and_onnx(case: OperatorCase, config: ExecutionConfig) -> OperatorCase:
    """Return `case` in the operator set that the target of `config` runs."""
    if case.type.startswith("mindspore."):
        raise UnsupportedCaseError(
            f"{case.type} cannot be replayed: only operators of PyTorch, ONNX Runtime and OpenVINO can"
        )
    is_torch_target = config.target.name in TORCH_TARGETS
    if case.type.startswith("tbe.") or (is_torch_target and is_graph_runtime_operator_type(case.type)):
        case = _translate_to_aten(case)
    if not is_torch_target and not is_graph_runtime_operator_type(case.type) and "_original" not in case.arguments:
        _disable_telemetry_require_packages("torch", "onnx", "onnxscript")
        from opscope.adapters.pytorch.replay.onnx_export import export_case_to_onnx

        case = export_case_to_onnx(case)
    return case


def run_case(case: OperatorCase, config: ExecutionConfig) -> CaseResult:
    """Run `case` with `config`. Raise TargetError with the reason if it cannot be run."""
    return _load_case_backend(config).run_case(translate_case_between_aten_and_onnx(case, config), config)


def generate_reproducer_source(
    case: OperatorCase, config: ExecutionConfig, function_name: str, output_directory: Path
) -> ReproducerSource:
    """Return source for a function `function_name` that runs `case` without opscope. Its data files are written to
    `output_directory`.
    """
    return _load_case_backend(config).generate_reproducer_source(
        translate_case_between_aten_and_onnx(case, config), config, function_name, output_directory
    )


def get_compute_precisions(case: OperatorCase, config: ExecutionConfig) -> list[str]:
    """Return the dtypes in which the target may compute `case`, apart from those of its operands."""
    if config.target.name == "openvino":
        _disable_telemetry_require_packages("onnx")
        from opscope.adapters.onnx.case_runner import resolve_target

        return [config.precision or "", load_openvino_runtime(resolve_target(config).options).precision]
    is_reducible = config.target.name in TORCH_TARGETS and config.precision in (None, "float32")
    reduced_dtype = is_reducible and get_reduced_precision_dtype(case.type, config.device or case.device, case.settings)
    return [config.precision or "", reduced_dtype or ""]


def is_device_available(device: str) -> bool:
    if device == "cpu":
        return True
    _disable_telemetry_require_packages("torch")
    from opscope.adapters.pytorch.replay import operand_tensors

    return operand_tensors.is_device_available(device)


def rebuild_onnx_nodes_from_attributes(case: OperatorCase, output_count: int, opset: int | None) -> OperatorCase:
    """Return `case` with stored ONNX nodes that match its attributes. A PyTorch case is returned unchanged."""
    if not is_graph_runtime_operator_type(case.type):
        return case
    _disable_telemetry_require_packages("onnx")
    from opscope.adapters.onnx import schema_lookup_and_node_builder

    return schema_lookup_and_node_builder.rebuild_onnx_nodes_from_attributes(case, output_count, opset)


def get_formal_parameters(
    type_name: str, overload: str | None, arguments: dict[str, Any]
) -> tuple[list[FormalParameter], list[FormalParameter]] | None:
    """Return the declared inputs and outputs of the operator `type_name`, or None if its schema is unavailable."""
    if not importlib.util.find_spec("onnx" if is_graph_runtime_operator_type(type_name) else "torch"):
        return None
    disable_telemetry()
    if is_graph_runtime_operator_type(type_name):
        from opscope.adapters.onnx import schema_lookup_and_node_builder

        return schema_lookup_and_node_builder.get_formal_parameters(type_name, overload, arguments)
    from opscope.adapters.pytorch.replay import aten_binding

    return aten_binding.get_formal_parameters(type_name, overload, arguments)
