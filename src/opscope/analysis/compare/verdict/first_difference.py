"""Find the first value that differs, when attribution has found no faulty operator."""

from collections.abc import Callable, Iterable

from opscope.analysis.compare.alignment.compared_value_pair_table import PairMeasurement
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, FindingCause, GraphValue, StepGraph
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon
from opscope.analysis.compare.verdict.result_verifier import AssessedResult
from opscope.analysis.compare.verdict.rounding_error_propagation import RoundingModel

_MAX_CLOSE_ERROR = 0.05


def find_first_difference(
    failures: list[AssessedResult], measurements: list[PairMeasurement], model: RoundingModel, step: StepGraph
) -> DifferenceFinding:
    """Return the earliest ancestor of the failed results that differs, among those after the last agreement."""
    results = [
        PairMeasurement(failure.pair.reference_value, failure.pair.suspect_value, failure.distance)
        for failure in failures
    ]
    suspects = _collect_unverified_ancestors([result.suspect_value for result in results], model, step)

    def is_different(measurement: PairMeasurement) -> bool:
        value = measurement.suspect_value
        is_beyond = measurement.distance.error > model.get_rounding_error_estimate(value).bound
        # A weight in another element order is the cause if nothing that is computed from it agrees.
        is_reordered = (
            measurement.distance.is_lower_bound and value.is_weight and measurement.reference_value.shape == value.shape
        )
        return value.root in suspects and (is_beyond or is_reordered)

    first = min([*filter(is_different, measurements), *results], key=_get_measurement_execution_position)
    finding = _make_finding(first, "result", model.get_rounding_error_estimate(first.suspect_value).bound)
    finding.last_agreement = _find_last_verified_ancestor(first.suspect_value, lambda value: value in suspects)
    if finding.is_overflow:
        finding.cause = "overflow"
    return finding


def find_first_bit_difference(measurements: list[PairMeasurement]) -> DifferenceFinding | None:
    """Return the earliest value whose bits differ, if possible among those that are close.

    Distant ones may only be the intermediate values of two ways to compute the same result.
    """
    equal_values = {value for _, value, distance in measurements if not distance.error}
    differing = [
        measurement
        for measurement in measurements
        if (value := measurement.suspect_value) not in equal_values
        and not (value.root.node and value.root.node.is_setup_only)
    ]
    if not differing:
        return None
    close = [measurement for measurement in differing if measurement.distance.error < _MAX_CLOSE_ERROR]
    return _make_finding(min(close or differing, key=_get_measurement_execution_position), "bits", 0.0)


def _get_measurement_execution_position(measurement: PairMeasurement) -> float:
    """Return the id of the producer, or for a weight or an input a position just before its first consumer."""
    root = measurement.suspect_value.root
    if root.node and not root.is_leaf:
        return root.node.id
    return min((consumer.id - 0.5 for consumer in root.consumers if not consumer.is_setup_only), default=float("inf"))


def _make_finding(measurement: PairMeasurement, cause: FindingCause, allowed: float) -> DifferenceFinding:
    reference_value, suspect_value, distance = measurement
    root = suspect_value.root
    finding = DifferenceFinding(cause, reference_value, suspect_value, distance.error, allowed)
    if root.is_leaf or not (root.node and root.node.outputs):  # The operators of earlier steps have been released.
        finding.cause = "weight" if root.is_weight else "input"
    else:
        finding.node, finding.counterpart_node = root.node, reference_value.root.node
    finding.position = min(_get_measurement_execution_position(measurement), 1 << 62)
    return finding


def _collect_unverified_ancestors(
    results: Iterable[GraphValue], model: RoundingModel, step: StepGraph
) -> set[GraphValue]:
    ancestors: set[GraphValue] = set()
    pending = [value.root for value in results]
    while pending:
        value = pending.pop()
        if value not in ancestors:
            ancestors.add(value)
            inputs = value.node.inputs if value.node and value.node.step == step.step_index else []
            pending += [source.root for source in inputs if not model.get_rounding_error_estimate(source).is_verified]
    return ancestors


def _find_last_verified_ancestor(start: GraphValue, is_unverified: Callable[[GraphValue], bool]) -> GraphValue | None:
    """Return the latest verified floating-point activation from which `start` is computed."""
    agreeing, visited, pending = [], set(), [start.root]
    while pending:
        value = pending.pop()
        if value in visited:
            continue
        visited.add(value)
        if is_unverified(value):
            pending += [source.root for source in value.node.inputs] if value.node else []
        elif get_dtype_epsilon(value.dtype) and not value.is_weight:
            agreeing.append(value)
    return max(agreeing, key=lambda value: value.id, default=None)
