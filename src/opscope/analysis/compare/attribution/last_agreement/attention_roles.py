"""Detect that one program uses as keys what the other uses as values."""

from opscope.analysis.compare.attribution.last_agreement.divergent_region import DivergentRegion, list_activations
from opscope.analysis.compare.attribution.last_agreement.evidence import Evidence, EvidenceStrength
from opscope.analysis.compare.attribution.last_agreement.fused_intermediates import is_attention
from opscope.analysis.compare.attribution.last_agreement.paired_values import ComparedSides
from opscope.analysis.compare.error_model.agreement import Agreement
from opscope.analysis.compare.error_model.operator_sensitivity import is_contraction
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode


def get_attention_values(side: Agreement, node: OperatorNode) -> GraphValue | None:
    """Return the input that `node` weights by attention probabilities, or None if it does no such thing."""
    if is_attention(node):
        return node.inputs[2]
    if not is_contraction(node) or len(list_activations(side, node)) != 2:
        return None
    scan = node.inputs[0].scan
    return node.inputs[1] if scan and 0 <= scan.min < scan.max <= 1 else None


def find_misused_values(sides: ComparedSides, node: OperatorNode, other_region: DivergentRegion) -> Evidence | None:
    """Return evidence if `node` computes with the other run's attention values before they are weighted."""
    other_values = list(filter(None, (get_attention_values(sides.other, other) for other in other_region.nodes)))
    own_values = get_attention_values(sides.own, node)
    for value in list_activations(sides.own, node) if node.kind != "move" else ():
        if value is not own_values and any(
            sides.share_rows(value, other, ("rows", "channels")) for other in other_values
        ):
            # A part of a fused projection is chosen by the view that selects it.
            splits = (view for view in value.get_view_chain() if view.outputs[0].size < view.all_inputs[0].size)
            culprit = node if is_contraction(node) or is_attention(node) else next(splits, node)
            return Evidence(EvidenceStrength.DIRECT, "wiring", culprit, value)
    return None
