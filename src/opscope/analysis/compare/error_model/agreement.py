"""Decide which matched values agree: those whose error follows from the errors of their inputs and from rounding."""

import math
from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opscope.analysis.compare.alignment.group_matcher import compute_close_error, compute_search_radius
from opscope.analysis.compare.alignment.value_index import Correspondence, ValueIndex
from opscope.analysis.compare.attribution.cast_check import get_cast_epsilon
from opscope.analysis.compare.error_model import error_budget
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon
from opscope.analysis.compare.verdict.rounding_error_propagation import compute_baseline_error

MAX_ALLOWED_ERROR = 0.25
_TYPICAL_ROUNDING = 0.3
_BACKWARD_FACTOR = 3.0
"""A flipped ReLU changes a whole element of a gradient, so the backward pass has the wider limit."""
_MAX_PREDICTABLE_DRIFT = 1e-3
_UNRECORDED_FACTOR = 8.0
_MIN_SURPLUS_WIDTH = 6
"""Some of many shorter rows match by chance."""
_UNMATCHED_GROWTH = 1.0
"""Behind an input without a match, the expected error is at most this multiple of the largest verified one."""
_MIN_DEVIATION_FACTOR, _MAX_DEVIATION = 100.0, 0.02
"""An error between this multiple of the prediction and this limit is that of the same quantity, computed wrongly."""
_UNSUPPORTED_SCALAR_ERROR = 1e-6
"""A mean hides the errors of its terms. Where no term agrees, a scalar agrees only within this limit."""


class ErrorBound(NamedTuple):
    """All errors are relative L2."""

    expected: float
    """The measured error if `agrees`, and otherwise the prediction."""
    allowed: float
    largest_verified: float
    """The largest error of an agreeing value from which this one is computed."""
    shared_fraction: float
    """The fraction of rows that the other run computes too. The others are padding, or tokens that it skips."""
    agrees: bool


class MatchedGroup(NamedTuple):
    value_index: ValueIndex
    matches: dict[GraphValue, Correspondence]


def _get_site_key(value: GraphValue) -> Hashable:
    """Return a key that is equal for the values that repeated calls of a module compute at one point."""
    node = value.root.node
    return node and (
        node.location.phase,
        node.location.model,
        node.location.module,
        node.canonical_name,
        value.shape[-1:],
    )


class Agreement:
    """The error bound of each value of one step group, against the other run."""

    def __init__(self, own: MatchedGroup, other: MatchedGroup, previous: "Agreement | None" = None) -> None:
        """`previous` is that of the preceding group, from which the updated weights inherit their errors."""
        self.index, self.group, self.matches, self._other = own.value_index, own.value_index.group, own.matches, other
        self.epsilon = max(self.group.epsilon, other.value_index.group.epsilon)
        self._carried = (
            {value: bound for value, bound in previous._bounds.items() if value.is_live_out} if previous else {}
        )
        self._bounds: dict[GraphValue, ErrorBound] = {}
        self._deviating: set[GraphValue] = set()
        """The root values with a small error that rounding does not explain, and those computed from them."""
        self._whole_views: dict[GraphValue, list[GraphValue]] = defaultdict(list)
        for value in self.matches:
            if value is not value.root and value.size >= value.root.size:
                self._whole_views[value.root].append(value)
        for node in self.group.nodes:
            self._estimate_node_output_errors(node)

    @property
    def has_drifted(self) -> bool:
        """Whether earlier updates have moved the weights so far apart that training amplifies that unpredictably."""
        return any(bound.largest_verified > _MAX_PREDICTABLE_DRIFT for bound in self._carried.values())

    def agrees(self, value: GraphValue) -> bool:
        return self.get_bound(value).agrees

    def add_agreement(self, value: GraphValue) -> None:
        """Record that `value` agrees with something that the other run computes but does not store."""
        self._bounds[value] = self.get_bound(value)._replace(agrees=True)

    def get_bound(self, value: GraphValue) -> ErrorBound:
        if value not in self._bounds:
            self._bounds[value] = self._bound_leaf(value) if value is value.root else self._bound_view(value)
        return self._bounds[value]

    def get_relative_scale(self, value: GraphValue) -> float:
        """Return how small a weight or gradient is among its kind. A bias that starts at zero holds only updates."""
        typical_rms = self._typical_rms.get(self._result_roles.get(value.root) or value.root.role or "", 0.0)
        return max(value.rms / typical_rms, 1e-12) if value.rms < typical_rms else 1.0

    @cached_property
    def _result_roles(self) -> dict[GraphValue, str]:
        return {result.value.root: result.role for result in self.group.results}

    @cached_property
    def _typical_rms(self) -> dict[str, float]:
        typical_rms = {}
        for role in ("gradient", "parameter"):
            values = [result.value for result in self.group.results if result.role == role and result.value.scan]
            norm = math.hypot(*(value.scan.sketch_norm for value in values if value.scan))
            typical_rms[role] = norm / math.sqrt(sum(value.size for value in values) or 1)
        return typical_rms

    @cached_property
    def _incomplete_other_sites(self) -> set[Hashable]:
        """The other run's sites at which some row has no close match in this run."""
        close_error, matches = compute_close_error(self.epsilon), self._other.matches
        values = self._other.value_index.group.values
        return {_get_site_key(value) for value in values if value not in matches or matches[value].error > close_error}

    def _bound_leaf(self, value: GraphValue) -> ErrorBound:
        epsilon = max(get_dtype_epsilon(value.dtype, value), self.epsilon) if get_dtype_epsilon(value.dtype) else 0.0
        allowed = compute_baseline_error(epsilon) * (
            _UNRECORDED_FACTOR if value.origin in ("unrecorded", "carried") else 1
        )
        if carried := self._carried.get(value):
            return self._judge_value(value, carried._replace(allowed=max(allowed, carried.allowed), agrees=False))
        return self._judge_value(value, ErrorBound(_TYPICAL_ROUNDING * epsilon, allowed, 0.0, 1.0, False))

    def _bound_view(self, value: GraphValue) -> ErrorBound:
        bound, cast_epsilon = self.get_bound(value.root), get_cast_epsilon(value)
        bound = bound._replace(
            expected=math.hypot(bound.expected, _TYPICAL_ROUNDING * cast_epsilon),
            allowed=max(bound.allowed, compute_baseline_error(cast_epsilon)),
        )
        has_same_rows = value.size == value.root.size and value.shape[-1:] == value.root.shape[-1:]
        return self._judge_value(value, bound._replace(agrees=bound.agrees and has_same_rows))

    def _estimate_node_output_errors(self, node: OperatorNode) -> None:
        inputs = list(map(self.get_bound, node.inputs))
        float_inputs = [
            bound for bound, value in zip(inputs, node.inputs, strict=True) if get_dtype_epsilon(value.dtype)
        ]
        errors = [bound.expected if bound in float_inputs else 0.0 for bound in inputs]
        largest_verified = max((bound.largest_verified for bound in inputs), default=0.0)
        shared_fraction = min((bound.shared_fraction for bound in inputs), default=1.0)
        epsilon, phase = max(error_budget.get_node_epsilon(node), self.epsilon), node.location.phase
        limit = compute_close_error(epsilon) * (1.0 if phase in ("setup", "forward") else _BACKWARD_FACTOR)
        limit = min(max(limit, error_budget.ERROR_MARGIN * largest_verified), MAX_ALLOWED_ERROR)
        inputs_agree, is_forward = all(bound.agrees for bound in float_inputs), phase in ("setup", "forward")
        has_deviating_input = any(value.root in self._deviating for value in node.inputs)
        # Predictions grow with each operator, and would in the end admit the error of a fault.
        limits_growth = is_forward and (has_deviating_input or (epsilon > 1e-4 and not inputs_agree))
        for output in node.outputs:
            expected = allowed = 0.0
            if get_dtype_epsilon(output.dtype):
                expected = error_budget.predict_output_rounding_error(node, errors, output, epsilon)
                output_limit = MAX_ALLOWED_ERROR if phase == "optimizer" else limit
                if limits_growth:
                    expected = min(expected, max(_UNMATCHED_GROWTH * largest_verified, epsilon))
                allowed = min(
                    error_budget.compute_allowed_error(expected), output_limit / self.get_relative_scale(output)
                )
                allowed = max(allowed, compute_baseline_error(epsilon))
                if output.size == 1 and is_forward and not (inputs_agree or self._has_agreeing_rows(node)):
                    allowed = _UNSUPPORTED_SCALAR_ERROR
            bound = self._judge_value(output, ErrorBound(expected, allowed, largest_verified, shared_fraction, False))
            for view in self._whole_views.get(output, ()):
                bound = bound if bound.agrees else self._judge_value(view, bound)
            self._bounds[output], match = bound, self.matches.get(output)
            is_deviation = inputs_agree and match and _MIN_DEVIATION_FACTOR * expected < match.error < _MAX_DEVIATION
            if not bound.agrees and (has_deviating_input or is_deviation):
                self._deviating.add(output)

    def _has_agreeing_rows(self, node: OperatorNode) -> bool:
        """Whether the inputs of `node` may be right: some of their rows agree, or all are scalars without a match."""
        inputs = [value for value in node.inputs if get_dtype_epsilon(value.dtype)]
        for value in inputs:
            match, bound = self.matches.get(value), self.get_bound(value)
            if bound.agrees or (match and match.rows and (match.rows.row_errors <= bound.allowed).any()):
                return True
        return all(value.size == 1 and self.get_bound(value).allowed > _UNSUPPORTED_SCALAR_ERROR for value in inputs)

    def _judge_value(self, value: GraphValue, bound: ErrorBound) -> ErrorBound:
        """Return `bound` with the measured error of `value` if that is within it."""
        match = self.matches.get(value)
        error, shared_fraction = match.error if match else 1.0, 1.0
        if error > bound.allowed and match and (shared := self._measure_shared_rows(match, value.size, bound)):
            error, shared_fraction = shared
        if error > bound.allowed:
            return bound
        largest_verified = max(bound.largest_verified, error * self.get_relative_scale(value) * (value.size > 1))
        return ErrorBound(error, bound.allowed, largest_verified, shared_fraction, True)

    def _measure_shared_rows(self, match: Correspondence, size: int, bound: ErrorBound) -> tuple[float, float] | None:
        """Return the error and the fraction of the matched rows, if the other run has no use for the remaining ones."""
        if match.rows is None or match.layout == "columns" or size < _MIN_SURPLUS_WIDTH * len(match.rows.rows):
            return None
        errors = match.rows.row_errors
        is_shared = errors <= 2.5 * bound.allowed
        if is_shared.all() or not (is_shared & (match.rows.squared_norms > 0)).any():
            return None
        is_distinct = np.median(errors[~is_shared]) >= min(4 * bound.allowed, compute_search_radius(self.epsilon))
        fraction = float(is_shared.mean())
        covers_counterpart = fraction * size >= 0.9 * match.counterpart.size
        is_surplus = (
            is_distinct and covers_counterpart and _get_site_key(match.counterpart) not in self._incomplete_other_sites
        )
        if is_surplus or fraction >= bound.shared_fraction - 1e-9:
            return match.rows.compute_error(is_shared), fraction
        return None
