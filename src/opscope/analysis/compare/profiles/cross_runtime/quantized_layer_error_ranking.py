"""Rank the layers of a quantized model by the error that each adds, since all of them differ from the float model."""

import math
from collections import defaultdict

from opscope.analysis.compare.error_model import operator_sensitivity
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, GraphValue, OperatorNode, StepGraph
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon
from opscope.analysis.compare.profiles.cross_runtime.step_analyzer import CrossRuntimeAnalyzer

_QUANTIZED_TYPE_MARKERS = ("Quantize", "QLinear", "QGemm", "Integer", "NBits", "Dequantize")


def is_quantized(step: StepGraph) -> bool:
    if any(marker in node.signature.type for node in step.nodes for marker in _QUANTIZED_TYPE_MARKERS):
        return True
    return any(value.is_weight and value.dtype in ("int8", "uint8") and value.size > 64 for value in step.values)


def _find_owning_layer(node: OperatorNode, layers: dict[OperatorNode, OperatorNode]) -> OperatorNode:
    """Return the contraction that starts the layer of `node`. A layer includes its activation and output rounding."""
    if operator_sensitivity.is_contraction(node) or any(
        value.root.is_weight and value.size > 64 and len(value.shape) > 1 for value in node.inputs
    ):
        return node
    producer_layers = [
        layers[value.root.node] for value in node.inputs if value.root.node in layers and value.root.node
    ]
    return max(producer_layers, key=lambda item: item.index, default=node)


def rank_layers_by_local_error(
    analyzer: CrossRuntimeAnalyzer, suspect: StepGraph, reference: StepGraph
) -> list[DifferenceFinding]:
    """Return one finding per layer, largest first. Independent errors add in quadrature, so inherited error is
    subtracted in squares.
    """
    reference_layers: dict[OperatorNode, OperatorNode] = {}
    suspect_layers: dict[OperatorNode, OperatorNode] = {}
    for step, layers in ((reference, reference_layers), (suspect, suspect_layers)):
        for node in step.nodes:
            layers[node] = _find_owning_layer(node, layers)
    # Errors are propagated through the float model, whose operators are standard and whose values are floating-point.
    counterparts: dict[GraphValue, GraphValue] = {}
    for value, match in analyzer.matches.items():
        if (
            value.is_measured
            and value.node
            and get_dtype_epsilon(value.dtype)
            and value.error >= counterparts.get(match.counterpart.root, value).error
        ):
            counterparts[match.counterpart.root] = value
    errors = {reference_value: value.error for reference_value, value in counterparts.items()}
    squared_errors: dict[OperatorNode, float] = defaultdict(float)
    representatives: dict[OperatorNode, tuple[float, GraphValue, GraphValue]] = {}
    for node in reference.nodes:
        for reference_value in node.outputs[:1]:
            inherited = (
                operator_sensitivity.predict_inherited_error(
                    node, [errors.get(item.root, 0.0) for item in node.inputs], reference_value, 0.0
                )
                if node.inputs
                else 0.0
            )
            errors.setdefault(reference_value, inherited)
            local_squared_error, layer = max(errors[reference_value] ** 2 - inherited**2, 0.0), reference_layers[node]
            squared_errors[layer] += local_squared_error
            if reference_value in counterparts and local_squared_error >= representatives.get(layer, (0.0,))[0]:
                representatives[layer] = local_squared_error, reference_value, counterparts[reference_value]
    total, findings = sum(squared_errors.values()), []
    for layer, (_, reference_value, value) in representatives.items():
        if squared_errors[layer] > 1e-10 and value.node:
            finding = DifferenceFinding(
                "quantisation",
                reference_value,
                value,
                math.sqrt(squared_errors[layer]),
                0.0,
                suspect_layers[value.node],
                counterpart_node=layer,
            )
            finding.error_fraction, finding.position = squared_errors[layer] / total, suspect_layers[value.node].id
            findings.append(finding)
    return sorted(findings, key=lambda finding: -finding.error)
