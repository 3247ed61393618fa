"""Match weights, and the outputs of unmatched operators, by value. This finds where different programs reconverge."""

import bisect
from collections import defaultdict

from opscope.analysis.compare.alignment.user_mapping import UserMapping
from opscope.analysis.compare.graph.step_graph import GraphValue, StepGraph
from opscope.analysis.compare.graph.value_distance import estimate_value_distance, get_dtype_epsilon

_NEIGHBOR_COUNT = 6
_MAX_SAME_WEIGHT_ERROR = 0.1
_MAX_ROUNDING_EPSILONS = 12


def link_counterparts(reference_value: GraphValue, suspect_value: GraphValue) -> None:
    for value in (reference_value, suspect_value):
        if value.counterpart:
            value.counterpart.counterpart = None
    reference_value.counterpart, suspect_value.counterpart = suspect_value, reference_value


class _NormIndex:
    """Values sorted by norm. Equal values have the same size and nearly the same norm, so a few neighbors suffice."""

    def __init__(self, values: list[GraphValue], loss_scale: float = 1.0) -> None:
        self._loss_scale = loss_scale
        self._values_by_size: dict[int, list[GraphValue]] = defaultdict(list)
        for value in sorted(values, key=_get_norm):
            self._values_by_size[value.size].append(value)

    def find_nearest_unmatched_tensor(self, suspect_value: GraphValue) -> tuple[float, GraphValue] | None:
        values, candidates = self._values_by_size.get(suspect_value.size, []), []
        for factor in {1.0, self._loss_scale}:
            middle = bisect.bisect(values, _get_norm(suspect_value) / factor, key=_get_norm)
            for reference_value in values[max(middle - _NEIGHBOR_COUNT, 0) : middle + _NEIGHBOR_COUNT]:
                distance = estimate_value_distance(reference_value, suspect_value, self._loss_scale)
                if distance and not distance.is_lower_bound and reference_value.counterpart is None:
                    candidates.append((distance.error, reference_value))
        return min(candidates, key=lambda candidate: candidate[0], default=None)


def _get_norm(value: GraphValue) -> float:
    return value.scan.sketch_norm if value.scan else 0.0


def _is_unmatched_non_constant_tensor(value: GraphValue) -> bool:
    """Whether `value` is unmatched, and neither constant nor so small that it could match by chance."""
    return value.counterpart is None and value.scan is not None and value.scan.std > 0 and value.size > 2


def _find_unmatched_weights(step: StepGraph) -> dict[str, GraphValue]:
    boundaries = (
        boundary for boundary in reversed(step.boundary_values) if boundary.value.is_weight and boundary.value.is_leaf
    )
    return {
        boundary.name: boundary.value for boundary in boundaries if boundary.name and boundary.value.counterpart is None
    }


def match_weights(reference: StepGraph, suspect: StepGraph, mapping: UserMapping) -> None:
    """Match weights by value where that is decisive, since a renamed weight may have the name of another."""
    reference_weights, suspect_weights = _find_unmatched_weights(reference), _find_unmatched_weights(suspect)
    renamed = False
    for name, other in reference_weights.items():
        value = suspect_weights.get(mapping.map_reference_path_to_suspect(name) or "")
        distance = value and estimate_value_distance(other, value)
        if value and (
            mapping.has_module_mapping_for_path(name)
            or (distance and distance.error < _MAX_SAME_WEIGHT_ERROR and _is_unmatched_non_constant_tensor(value))
        ):
            link_counterparts(other, value)
    norm_index = _NormIndex([other for other in reference_weights.values() if _is_unmatched_non_constant_tensor(other)])
    for value in filter(_is_unmatched_non_constant_tensor, suspect_weights.values()):
        nearest = norm_index.find_nearest_unmatched_tensor(value)
        if nearest and nearest[0] <= max(get_dtype_epsilon(value.dtype), get_dtype_epsilon(nearest[1].dtype)):
            link_counterparts(nearest[1], value)
            renamed = True
    for name, other in () if renamed else reference_weights.items():
        if name in suspect_weights and other.counterpart is None and suspect_weights[name].counterpart is None:
            link_counterparts(other, suspect_weights[name])


def _find_unmatched_outputs(step: StepGraph) -> list[GraphValue]:
    return [
        value
        for node in step.nodes
        if node.counterpart is None
        for value in node.outputs
        if _is_unmatched_non_constant_tensor(value)
    ]


def match_outputs_by_value(reference: StepGraph, suspect: StepGraph, loss_scale: float) -> None:
    """Match only values that agree within rounding, so that a match can exclude an operator but never make it a
    culprit.
    """
    unmatched_outputs = _find_unmatched_outputs(suspect)
    norm_index = _NormIndex(_find_unmatched_outputs(reference) if unmatched_outputs else [], loss_scale)
    candidates = [
        (nearest, value) for value in unmatched_outputs if (nearest := norm_index.find_nearest_unmatched_tensor(value))
    ]
    for (error, other), value in sorted(candidates, key=lambda candidate: candidate[0][0]):
        roundoff = max(get_dtype_epsilon(value.dtype), get_dtype_epsilon(other.dtype))
        if other.counterpart is None and error <= (_MAX_ROUNDING_EPSILONS * roundoff if roundoff > 1e-4 else 1e-5):
            link_counterparts(other, value)
