"""Tests of the distance that is estimated from two scans."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opscope
from opscope.analysis.compare.graph.step_loader import _load_scans
from opscope.numerics.scan_result_type import ValueScan
from opscope.numerics.sketch_distance_estimation import estimate_distance_from_sketches
from opscope.numerics.tensor_difference import compute_tensor_difference_metrics
from opscope.scan.cpu_scanner import compute_array_scan_record


def scan_values(values):
    record = compute_array_scan_record(values)
    row = {
        name: record[name].tobytes() if name.endswith("sketch") else record[name].item() for name in record.dtype.names
    }
    return ValueScan.from_row(row | {"id": 0, "data": None})


@pytest.mark.parametrize(("factor", "error", "bounded_error"), [(1, 0, 0), (1.5, 0.5, 0.5), (3, 2, 4 / 3), (0, 1, 1)])
def test_the_error_is_relative_to_the_reference(factor, error, bounded_error):
    values = np.linspace(-1, 2, 40)
    distance = estimate_distance_from_sketches(scan_values(values), scan_values(values * factor))
    assert (distance.error, distance.bounded_error) == pytest.approx((error, bounded_error), abs=1e-6)


def test_a_zero_reference_gives_a_finite_error():
    assert estimate_distance_from_sketches(scan_values(np.zeros(8)), scan_values(np.ones(8))).error == pytest.approx(1)


def test_a_loss_scale_and_a_permutation_can_be_ignored():
    values = np.linspace(-1, 2, 40)
    assert (
        estimate_distance_from_sketches(scan_values(values), scan_values(values * 1024), reference_scale=1024).error
        < 1e-6
    )
    assert (
        estimate_distance_from_sketches(
            scan_values(values), scan_values(values[::-1].copy()), has_same_order=False
        ).error
        < 1e-6
    )


@given(st.integers(0, 999), st.integers(1, 5000), st.sampled_from((1e-3, 1.0, 30.0)))
def test_the_estimate_is_near_the_exact_error(seed, size, noise_scale):
    reference, noise = np.random.default_rng(seed).normal(size=(2, size))
    suspect = reference + noise * noise_scale
    estimate = estimate_distance_from_sketches(scan_values(reference), scan_values(suspect)).error
    assert estimate == pytest.approx(compute_tensor_difference_metrics(reference, suspect).rel_l2, rel=0.4)


def test_a_row_converts_to_the_scan_that_the_step_loader_builds(out):
    with opscope.record(out, tensors=True):
        torch.tensor([0.0, 1.0, -2.0]).log() * torch.nan
    (segment,) = opscope.open_run(out).list_segments(0)
    expected_scans = _load_scans(segment)
    for row in segment.read_table("scans").to_pylist():
        np.testing.assert_equal(ValueScan.from_row(row), expected_scans[row["id"]])
