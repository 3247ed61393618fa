"""Tests of the element-wise difference metrics of two arrays."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from opscope.numerics.tensor_difference import (
    Tolerance,
    compute_l2_and_peak_relative_errors,
    compute_tensor_difference_metrics,
    measure_max_abs_and_underflow_fractions,
)

NUMPY_DTYPES = (np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.int16)


@st.composite
def draw_array_pair(draw):
    shape = draw(arrays.array_shapes(max_dims=3, max_side=40))
    generator = np.random.default_rng(draw(st.integers(0, 999)))
    values = generator.normal(size=shape) * 100
    sides = (values, values + generator.normal(size=shape) * draw(st.sampled_from((1e-3, 1, 300))))
    return [side.astype(draw(st.sampled_from(NUMPY_DTYPES)), order=draw(st.sampled_from("CF"))) for side in sides]


@given(draw_array_pair())
def test_metrics_match_their_definitions(pair):
    result = compute_tensor_difference_metrics(*pair, Tolerance(0.01, 0.5))
    reference, suspect = (side.astype(np.float64) for side in pair)
    absolute_errors, norm = np.abs(suspect - reference), np.linalg.norm
    assert result.max_abs == absolute_errors.max()
    assert result.worst == np.unravel_index(absolute_errors.argmax(), absolute_errors.shape)
    assert result.differing == np.count_nonzero(absolute_errors)
    assert result.outside == np.count_nonzero(~np.isclose(suspect, reference, 0.01, 0.5))
    if reference.any() and suspect.any():
        assert result.rel_l2 == pytest.approx(norm(absolute_errors) / norm(reference))
        assert result.cosine == pytest.approx(np.vdot(reference, suspect) / norm(reference) / norm(suspect), abs=1e-9)
        assert result.max_rel == pytest.approx(
            (absolute_errors[reference != 0] / np.abs(reference[reference != 0])).max()
        )
        assert compute_l2_and_peak_relative_errors(*pair) == pytest.approx((result.rel_l2, result.peak))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_adjacent_floats_are_one_ulp_apart(dtype):
    values = np.array([0, 1, 1.5, 1000, 3e-6], dtype)
    for index in range(len(values)):
        perturbed = values.copy()
        perturbed[index] = np.nextafter(values[index], dtype(np.inf))
        assert compute_tensor_difference_metrics(values, perturbed).max_ulps == 1


def test_non_finite_elements_match_or_are_counted():
    reference = np.array([np.nan, np.inf, 1, 2, -np.inf, 4], np.float32)
    suspect = np.array([np.nan, np.inf, 1, 3, np.inf, np.nan], np.float32)
    result = compute_tensor_difference_metrics(reference, suspect)
    assert (result.unmatched, result.differing, result.max_abs, result.worst) == (2, 3, 1, (4,))
    assert compute_l2_and_peak_relative_errors(reference, suspect) == (math.inf, math.inf)
    assert compute_l2_and_peak_relative_errors(reference[:3], suspect[:3]) == (0, 0)


def test_mask_values_of_two_dtypes_match():
    sides = [np.array([ml_dtypes.finfo(dtype).min, 1], dtype) for dtype in (np.float32, np.float16)]
    assert compute_tensor_difference_metrics(*sides).differing == 0


def test_extreme_magnitudes_and_large_integers_are_exact():
    for scale in (1e-300, 1e300):
        assert compute_tensor_difference_metrics(np.full(9, scale), np.full(9, scale * 1.5)).rel_l2 == pytest.approx(
            0.5
        )
    assert compute_tensor_difference_metrics(np.array([2**62]), np.array([2**62 + 1])).differing == 1
    assert compute_tensor_difference_metrics(np.array([0, 1j]), np.array([0, 2j])).worst == (1,)


def test_magnitudes_exclude_masks_and_zeros():
    values = np.array([0, 0, 1e-9, 0.5, -7, -np.inf, np.finfo(np.float32).min, 1], np.float32)
    assert measure_max_abs_and_underflow_fractions(values, [1e-8, 0.5]) == (7, [1 / 6, 2 / 6])
