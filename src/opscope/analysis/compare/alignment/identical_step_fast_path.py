"""Fast path for a step in which both runs are bit-identical."""

from typing import Any

from opscope.analysis.compare.alignment.compared_value_pair_table import PairTable
from opscope.analysis.compare.graph.step_graph import GraphValue, StepGraph
from opscope.analysis.compare.graph.value_distance import ValueDistance


def _get_value_metadata_and_hash_key(value: GraphValue) -> tuple[object, ...]:
    scan = value.scan
    return value.id, value.dtype, value.shape, value.offset, value.name, scan and scan.content_key


def is_step_identical(reference: StepGraph, suspect: StepGraph) -> bool:
    """Whether both steps run the same operators on values with the same bits."""
    sides: list[Any] = [
        (step.values, step.nodes + step.passthrough_nodes, step.boundary_values) for step in (reference, suspect)
    ]
    if list(map(len, sides[0])) != list(map(len, sides[1])):
        return False
    values, nodes, boundaries = (zip(*pair, strict=True) for pair in zip(*sides, strict=True))
    return (
        all(
            _get_value_metadata_and_hash_key(reference_item) == _get_value_metadata_and_hash_key(suspect_item)
            for reference_item, suspect_item in values
        )
        and all(
            reference_item.signature is suspect_item.signature
            and _have_identical_inputs(reference_item.inputs, suspect_item.inputs)
            for reference_item, suspect_item in nodes
        )
        and all(
            reference_item[:2] == suspect_item[:2]
            and _have_identical_inputs([reference_item.value], [suspect_item.value])
            for reference_item, suspect_item in boundaries
        )
    )


def _have_identical_inputs(reference_inputs: list[GraphValue], suspect_inputs: list[GraphValue]) -> bool:
    return all(
        other.id == value.id and not value.root.error
        for other, value in zip(reference_inputs, suspect_inputs, strict=True)
    )


def pair_identical_step_by_position(reference: StepGraph, suspect: StepGraph, pair_table: PairTable) -> None:
    for reference_node, suspect_node in zip(reference.nodes, suspect.nodes, strict=True):
        reference_node.counterpart, suspect_node.counterpart, suspect_node.is_exact_match = (
            suspect_node,
            reference_node,
            True,
        )
    for other, value in zip(reference.values, suspect.values, strict=True):
        if value.root is value:
            other.counterpart, value.counterpart, value.is_measured = value, other, value.scan is not None
        if value.scan and value.scan_owner is None:
            pair_table.operator_id = value.node.id if value.node else pair_table.operator_id
            pair_table.record_compared_value_pair(other, value, ValueDistance(0.0, 0.0), 0.0)
