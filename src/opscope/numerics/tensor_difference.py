"""The exact difference of two tensors, computed in cache-sized chunks so that neither is loaded whole."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opscope.dtypes import get_array_dtype
from opscope.numerics.relative_error import (
    RelativeError,
    compute_l2_norm,
    iterate_chunks,
    measure_relative_error,
    view_as_real,
    zero_non_finite,
)
from opscope.scan.record_format import MASK_THRESHOLD

MASK_THRESHOLD_FRACTION = 0.96
MIN_NONZERO_ERROR = 1e-18
"""The error of tensors that differ in their bits but measure 0, so that an error of 0 means equal bits."""


class Tolerance(NamedTuple):
    """An element is within tolerance if `|suspect - reference| <= atol + rtol * |reference|`."""

    rtol: float
    atol: float


@dataclass(frozen=True)
class TensorDifference:
    """Error metrics over the elements that are finite in both tensors. The field names are JSON keys.

    `unmatched` counts the elements that are NaN or Inf in only one tensor.
    """

    max_abs: float
    max_rel: float
    rel_l2: float
    cosine: float | None
    sqnr_db: float | None
    max_ulps: float
    worst: tuple[int, ...]
    worst_values: tuple[float, float]
    differing: int
    unmatched: int
    outside: int
    norms: tuple[float, float]
    peak: float
    """`max_abs` relative to the reference's largest element."""


def _iterate_chunk_pairs(reference: np.ndarray, suspect: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    reference, suspect = view_as_real(reference), view_as_real(suspect)
    if reference.shape != suspect.shape:
        is_contiguous = reference.flags.c_contiguous
        reference, suspect = (
            (reference.reshape(suspect.shape), suspect)
            if is_contiguous
            else (reference, suspect.reshape(reference.shape))
        )
    return iterate_chunks(reference, suspect)


def compute_mask_value_threshold(*tensors: np.ndarray) -> float:
    """Return the magnitude from which an element is a mask value in the float dtype of `tensors` with the smallest
    range.
    """
    float_dtypes = (dtype for dtype in map(get_array_dtype, tensors) if dtype.is_float and dtype.itemsize > 1)
    return MASK_THRESHOLD_FRACTION * min((dtype.max_value for dtype in float_dtypes), default=math.inf)


def compute_l2_and_peak_relative_errors(
    reference: np.ndarray, suspect: np.ndarray, mask_threshold: float = math.inf
) -> tuple[float, float]:
    """Return only `rel_l2` and `peak`, which is much faster than `compute_tensor_difference_metrics`.

    Both are infinite if a NaN or an Inf is unmatched.
    """
    error = measure_relative_error(_iterate_chunk_pairs(reference, suspect), mask_threshold)
    return error.l2, error.peak


def compute_tensor_difference_metrics(
    reference: np.ndarray, suspect: np.ndarray, tolerance: Tolerance | None = None, has_masks: bool = True
) -> TensorDifference:
    """Compare two tensors with equal element counts in row-major order. ULPs are those of the lower-precision dtype.

    With `has_masks`, all values of one sign beyond the smaller dtype range count as equal.
    """
    lowest_precision_dtype = max(get_array_dtype(reference), get_array_dtype(suspect), key=lambda dtype: dtype.epsilon)
    mask_threshold = (
        compute_mask_value_threshold(reference, suspect) if has_masks and reference.dtype != suspect.dtype else math.inf
    )
    error = RelativeError()
    suspect_norm = max_rel = max_ulps = 0.0
    processed_count = differing_count = unmatched_count = out_of_tolerance_count = 0
    worst = (-1.0, 0, 0.0, 0.0)
    with np.errstate(all="ignore"):
        for raw_chunks in _iterate_chunk_pairs(reference, suspect):
            reference_chunk, suspect_chunk = raw_chunks
            errors, abs_values, is_unmatched = (
                np.abs(suspect_chunk - reference_chunk),
                np.abs(reference_chunk),
                np.zeros(0, bool),
            )
            if not errors.max() + abs_values.max() < mask_threshold:
                reference_chunk, suspect_chunk, is_unmatched = zero_non_finite(
                    reference_chunk, suspect_chunk, mask_threshold
                )
                errors, abs_values = np.abs(suspect_chunk - reference_chunk), np.abs(reference_chunk)
            chunk_max_error, chunk_max_abs = float(errors.max()), float(abs_values.max())
            index, worst_error = (
                (int(is_unmatched.argmax()), math.inf)
                if is_unmatched.any()
                else (int(errors.argmax()), chunk_max_error)
            )
            if worst_error > worst[0]:
                worst = (worst_error, processed_count + index, float(raw_chunks[0][index]), float(raw_chunks[1][index]))
            processed_count, unmatched_count = (
                processed_count + len(errors),
                unmatched_count + int(np.count_nonzero(is_unmatched)),
            )
            error.accumulate_chunk_error_norms(errors, reference_chunk, chunk_max_error, chunk_max_abs)
            suspect_norm = math.hypot(suspect_norm, compute_l2_norm(suspect_chunk, chunk_max_error + chunk_max_abs))
            if not chunk_max_error:
                continue
            differing_count += int(np.count_nonzero(errors))
            max_rel = max(max_rel, float(np.max(errors / abs_values, where=abs_values > 0, initial=0.0)))
            if lowest_precision_dtype.is_float:
                exponents = np.frexp(np.maximum(abs_values, lowest_precision_dtype.smallest_normal))[1]
                max_ulps = max(max_ulps, float(np.ldexp(errors, 1 - exponents).max()) / lowest_precision_dtype.epsilon)
            if tolerance:
                out_of_tolerance_count += int(np.count_nonzero(errors > tolerance.atol + tolerance.rtol * abs_values))
    worst_index = (
        np.unravel_index(worst[1] // get_array_dtype(suspect).component_count, suspect.shape) if suspect.size else ()
    )
    return TensorDifference(
        error.max_error,
        max_rel,
        error.l2,
        compute_cosine_similarity(error.reference_norm, suspect_norm, error.error_norm),
        compute_sqnr_db(error.l2),
        max_ulps if lowest_precision_dtype.is_float else error.max_error,
        tuple(map(int, worst_index)),
        worst[2:],
        differing_count + unmatched_count,
        unmatched_count,
        out_of_tolerance_count + unmatched_count,
        (error.reference_norm, suspect_norm),
        error.peak,
    )


def measure_max_abs_and_underflow_fractions(
    values: np.ndarray, bounds: Sequence[float], input_mask_threshold: float = math.inf
) -> tuple[float, list[float]]:
    """Return the largest magnitude that is not a mask value, and the fraction of non-zero elements up to each of
    `bounds`.
    """
    mask_threshold, max_abs, zero_count, counts_below = (
        min(input_mask_threshold, MASK_THRESHOLD),
        0.0,
        0,
        [0] * len(bounds),
    )
    for (chunk,) in iterate_chunks(values):
        abs_values = np.abs(chunk)
        chunk_max = float(abs_values.max())
        max_abs = max(
            max_abs,
            chunk_max
            if chunk_max < mask_threshold
            else float(abs_values.max(where=abs_values < mask_threshold, initial=0.0)),
        )
        small_values = abs_values[abs_values <= max(bounds)]
        zero_count += len(small_values) - int(np.count_nonzero(small_values))
        counts_below = [
            count + int(np.count_nonzero(small_values <= bound))
            for count, bound in zip(counts_below, bounds, strict=True)
        ]
    return max_abs, [(count - zero_count) / (view_as_real(values).size - zero_count or 1) for count in counts_below]


def compute_cosine_similarity(first_norm: float, second_norm: float, distance: float) -> float | None:
    """Return the cosine of two vectors from their norms and the `distance` between them, or None if a norm is 0."""
    if not (first_norm and second_norm):
        return None
    return max(
        -1.0,
        min(
            1.0,
            1
            - (distance - (first_norm - second_norm))
            / first_norm
            * (distance + (first_norm - second_norm))
            / second_norm
            / 2,
        ),
    )


def compute_sqnr_db(rel_l2: float) -> float | None:
    """Return the signal-to-quantization-noise ratio in decibels, or None if `rel_l2` is 0 or infinite."""
    return -20 * math.log10(rel_l2) if 0 < rel_l2 < math.inf else None
