"""Bound the error that an overflow causes in the results computed from it, using statistics alone.

An Inf from an overflow represents a finite number whose magnitude is at least the maximum of its dtype. Each rule
propagates that lower bound through one operator. Where the Inf becomes finite, as in `x / Inf`, the lower bound gives
an upper bound on the error. All bounds are natural logarithms, since they exceed the range of float64.
"""

import math
from dataclasses import dataclass, replace

from opscope.analysis.nan.operand_ranges import (
    OperandRange,
    get_divisor_slot,
    get_operator_power_exponent,
    list_operand_value_ranges,
)
from opscope.analysis.nan.propagation_rules import EXPONENTIALS, LOGARITHMS, SUMS
from opscope.dtypes import DTYPES, DType
from opscope.store.op_and_tensor import Op, Statistics, Tensor
from opscope.text.plurals_and_suggestions import parse_word_set

TOLERANCE_EPSILONS = 4
_MAX_LOG = 700.0
_NORMS = parse_word_set(
    "norm linalg_vector_norm linalg_norm reducel2 std dist cdist _cdist_forward _euclidean_dist hypot"
)
_AVERAGES = parse_word_set("mean var var_mean mse_loss avg_pool2d _adaptive_avg_pool2d")
_RANKINGS = parse_word_set("argmax argmin argsort max min topk sort")
_SATURATING_OPERATORS = EXPONENTIALS | parse_word_set("tanh sigmoid erf erfc softplus elu")
_LogBound = tuple[bool, float]
"""The fields `is_infinite` and `log_bound` of an `OverflowState`."""


def compute_log_or_negative_inf(value: float) -> float:
    """Return the natural logarithm of `value`, or -Inf if `value` is not positive."""
    return math.log(value) if value > 0 else -math.inf


def compute_clamped_exp(value: float) -> float:
    """Return `exp(value)`, with `value` clamped so that the result is finite."""
    return math.exp(min(value, _MAX_LOG))


@dataclass(frozen=True)
class OverflowState:
    """What is known of the elements of `tensor` that an overflow has affected."""

    tensor: Tensor
    previous: "OverflowState | None"
    dtype: DType
    """The type that overflowed."""
    is_infinite: bool
    log_bound: float
    """A lower bound on their exact magnitude while they are infinite, and afterwards an upper bound on their error."""
    factor_limits: tuple[tuple[int, float], ...] = ()
    """Scan ids of an overflowing exponential's argument, each with its magnitude where the overflow begins. The error
    of `x / exp(x)` is greatest there, and not at the largest `x`."""

    @property
    def is_error_above_rounding(self) -> bool:
        """Whether the error of the now finite elements can exceed the rounding of the tensor's largest element."""
        if self.is_infinite or self.tensor.stats is None:
            return False
        relative_limit = TOLERANCE_EPSILONS * self.dtype.epsilon * self.tensor.stats.max_magnitude
        # A result that is tiny throughout, such as one saturated sigmoid, has no magnitude to compare with.
        absolute_limit = min(self.dtype.epsilon, math.sqrt(self.dtype.smallest_normal))
        return self.log_bound > math.log(max(relative_limit, absolute_limit))


def _compute_log_reduction_size(op: Op, output: Tensor) -> float:
    """Return the logarithm of the number of input elements for each output element."""
    return math.log(max(op.inputs[0].size / max(output.size, 1), 1))


def compute_initial_overflow_state(op: Op, output: Tensor) -> OverflowState:
    """Return the bound for `output`, whose infinities `op` made from finite numbers."""
    dtype = DTYPES[output.dtype]
    log_bound = math.log(dtype.max_value)
    if op.canonical_name in _NORMS:  # The sum of squares inside overflows before the norm does.
        operand_magnitudes = (operand.max_magnitude for operand in list_operand_value_ranges(op, output.slot or 0))
        log_bound = min(log_bound, max(log_bound / 2, compute_log_or_negative_inf(max(operand_magnitudes, default=0))))
    elif op.canonical_name in _AVERAGES:
        log_bound -= _compute_log_reduction_size(op, output)
    elif output.stats and output.stats.inf == 1 and (operands := list_operand_value_ranges(op, output.slot or 0)):
        # The only element of a power that overflowed is that of the largest input.
        exponent = get_operator_power_exponent(op, output.slot or 0) or 0
        log_bound = max(log_bound, exponent * compute_log_or_negative_inf(operands[0].max_magnitude or 1))
    return OverflowState(output, None, dtype, True, log_bound)


def _list_other_operands(op: Op, output: Tensor, slot: int) -> list[OperandRange]:
    operands = [operand for operand in list_operand_value_ranges(op, output.slot or 0) if operand.slot != slot]
    if op.canonical_name in ("addcmul", "addcdiv", "addmm", "baddbmm"):  # Their first input is added, and is no factor.
        addend_slot = op.get_dependency_slots(output.slot or 0)[0]
        return [] if slot == addend_slot else [operand for operand in operands if operand.slot != addend_slot]
    return operands


def _compute_log_of_largest_multiplier(op: Op, output: Tensor, slot: int, state: OverflowState) -> float:
    """Return the logarithm of the largest factor by which `op` multiplies the affected elements or their reciprocal."""
    divisor_slot, limits, inputs = get_divisor_slot(op, output.slot or 0), dict(state.factor_limits), op.inputs
    scale = op.arguments.get("value")
    total = compute_log_or_negative_inf(abs(scale)) if isinstance(scale, int | float) else 0.0
    for operand in _list_other_operands(op, output, slot):
        if op.canonical_name in ("div", "addcdiv") and operand.slot == divisor_slot:
            total -= compute_log_or_negative_inf(operand.typical_magnitude or 1)
        else:
            limit = math.inf if operand.slot is None else limits.get(inputs[operand.slot].scan, math.inf)
            total += compute_log_or_negative_inf(min(operand.max_magnitude, limit))
    return total


def _compute_overflow_magnitude_bound(op: Op, output: Tensor, slot: int, state: OverflowState) -> float:
    canonical_name, log_bound, other_operands = (
        op.canonical_name,
        state.log_bound,
        _list_other_operands(op, output, slot),
    )
    if (exponent := get_operator_power_exponent(op, output.slot or 0)) is not None:
        return log_bound * exponent if exponent else log_bound
    if canonical_name in LOGARITHMS or canonical_name == "log1p":
        return compute_log_or_negative_inf(log_bound)
    if canonical_name in EXPONENTIALS:
        return compute_clamped_exp(log_bound)
    if canonical_name in _AVERAGES:
        return log_bound - _compute_log_reduction_size(op, output)
    if canonical_name in SUMS:
        source_stats = state.tensor.stats
        # In an addition, only operands of the opposite sign reduce the magnitude.
        cancels_positive = canonical_name != "add" or not source_stats or source_stats.neg_inf > 0
        cancels_negative = canonical_name != "add" or not source_stats or source_stats.pos_inf > 0
        cancelled = sum(
            max(operand.max * cancels_positive, -operand.min * cancels_negative, 0) for operand in other_operands
        )
        return compute_log_or_negative_inf(compute_clamped_exp(log_bound) - cancelled) if cancelled else log_bound
    if canonical_name == "div":
        return log_bound - sum(compute_log_or_negative_inf(operand.max_magnitude or 1) for operand in other_operands)
    if canonical_name in ("mul", "addcmul") or op.kind == "mix":
        return log_bound + sum(
            compute_log_or_negative_inf(operand.typical_magnitude or 1) for operand in other_operands
        )
    return log_bound


def _is_every_inf_division_nan(quotient: Tensor, divisor: Tensor) -> bool:
    """Return whether every Inf of `divisor` met an infinite dividend, which gives NaN and not 0."""
    if quotient.stats is None or divisor.stats is None:
        return False
    return quotient.stats.nan >= divisor.stats.inf * (quotient.size // max(divisor.size, 1))


def _propagate_bound_from_inf_input(op: Op, output: Tensor, slot: int, state: OverflowState) -> _LogBound | None:
    output_slot, stats = output.slot or 0, output.stats
    if slot == get_divisor_slot(op, output_slot):
        if (exponent := get_operator_power_exponent(op, output_slot)) is not None:
            return False, state.log_bound * exponent
        if _is_every_inf_division_nan(output, state.tensor):
            return None
        return False, _compute_log_of_largest_multiplier(op, output, slot, state) - state.log_bound
    if op.canonical_name in ("atan", "atan2"):
        return False, _compute_log_of_largest_multiplier(op, output, slot, state) - state.log_bound
    if stats is None or stats.inf:
        return True, _compute_overflow_magnitude_bound(op, output, slot, state)
    if op.canonical_name in _SATURATING_OPERATORS:  # These approach their finite limits at least exponentially.
        return False, -compute_clamped_exp(state.log_bound)
    return None  # A selection has dropped or replaced the Inf, or it has become a NaN.


def _propagate_zeroed_element_error(op: Op, output: Tensor, slot: int, state: OverflowState) -> _LogBound | None:
    """Follow the affected elements only while they are zero: any other operator keeps their error in proportion."""
    if output.stats and not output.stats.zeros:
        return None
    if op.kind in ("view", "move"):
        return False, state.log_bound
    if op.canonical_name in ("mul", "div") and slot != get_divisor_slot(op, output.slot or 0):
        return False, state.log_bound + _compute_log_of_largest_multiplier(op, output, slot, state)
    exponent = get_operator_power_exponent(op, output.slot or 0)
    return (False, state.log_bound * exponent) if exponent and exponent > 0 else None


def _may_indices_depend_on_inf_tie(op: Op, stats: Statistics) -> bool:
    """Return whether the indices that `op` returns can depend on the order of overflowed elements, which is lost."""
    results = op.outputs
    if stats.inf < 2 or not results or not results[-1].dtype.startswith("int"):
        return False
    if len(results) > 1:  # The chosen values show whether an Inf is among them.
        return bool(results[0].stats and results[0].stats.inf)
    if op.canonical_name == "argsort":
        return True
    winning_count, losing_count = (stats.pos_inf, stats.neg_inf)[:: 1 if op.canonical_name == "argmax" else -1]
    return winning_count > 1 or losing_count >= op.inputs[0].size // max(results[0].size, 1)


def may_overflow_change_comparison(op: Op, state: OverflowState) -> bool:
    """Return whether `op`, which orders or thresholds the overflowed elements, could decide otherwise on exact ones."""
    stats = state.tensor.stats
    if stats is None:
        return False
    if op.canonical_name in _RANKINGS:
        return _may_indices_depend_on_inf_tie(op, stats)
    arguments = {"min": 0} if op.canonical_name == "relu" else op.arguments
    is_comparison = op.canonical_name in ("lt", "le", "gt", "ge")
    if not is_comparison and op.canonical_name not in ("relu", "clamp", "clamp_min", "clamp_max"):
        return False
    for count, sign, name in ((stats.pos_inf, 1, "max"), (stats.neg_inf, -1, "min")):
        threshold = arguments.get("other" if is_comparison else name)
        # A threshold near the type's limit is the program's own handling of the overflow.
        is_ordinary = isinstance(threshold, int | float) and abs(threshold) < state.dtype.max_value / 2
        if count and threshold is not None and is_ordinary and compute_clamped_exp(state.log_bound) <= sign * threshold:
            return True
    return False


def propagate_overflow_state(op: Op, output: Tensor, slot: int, state: OverflowState) -> OverflowState | None:
    """Return the bound for `output`, given `state` for the input in `slot`, or None if it is not affected."""
    bound = (_propagate_bound_from_inf_input if state.is_infinite else _propagate_zeroed_element_error)(
        op, output, slot, state
    )
    return bound and replace(state, tensor=output, previous=state, is_infinite=bound[0], log_bound=bound[1])
