"""Estimate the distance between two values of step graphs, allowing for masks, transposes and loss scaling."""

import math
from functools import cache
from typing import NamedTuple

from opscope.analysis.compare.graph.step_graph import GraphValue
from opscope.dtypes import DTYPES
from opscope.numerics.scan_result_type import ValueScan
from opscope.numerics.sketch_distance_estimation import (
    compute_error_bound_from_statistics,
    compute_relative_statistic_changes,
    estimate_distance_from_sketches,
    have_different_masked_elements,
)
from opscope.numerics.tensor_difference import MIN_NONZERO_ERROR
from opscope.scan.record_format import MASK_THRESHOLD_FLOAT16

SKETCH_RESOLUTION = 1e-7
"""The smallest relative error that a float32 sketch can represent."""
UNRELATED_ERROR = 1.0
"""The relative error assigned to values that have no numerical relation."""


class ValueDistance(NamedTuple):
    error: float
    """The `bounded_error` of a `ScanDistance`, but zero only for equal bits."""
    norm: float
    """The L2 norm to which `error` is relative, in the suspect's scale."""
    gain: float = 0.0
    """The relative increase of the suspect's norm over the reference's."""
    is_lower_bound: bool = False
    """Whether `error` comes from order-independent statistics, because the element order differs or is unknown."""


@cache
def _get_dtype_limits(dtype: str) -> tuple[float, float]:
    """Return the epsilon and the smallest normal number of `dtype`, or zeros if it is not a floating-point type."""
    dtype_info = DTYPES.get(dtype)
    return (dtype_info.epsilon, dtype_info.smallest_normal) if dtype_info and dtype_info.is_float else (0.0, 0.0)


def get_dtype_epsilon(dtype: str, value: GraphValue | None = None) -> float:
    """Return the epsilon of `dtype`, or 0 for integers. It is increased if `value` is in the subnormal range."""
    epsilon, smallest_normal = _get_dtype_limits(dtype)
    if value is None or smallest_normal < 1e-30 or value.scan is None:
        return epsilon
    return min(epsilon * max(1.0, smallest_normal / (value.rms or 1e-300)), UNRELATED_ERROR)


def is_placeholder_error(error: float, gain: float) -> bool:
    """Whether `error` is `UNRELATED_ERROR` and not a measured 100%, which changes the norm by a `gain` of 1 or -1."""
    return error == UNRELATED_ERROR and not math.isclose(abs(gain), 1.0, rel_tol=1e-3)


def is_all_zeros(scan: ValueScan | None) -> bool:
    return scan is not None and scan.min == scan.max == 0 and not (scan.non_finite_count or scan.masked_count)


def _do_both_hold_float16_limit_mask(masked: GraphValue, plain: GraphValue) -> bool:
    """Whether both hold numbers near the float16 limit, which are sketched as masks in float16 only."""
    assert masked.scan and plain.scan
    is_mask = masked.scan.non_finite_count == 0 if masked.dtype == "float16" else plain.scan.min < -plain.scan.max
    return (
        is_mask
        and not plain.scan.masked_count
        and 0.98 <= max(-plain.scan.min, plain.scan.max) / MASK_THRESHOLD_FLOAT16 < 2.2
    )


def is_shape_permuted(reference: GraphValue, suspect: GraphValue) -> bool:
    reference_dims, suspect_dims = ([size for size in value.shape if size != 1] for value in (reference, suspect))
    return reference_dims != suspect_dims and sorted(reference_dims) == sorted(suspect_dims)


def estimate_distance_without_sketch(reference: GraphValue, suspect: GraphValue) -> ValueDistance:
    """Estimate the distance of two equal-sized values from the order-independent statistics that both have."""
    reference_scan, suspect_scan = reference.scan, suspect.scan
    assert reference_scan and suspect_scan
    if bool(reference_scan.non_finite_count) != bool(suspect_scan.non_finite_count):
        return ValueDistance(UNRELATED_ERROR, 0.0, is_lower_bound=True)
    changes = compute_relative_statistic_changes(reference_scan, suspect_scan, suspect.size)
    norm = suspect_scan.sketch_norm if suspect_scan.sketch_norm == suspect_scan.sketch_norm else 0.0
    error = max([*changes, MIN_NONZERO_ERROR]) if changes or suspect_scan.non_finite_count else UNRELATED_ERROR
    return ValueDistance(error if get_dtype_epsilon(suspect.dtype) or error > 1e-5 else 0.0, norm, is_lower_bound=True)


def estimate_value_distance(
    reference: GraphValue, suspect: GraphValue, loss_scale: float = 1.0
) -> ValueDistance | None:
    """Return the distance, or None if the values are not comparable. Gradients may differ by a GradScaler's
    `loss_scale`.
    """
    reference_scan, suspect_scan = reference.scan, suspect.scan
    if reference_scan is None or suspect_scan is None or reference.size != suspect.size:
        return None
    if not (reference_scan.has_sketch and suspect_scan.has_sketch):
        return estimate_distance_without_sketch(reference, suspect)
    if reference_scan.content_key == suspect_scan.content_key and reference.transposed == suspect.transposed:
        return ValueDistance(0.0, suspect_scan.sketch_norm)
    factor = 1.0
    is_unscaled = suspect.node is not None and suspect.node.location.phase == "optimizer"
    if loss_scale != 1 and not is_unscaled and reference_scan.sketch_norm and suspect_scan.sketch_norm:
        ratio = math.log(suspect_scan.sketch_norm / reference_scan.sketch_norm)
        factor = min((1.0, loss_scale, 1 / loss_scale), key=lambda candidate: abs(ratio - math.log(candidate)))
    distance = estimate_distance_from_sketches(reference_scan, suspect_scan, factor)
    norm = distance.error_denominator_norm
    if (
        (reference_scan.masked_count or suspect_scan.masked_count)
        and have_different_masked_elements(reference_scan, suspect_scan)
        and not is_shape_permuted(reference, suspect)
    ):
        return (
            None
            if _do_both_hold_float16_limit_mask(reference, suspect)
            or _do_both_hold_float16_limit_mask(suspect, reference)
            else ValueDistance(UNRELATED_ERROR, norm)
        )
    if not norm:
        return ValueDistance(0.0, norm)
    error, gain = distance.bounded_error, (distance.suspect_norm - distance.reference_norm) / norm
    is_transposed = reference.transposed != suspect.transposed and min(reference.shape, default=1) > 1
    if is_transposed and error < 0.25 and reference.shape == suspect.shape:
        return ValueDistance(UNRELATED_ERROR, norm, gain)  # One is the transpose of what the other holds.
    if is_transposed or (error > 0.25 and reference.shape != suspect.shape and is_shape_permuted(reference, suspect)):
        return ValueDistance(
            max(compute_error_bound_from_statistics(reference_scan, suspect_scan, suspect.size, factor), abs(gain)),
            norm,
            gain,
            is_lower_bound=True,
        )
    if (
        not get_dtype_epsilon(suspect.dtype)
        and not get_dtype_epsilon(reference.dtype)
        and reference.dtype != suspect.dtype
    ):
        return ValueDistance(error if error > 1e-6 else 0.0, norm, gain)
    return ValueDistance(max(error, MIN_NONZERO_ERROR), norm, gain)
