"""Generate plausible inputs for an operator whose real inputs were not stored."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from opscope.backend.operator_case import UnsupportedCaseError
from opscope.dtypes import DTYPES
from opscope.store.op_and_tensor import Statistics
from opscope.store.stride_arithmetic import compute_storage_span_in_elements

_MAX_TOTAL_BYTES = 16 << 30
_DEFAULT_BOUNDS = (0.25, 1.0)  # Valid as the argument of a root, a logarithm or an arc cosine, and as a divisor.


def validate_tensor_layouts_and_size(tensors: Iterable[tuple[str | None, Sequence[int], Sequence[int]]]) -> None:
    """Raise UnsupportedCaseError if `tensors`, each a tuple of dtype, shape and strides, are invalid or exceed
    `_MAX_TOTAL_BYTES`.
    """
    total_bytes = 0
    for dtype, shape, strides in tensors:
        if dtype not in DTYPES or dtype == "complex32":
            raise UnsupportedCaseError(f"tensors of dtype {dtype} cannot be generated")
        if len(shape) != len(strides) or min([*shape, *strides], default=0) < 0:
            raise UnsupportedCaseError(f"the strides {list(strides)} are invalid for the shape {list(shape)}")
        total_bytes += max(math.prod(shape), compute_storage_span_in_elements(shape, strides)) * DTYPES[dtype].itemsize
    if total_bytes > _MAX_TOTAL_BYTES:
        raise UnsupportedCaseError(
            f"its tensors take {total_bytes / 2**30:,.0f} GiB, and the limit is {_MAX_TOTAL_BYTES >> 30} GiB"
        )


def generate_uniform_values(
    dtype: str, shape: Sequence[int], bounds: tuple[float, float] | None, generator: np.random.Generator
) -> np.ndarray:
    """Return uniformly distributed values within `bounds`. The default is `_DEFAULT_BOUNDS` for floats, 1 for integers,
    and both values for bool.
    """
    dtype_info = DTYPES[dtype]
    if dtype_info.is_float:
        low, high = bounds or _DEFAULT_BOUNDS
        samples = generator.random(shape)
        return np.asarray(low * (1 - samples) + high * samples).astype(dtype_info.numpy_dtype)
    limits = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if dtype == "int64" and bounds and bounds[0] < 0 <= bounds[1]:  # A negative label or index is a sentinel value.
        bounds = 0, bounds[1]
    clamped_bounds = sorted(min(max(int(bound), limits[0]), limits[1]) for bound in bounds or (dtype != "bool", 1))
    return generator.integers(clamped_bounds[0], clamped_bounds[1], shape, dtype_info.numpy_dtype, endpoint=True)


def generate_tensor_matching_statistics(
    dtype: str, shape: Sequence[int], stats: Statistics, generator: np.random.Generator
) -> np.ndarray:
    """Return values with the minimum and maximum of `stats`, and approximately its mean, standard deviation and counts
    of zeros, NaN and Inf.
    """
    low, high, size = stats.min or 0.0, stats.max or 0.0, math.prod(shape)
    if DTYPES[dtype].is_float and not stats.near_limit:
        values = generator.standard_normal(size, np.float32 if DTYPES[dtype].itemsize < 8 else np.float64)
        with np.errstate(over="ignore"):
            values = np.clip(values * (stats.std or 0.0) + (stats.mean or 0.0), low, high)
        if low == 0 < high:  # Remove the zeros that clipping produced. The recorded number of zeros is inserted below.
            values = np.where(values == 0, stats.mean or high, values)
        values = values.astype(DTYPES[dtype].numpy_dtype)
    elif DTYPES[dtype].is_float or dtype == "bool":
        values = np.full(size, high, DTYPES[dtype].numpy_dtype)
    else:
        values = generate_uniform_values(dtype, (size,), (low, high), generator)
    counts = ((np.nan, stats.nan), (np.inf, stats.pos_inf), (-np.inf, stats.neg_inf), (0, stats.zeros))
    masks = ((low, stats.near_limit or (stats.negatives or 0) * (dtype == "int64" and high >= 0)),)
    extremes = (
        (extreme, 1)
        for extreme in (low, high)
        if extreme and abs(extreme) < 2**53 and DTYPES[dtype].component_count == 1
    )
    special_values = [
        (special_value, count // DTYPES[dtype].component_count)
        for special_value, count in (*counts, *masks, *extremes)
        if count
    ]
    indices = generator.choice(size, min(size, sum(count for _, count in special_values)), replace=False)
    for special_value, count in special_values:
        values[indices[:count]], indices = special_value, indices[count:]
    return values.reshape(shape)


def sort_input_if_argument_requires(argument_name: str | None, values: np.ndarray) -> np.ndarray:
    """Return `values`, sorted if the argument `argument_name` must be sorted. Offsets are also shifted to start
    at 0.
    """
    if argument_name not in ("offsets", "sorted_sequence", "boundaries") or not values.size or not values.ndim:
        return values
    return np.sort(values) - (values.min() if argument_name == "offsets" else 0)
