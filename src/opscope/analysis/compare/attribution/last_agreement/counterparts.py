"""Pair an operator of one divergent region with the operator of the other that does the same work."""

import math
from typing import Any

from opscope.analysis.compare.attribution.last_agreement.divergent_region import DivergentRegion, is_distinctive
from opscope.analysis.compare.attribution.last_agreement.fused_intermediates import get_attention_scale, is_attention
from opscope.analysis.compare.attribution.last_agreement.paired_values import ComparedSides
from opscope.analysis.compare.error_model.operator_sensitivity import is_contraction
from opscope.analysis.compare.graph.operator_signature import find_differing_arguments
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode

_LITERAL_TOLERANCE = 2e-7
_LAYOUT_ARGUMENTS = ("dim", "size", "normalized_shape", "N", "C", "HxW", "input_sizes", "num_weights", "padding")
"""They change with the shape of the inputs."""


def get_family(node: OperatorNode) -> str:
    return "attention" if is_attention(node) else "product" if is_contraction(node) else node.canonical_name


def is_same_input(sides: ComparedSides, value: GraphValue, other_value: GraphValue) -> bool:
    """Whether `value` is `other_value` or a part of it, or the other way round."""
    own, other = sides
    if own.index.is_per_weight(value) != other.index.is_per_weight(other_value):
        return False
    if own.index.is_per_weight(value):
        matches = (own.matches.get(item) for item in (value, value.root) if own.agrees(item))
        if any(match and match.counterpart.root is other_value.root for match in matches):
            return True
    return sides.share_rows(value, other_value)


def find_counterpart(sides: ComparedSides, node: OperatorNode, other_region: DivergentRegion) -> OperatorNode | None:
    """Return the operator of the same family in `other_region` that shares the most inputs with `node`."""
    group = sides.own.group

    def score_candidate(candidate: OperatorNode) -> int:
        # A weight identifies an operator best, and a table, which many operators read, least.
        return sum(
            3 if value.root in group.weight_values else 2 if value.root in group.activations else 1
            for value in node.inputs
            if is_distinctive(value) and any(is_same_input(sides, value, other) for other in candidate.inputs)
        )

    scores = {other: score_candidate(other) for other in other_region.nodes if get_family(other) == get_family(node)}
    if node.canonical_name == "topk" and scores:  # It may come before or after the softmax.
        return next(iter(scores))
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and scores[best] > 1 else None


def find_semantic_differences(node: OperatorNode, counterpart: OperatorNode) -> dict[str, tuple[Any, Any]]:
    """Return the arguments that differ, apart from those that a different layout of the inputs explains."""
    if is_attention(node):
        scales = get_attention_scale(counterpart), get_attention_scale(node)
        return {} if math.isclose(*scales, rel_tol=1e-6) else {"scale": scales}
    if node.canonical_name != counterpart.canonical_name or len(node.inputs) != len(counterpart.inputs):
        return {}
    source, other_source = node.inputs[0], counterpart.inputs[0]
    arguments = find_differing_arguments(counterpart.signature, node.signature, len(source.shape), _LITERAL_TOLERANCE)
    is_same_layout = source.shape == other_source.shape
    return {
        name: pair
        for name, pair in arguments.items()
        if name != "reduction"
        and (is_same_layout or name not in _LAYOUT_ARGUMENTS)
        and (len(source.shape) == len(other_source.shape) or not is_contraction(node))
    }
