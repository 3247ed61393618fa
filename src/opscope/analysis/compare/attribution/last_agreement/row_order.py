"""Find the operator that put rows or features in another order than the other run has them."""

from collections.abc import Sequence

import numpy as np

from opscope.analysis.compare.alignment.row_fingerprints import RowLayout
from opscope.analysis.compare.alignment.row_index import RowIndex
from opscope.analysis.compare.attribution.last_agreement.divergent_region import get_main_weight
from opscope.analysis.compare.attribution.last_agreement.evidence import Evidence, EvidenceStrength
from opscope.analysis.compare.attribution.last_agreement.input_tracing import blame_leaf, find_reordering_view
from opscope.analysis.compare.attribution.last_agreement.paired_values import ComparedSides
from opscope.analysis.compare.error_model.operator_sensitivity import is_contraction
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import estimate_value_distance

_MAX_TRACED_OPERATORS = 64
_MAX_ROW_COUNT = 1 << 18
_MIN_MATCHED_FRACTION = 0.9
_ROW_MOVING_PREFIXES = ("roll", "flip", "index", "scatter", "gather")
_ARRANGING_OPERATORS = ("cat", "stack", "repeat", "flip", "roll")
"""Unlike an index, they have no harmless reason to reorder tokens, heads or channels."""


def _find_row_positions(
    sides: ComparedSides, value: GraphValue, other_value: GraphValue, layout: RowLayout
) -> np.ndarray | None:
    """Return the first and the last index at which `other_value` has each row of `value`. None if rows are missing."""
    rows, width = sides.own.index.get_fingerprints(value, layout), sides.own.index.get_row_width(value, layout)
    other_rows = sides.other.index.get_fingerprints_of_width(other_value, width, layout) if rows is not None else None
    if rows is None or other_rows is None or len(other_rows) > _MAX_ROW_COUNT:
        return None
    matches = RowIndex([other_rows]).match_rows(rows, 2 * sides.own.get_bound(value).allowed)
    is_matched = matches.owners >= 0
    if is_matched.sum() < _MIN_MATCHED_FRACTION * min(len(rows), len(other_rows)):
        return None
    _, inverse = np.unique(other_rows, return_inverse=True, axis=0)
    first_indices, last_indices = np.full((2, len(other_rows)), np.nan)
    first_indices[inverse[::-1]], last_indices[inverse] = np.arange(len(inverse))[::-1], np.arange(len(inverse))
    distinct_indices = inverse[np.where(is_matched, matches.rows, 0)]
    positions = np.where(is_matched, [first_indices[distinct_indices], last_indices[distinct_indices]], np.nan)
    return (
        positions.reshape(2, *value.shape[:-1], -1)
        if layout == "rows" and not sides.own.index.is_per_weight(value)
        else positions
    )


def _has_descent(positions: np.ndarray, axis: int) -> bool:
    first_indices, last_indices = np.moveaxis(positions, axis, 1)
    return bool(np.any(last_indices[1:] < first_indices[:-1]))


def is_reordered(sides: ComparedSides, value: GraphValue, other_value: GraphValue | None = None) -> bool:
    """Whether `value` holds the rows or columns of `other_value`, but not in ascending order along every axis.

    By default `other_value` is the value that it matches.
    """
    match = sides.own.matches.get(value)
    if (
        match is None
        or not (other_value or value).size
        or not sides.own.agrees(value)
        or (other_value is None and match.layout is None)
    ):
        return False
    for layout in dict.fromkeys((match.layout or "rows", "columns")):
        positions = _find_row_positions(sides, value, other_value or match.counterpart, layout)
        if positions is not None:
            return any(_has_descent(positions, axis) for axis in range(1, positions.ndim))
    return False


def _has_reordered_rows(sides: ComparedSides, value: GraphValue, other_value: GraphValue) -> bool:
    return value.shape[-1:] == other_value.shape[-1:] and is_reordered(sides, value, other_value)


def find_misarrangement(sides: ComparedSides, value: GraphValue, other_values: Sequence[GraphValue]) -> Evidence | None:
    """Return the concatenation, repetition or flip behind `value` that orders one of `other_values` differently."""
    for _ in range(_MAX_TRACED_OPERATORS):
        producer, root = sides.own.group.get_producer(value), value.root
        if (
            producer is None
            or not producer.inputs
            or (producer.kind != "move" and producer.canonical_name not in _ARRANGING_OPERATORS)
        ):
            return None
        for other_value in other_values if producer.canonical_name in _ARRANGING_OPERATORS else ():
            if is_reordered(sides, root, other_value) and not any(
                _has_reordered_rows(sides, source, other_value) for source in producer.inputs
            ):
                return Evidence(EvidenceStrength.INDIRECT, "wiring", producer, root, other_value=other_value)
        value = max(producer.inputs, key=lambda source: source.size)
    return None


def trace_reordering(sides: ComparedSides, value: GraphValue) -> Evidence:
    """Return the operator or weight at which the order of the reordered activation `value` changed."""
    side = sides.own
    for _ in range(_MAX_TRACED_OPERATORS):
        producer, view = side.group.get_producer(value), find_reordering_view(value)
        if (
            producer
            and is_contraction(producer)
            and (weight := get_main_weight(side, producer))
            and (is_reordered(sides, weight.root) or is_reordered(sides, weight))
        ):
            return blame_leaf(side, EvidenceStrength.POSITION, weight)
        if view and not is_reordered(sides, value.root):
            return Evidence(EvidenceStrength.POSITION, "wiring", view, value)
        if producer is None:
            return blame_leaf(side, EvidenceStrength.POSITION, value)
        source = next((source for source in producer.inputs if is_reordered(sides, source)), None)
        if source is None:
            break
        value = source
    return Evidence(EvidenceStrength.POSITION, "wiring", side.group.get_producer(value), value.root)


def find_row_mover(sides: ComparedSides, value: GraphValue, other_value: GraphValue) -> OperatorNode | None:
    """Return the operator that moved rows, if `value` has known rows but not at the indices of `other_value`."""
    match, producer = sides.own.matches.get(value), sides.own.group.get_producer(value)
    if not (match and producer and sides.own.agrees(value)) or match.layout != "rows":
        return None
    distance = estimate_value_distance(other_value, value) if value.shape == other_value.shape else None
    is_moved = distance is not None and distance.error > sides.own.get_bound(value).allowed
    return producer if is_moved and producer.canonical_name.startswith(_ROW_MOVING_PREFIXES) else None
