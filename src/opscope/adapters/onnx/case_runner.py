"""Run an operator case on a graph runtime, as a standalone ONNX model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opscope.adapters.onnx import blocked_layout, node_serialization
from opscope.adapters.onnx.standalone_kernel_model_builder import build_onnx_model_from_stored_nodes
from opscope.adapters.runtime_loader import load_runtime
from opscope.backend.operator_case import (
    CaseResult,
    ExecutionConfig,
    OperatorCase,
)
from opscope.backend.runtime_target import RuntimeTarget
from opscope.errors import TargetError


def select_original_or_executed_nodes(case: OperatorCase) -> str:
    """Return the argument key of the stored nodes to run on an arbitrary target. The original nodes are preferred
    unless they were guessed.
    """
    original, executed = (case.arguments.get(nodes_key) for nodes_key in ("_original", "_executed"))
    is_standard = isinstance(executed, Mapping) and case.type.startswith("onnx.") and "input_blocks" not in executed
    is_guessed = isinstance(original, Mapping) and original.get("guessed")
    return "_executed" if executed and (not original or (is_guessed and is_standard)) else "_original"


def resolve_target(config: ExecutionConfig, **options: str) -> RuntimeTarget:
    """Return `config.target` with `options` and with the precision and the device of `config` as target options."""
    if config.precision and config.target.name == "openvino":
        if config.precision == "float64":
            raise TargetError("OpenVINO does not compute in float64")
        options["precision"] = config.precision
    if config.device:
        if config.target.name == "reference":
            raise TargetError("ONNX's reference evaluator has no devices")
        options["provider" if config.target.name == "onnxruntime" else "device"] = config.device
    return RuntimeTarget(config.target.name, config.target.options | options)


def _convert_blocked_outputs_to_nchw(
    outputs: list[np.ndarray | None], stored_entry: Mapping[str, Any]
) -> list[np.ndarray | None]:
    output_blocks = stored_entry.get("output_blocks", {})
    with TargetError.wrap_exceptions_as_target_error("its stored layouts do not match its outputs"):
        return [
            blocked_layout.from_blocked_layout(output, *output_blocks[str(slot)])
            if output is not None and str(slot) in output_blocks
            else output
            for slot, output in enumerate(outputs)
        ]


def run_case(case: OperatorCase, config: ExecutionConfig) -> CaseResult:
    # In isolation, ONNX Runtime would not fuse the original nodes into exactly the kernel that was recorded.
    uses_executed_node = config.as_recorded and "_executed" in case.arguments
    nodes_key = "_executed" if uses_executed_node else select_original_or_executed_nodes(case)
    kernel_model = build_onnx_model_from_stored_nodes(case, nodes_key, config.precision)
    runtime = load_runtime(resolve_target(config, opt="none") if uses_executed_node else resolve_target(config))
    outputs = kernel_model.order_outputs_by_slot(runtime.compile_model(kernel_model.model)(kernel_model.feeds))
    return CaseResult(
        _convert_blocked_outputs_to_nchw(outputs, case.arguments[nodes_key]),
        (),
        node_serialization.has_random_nodes(kernel_model.model.proto),
    )
