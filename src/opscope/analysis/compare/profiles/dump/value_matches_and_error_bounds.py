"""For one run's step: which values match the other run, and the rounding error expected of each."""

import math
from collections import defaultdict
from collections.abc import Hashable
from operator import attrgetter

import numpy as np

from opscope.analysis.compare.alignment.nearest_neighbor import (
    ValueMatch,
    find_nearest_by_sketch,
    group_scanned_values_by_size,
    list_step_values,
)
from opscope.analysis.compare.attribution.step_context import StepContext
from opscope.analysis.compare.error_model import error_budget, operator_sensitivity
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode, StepGraph
from opscope.analysis.compare.graph.value_distance import (
    SKETCH_RESOLUTION,
    UNRELATED_ERROR,
    ValueDistance,
    estimate_distance_without_sketch,
    get_dtype_epsilon,
)
from opscope.numerics.local_error import LOW_PRECISION_EPSILON

_MIN_DISTINCTIVE_SIZE = 4
_MAX_UNMATCHED_DEPTH = 12
_UNRECORDED_ROUNDING_COUNT = 16
_CANCELLATION_EPSILONS = 1000
_SORT_STATISTICS = ("sketch_norm", "max", "mean")


def is_distinctive(value: GraphValue) -> bool:
    """Whether `value` is unlikely to match another value by chance."""
    scan = value.scan
    return bool(
        scan
        and value.size >= _MIN_DISTINCTIVE_SIZE
        and get_dtype_epsilon(value.dtype)
        and (scan.non_finite_count or scan.min != scan.max)
    )


def has_unrecorded_producer(value: GraphValue) -> bool:
    """Whether `value` was scanned, but its producer was not recorded."""
    return value.root.origin == "unrecorded" and value.scan is not None and not value.root.is_weight


def _find_nearest_by_statistics(
    reference_values: list[GraphValue], suspect_values: list[GraphValue]
) -> dict[GraphValue, ValueMatch]:
    """Return nearest neighbors for values that have a different element order or no sketch."""
    scans = [value.scan for value in (*reference_values, *suspect_values) if value.scan]
    shared = (name for name in _SORT_STATISTICS if not any(math.isnan(getattr(scan, name)) for scan in scans))
    get_statistic = attrgetter(f"scan.{next(shared, 'min')}")
    reference_values = sorted(reference_values, key=get_statistic)
    indices = np.searchsorted(list(map(get_statistic, reference_values)), list(map(get_statistic, suspect_values)))
    matches = {}
    for value, index in zip(suspect_values, indices.tolist(), strict=True):
        neighbors = reference_values[max(index - 3, 0) : index + 3]
        matches[value] = min(
            (ValueMatch(other, estimate_distance_without_sketch(other, value)) for other in neighbors),
            key=_get_match_error,
        )
    return matches


def _get_producer_phase(value: GraphValue) -> str | None:
    return value.root.node.location.phase if value.root.node else None


def _get_match_error(match: ValueMatch | None) -> float:
    return match.distance.error if match and match.distance else math.inf


class StepMatchState:
    def __init__(self, step: StepGraph, context: StepContext, epsilon: float, error_floor: float) -> None:
        """`epsilon` is that of the lowest precision, and `error_floor` the error from writing numbers as text."""
        self.step, self._context, self._epsilon, self._error_floor = step, context, epsilon, error_floor
        self.nodes = [node for node in step.nodes if not node.is_setup_only and node.kind != "load"]
        self.values = list_step_values(step)
        self.values_by_size = group_scanned_values_by_size(self.values)
        self.consumers: defaultdict[GraphValue, list[OperatorNode]] = defaultdict(list)
        for node in self.nodes:
            for value in self.list_operator_input_roots(node):
                self.consumers[value].append(node)
        forward = (node for node in reversed(self.nodes) if node.location.phase == "forward" and node.inputs)
        self.last_forward_value = next((node.outputs[0] for node in forward if node.outputs), None)
        self.expected_errors: dict[GraphValue, float] = {}
        self.agreeing_matches: dict[GraphValue, ValueMatch] = {}
        """Keyed by root value."""
        self._candidate_matches: dict[GraphValue, list[tuple[GraphValue, ValueMatch]]] = defaultdict(list)
        self.measured_matches: list[tuple[GraphValue, ValueMatch]] = []
        self.has_unrecorded_operators = any(value.origin == "unrecorded" and value.scan for value in step.values)
        self._other_backward_keys: set[Hashable] = set()

    @staticmethod
    def list_operator_input_roots(node: OperatorNode) -> list[GraphValue]:
        """Return the roots that `node` reads, including possible sources where the dump does not specify them."""
        return [source.root for value in node.inputs for source in (value.root, *value.root.possible_sources)]

    def is_leaf_or_from_earlier_step(self, value: GraphValue) -> bool:
        return value.is_leaf or bool(value.node and value.node.step < self.step.step_index)

    def find_candidate_matches(self, other: "StepMatchState") -> None:
        self._other_backward_keys = {
            item.scan.content_key for item in other.values if item.scan and _get_producer_phase(item) == "backward"
        }
        for size, values in self.values_by_size.items():
            others = other.values_by_size.get(size, [])
            sketch_matches = find_nearest_by_sketch(others, values)
            distant_values = [
                value for value in values if _get_match_error(sketch_matches.get(value)) > 10 * SKETCH_RESOLUTION
            ]
            statistics_matches = _find_nearest_by_statistics(others, distant_values) if others else {}
            for value in values:
                self._candidate_matches[value.root] += [
                    (value, matches[value]) for matches in (sketch_matches, statistics_matches) if value in matches
                ]

    def compute_error_limit(self, value: GraphValue, other: "StepMatchState", counterpart: GraphValue) -> float:
        """Return the allowed error from the larger prediction, since either run's operators may show the error
        growth.
        """
        expected_error = max(
            self.expected_errors.get(value.root, 0.0),
            other.expected_errors.get(counterpart.root, 0.0),
            self._error_floor,
        )
        rounding = max(get_dtype_epsilon(item.dtype, item) for item in (value, counterpart))
        return error_budget.compute_allowed_error(max(expected_error, 0.3 * rounding))

    def exceeds_error_limit_or_tolerance(
        self, value: GraphValue, counterpart: GraphValue, distance: ValueDistance, allowed_error: float
    ) -> bool:
        pair = (counterpart, value) if self.step is self._context.suspect else (value, counterpart)
        return self._context.exceeds_error_limit_or_tolerance(
            *pair, distance, min(allowed_error, error_budget.SATURATION_ERROR)
        )

    def propagate_errors(self, other: "StepMatchState") -> None:
        self.agreeing_matches, self.measured_matches = {}, []
        self._rounding_errors: dict[GraphValue, float] = {}
        self._baseline_error = max(self._epsilon, SKETCH_RESOLUTION)
        unmatched_depths: dict[GraphValue, int] = {}
        for value in self.values:
            if value.root is value and self.is_leaf_or_from_earlier_step(value):
                self._accept_matches_within_error_limit(value, value.error, other)
        for node in self.nodes:
            unmatched_depth = 1 + max(
                (unmatched_depths.get(value, 0) for value in self.list_operator_input_roots(node)), default=0
            )
            for value in node.outputs:
                if not self._accept_matches_within_error_limit(
                    value, self._predict_output_error(node, value, unmatched_depth), other
                ):
                    unmatched_depths[value] = unmatched_depth

    def _predict_output_error(self, node: OperatorNode, output: GraphValue, unmatched_depth: int) -> float:
        sources = self.list_operator_input_roots(node)
        inherited = max((self._rounding_errors.get(value, 0.0) for value in sources), default=0.0)
        # The runs have diverged, and the predicted error must not grow until it hides that.
        if unmatched_depth > _MAX_UNMATCHED_DEPTH:
            return inherited
        flip_error = (
            operator_sensitivity.estimate_threshold_crossing_error(inherited, output)
            if operator_sensitivity.can_error_change_discrete_result(inherited, output)
            else 0.0
        )
        if not get_dtype_epsilon(output.dtype):
            return flip_error
        if all(value.scan and value.scan.has_sketch for value in (*node.inputs, output)):
            errors = [self._rounding_errors.get(value.root, 0.0) for value in node.inputs]
            if operator_sensitivity.is_piecewise_backward(node) and not flip_error:
                errors[1:] = [0.0] * len(errors[1:])
            return error_budget.predict_output_rounding_error(node, errors, output, self._epsilon)
        local_error = self._epsilon * (1 if self._epsilon > LOW_PRECISION_EPSILON else _UNRECORDED_ROUNDING_COUNT)
        expected_error = max(
            local_error,
            inherited,
            2 * self._baseline_error if any(value.possible_sources for value in sources) else 0.0,
        )
        if operator_sensitivity.is_piecewise_backward(node) or (
            "maxpool" in node.canonical_name and node.location.phase == "backward"
        ):
            expected_error = max(expected_error, flip_error)
        # A gradient that is negligible relative to its input is the residue of a cancelling sum.
        largest = max((value.rms for value in sources if is_distinctive(value)), default=0.0)
        is_cancelled = (
            node.location.phase == "backward" and output.rms < _CANCELLATION_EPSILONS * self._epsilon * largest
        )
        return UNRELATED_ERROR if is_cancelled and self._epsilon < LOW_PRECISION_EPSILON else expected_error

    def _accept_matches_within_error_limit(
        self, root: GraphValue, expected_error: float, other: "StepMatchState"
    ) -> bool:
        """Accept the candidate matches of `root` that are within the allowed error, and return whether there is one."""
        self.expected_errors[root] = self._rounding_errors[root] = expected_error
        for value, match in sorted(
            self._candidate_matches.get(root, ()),
            key=lambda pair: bool(pair[1].distance and pair[1].distance.is_lower_bound),
        ):
            distance = match.distance
            if self.is_leaf_or_from_earlier_step(root) and self._is_updated_weight_match(other, match):
                continue
            allowed_error = self.compute_error_limit(value, other, match.counterpart)
            if (
                distance
                and distance.is_lower_bound
                and all(item.scan and item.scan.has_sketch for item in (value, match.counterpart))
            ):
                # Statistics change much less than elements, so they must be as close as the baseline error.
                allowed_error = min(allowed_error, max(4 * self._baseline_error, self._error_floor))
            if distance and not self.exceeds_error_limit_or_tolerance(
                value, match.counterpart, distance, allowed_error
            ):
                if root not in self.agreeing_matches:
                    self.agreeing_matches[root] = match
                    self._rounding_errors[root] = (
                        max(distance.error, expected_error) if distance.is_lower_bound else distance.error
                    )
                    if is_distinctive(value) and expected_error < error_budget.SATURATION_ERROR:
                        self._baseline_error = max(self._baseline_error, distance.error)
                if not self.measured_matches or self.measured_matches[-1][0] is not value:
                    self.measured_matches.append((value, match))
        return root in self.agreeing_matches

    @staticmethod
    def _is_updated_weight_match(other: "StepMatchState", match: ValueMatch) -> bool:
        """Whether `match` is the optimizer's updated weight, whose small distance is not rounding error."""
        counterpart = match.counterpart.root
        return (
            not other.is_leaf_or_from_earlier_step(counterpart)
            and _get_producer_phase(counterpart) == "optimizer"
            and _get_match_error(match) > 10 * SKETCH_RESOLUTION
        )

    def store_rounding_errors_on_values(self) -> None:
        """Store the errors on the values, for the next step, which starts from this step's weights."""
        for value, noise in self._rounding_errors.items():
            value.error = noise

    def is_unmatched_in_phase(self, value: GraphValue) -> bool:
        """Whether `value` is unmatched, or is a gradient that matches only a non-backward value such as the first
        momentum.
        """
        match = self.agreeing_matches.get(value.root)
        matches_gradient = (
            match and match.counterpart.scan and match.counterpart.scan.content_key in self._other_backward_keys
        )
        return self.is_unmatched(value) or (_get_producer_phase(value) == "backward" and not matches_gradient)

    def is_unmatched(self, value: GraphValue) -> bool:
        return value.scan is not None and value.root not in self.agreeing_matches
