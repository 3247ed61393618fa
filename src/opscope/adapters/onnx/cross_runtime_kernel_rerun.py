"""Rerun the original nodes of one recorded kernel on the other target, with the same inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto

from opscope.adapters.onnx import reference_runtime
from opscope.adapters.onnx.model_bisection import compute_relative_error
from opscope.adapters.onnx.model_loading_and_subgraphs import get_subgraph_inputs, infer_type_proto
from opscope.adapters.onnx.node_serialization import has_random_nodes
from opscope.adapters.onnx.runtime_protocols import GraphRuntime
from opscope.adapters.onnx.standalone_kernel_model_builder import build_onnx_model_from_stored_nodes
from opscope.backend.operator_case import CaseOperand, OperatorCase
from opscope.errors import TargetError
from opscope.numerics.local_error import LocalError, measure_local_errors
from opscope.store.op_and_tensor import Op


@dataclass
class KernelRerun:
    op: Op
    inputs: list[np.ndarray]
    outputs: list[np.ndarray | None]

    @cached_property
    def _operator_case(self) -> OperatorCase:
        indexed_inputs = enumerate(zip(self.inputs, self.op.inputs, strict=True))
        operands = [
            CaseOperand(values, (), slot, is_constant=item.role == "parameter")
            for slot, (values, item) in indexed_inputs
        ]
        return OperatorCase(self.op.type, None, self.op.arguments, operands)

    def run_on_runtime(
        self, runtime: GraphRuntime, inputs: Sequence[np.ndarray] | None = None
    ) -> list[np.ndarray | None] | None:
        try:
            submodel = build_onnx_model_from_stored_nodes(
                self._operator_case if inputs is None else self._operator_case.replace_operand_values(inputs)
            )
            return (
                None
                if has_random_nodes(submodel.model.proto)
                else submodel.order_outputs_by_slot(runtime.compile_model(submodel.model)(submodel.feeds))
            )
        except TargetError:
            return None

    def measure_local_errors(self, reference_runtime: GraphRuntime, epsilon: float) -> list[LocalError | None]:
        def rerun_kernel(_: Any, inputs: Sequence[np.ndarray], __: str) -> Any:
            return self.run_on_runtime(reference_runtime, inputs)

        return measure_local_errors(
            self.op.canonical_name,
            rerun_kernel,
            self.op.arguments,
            self.inputs,
            self.outputs,
            ("as recorded",),
            epsilon,
        )

    def find_target_matching_onnx_evaluator(self, target_runtime: GraphRuntime, slot: int) -> str | None:
        """Return `reference`, `suspect` or `neither`, or None if ONNX's reference evaluator cannot run the nodes."""
        evaluator_outputs, reference_outputs = (
            self.run_on_runtime(reference_runtime.OnnxReferenceRuntime()),
            self.run_on_runtime(target_runtime),
        )
        if not (evaluator_outputs and reference_outputs) or evaluator_outputs[slot] is None:
            return None
        mutual_error = compute_relative_error(reference_outputs[slot], self.outputs[slot])
        errors = {
            "reference": compute_relative_error(evaluator_outputs[slot], reference_outputs[slot]),
            "suspect": compute_relative_error(evaluator_outputs[slot], self.outputs[slot]),
        }
        side = min(errors, key=errors.__getitem__)
        return side if errors[side] < min(mutual_error, 1.0) / 4 else "neither"

    def find_faulty_fused_node(
        self, suspect_runtime: GraphRuntime, reference_runtime: GraphRuntime, limit: float
    ) -> NodeProto | None:
        """Return the first node of a fused kernel that the targets compute differently even in isolation."""
        model, feeds, _ = build_onnx_model_from_stored_nodes(self._operator_case, freeze_constants=False)
        exposed, node_feeds, _ = build_onnx_model_from_stored_nodes(self._operator_case)
        graph = exposed.proto.graph
        inner = {name for node in graph.node for name in node.output if name} - {item.name for item in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(inner))
        try:
            values = feeds | suspect_runtime.compile_model(exposed)(node_feeds)
            for node in model.proto.graph.node:
                node_feeds = {name: values[name] for name in get_subgraph_inputs([node])}
                submodel = model.extract_subgraph(
                    [node],
                    {name: infer_type_proto(value) for name, value in node_feeds.items()},
                    filter(None, node.output),
                )
                if any(
                    compute_relative_error(value, values[name]) > limit
                    for name, value in reference_runtime.compile_model(submodel)(node_feeds).items()
                ):
                    return node
        except TargetError:
            pass
        return None
