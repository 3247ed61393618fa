"""Find the faulty operator when two corresponding values come from different views, writes or subgraphs."""

import difflib
from collections import Counter
from typing import Any

from opscope.analysis.compare.alignment.value_matcher import link_counterparts
from opscope.analysis.compare.graph.graph_builder import ASSEMBLE_OPERATOR, COPY_OPERATORS, UNSCALE_OPERATOR
from opscope.analysis.compare.graph.operator_signature import find_differing_arguments
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, GraphValue, OperatorNode, StepGraph
from opscope.analysis.compare.graph.value_distance import UNRELATED_ERROR, estimate_value_distance, is_shape_permuted
from opscope.dtypes import DTYPES
from opscope.text.plurals_and_suggestions import parse_word_set

_MAX_SUBGRAPH_NODES = 256
_RESHAPE_OPERATORS = parse_word_set("""view _unsafe_view reshape _reshape_alias flatten unflatten squeeze unsqueeze""")
_ALIAS_OPERATORS = COPY_OPERATORS | {"detach", "alias", UNSCALE_OPERATOR}


def _list_view_operations_from_root(value: GraphValue) -> list[tuple[Any, GraphValue]]:
    """Return the views from the root to `value` that select or reorder elements, each with a comparison key."""
    steps: list[tuple[Any, GraphValue]] = []
    while value.parent is not None:
        node = value.node
        if node is None or node.canonical_name not in _ALIAS_OPERATORS:
            slot = node.outputs.index(value) if node and value in node.outputs else 0
            key = (
                ("reshape", value.shape)
                if node and node.canonical_name in _RESHAPE_OPERATORS
                else (node and node.signature.key, slot)
            )
            steps.append((key, value))
        value = value.parent
    return steps[::-1]


def have_same_views(reference_value: GraphValue, suspect_value: GraphValue) -> bool:
    return [key for key, _ in _list_view_operations_from_root(reference_value)] == [
        key for key, _ in _list_view_operations_from_root(suspect_value)
    ]


def find_unmatched_subgraph(value: GraphValue, step: int) -> list[OperatorNode]:
    """Return the ancestors of `value` in `step` that have no counterpart, in execution order."""
    subgraph: dict[OperatorNode, None] = {}
    pending = [value.root]
    while pending and len(subgraph) < _MAX_SUBGRAPH_NODES:
        root = pending.pop()
        node = root.node
        if (
            node
            and root.counterpart is None
            and node.counterpart is None
            and node.step == step
            and node not in subgraph
        ):
            subgraph[node] = None
            pending += [input_value.root for input_value in node.inputs]
    return sorted((node for node in subgraph if node.kind != "allocate"), key=lambda node: node.index)


def _is_slice_read_in_both_runs(value: GraphValue) -> bool:
    counterpart = value.root.counterpart
    views = (
        (item for consumer in counterpart.consumers[:_MAX_SUBGRAPH_NODES] for item in consumer.inputs)
        if counterpart
        else ()
    )
    return value.size < value.root.size and any(
        item.root is counterpart and have_same_views(item, value) for item in views
    )


def _has_extra_zeros(value: GraphValue) -> bool:
    counterpart = value.counterpart
    return bool(
        counterpart
        and counterpart.scan
        and value.scan
        and value.scan.zero_count > counterpart.scan.zero_count
        and value.dtype != counterpart.dtype
    )


def find_underflow_origin_operator(node: OperatorNode) -> OperatorNode | None:
    """Return the operator that produced the zeros, absent from the reference, that made the output of `node`
    infinite.
    """
    origin = None
    while producer := next((value.root.node for value in node.inputs if _has_extra_zeros(value.root)), None):
        origin = node = producer
    return origin


def attribute_finding_to_view_operator(finding: DifferenceFinding) -> DifferenceFinding:
    """Attribute `finding` to the first differing view. Reshapes follow from adjacent views, and count only if nothing
    else differs.
    """
    if _is_slice_read_in_both_runs(finding.suspect_value) and _is_slice_read_in_both_runs(finding.reference_value):
        return attribute_finding_to_wrong_input(finding)
    reference_views, suspect_views = (
        [step for step in _list_view_operations_from_root(value) if step[1].node]
        for value in (finding.reference_value, finding.suspect_value)
    )
    non_reshapes = [[step for step in steps if step[0][0] != "reshape"] for steps in (reference_views, suspect_views)]
    same_shapes = [[step[1].parent and step[1].parent.shape for step in steps] for steps in non_reshapes]
    if [key for key, _ in non_reshapes[0]] != [key for key, _ in non_reshapes[1]] and (
        len(non_reshapes[0]) != len(non_reshapes[1]) or same_shapes[0][:1] == same_shapes[1][:1]
    ):
        reference_views, suspect_views = non_reshapes
    edits = difflib.SequenceMatcher(
        None, [key for key, _ in reference_views], [key for key, _ in suspect_views], autojunk=False
    )
    for tag, i, _, j, _ in edits.get_opcodes():
        if tag == "equal":
            continue
        other = reference_views[i][1].node if tag != "insert" else None
        node = suspect_views[j][1].node if tag != "delete" else None
        if node and other:
            finding.node, finding.counterpart_node = node, other
            finding.arguments = (
                find_differing_arguments(other.signature, node.signature, 64, 0.0)
                if node.canonical_name == other.canonical_name
                else {}
            )
            finding.cause = (
                "argument"
                if finding.arguments
                else "wiring"
                if node.canonical_name == other.canonical_name
                else "different"
            )
        else:
            finding.node, finding.in_reference, finding.cause = node or other, not node, "extra" if node else "dropped"
        return finding
    return attribute_finding_to_wrong_input(finding)


def attribute_finding_to_wrong_input(finding: DifferenceFinding) -> DifferenceFinding:
    finding.cause, finding.node = (
        "wiring",
        finding.consumer or finding.suspect_value.node or finding.suspect_value.root.node,
    )
    finding.counterpart_node = finding.consumer and finding.consumer.counterpart
    return finding


def _have_different_offsets(reference_value: GraphValue, suspect_value: GraphValue) -> bool:
    return reference_value.offset * _get_item_size(suspect_value) != suspect_value.offset * _get_item_size(
        reference_value
    )


def find_mismatched_slice_write(
    reference_node: OperatorNode, suspect_node: OperatorNode
) -> tuple[OperatorNode | None, OperatorNode] | None:
    """Return the first pair of writes into two assembled tensors that differ in offset or size."""
    for other, value in zip(reference_node.inputs, suspect_node.inputs, strict=False):
        if (
            value.node
            and value.node.canonical_name != ASSEMBLE_OPERATOR
            and (_have_different_offsets(other, value) or other.size != value.size)
        ):
            return other.node, value.node
    return None


def attribute_finding_to_slice_write(finding: DifferenceFinding) -> DifferenceFinding:
    """Attribute `finding` to the write that placed an equal slice at a different offset."""
    assert finding.counterpart_node and finding.node
    finding.counterpart_node, finding.node = find_mismatched_slice_write(finding.counterpart_node, finding.node) or (
        finding.counterpart_node,
        finding.node,
    )
    finding.cause = "write"
    return finding


def _get_item_size(value: GraphValue) -> int:
    return DTYPES[value.dtype].itemsize if value.dtype in DTYPES else 1


def find_first_modifying_operator(nodes: list[OperatorNode], start: GraphValue | None, end: GraphValue) -> OperatorNode:
    """Return the first of `nodes`, which only one run has, that changes the shared value `start`."""
    unchanged_values = {start}
    for node in nodes:
        if (
            node.outputs
            and any(value.root in unchanged_values for value in node.inputs)
            and node.outputs[0].size == end.size
        ):
            distance = start and estimate_value_distance(start, node.outputs[0])
            if not distance or distance.error > 1e-6:
                return node
            unchanged_values.add(node.outputs[0])
    return next((node for node in nodes if node.inputs), nodes[0])


def find_first_unmatched_operator(nodes: list[OperatorNode], others: list[OperatorNode]) -> OperatorNode:
    """Return the first of `nodes` whose signature key does not occur in `others`."""
    key_counts = Counter(node.signature.key for node in others)
    unmatched_nodes = [node for node in nodes if not key_counts[node.signature.key]] or nodes
    return next((node for node in unmatched_nodes if node.inputs), unmatched_nodes[0])


def find_unmatched_detach(
    reference: StepGraph, suspect: StepGraph, forward_ids: set[int | None]
) -> OperatorNode | None:
    """Return a `detach` that only `suspect` runs. It changes no value, but removes the backward operators of
    `forward_ids`.
    """

    def list_detaches(step: StepGraph) -> list[tuple[GraphValue, OperatorNode]]:
        nodes = (
            node
            for node in step.passthrough_nodes
            if node.canonical_name == "detach" and node.location.phase == "forward"
        )
        return [(node.outputs[0].root, node) for node in nodes if node.outputs]

    detach_counts: Counter[Any] = Counter((root, node.location.module) for root, node in list_detaches(reference))
    candidates = []
    for root, node in list_detaches(suspect):
        detach_counts[root.counterpart, node.location.module] -= 1
        if root.counterpart and detach_counts[root.counterpart, node.location.module] < 0:
            adjacent_ids = {item.id for item in (root.counterpart.node, *root.counterpart.consumers) if item}
            if adjacent_ids & forward_ids or (
                root.size > 1 and any(consumer.id > node.id and consumer.counterpart for consumer in root.consumers)
            ):
                candidates.append((not adjacent_ids & forward_ids, node.id, node))
    return min(candidates, key=lambda item: item[:2])[2] if candidates else None


def compare_view_shapes_and_offsets(reference_value: GraphValue, suspect_value: GraphValue) -> DifferenceFinding | None:
    """Compare two result views that have no statistics, by their shapes and offsets."""
    offset_differs = (
        _have_different_offsets(reference_value, suspect_value)
        and reference_value.root.offset == suspect_value.root.offset == 0
    )
    differs = (
        reference_value.size != suspect_value.size
        or is_shape_permuted(reference_value, suspect_value)
        or offset_differs
    )
    return (
        attribute_finding_to_view_operator(
            DifferenceFinding("shape", reference_value, suspect_value, UNRELATED_ERROR, 0.0)
        )
        if differs
        else None
    )


def link_counterparts_and_set_error(
    reference_value: GraphValue, suspect_value: GraphValue, error: float, cause: DifferenceFinding | None
) -> None:
    link_counterparts(reference_value, suspect_value)
    suspect_value.error, suspect_value.is_measured, suspect_value.cause = error, True, suspect_value.cause or cause
