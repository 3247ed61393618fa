"""Tests of device layout conversion, against offsets computed from each layout's formula and by round trip."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opscope.formats.device_layout_conversion import LayoutError, to_device, to_logical

LAYOUT_TEST_VECTORS = [
    ("NHWC", None, 1, (2, 35, 3, 5), (2, 3, 5, 35), (1, 20, 1, 3), 825),
    ("acdb", None, 1, (2, 35, 3, 5), (2, 3, 5, 35), (1, 20, 1, 3), 825),
    ("HWCN", None, 1, (2, 35, 3, 5), (3, 5, 35, 2), (1, 20, 1, 3), 601),
    ("NC1HWC0", None, 1, (2, 35, 3, 5), (2, 3, 3, 5, 16), (1, 20, 1, 3), 1092),
    ("nChw16c", None, 1, (2, 35, 3, 5), (2, 3, 3, 5, 16), (1, 20, 1, 3), 1092),
    ("NC1HWC0", 32, 1, (2, 35, 3, 5), (2, 2, 3, 5, 32), (1, 20, 1, 3), 1236),
    ("nChw8c", None, 1, (2, 35, 3, 5), (2, 5, 3, 5, 8), (1, 20, 1, 3), 908),
    ("aBcd8b", None, 1, (2, 35, 3, 5), (2, 5, 3, 5, 8), (1, 20, 1, 3), 908),
    ("FRACTAL_Z", 16, 1, (18, 35, 3, 5), (45, 2, 16, 16), (17, 20, 1, 3), 12052),
    ("FracZ", 32, 1, (18, 35, 3, 5), (30, 2, 16, 32), (17, 20, 1, 3), 8756),
    ("FRACTAL_Z", 16, 32, (32, 1, 3, 3), (18, 1, 16, 16), (21, 0, 1, 2), 3669),
    ("FRACTAL_NZ", 16, 1, (2, 18, 35), (2, 3, 2, 16, 16), (1, 17, 20), 2324),
    ("FRACTAL_NZ", 32, 1, (2, 18, 35), (2, 2, 2, 16, 32), (1, 17, 20), 2612),
    ("NDC1HWC0", 16, 1, (2, 35, 2, 3, 5), (2, 2, 3, 3, 5, 16), (1, 20, 1, 1, 3), 2532),
    ("FRACTAL_Z_3D", 16, 1, (18, 35, 2, 3, 5), (90, 2, 16, 16), (17, 20, 1, 1, 3), 35092),
    ("C1HWNCoC0", 16, 1, (1, 35, 3, 5), (3, 3, 5, 1, 16, 16), (0, 20, 1, 3), 5956),
]


def make_sequential_array(shape, dtype=np.int32):
    return np.arange(1, math.prod(shape) + 1, dtype=dtype).reshape(shape)


@pytest.mark.parametrize(("layout", "block", "groups", "shape", "device_shape", "index", "offset"), LAYOUT_TEST_VECTORS)
def test_element_offsets_match_the_layout_formula(layout, block, groups, shape, device_shape, index, offset):
    values = make_sequential_array(shape)
    device_values = to_device(values, layout, block, groups)
    assert device_values.shape == device_shape
    assert device_values.reshape(-1)[offset] == values[index]
    assert np.count_nonzero(device_values) == values.size
    np.testing.assert_array_equal(to_logical(np.where(device_values, device_values, -1), layout, shape, groups), values)


@given(
    st.sampled_from(["ND", "NHWC", "HWCN", "NDHWC", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ", "NDC1HWC0", "FRACTAL_Z_3D"]),
    st.lists(st.sampled_from([0, 1, 2, 3, 16, 17]), max_size=4),
    st.sampled_from([4, 8, 16, 32]),
)
def test_layout_conversion_round_trips(layout, shape, block):
    values = make_sequential_array(shape)
    restored = to_logical(to_device(values, layout, block), layout, shape)
    assert restored.shape == values.shape and restored.tobytes() == values.tobytes()


@given(st.integers(2, 40), st.integers(1, 18), st.integers(1, 18), st.sampled_from([8, 16, 32]))
def test_grouped_layouts_preserve_every_element(groups, filters, channels, block):
    values = make_sequential_array((groups * filters, channels, 1, 2))
    device_values = to_device(values, "FRACTAL_Z", block, groups)
    assert np.count_nonzero(device_values) == values.size
    np.testing.assert_array_equal(to_logical(device_values, "FRACTAL_Z", values.shape, groups), values)


def test_a_low_rank_shape_starts_at_the_channel_axis_unless_the_device_shape_conflicts():
    values = make_sequential_array((3, 20))
    assert to_device(values, "NC1HWC0").shape == (1, 1, 20, 1, 16)
    assert to_device(make_sequential_array((20,), np.int8), "NC1HWC0").shape == (1, 1, 1, 1, 32)
    assert to_device(make_sequential_array((32,)), "FRACTAL_NZ").shape == (32,)
    assert to_device(make_sequential_array((20,)), "FRACTAL_NZ").shape == (2, 1, 16, 16)
    as_nc = to_device(values.reshape(3, 20, 1, 1), "NC1HWC0")
    np.testing.assert_array_equal(to_logical(as_nc, "NC1HWC0", (3, 20)), values)


@pytest.mark.parametrize(
    ("device_shape", "layout", "shape", "groups", "expected_text"),
    [
        ((2, 3, 3, 5, 16), "NC1HWC0", (2, 20, 3, 5), 1, "is not the NC1HWC0 device shape"),
        ((2, 3, 3, 5, 16), "nChw8c", (2, 35, 3, 5), 1, "is not the nChw8c device shape"),
        ((2, 3, 3, 5, 16), "NC1HWC0", (2, 1 << 60, 3, 5), 1, "is not the NC1HWC0 device shape"),
        ((2, 3, 3, 5, 16), "NC1HWC0", (2, -1, 3, 5), 1, "axis of unknown size"),
        ((2, 3, 3, 5, 16), "NC1HWC0", (2, 35, 3, 5, 1), 1, "4 logical axes"),
        ((4, 4), "FRACTAL_ZN_LSTM", (4, 4), 1, "FRACTAL_ZN_LSTM is not one"),
        ((18, 1, 16, 16), "FRACTAL_Z", (32, 1, 3, 3), 5, "5 groups"),
        ((6,), "ND", (7,), 1, "is not the ND device shape"),
    ],
)
def test_inconsistent_shapes_are_rejected(device_shape, layout, shape, groups, expected_text):
    with pytest.raises(LayoutError, match=expected_text):
        to_logical(np.zeros(device_shape), layout, shape, groups)
