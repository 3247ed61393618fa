"""Format the evidence against a culprit that was found from the last agreement."""

from opscope.analysis.compare.attribution.last_agreement.culprit_search import Attribution
from opscope.analysis.compare.attribution.last_agreement.evidence import Evidence, EvidenceStrength
from opscope.analysis.compare.attribution.last_agreement.fused_intermediates import is_attention
from opscope.analysis.compare.attribution.last_agreement.precision_loss import list_sources
from opscope.analysis.compare.graph.step_graph import GraphValue
from opscope.analysis.compare.graph.value_distance import estimate_value_distance, get_dtype_epsilon, is_all_zeros
from opscope.analysis.compare.messages.finding_descriptions import (
    describe_value,
    format_argument_changes,
    format_operator_types,
    format_relative_error,
)

_WEIGHT_NOUNS = {"parameter": "parameter", "buffer": "buffer", "state": "optimizer state"}


def describe_attribution(attribution: Attribution, own_name: str, other_name: str) -> str:
    """Return the reason of a culprit. `own_name` and `other_name` are `suspect` and `reference`, in either order."""
    sentences = [_describe_evidence(attribution, own_name, other_name)]
    if attribution.last_agreement:
        sentences.append(f"The last value that agrees is {describe_value(attribution.last_agreement)}.")
    return " ".join(sentences)


def _describe_evidence(attribution: Attribution, own_name: str, other_name: str) -> str:
    evidence = attribution.evidence
    weight_clause = f" It enters {evidence.weight.name}." if evidence.weight and evidence.weight.name else ""
    match evidence.cause:
        case "argument" | "constant" if any(other is not None for other, _ in evidence.arguments.values()):
            changes = format_argument_changes(evidence.arguments, f"in the {other_name}")
            return f"A different {evidence.cause}: {changes}.{weight_clause}"
        case "argument" | "constant" if evidence.arguments:
            constants = " and ".join(
                f"{value:.7g}" if isinstance(value, float) else str(value) for _, value in evidence.arguments.values()
            )
            return f"A different constant: the {other_name} does not use {constants} here, in any form.{weight_clause}"
        case "cast" if evidence.other_value:
            return (
                f"The buffer {evidence.value.name} is rounded to {evidence.value.dtype}, and is "
                f"{evidence.other_value.dtype} in the {other_name}. What is computed from it amplifies that error."
            )
        case "weight":
            return _describe_weight(attribution, other_name)
        case "constant" | "input":
            subject = "Its result" if evidence.node else "An input"
            return f"{subject} {_describe_difference(evidence, evidence.value, other_name)}."
        case "random":
            return f"It draws other random numbers than the {other_name}: the seed or the generator's state differs."
        case "dropped":
            return f"A dropped operator: only the {other_name} runs it."
        case "extra":
            return f"{'An extra' if own_name == 'suspect' else 'A dropped'} operator: only the {own_name} runs it."
        case "wiring" if evidence.counterpart and evidence.other_value:
            return (
                f"It reads another tensor: {describe_value(evidence.value)}, which does not equal what the "
                f"{other_name} reads here, {describe_value(evidence.other_value)}."
            )
        case "wiring":
            return f"It selects or orders elements differently from the {other_name}."
    return _describe_first_difference(attribution, other_name)


def _describe_difference(evidence: Evidence, value: GraphValue, other_name: str) -> str:
    other_value = evidence.other_value
    scan, other_scan = value.scan, other_value.scan if other_value else None
    if scan and other_scan and scan.min == scan.max and other_scan.min == other_scan.max:
        return f"is {scan.min:.9g}, and {other_scan.min:.9g} in the {other_name}"
    if evidence.elements and not get_dtype_epsilon(value.dtype):
        other_element, element = evidence.elements
        return f"has {element:.9g} where the {other_name} has {other_element:.9g} for the same token or sample"
    if other_value is None:
        return f"equals no tensor of the {other_name}, in whole or in part"
    distance = estimate_value_distance(other_value, value)
    if distance and not distance.is_lower_bound and 0 < distance.error < 1:
        return f"differs from that of the {other_name} by {format_relative_error(distance.error)}"
    return f"differs from that of the {other_name} for the same tokens or samples"


def _describe_weight(attribution: Attribution, other_name: str) -> str:
    evidence, side = attribution.evidence, attribution.sides.own
    weight = evidence.weight or evidence.value
    subject = f"The {_WEIGHT_NOUNS.get(weight.role or '', 'weight')} {weight.name}"
    if weight.role == "state" and is_all_zeros(evidence.value.scan):
        return f"{subject} is zero, unlike that of the {other_name}: it was not restored."
    match = side.matches.get(evidence.value)
    if match and match.layout and side.agrees(evidence.value):
        counterpart_name = f"the {other_name}'s {describe_value(match.counterpart)}"
        return f"{subject} has the elements of {counterpart_name} in another order, which no later operator undoes."
    if match and evidence.other_value in (None, match.counterpart) and match.error < 0.25:
        source = max(list_sources(evidence.value), key=lambda value: get_dtype_epsilon(value.dtype), default=weight)
        is_rounded = get_dtype_epsilon(source.dtype) > get_dtype_epsilon(weight.dtype)
        cause = f" It was rounded to {source.dtype}." if is_rounded else ""
        return f"{subject} differs from that of the {other_name} by {format_relative_error(match.error)}.{cause}"
    return f"{subject} {_describe_difference(evidence, evidence.value, other_name)}."


def _describe_first_difference(attribution: Attribution, other_name: str) -> str:
    evidence, nodes = attribution.evidence, attribution.region.nodes
    side = attribution.sides.own
    if evidence.node and is_attention(evidence.node) and all(map(side.agrees, evidence.node.inputs[:3])):
        return (
            f"Its queries, keys and values agree with the {other_name}'s, but not its result: the mask differs, or "
            "something else that is applied to the scores."
        )
    if evidence.counterpart and evidence.strength >= EvidenceStrength.POSITION:
        return f"Its result differs from that of {evidence.counterpart.signature.type} in the {other_name}."
    other_types = format_operator_types(attribution.other_region.nodes)
    return (
        f"No tensor of the {other_name} equals its result, and the runs do not agree again. The fault is here or in "
        f"the operators that follow: this run has {format_operator_types(nodes)}; the {other_name} has {other_types}."
    )
