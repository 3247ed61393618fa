"""Tests that NumPy, PyTorch and reproducer scripts share one definition of the relative error."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opscope.backend.operator_case import ReproducerSource
from opscope.backend.reproducer_script import SCRIPT_FILE_NAME, write_reproducer_script
from opscope.numerics.relative_error import iterate_chunks, measure_relative_error

SPECIAL_VALUES = (math.nan, math.inf, -math.inf)


@pytest.mark.parametrize("scale", [1e-300, 1e-20, 1.0, 1e20, 1e300])
def test_a_suspect_three_times_its_reference_has_error_two(scale):
    reference = np.linspace(-1, 1, 20_000) * scale
    error = measure_relative_error(iterate_chunks(reference, 3 * reference))
    assert (error.l2, error.peak) == pytest.approx((2, 2))


@given(st.integers(0, 999), st.sampled_from((1e-30, 1.0, 1e30)), st.sampled_from(SPECIAL_VALUES), st.booleans())
def test_pytorch_and_numpy_give_the_same_error(seed, scale, special_value, is_matched):
    reference, suspect = (np.random.default_rng(seed).normal(size=(2, 7, 5)) * scale).astype(np.float32)
    reference[0, 0], suspect[0, 0] = special_value, special_value if is_matched else 0
    expected = measure_relative_error(iterate_chunks(reference, suspect))
    actual = measure_relative_error([(torch.from_numpy(reference), torch.from_numpy(suspect))], xp=torch)
    assert math.isfinite(expected.l2) == is_matched
    assert (actual.l2, actual.peak) == pytest.approx((expected.l2, expected.peak), rel=1e-5)


@pytest.mark.parametrize(("allowed_error", "exit_code"), [(1.99, 1), (2.01, 0)])
def test_a_reproducer_measures_the_same_error(tmp_path, allowed_error, exit_code):
    blocks = [
        "def reference():\n    return [np.array([1, 2j, np.nan])]",
        "def suspect():\n    return [np.array([3, 6j, np.nan], np.complex128)]",
    ]
    metadata = dict.fromkeys(("operator", "suspect", "reference"), "name")
    write_reproducer_script(tmp_path, [ReproducerSource([], blocks)], metadata, [allowed_error], None)
    assert "opscope" not in (tmp_path / SCRIPT_FILE_NAME).read_text()
    completed = subprocess.run([sys.executable, tmp_path / SCRIPT_FILE_NAME], capture_output=True, text=True)
    assert completed.returncode == exit_code, completed.stderr
    assert "[1]: 6j" in completed.stdout
