"""Mergeable statistics of finite values.

Sums are kept in multiples of `unit`, a power of two near the magnitude of the data, so that neither 1e308 nor 1e-308
overflows or underflows when squared.
"""

from typing import Any

import numpy as np

from opscope.dtypes import DTYPES
from opscope.scan.numba_intrinsics import cast_like, fast_max, fast_min, jit_fastmath, jit_reassociate, jit_strict

Moments = tuple[float, float, float, float, float, float, float, float, float]
COUNT, MINIMUM, MAXIMUM, UNIT, MEAN, SQUARED_DEVIATION_SUM, ABS_SUM, ZEROS, NEGATIVES = range(9)
FIELD_COUNT = 9
EMPTY = (0.0, np.inf, -np.inf, 2.0**-1022, 0.0, 0.0, 0.0, 0.0, 0.0)
_FLOAT64_MAX, _ROUNDING_TOLERANCE = DTYPES["float64"].max_value, 1e-9


@jit_reassociate
def compute_sum_and_abs_sum(values: Any, count: int) -> tuple[float, float]:
    """Return the sum of `values` and the sum of their magnitudes. The second is finite only if every element is."""
    total = abs_sum = cast_like(values, 0)
    for i in range(count):
        total += values[i]
        abs_sum += abs(values[i])
    return float(total), float(abs_sum)


@jit_fastmath
def _compute_extrema_and_deviation_sums(values: Any, count: int, center: Any, scale: Any) -> tuple[float, ...]:
    """Return the minimum, the maximum, the sums of `value * scale - center` and of its square, and the zero and
    negative counts.
    """
    zero = deviation_sum = squared_deviation_sum = cast_like(values, 0)
    minimum = maximum = values[0]
    zero_count = negative_count = np.int32(0)
    for i in range(count):
        value = values[i]
        minimum = fast_min(minimum, value)
        maximum = fast_max(maximum, value)
        zero_count = np.int32(zero_count + (value == zero))
        negative_count = np.int32(negative_count + (value < zero))
        deviation = value * scale - center
        deviation_sum += deviation
        squared_deviation_sum += deviation * deviation
    return (
        np.float64(minimum),
        np.float64(maximum),
        np.float64(deviation_sum),
        np.float64(squared_deviation_sum),
        float(zero_count),
        float(negative_count),
    )


@jit_strict
def compute_moments(values: Any, count: int, total: float, abs_sum: float) -> Moments:
    """Return the moments of finite `values`, given the results of `compute_sum_and_abs_sum`."""
    if count == 0:
        return EMPTY
    if abs_sum == 0:
        return float(count), 0.0, 0.0, EMPTY[UNIT], 0.0, 0.0, 0.0, float(count), 0.0
    smallest_normal = 2.0**-126 if cast_like(values, 1e-300) == 0 else 2.0**-1022
    inverse_count = 1.0 / count
    # Halved, since the mean of the largest floats can round up to a power of two that is not representable.
    typical_magnitude = np.float64(max(np.float64(abs_sum) * inverse_count / 2, smallest_normal))
    unit = np.int64(typical_magnitude.view(np.int64) & 0x7FF0000000000000).view(np.float64)
    scale = 1.0 / unit
    center = cast_like(values, total * scale * inverse_count)
    minimum, maximum, deviation_sum, squared_deviation_sum, zero_count, negative_count = (
        _compute_extrema_and_deviation_sums(values, count, center, cast_like(values, scale))
    )
    if minimum == maximum:
        return (
            float(count),
            minimum,
            maximum,
            unit,
            minimum * scale,
            0.0,
            abs(minimum) * scale * count,
            zero_count,
            negative_count,
        )
    squared_deviation_sum = max(squared_deviation_sum - deviation_sum * deviation_sum * inverse_count, 0.0)
    return (
        float(count),
        minimum,
        maximum,
        unit,
        center + deviation_sum * inverse_count,
        squared_deviation_sum,
        abs_sum * scale,
        zero_count,
        negative_count,
    )


@jit_strict
def scale_moments(moments: Moments, factor: float) -> Moments:
    return (
        moments[0],
        moments[MINIMUM] * factor,
        moments[MAXIMUM] * factor,
        moments[UNIT] * factor,
        moments[4],
        moments[5],
        moments[6],
        moments[7],
        moments[8],
    )


@jit_strict
def merge_moments(a: Moments, b: Moments) -> Moments:
    if a[COUNT] == 0 or b[COUNT] == 0:
        return b if a[COUNT] == 0 else a
    if b[UNIT] > a[UNIT]:
        a, b = b, a
    unit_ratio = b[UNIT] / a[UNIT]
    count = a[COUNT] + b[COUNT]
    mean_difference = b[MEAN] * unit_ratio - a[MEAN]
    mean_shift = mean_difference * (b[COUNT] / count)
    return (
        count,
        min(a[MINIMUM], b[MINIMUM]),
        max(a[MAXIMUM], b[MAXIMUM]),
        a[UNIT],
        a[MEAN] + mean_shift,
        a[SQUARED_DEVIATION_SUM]
        + b[SQUARED_DEVIATION_SUM] * unit_ratio * unit_ratio
        + mean_difference * mean_shift * a[COUNT],
        a[ABS_SUM] + b[ABS_SUM] * unit_ratio,
        a[ZEROS] + b[ZEROS],
        a[NEGATIVES] + b[NEGATIVES],
    )


@jit_strict
def compute_l2_norm(moments: Moments) -> float:
    """Return the L2 norm. It is infinite only if it exceeds the largest float64 by more than its rounding error."""
    norm_in_units = np.sqrt(moments[SQUARED_DEVIATION_SUM] + moments[MEAN] * moments[MEAN] * moments[COUNT])
    return (
        min(norm_in_units * moments[UNIT], _FLOAT64_MAX)
        if norm_in_units * (1 - _ROUNDING_TOLERANCE) * moments[UNIT] < np.inf
        else np.inf
    )


@jit_strict
def load_moments(fields: Any) -> Moments:
    return fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6], fields[7], fields[8]


@jit_strict
def store_moments(fields: Any, moments: Moments) -> None:
    for i in range(FIELD_COUNT):
        fields[i] = moments[i]
