"""Match values by their name in the model, and otherwise to the nearest neighbor by sketch distance."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from opscope.analysis.compare.alignment.user_mapping import UserMapping
from opscope.analysis.compare.graph.step_graph import GraphValue, StepGraph
from opscope.analysis.compare.graph.value_distance import ValueDistance, estimate_value_distance, get_dtype_epsilon
from opscope.numerics.sketch_distance_estimation import compute_error_bound_from_statistics

MAX_NEIGHBOR_ERROR = 0.5
_BATCH_SIZE = 1024
_MIN_SHARED_NAME_FRACTION = 0.5


class ValueMatch(NamedTuple):
    counterpart: GraphValue
    distance: ValueDistance | None
    """None if the sizes differ."""
    is_name_match: bool = False


def _group_boundary_values_by_name(step: StepGraph, mapping: UserMapping | None) -> dict[str, list[GraphValue]]:
    groups = defaultdict(list)
    for boundary in step.boundary_values:
        if boundary.role in ("value", "parameter", "buffer") and boundary.name and boundary.value.scan:
            groups[(mapping.map_reference_path_to_suspect(boundary.name) if mapping else None) or boundary.name].append(
                boundary.value
            )
        elif boundary.role == "output" and boundary.value.scan:
            groups[f"{boundary.name} as an output"].append(boundary.value)
    return groups


def _match_tensors_across_runs_by_name(
    reference: StepGraph, suspect: StepGraph, mapping: UserMapping
) -> dict[GraphValue, ValueMatch]:
    reference_values, suspect_values = (
        _group_boundary_values_by_name(reference, mapping),
        _group_boundary_values_by_name(suspect, None),
    )
    computed = [
        {name for name, values in side.items() if not values[0].is_leaf} for side in (reference_values, suspect_values)
    ]
    # Two exports of one model number their values differently, so a few names can be shared by chance.
    is_same_model = len(computed[0] & computed[1]) >= _MIN_SHARED_NAME_FRACTION * min(map(len, computed))
    matches: dict[GraphValue, ValueMatch] = {}
    for name in (name for name in suspect_values if name in reference_values):
        others, values = reference_values[name], suspect_values[name]
        in_loop = any(value.node and value.node.location.iteration is not None for value in (*others, *values))
        if not in_loop and not name.endswith(" as an output"):  # A runtime may hold a value in several layouts.
            others = others[-1:] * len(values) if len(others) != len(values) else others
        for other, value in zip(others, values, strict=False):
            same_kind = bool(get_dtype_epsilon(other.dtype)) == bool(get_dtype_epsilon(value.dtype))
            if same_kind and (is_same_model or value.is_leaf or mapping.has_module_mapping_for_path(name)):
                matches.setdefault(value, ValueMatch(other, estimate_value_distance(other, value), is_name_match=True))
    return matches


def group_scanned_values_by_size(values: list[GraphValue]) -> dict[int, list[GraphValue]]:
    """Group the scanned values by element count, keeping one value for each scan."""
    groups: dict[int, dict[int, GraphValue]] = defaultdict(dict)
    for value in values:
        if value.scan and not value.transposed and not (value.root.node and value.root.node.is_setup_only):
            groups[value.size].setdefault(value.scan.id, value)
    return {size: list(group.values()) for size, group in groups.items()}


def _stack_sketches(values: list[GraphValue]) -> np.ndarray:
    return np.array([value.scan.sketch * value.scan.sketch_norm for value in values if value.scan])


def find_nearest_by_sketch(
    reference_values: list[GraphValue], suspect_values: list[GraphValue]
) -> dict[GraphValue, ValueMatch]:
    """Return the nearest reference value for each suspect value. All values must have the same size."""
    reference_values, suspect_values = (
        [value for value in side if value.scan and value.scan.has_sketch] for side in (reference_values, suspect_values)
    )
    if not reference_values:
        return {}
    equal = {value.scan.content_key: value for value in reversed(reference_values) if value.scan}
    matches = {
        v: ValueMatch(equal[v.scan.content_key], ValueDistance(0.0, v.scan.sketch_norm))
        for v in suspect_values
        if v.scan and v.scan.content_key in equal
    }
    reference_sketches, suspect_values = (
        _stack_sketches(reference_values),
        [value for value in suspect_values if value not in matches],
    )
    squared_norms = np.einsum("ij,ij->i", reference_sketches, reference_sketches)
    for start in range(0, len(suspect_values), _BATCH_SIZE):
        rows = suspect_values[start : start + _BATCH_SIZE]
        nearest = np.argsort(squared_norms - 2 * _stack_sketches(rows) @ reference_sketches.T, axis=1)[:, :3]
        for value, indices in zip(rows, nearest.tolist(), strict=True):
            distances = [
                (distance, reference_values[index])
                for index in indices
                if (distance := estimate_value_distance(reference_values[index], value)) and not distance.is_lower_bound
            ]
            if distances:
                distance, other = min(distances, key=lambda candidate: candidate[0].error)
                matches[value] = ValueMatch(other, distance)
    return matches


def _match_by_sketch(
    reference_values: list[GraphValue], suspect_values: list[GraphValue]
) -> dict[GraphValue, ValueMatch]:
    """Match each value to its nearest neighbor, unless that neighbor is closer to another suspect value."""
    matches = {}
    for value, match in find_nearest_by_sketch(reference_values, suspect_values).items():
        is_distinctive = value.size > 8 and get_dtype_epsilon(value.dtype) and value.scan and value.scan.std
        if match.distance and match.distance.error < (
            MAX_NEIGHBOR_ERROR if is_distinctive else max(4 * get_dtype_epsilon(value.dtype), 1e-5)
        ):
            matches[value] = match
    min_errors: dict[GraphValue, float] = defaultdict(lambda: MAX_NEIGHBOR_ERROR)
    for match in matches.values():
        min_errors[match.counterpart] = min(
            min_errors[match.counterpart], match.distance.error if match.distance else MAX_NEIGHBOR_ERROR
        )
    return {
        v: m for v, m in matches.items() if m.distance and m.distance.error <= 1.02 * min_errors[m.counterpart] + 1e-6
    }


def match_by_order_free_statistics(other: GraphValue, value: GraphValue, tolerance: float) -> ValueMatch | None:
    """Return a match if the order-independent statistics agree within `tolerance`."""
    if not (other.scan and value.scan and other.size == value.size > 1):
        return None
    gain = value.scan.sketch_norm / (other.scan.sketch_norm or 1) - 1
    error = max(compute_error_bound_from_statistics(other.scan, value.scan, value.size), abs(gain))
    return (
        ValueMatch(other, ValueDistance(error, other.scan.sketch_norm, gain, is_lower_bound=True))
        if error <= tolerance
        else None
    )


def list_step_values(step: StepGraph) -> list[GraphValue]:
    """Return the values of `step`, and the weights from earlier steps that it reads."""
    return list(
        dict.fromkeys(
            [*step.values, *step.merged_values, *(value.root for node in step.nodes for value in node.inputs)]
        )
    )


def match_tensors_by_name_or_sketch(
    reference: StepGraph, suspect: StepGraph, mapping: UserMapping
) -> dict[GraphValue, ValueMatch]:
    matches = _match_tensors_across_runs_by_name(reference, suspect, mapping)
    reference_values, suspect_values = (
        group_scanned_values_by_size(list_step_values(reference)),
        group_scanned_values_by_size(list_step_values(suspect)),
    )
    for size, values in suspect_values.items():
        if size in reference_values and any(value not in matches for value in values):
            matches = _match_by_sketch(reference_values[size], values) | matches
    for value in (value for values in suspect_values.values() for value in values if value.is_weight):
        match = matches.get(value)
        # An exporter stores a weight transposed.
        if match is None or not match.distance or match.distance.error > MAX_NEIGHBOR_ERROR:
            others = (
                other
                for other in reference_values.get(value.size, [])
                if other.is_weight and other.shape == value.shape[::-1]
            )
            permuted_matches = (
                match_by_order_free_statistics(other, value, get_dtype_epsilon(value.dtype) + 1e-6) for other in others
            )
            if (better := next(filter(None, permuted_matches), None)) and not (
                match and match.counterpart.shape == value.shape
            ):
                matches[value] = better
    return matches
