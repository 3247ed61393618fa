"""Trace a differing pair back to the last agreement, and compare the operators that each run executed next."""

from opscope.analysis.compare.graph.operator_signature import find_differing_arguments
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import estimate_value_distance, get_dtype_epsilon
from opscope.analysis.compare.profiles.dump.candidate_pairs import CandidatePair
from opscope.analysis.compare.profiles.dump.operator_families import get_operator_family
from opscope.analysis.compare.profiles.dump.value_matches_and_error_bounds import (
    StepMatchState,
    has_unrecorded_producer,
    is_distinctive,
)


def _find_divergent_subgraph(side: StepMatchState, value: GraphValue) -> list[OperatorNode]:
    """Return the operators since the last agreement, except those that only compute masks, shapes and scalars."""

    def is_verified(source: GraphValue) -> bool:
        return source in side.agreeing_matches and not _is_match_in_other_element_order(side, source)

    visited: set[OperatorNode] = set()
    pending = [value.root]
    while pending:
        current = pending.pop()
        node = None if side.is_leaf_or_from_earlier_step(current) else current.node
        # The outputs that an operator saves for its backward pass are framework-specific.
        if node and node not in visited and not (visited and is_verified(node.outputs[0])):
            visited.add(node)
            pending += [source for source in side.list_operator_input_roots(node) if not is_verified(source)]
    nodes = sorted(visited, key=lambda node: node.index)
    data_path: dict[OperatorNode, None] = {}
    for node in nodes:
        sources = side.list_operator_input_roots(node)
        starts_data_path = any(
            source.size > 1
            and (source in side.agreeing_matches or source.scan is None)
            and (is_distinctive(source) or source.is_leaf)
            for source in sources
        )
        if starts_data_path or any(source.node in data_path for source in sources):
            data_path[node] = None
    nodes = list(data_path) or nodes
    phases = [node.location.phase for node in nodes]
    # An unmatched forward value is not a candidate if the last forward value agrees.
    if phases and phases[-1] != "forward" and side.last_forward_value in side.agreeing_matches:
        nodes = [node for node in nodes if node.location.phase != "forward"]
    return [node for node in nodes if not node.signature.spec.is_layout_only] or nodes


def _is_match_in_other_element_order(side: StepMatchState, value: GraphValue) -> bool:
    """Whether the counterpart of `value` has the same shape and elements, in a different order."""
    match = side.agreeing_matches.get(value)
    if not (match and match.distance and match.distance.is_lower_bound and value.scan and match.counterpart.scan):
        return False
    return (
        value.scan.has_sketch
        and match.counterpart.scan.has_sketch
        and value.shape == match.counterpart.shape
        and len(set(value.shape)) > 1
    )


def _find_permuting_view(side: StepMatchState, node: OperatorNode) -> OperatorNode | None:
    views = (view for value in node.inputs if not value.root.is_weight for view in value.get_view_chain())
    permuting_views = (view for view in views if view.canonical_name in ("permute", "transpose", "t"))
    return (
        next(permuting_views, None)
        if node.outputs and _is_match_in_other_element_order(side, node.outputs[0])
        else None
    )


def _collect_scalar_operands(node: OperatorNode) -> dict[float, str]:
    """Map each scalar of `node`, whether a float argument or a one-element tensor, to its name."""
    names_by_scalar = {value: name for name, value in node.signature.attributes.items() if isinstance(value, float)}
    for name, value in zip(node.signature.data_input_names, node.inputs, strict=True):
        if value.size == 1 and value.scan and value.root.is_leaf and get_dtype_epsilon(value.dtype):
            names_by_scalar[value.scan.max] = value.root.name or name
    return {float(f"{scalar:.6g}"): name for scalar, name in names_by_scalar.items()}


def _find_differing_scalar(other: OperatorNode, node: OperatorNode) -> dict[str, tuple[float, float]]:
    reference_scalars, suspect_scalars = _collect_scalar_operands(other), _collect_scalar_operands(node)
    unmatched = [
        [scalar for scalar in scalars if scalar not in other_scalars and -scalar not in other_scalars]
        for scalars, other_scalars in ((reference_scalars, suspect_scalars), (suspect_scalars, reference_scalars))
    ]
    if len(unmatched[0]) != 1 or len(unmatched[1]) != 1:
        return {}
    return {
        min(
            reference_scalars[unmatched[0][0]],
            suspect_scalars[unmatched[1][0]],
            key=lambda name: name.startswith("input"),
        ): (unmatched[0][0], unmatched[1][0])
    }


def _find_reordered_input(
    reference: StepMatchState, suspect: StepMatchState, node: OperatorNode
) -> tuple[GraphValue, GraphValue] | None:
    """Return input data that both runs read with the same elements in a different order, as with swapped channels."""
    for value in suspect.list_operator_input_roots(node):
        if (
            suspect.is_leaf_or_from_earlier_step(value)
            and not value.is_weight
            and _is_match_in_other_element_order(suspect, value)
        ):
            other = suspect.agreeing_matches[value].counterpart
            if other.root is other and reference.is_leaf_or_from_earlier_step(other):
                return other, value
    return None


def _find_differing_unrecorded_inputs(
    reference: StepMatchState, suspect: StepMatchState, pair: CandidatePair
) -> tuple[GraphValue, GraphValue] | None:
    """Return the differing inputs of two operators of one family, if a filter excluded the producer of the
    suspect's.
    """
    other, node = pair.reference_value.root.node, pair.suspect_value.root.node
    if other is None or node is None or get_operator_family(other) != get_operator_family(node):
        return None
    for value in (value for value in node.inputs if has_unrecorded_producer(value) and suspect.is_unmatched(value)):
        others = [source for source in other.inputs if source.size == value.size and reference.is_unmatched(source)]
        if len(others) == 1 and value.size > 1:
            return others[0], value
    return None


def _attribute_finding_to_input(
    reference: StepMatchState,
    suspect: StepMatchState,
    finding: DifferenceFinding,
    reference_value: GraphValue,
    suspect_value: GraphValue,
) -> DifferenceFinding:
    finding.cause = "weight" if suspect_value.root.is_weight else "input"
    finding.consumer = next(iter(suspect.consumers[suspect_value.root]), None)
    finding.counterpart_node = next(iter(reference.consumers[reference_value.root]), None)
    finding.position = finding.consumer.id - 0.5 if finding.consumer else 0
    return finding


def _get_first_two_operator_families(nodes: list[OperatorNode]) -> tuple[str, str | None]:
    """Return the families of the first two operators, skipping BiasAdd, which other frameworks fuse."""
    later = (get_operator_family(node) for node in nodes[1:3] if "BiasAdd" not in node.signature.type)
    return get_operator_family(nodes[0]), next(later, None)


def _classify_same_family_difference(
    suspect: StepMatchState,
    finding: DifferenceFinding,
    suspect_nodes: list[OperatorNode],
    reference_nodes: list[OperatorNode],
) -> None:
    """Classify `finding` when both runs continue with operators of the same family."""
    node, other = suspect_nodes[0], reference_nodes[0]
    is_same = node.signature.type == other.signature.type
    ndim = len(node.inputs[0].shape) if node.inputs else 1
    finding.arguments = _find_differing_scalar(other, node) or (
        find_differing_arguments(other.signature, node.signature, ndim, 1e-6) if is_same else {}
    )
    has_inputs = all(value.scan and value.root in suspect.agreeing_matches for value in node.inputs)
    finding.cause = "argument" if finding.arguments else "kernel" if is_same and has_inputs else "different"
    if finding.cause == "different" and len(suspect_nodes) > 1 == len(reference_nodes):
        finding.suspect_subgraph = suspect_nodes  # One reference operator may correspond to several suspect operators.
    node.input_errors = [value.root.error for value in node.inputs]


def attribute_difference_to_operator(
    reference: StepMatchState, suspect: StepMatchState, pair: CandidatePair, error: float, allowed_error: float
) -> DifferenceFinding:
    finding = DifferenceFinding("different", pair.reference_value, pair.suspect_value, error, allowed_error)
    suspect_nodes, reference_nodes = (
        _find_divergent_subgraph(suspect, pair.suspect_value),
        _find_divergent_subgraph(reference, pair.reference_value),
    )
    if pair.is_local_fault:
        suspect_nodes, reference_nodes = (
            [source.root.node] if source.root.node else [] for source in (pair.suspect_value, pair.reference_value)
        )
    if not suspect_nodes and reference_nodes and pair.suspect_value.root.role == "parameter":
        finding.cause, finding.node, finding.in_reference = "dropped", reference_nodes[0], True
        return finding
    # If the reference's operators were not recorded, the faulty suspect operator cannot be identified.
    if not suspect_nodes or has_unrecorded_producer(pair.reference_value):
        return _attribute_finding_to_input(reference, suspect, finding, pair.reference_value, pair.suspect_value)
    data = _find_reordered_input(reference, suspect, suspect_nodes[0]) or _find_differing_unrecorded_inputs(
        reference, suspect, pair
    )
    if data and not pair.is_local_fault:
        distance = estimate_value_distance(*data)
        return _attribute_finding_to_input(
            reference,
            suspect,
            DifferenceFinding("input", *data, distance.error if distance else error, allowed_error),
            *data,
        )
    # Optimizers compute the same update with many different operator sequences.
    if suspect_nodes[0].location.phase == "optimizer":
        suspect_nodes, reference_nodes = suspect_nodes[-1:], reference_nodes[-1:]
    node, other = finding.node, finding.counterpart_node = suspect_nodes[0], next(iter(reference_nodes), None)
    finding.position = node.id
    if other is None:
        finding.cause = "extra"
        return finding
    if view := _find_permuting_view(suspect, node):
        finding.cause, finding.node, finding.counterpart_node = "extra", view, None
        return finding
    (suspect_family, next_suspect_family), (reference_family, next_reference_family) = (
        _get_first_two_operator_families(suspect_nodes),
        _get_first_two_operator_families(reference_nodes),
    )
    if suspect_family == reference_family:
        _classify_same_family_difference(suspect, finding, suspect_nodes, reference_nodes)
    elif (suspect_family == next_reference_family) != (next_suspect_family == reference_family):
        finding.in_reference, finding.counterpart_node = suspect_family == next_reference_family, None
        finding.cause, finding.node = ("dropped", other) if finding.in_reference else ("extra", node)
    return finding
