"""Find state that only the suspect rounds, although the results may still be within their bounds."""

from opscope.analysis.compare.attribution.last_agreement.evidence import Evidence, EvidenceStrength
from opscope.analysis.compare.attribution.last_agreement.input_tracing import find_optimizer_state, find_precision_loss
from opscope.analysis.compare.error_model.agreement import Agreement
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon
from opscope.analysis.compare.verdict.rounding_error_propagation import compute_baseline_error

_PERIODIC_OPERATORS = ("sin", "cos", "polar")


def find_rounded_state(reference: Agreement, suspect: Agreement) -> tuple[Evidence, OperatorNode] | None:
    """Return an optimizer state or a buffer that lost precision, and the first operator that it affects."""
    return _find_rounded_optimizer_state(suspect) or _find_rounded_frequencies(reference, suspect)


def _find_rounded_optimizer_state(side: Agreement) -> tuple[Evidence, OperatorNode] | None:
    """Return a state that passed through a narrower type, as in a checkpoint, and so differs from its counterpart."""
    for node in side.group.nodes:
        if node.location.phase != "optimizer" or not node.inputs:
            continue
        value, match = node.inputs[0], side.matches.get(node.inputs[0])
        epsilon = get_dtype_epsilon(value.dtype)
        is_narrowed = any(get_dtype_epsilon(source.dtype) > epsilon for source in list_sources(value))
        is_inexact = match and match.error > compute_baseline_error(epsilon)
        if match and is_narrowed and is_inexact and (state := find_optimizer_state(value)):
            return Evidence(
                EvidenceStrength.PAIRED, "weight", None, value, other_value=match.counterpart, weight=state
            ), node
    return None


def list_sources(value: GraphValue) -> list[GraphValue]:
    """Return the values of which `value` is a view, copy or cast."""
    sources, source = [], (value.initializer or value).parent
    while source:
        sources.append(source)
        source = source.parent
    return sources


def _find_rounded_frequencies(reference: Agreement, suspect: Agreement) -> tuple[Evidence, OperatorNode] | None:
    """Return a rounded buffer from which sines are computed. Its error grows with the position."""
    reference_sizes = {node.outputs[0].size for node in _list_inexact_periodic_tables(reference)}
    for node in _list_inexact_periodic_tables(suspect):
        if node.outputs[0].size in reference_sizes and (evidence := find_precision_loss(suspect, node.inputs[0])):
            return evidence, node
    return None


def _list_inexact_periodic_tables(side: Agreement) -> list[OperatorNode]:
    """Return the sines and cosines of positions whose error exceeds what rounding them would cause."""
    return [
        node
        for node in side.group.nodes
        if node.canonical_name in _PERIODIC_OPERATORS and node.outputs[0] not in side.group.activations
        if not side.agrees(node.outputs[0]) or side.get_bound(node.outputs[0]).expected > side.epsilon
    ]
