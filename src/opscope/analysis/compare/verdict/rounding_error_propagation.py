"""Propagate the error that rounding alone explains through one step of the suspect.

A measured error replaces the prediction only where it is within that prediction. So a fault never widens the bound of
a later value, whether or not an operator is blamed for it.
"""

import math
from typing import NamedTuple

from opscope.analysis.compare.alignment.user_mapping import UserMapping
from opscope.analysis.compare.attribution.cast_check import get_cast_epsilon
from opscope.analysis.compare.error_model import error_budget, operator_sensitivity
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode, StepGraph
from opscope.analysis.compare.graph.value_distance import SKETCH_RESOLUTION, UNRELATED_ERROR, get_dtype_epsilon
from opscope.numerics.local_error import LOW_PRECISION_EPSILON

# In epsilons: the error that needs no explanation. Low-precision kernels round once, and float32 sums at every term.
_BASELINE_LOW_PRECISION, _BASELINE_HIGH_PRECISION = 2.0, 256.0
# The same for a value that unrecorded operators computed.
_UNRECORDED_LOW_PRECISION, _UNRECORDED_HIGH_PRECISION = 24.0, 2000.0
# Predictions compound unchecked across values that were not measured. There the bound is at most this multiple of the
# square root of epsilon. The backward pass has the wider one, because a flipped ReLU changes a whole element of it.
_MAX_UNMEASURED_FORWARD, _MAX_UNMEASURED_BACKWARD = 0.7, 2.0
_TYPICAL_ROUNDING = 0.3


class ErrorEstimate(NamedTuple):
    """All errors are relative L2."""

    expected: float
    """The measured error if `is_verified`, and otherwise the prediction."""
    bound: float
    """Up to this error, the value is verified to differ by rounding."""
    possible: float
    """Above this error, rounding is ruled out. It is infinite where nothing can be ruled out."""
    epsilon: float
    """That of the narrowest type upstream, whatever the magnitude of its values."""
    largest_verified: float
    """The largest verified error upstream."""
    is_verified: bool
    is_ignored: bool = False
    """The value depends on a difference that the user's mapping ignores."""


def compute_baseline_error(epsilon: float) -> float:
    if not epsilon:
        return 0.0
    return max(
        epsilon * (_BASELINE_LOW_PRECISION if epsilon > LOW_PRECISION_EPSILON else _BASELINE_HIGH_PRECISION),
        4 * SKETCH_RESOLUTION,
    )


def _compute_allowed_result_error(expected: float) -> float:
    """Return twice the attribution margin, since no rerun can verify a result. Unlike that margin, it stays finite."""
    expected = min(expected, error_budget.SATURATION_ERROR * 0.999)
    return 2 * error_budget.compute_allowed_error(expected) * error_budget.compute_large_error_margin_factor(expected)


class RoundingModel:
    """One instance serves the consecutive steps of one rank."""

    def __init__(self, mapping: UserMapping) -> None:
        self._mapping = mapping
        self._estimates: dict[GraphValue, ErrorEstimate] = {}
        self._errors: dict[GraphValue, float] = {}
        self._noise: set[GraphValue] = set()
        self._min_epsilon = self._reference_epsilon = self._lowest_epsilon = 0.0
        self.read_error = 0.0
        """The largest verified error of a value that the program has read, and may feed back as an input."""
        self.has_inexact_read = False
        """Whether the program has read a value that differs, and may compute any input from it."""

    def propagate_step_rounding_errors(
        self,
        reference: StepGraph,
        suspect: StepGraph,
        errors: dict[GraphValue, float],
        noise: set[GraphValue],
        min_epsilon: float,
    ) -> None:
        """Estimate every value of `suspect`.

        `errors` holds the measured errors of root values. Those in `noise` are known to be zero up to rounding.
        """
        self._estimates = {value: estimate for value, estimate in self._estimates.items() if value.is_live_out}
        self._errors, self._noise, self._min_epsilon = errors, noise, min_epsilon
        self._reference_epsilon = max(_find_largest_step_epsilon(reference), self._min_epsilon)
        self._lowest_epsilon = max(_find_largest_step_epsilon(suspect), self._reference_epsilon)
        for node in suspect.nodes:
            if node.kind != "load" and not node.is_setup_only:
                self._estimate_node_output_errors(node)

    def get_rounding_error_estimate(self, value: GraphValue) -> ErrorEstimate:
        root = value.root
        estimate = self._estimates.get(root) or self._estimates.setdefault(
            root, self._estimate_leaf_rounding_error(root)
        )
        if value is root or not (cast_error := get_cast_epsilon(value)):
            return estimate
        baseline = compute_baseline_error(cast_error)
        return estimate._replace(
            expected=math.hypot(estimate.expected, _TYPICAL_ROUNDING * cast_error),
            bound=max(estimate.bound, baseline),
            possible=max(estimate.possible, baseline),
            epsilon=max(estimate.epsilon, _find_cast_epsilon(value)),
        )

    def _estimate_leaf_rounding_error(self, value: GraphValue) -> ErrorEstimate:
        error, epsilon, bound = self._errors.get(value), get_dtype_epsilon(value.dtype), 0.0
        if epsilon:
            sides = (value, value.counterpart) if value.counterpart else (value,)
            other_epsilon = get_dtype_epsilon(value.counterpart.dtype) if value.counterpart else self._reference_epsilon
            epsilon = max(epsilon, other_epsilon, self._min_epsilon)
            # Subnormal numbers round more coarsely. That holds for this value only, and not if just one side is small.
            largest = max(sides, key=lambda side: side.rms)
            bound = compute_baseline_error(max(epsilon, *(get_dtype_epsilon(side.dtype, largest) for side in sides)))
        origins = {value.origin, value.counterpart.origin if value.counterpart else value.origin}
        if epsilon and origins & {"unrecorded", "carried", "changed"}:
            epsilon = max(epsilon, self._lowest_epsilon)
            bound = epsilon * (
                _UNRECORDED_LOW_PRECISION if epsilon > LOW_PRECISION_EPSILON else _UNRECORDED_HIGH_PRECISION
            )
        may_be_fed_back = self.has_inexact_read and not value.is_weight
        if may_be_fed_back and epsilon:
            bound = max(bound, error_budget.ERROR_MARGIN * self.read_error)
        if error is not None and error <= bound:
            return ErrorEstimate(error, bound, bound, epsilon, error, True)
        is_ignored = bool(error) and self._mapping.is_ignored(value.name)
        if error and may_be_fed_back:
            return ErrorEstimate(UNRELATED_ERROR, bound, math.inf, epsilon, 0.0, False, is_ignored)
        return ErrorEstimate(_TYPICAL_ROUNDING * epsilon, bound, bound, epsilon, 0.0, False, is_ignored)

    def _estimate_node_output_errors(self, node: OperatorNode) -> None:
        inputs = list(map(self.get_rounding_error_estimate, node.inputs))
        counterpart = node.counterpart
        local_epsilon = max(error_budget.get_node_epsilon(node), self._min_epsilon)
        if counterpart and all(
            a.root.counterpart is b.root for a, b in zip(node.inputs, counterpart.inputs, strict=False)
        ):
            local_epsilon = max(
                local_epsilon,
                error_budget.get_node_epsilon(counterpart),
                *map(_find_cast_epsilon, counterpart.inputs),
                0.0,
            )
        elif local_epsilon:
            local_epsilon = max(local_epsilon, self._reference_epsilon)
        epsilon, largest_verified, are_inputs_verified, is_ignored = local_epsilon, 0.0, True, False
        for estimate in inputs:
            epsilon, largest_verified = max(epsilon, estimate.epsilon), max(largest_verified, estimate.largest_verified)
            are_inputs_verified &= estimate.is_verified or not estimate.expected
            is_ignored |= estimate.is_ignored
        for output in node.outputs:
            error, is_float = self._errors.get(output), get_dtype_epsilon(output.dtype) > 0
            bound = possible = compute_baseline_error(epsilon) if is_float else 0.0
            expected = error or 0.0
            if error is None or error > bound or not output.consumers:
                expected = _predict_error(node, [estimate.expected for estimate in inputs], output, local_epsilon)
                allowed = max(bound, _compute_allowed_result_error(expected))
                possible = allowed if expected < error_budget.SATURATION_ERROR else math.inf
                bound = (
                    allowed
                    if are_inputs_verified
                    else min(allowed, _compute_unmeasured_error_limit(node, epsilon, largest_verified))
                )
            if error is not None and (error <= bound or output in self._noise):
                # Behind an unverified input, one accepted error must not raise the limit for the next.
                largest = max(
                    largest_verified, error if are_inputs_verified and error < error_budget.SATURATION_ERROR else 0.0
                )
                estimate = ErrorEstimate(min(error, UNRELATED_ERROR), bound, possible, epsilon, largest, True)
            else:
                is_ignored |= self._mapping.is_ignored(node.location.module, node.signature.type, node.location.name)
                estimate = ErrorEstimate(expected, bound, possible, epsilon, largest_verified, False, is_ignored)
            self._estimates[output] = estimate


def _find_cast_epsilon(value: GraphValue) -> float:
    """Return the epsilon of the narrowest type on the way from the root of `value`."""
    epsilon = get_dtype_epsilon(value.dtype)
    while value.parent is not None:
        value = value.parent
        epsilon = max(epsilon, get_dtype_epsilon(value.dtype))
    return epsilon


def _predict_error(node: OperatorNode, input_errors: list[float], output: GraphValue, epsilon: float) -> float:
    if get_dtype_epsilon(output.dtype):
        return error_budget.predict_output_rounding_error(node, input_errors, output, epsilon)
    # A discrete result changes only where rounding crosses a tie, and passes on the flips of its discrete inputs.
    flip_errors = (
        (
            operator_sensitivity.estimate_threshold_crossing_error(error, output)
            if operator_sensitivity.can_error_change_discrete_result(error, value)
            else 0.0
        )
        if get_dtype_epsilon(value.dtype)
        else error
        for value, error in zip(node.inputs, input_errors, strict=True)
    )
    return min(max(flip_errors, default=0.0), UNRELATED_ERROR)


def _compute_unmeasured_error_limit(node: OperatorNode, epsilon: float, largest_verified: float) -> float:
    factor = _MAX_UNMEASURED_FORWARD if node.location.phase in ("setup", "forward") else _MAX_UNMEASURED_BACKWARD
    return max(
        factor * math.sqrt(epsilon), error_budget.ERROR_MARGIN * largest_verified, compute_baseline_error(epsilon)
    )


def _find_largest_step_epsilon(step: StepGraph) -> float:
    return max((error_budget.get_node_epsilon(node) for node in step.nodes if not node.is_setup_only), default=0.0)
