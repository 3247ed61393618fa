"""ONNX's reference evaluator, used as a target and to rerun recorded kernels."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from opscope.adapters.onnx.kernel_provenance import build_one_kernel_per_node
from opscope.adapters.onnx.model_inputs import get_input_specs
from opscope.adapters.onnx.model_loading_and_subgraphs import OnnxModel, get_subgraph_inputs
from opscope.adapters.onnx.node_serialization import has_random_nodes
from opscope.adapters.onnx.runtime_protocols import KernelTrace
from opscope.adapters.onnx.segment_executor import SegmentExecutor
from opscope.adapters.onnx.standalone_kernel_model_builder import build_onnx_model_from_stored_nodes
from opscope.adapters.onnx.trace_types import RuntimeValue
from opscope.backend.operator_case import CaseOperand, OperatorCase
from opscope.backend.runtime_target import NamedValues
from opscope.errors import TargetError


class OnnxReferenceRuntime:
    """The target `reference`."""

    name, version = "reference", onnx.__version__

    def compile_model(self, model: OnnxModel) -> Callable[[NamedValues], NamedValues]:
        with TargetError.wrap_exceptions_as_target_error("the reference evaluator cannot load the model"):
            evaluator = ReferenceEvaluator(model.copy_proto_with_external_data_loaded())

        def run_inference(feeds: NamedValues) -> NamedValues:
            with (
                TargetError.wrap_exceptions_as_target_error("the reference evaluator failed"),
                np.errstate(all="ignore"),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))

        return run_inference

    def generate_source(self) -> tuple[str, list[str]]:
        return "from onnx.reference import ReferenceEvaluator", [
            "evaluator = ReferenceEvaluator(model)",
            "return evaluator.run(None, dict(zip(evaluator.input_names, inputs)))",
        ]

    def create_observer(self, path: Path, model: OnnxModel, temporary_directory: Path) -> "OnnxReferenceObserver":
        return OnnxReferenceObserver(self, model)


class OnnxReferenceObserver:
    """Traces a model on the reference evaluator. It has no optimizer, so tracing cannot change the results."""

    state = None

    def __init__(self, runtime: OnnxReferenceRuntime, model: OnnxModel) -> None:
        self.input_specs = get_input_specs(model.proto.graph)
        nodes = model.proto.graph.node
        runtime.compile_model(
            model.extract_subgraph(nodes, dict.fromkeys(get_subgraph_inputs(nodes)), ())
        )  # An unknown operator fails here instead of in the middle of the trace.
        self.settings: dict[str, Any] = {}
        self._executor = SegmentExecutor(
            model, partial(build_one_kernel_per_node, model, implementation="onnx.reference"), runtime.compile_model
        )

    def run_inference(self, feeds: NamedValues) -> NamedValues:
        return {}

    def release_resources(self) -> None:
        pass

    def trace_kernels(self, feeds: Mapping[str, RuntimeValue], outputs: dict[str, RuntimeValue]) -> KernelTrace:
        return self._executor.trace_kernels(dict(feeds), outputs)


def rerun_operator(
    type_name: str, overload: str | None, arguments: dict[str, Any], inputs: Sequence[np.ndarray], precision: str
) -> list[np.ndarray | None] | None:
    """Rerun a recorded kernel on `inputs` in `precision`. Return None if its original nodes are not stored, cannot be
    run or are random.
    """
    case = OperatorCase(
        type_name, overload, arguments, [CaseOperand(array, (), slot) for slot, array in enumerate(inputs)]
    )
    try:
        kernel_model = build_onnx_model_from_stored_nodes(case, precision=precision)
        return (
            None
            if has_random_nodes(kernel_model.model.proto)
            else kernel_model.order_outputs_by_slot(
                OnnxReferenceRuntime().compile_model(kernel_model.model)(kernel_model.feeds)
            )
        )
    except TargetError:
        return None
