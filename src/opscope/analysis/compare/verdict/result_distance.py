"""Measure the distance of paired results, by element position wherever the runs allow it."""

import itertools
import math

from opscope.analysis.compare.alignment.compared_value_pair_table import PairMeasurement
from opscope.analysis.compare.attribution.step_context import StepContext
from opscope.analysis.compare.attribution.view_and_subgraph_attribution import have_same_views
from opscope.analysis.compare.graph.step_graph import GraphValue
from opscope.analysis.compare.graph.value_distance import UNRELATED_ERROR, ValueDistance
from opscope.analysis.compare.verdict.result_matcher import ResultPair
from opscope.analysis.compare.verification.tensor_access import TensorAccess
from opscope.numerics.sketch_distance_estimation import ScanDistance
from opscope.numerics.tensor_difference import TensorDifference, compute_tensor_difference_metrics

_MAX_PERMUTED_AXES = 5


def measure_result_pair_distance(context: StepContext, pair: ResultPair) -> ValueDistance | None:
    """Return None if the statistics of `pair` cannot be compared and its elements are not stored."""
    reference_value, suspect_value = pair.reference_value, pair.suspect_value
    distance = context.measure_distance(reference_value, suspect_value)
    if distance and (not distance.is_lower_bound or suspect_value.size == 1):
        return distance._replace(is_lower_bound=False)
    if exact_distance := _measure_exact_element_distance(context.tensor_access, reference_value, suspect_value):
        return exact_distance
    if have_same_views(reference_value, suspect_value) and reference_value.root.shape == suspect_value.root.shape:
        return context.measure_distance(reference_value.root, suspect_value.root) or distance
    return distance


def _measure_exact_element_distance(
    tensor_access: TensorAccess, reference_value: GraphValue, suspect_value: GraphValue
) -> ValueDistance | None:
    """Return the exact distance of stored tensors, under the best permutation of axes if their shapes differ."""
    arrays = tensor_access.reference.load_elements(reference_value), tensor_access.suspect.load_elements(suspect_value)
    if arrays[0] is None or arrays[1] is None:
        return None
    expected, actual = arrays[0].squeeze(), arrays[1].squeeze()
    is_permuted = expected.shape != actual.shape and actual.ndim <= _MAX_PERMUTED_AXES
    candidates = map(actual.transpose, itertools.permutations(range(actual.ndim))) if is_permuted else [actual]
    differences = (
        compute_tensor_difference_metrics(expected, candidate)
        for candidate in candidates
        if candidate.shape == expected.shape
    )
    return min(map(_convert_difference_to_distance, differences), default=None)


def _convert_difference_to_distance(difference: TensorDifference) -> ValueDistance:
    reference_norm, suspect_norm = difference.norms
    distance = ScanDistance(difference.rel_l2 * reference_norm if reference_norm else suspect_norm, *difference.norms)
    return ValueDistance(
        UNRELATED_ERROR if difference.unmatched else distance.bounded_error, distance.error_denominator_norm
    )


def have_different_non_finite_counts(reference_value: GraphValue, suspect_value: GraphValue) -> bool:
    """Whether their counts of NaN and Inf differ, unless one masks with -Inf and one with its lowest number."""
    first, second = reference_value.scan, suspect_value.scan
    if first is None or second is None or not (first.has_sketch and second.has_sketch):
        return False
    return first.non_finite_count != second.non_finite_count and first.masked_count != second.masked_count


def collect_measured_errors_by_root(measurements: list[PairMeasurement]) -> dict[GraphValue, float]:
    """Return the error of each root value that was measured by element position, itself or through a whole view."""
    errors: dict[GraphValue, float] = {}
    for reference_value, value, distance in measurements:
        if not distance.is_lower_bound and value.size >= value.root.size:
            error = math.inf if have_different_non_finite_counts(reference_value, value) else distance.error
            errors[value.root] = min(error, errors.get(value.root, math.inf))
    return errors
