"""Tests of the CPU scan against a slow reference implementation of docs/run-format.md."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from opscope.dtypes import DTYPES
from opscope.scan import cpu_scanner
from opscope.scan.cpu_scanner import compute_array_scan_record
from opscope.scan.record_format import SCAN_RECORD_DTYPE
from opscope.scan.shard_hash_and_sketch import compute_shard_global_hash_and_sketch

UINT64_MODULUS = 2**64
FLOAT64_MAX = float(np.finfo(np.float64).max)


def compute_splitmix64(index):
    bits = (index + 1) * 0x9E3779B97F4A7C15 % UINT64_MODULUS
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % UINT64_MODULUS
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % UINT64_MODULUS
    return bits ^ bits >> 31


def compute_reference_scan(words, elements, limit):
    expected_hash, sketch, masks = 0, np.zeros(64), np.zeros(16)
    for index, (word, element) in enumerate(zip(words, elements, strict=True)):
        block, block_offset = divmod(index, 1024)
        block_bits = compute_splitmix64(block)
        element_bits = compute_splitmix64(2**63 + (block_bits >> 8) % 64 * 16 + block_offset)
        expected_hash += (word ^ word >> 32) * (element_bits % 2**32 | 1) * (block_bits | 1)
        sign, bucket = (-1) ** ((block_bits >> 63) + (element_bits >> 63)), ((block_bits >> 16) + block_offset) % 64
        if abs(element) < limit:
            sketch[bucket] += sign * element
        else:
            masks[bucket % 16] += sign * (3 if math.isnan(element) else math.copysign(1, element))
    return expected_hash % UINT64_MODULUS, sketch, masks


def compute_square_root(fraction):
    shift = (fraction.numerator.bit_length() - fraction.denominator.bit_length()) // 2
    scaled = math.sqrt(fraction / Fraction(4) ** shift)
    return scaled * 2.0 ** (shift // 2) * 2.0 ** (shift - shift // 2)


def assert_scan_matches_reference(values):
    dtype = DTYPES["complex32" if values.dtype.names else values.dtype.name]
    parts = np.array(values, order="C").reshape(-1).view(DTYPES[dtype.component_name].numpy_dtype)
    with np.errstate(invalid="ignore"):
        elements = parts.astype(np.float64)
    limit = 63488 if dtype.component_name == "float16" else 2.0**96
    expected_hash, sketch, masks = compute_reference_scan(
        parts.view(f"u{parts.itemsize}").tolist(), elements.tolist(), limit
    )
    scan = compute_array_scan_record(values)
    finite = elements[np.isfinite(elements)]
    assert scan["hash"] == expected_hash
    assert scan["mask_sketch"].tolist() == masks.tolist()
    assert [scan[name] for name in ("nan", "pos_inf", "neg_inf", "zeros", "negatives", "near_limit")] == [
        mask.sum()
        for mask in (
            np.isnan(elements),
            elements == np.inf,
            elements == -np.inf,
            finite == 0,
            finite < 0,
            abs(finite) >= limit,
        )
    ]
    error = np.linalg.norm(scan["sketch"] - sketch / (scan["sketch_norm"] or 1))
    assert error < 1e-5
    if not len(finite):
        assert np.isnan([scan[name] for name in ("min", "max", "mean", "std", "mean_abs")]).all()
        return
    exact = [Fraction(element) for element in finite.tolist()]
    mean, mean_abs = sum(exact) / len(exact), float(sum(map(abs, exact)) / len(exact))
    assert (scan["min"], scan["max"]) == (finite.min(), finite.max())
    assert scan["mean"] == pytest.approx(float(mean), abs=1e-6 * mean_abs + 1e-323, rel=0)
    assert scan["mean_abs"] == pytest.approx(mean_abs, rel=1e-5, abs=1e-323)
    sum_of_squares = sum(x * x for x in exact)
    # The norm is within rounding error of overflowing float64.
    if 1 < sum_of_squares / Fraction(FLOAT64_MAX) ** 2 < 1 + 1e-8:
        assert scan["l2"] >= FLOAT64_MAX * (1 - 1e-5)
    else:
        assert scan["l2"] == pytest.approx(compute_square_root(sum_of_squares), rel=1e-5, abs=1e-323)
    assert scan["std"] == pytest.approx(
        compute_square_root(sum((x - mean) ** 2 for x in exact) / len(exact)), rel=1e-5, abs=1e-323
    )


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("length", [0, 1, 63, 1024, 2500])
def test_random_bits_of_every_dtype(name, length):
    dtype = DTYPES[name]
    data_bytes = np.random.default_rng(length).integers(
        2 if name == "bool" else 256, size=length * dtype.itemsize, dtype="u1"
    )
    assert_scan_matches_reference(data_bytes.view(dtype.numpy_dtype))


@pytest.mark.parametrize(
    "name", [name for name, dtype in DTYPES.items() if dtype.is_float and dtype.component_count == 1]
)
def test_limits_of_float_types(name):
    dtype = DTYPES[name]
    info = ml_dtypes.finfo(dtype.numpy_dtype)
    assert (dtype.max_value, dtype.epsilon, dtype.smallest_normal) == tuple(
        map(float, (info.max, info.eps, info.smallest_normal))
    )
    for pair in ((info.max, info.max), (info.max, info.min), (info.smallest_subnormal, info.smallest_normal)):
        assert_scan_matches_reference(np.array(pair * 700, dtype.numpy_dtype))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_rounding_does_not_overflow_at_any_length(dtype):
    dtype_max, rng = np.finfo(dtype).max, np.random.default_rng(0)
    for length in range(1, 2100):
        for choices in ([-dtype_max], [dtype_max, -dtype_max], [dtype_max, np.nextafter(dtype_max, 0)]):
            values = rng.choice(choices, length)
            scan, normalized = compute_array_scan_record(values), values.astype("f8") / float(dtype_max)
            assert scan["mean_abs"] / float(dtype_max) == pytest.approx(abs(normalized).mean(), abs=1e-6)
            assert scan["mean"] / float(dtype_max) == pytest.approx(normalized.mean(), abs=1e-6)
            assert scan["std"] / float(dtype_max) == pytest.approx(normalized.std(), abs=1e-6)
        one_large = rng.permutation(
            np.append(rng.standard_normal(length) * 1e-18 * float(dtype_max), dtype_max)
        ).astype(dtype)
        assert compute_array_scan_record(one_large)["l2"] / float(dtype_max) == pytest.approx(1)


def test_every_float16():
    assert_scan_matches_reference(np.arange(1 << 16, dtype=np.uint16).view(np.float16))


@given(
    st.integers(0, 2**32),
    st.sampled_from(["f4", "f8"]),
    st.integers(-40, 33),
    st.sampled_from([0, 1, 1e4]),
    st.integers(1, 3000),
)
def test_any_scale_and_offset(seed, dtype, exponent, offset, length):
    assert_scan_matches_reference(
        ((np.random.default_rng(seed).standard_normal(length) + offset) * 10.0**exponent).astype(dtype)
    )


@given(st.lists(st.floats(), max_size=40))
@example([2.0**96, 2.0**96, 1.7617221339549503e300, FLOAT64_MAX])
def test_any_floats(numbers):
    assert_scan_matches_reference(np.array(numbers))


@given(st.data(), st.lists(st.integers(1, 24), max_size=4), st.sampled_from(["f2", "f4", "f8", "i1", "c8"]))
def test_the_scan_is_independent_of_memory_layout(data, shape, dtype):
    values = np.asarray(np.random.default_rng(0).normal(0, 9, shape)).astype(dtype)
    values = values[(..., *(data.draw(st.slices(size)) for size in shape))]
    values = np.broadcast_to(values, (data.draw(st.integers(1, 3)), *values.shape))
    values = values.transpose(data.draw(st.permutations(range(values.ndim))))
    assert compute_array_scan_record(values).tobytes() == compute_array_scan_record(values.copy(order="C")).tobytes()


def test_the_scan_is_independent_of_thread_count():
    values = np.random.default_rng(0).standard_normal((3001, 1777), dtype="f4").T
    values[5, 7], values[1500, :9] = np.nan, -np.inf
    serial_scan = compute_array_scan_record(values, lambda address, job: cpu_scanner._KernelFunction(address)(job))
    assert compute_array_scan_record(values, cpu_scanner.run_on_python_threads).tobytes() == serial_scan.tobytes()
    assert (serial_scan["nan"], serial_scan["neg_inf"]) == (1, 9)
    assert serial_scan["std"] == pytest.approx(values[np.isfinite(values)].std(dtype="f8"), rel=1e-6)
    words = values.copy(order="C").view("u4").reshape(-1)
    assert compute_array_scan_record(words)["hash"] == serial_scan["hash"]


def compute_sketch(values):
    scan = compute_array_scan_record(values)
    return scan["sketch"].astype("f8") * scan["sketch_norm"]


@pytest.mark.parametrize("size", [1e-5, 1e-3, 0.1])
@pytest.mark.parametrize("kind", ["noise", "offset", "column", "row", "element"])
def test_sketches_estimate_distance(kind, size):
    generator = np.random.default_rng(1)
    values, perturbation = generator.standard_normal((2048, 128), dtype="f4"), np.zeros((2048, 128))
    index = {"column": np.s_[:, 5], "row": np.s_[9], "element": np.s_[9, 5]}.get(kind, ...)
    perturbation[index] = generator.standard_normal(perturbation.shape) if kind == "noise" else 1
    perturbation *= size * np.linalg.norm(values) / np.linalg.norm(perturbation)
    estimate = np.linalg.norm(compute_sketch((values + perturbation).astype("f4")) - compute_sketch(values))
    assert 0.65 < estimate / np.linalg.norm(perturbation) < 1.4


def test_the_sketch_detects_a_permutation_and_is_additive_over_shards():
    values = np.random.default_rng(2).standard_normal((96, 96), dtype="f4")
    assert np.linalg.norm(compute_sketch(values) - compute_sketch(values.T)) > np.linalg.norm(values)
    left = np.where(np.arange(96) < 40, values, np.float32(0))
    right = np.where(np.arange(96) < 40, np.float32(0), values)
    np.testing.assert_allclose(compute_sketch(left) + compute_sketch(right), compute_sketch(values), atol=1e-4)
    assert (
        int(compute_array_scan_record(left)["hash"]) + int(compute_array_scan_record(right)["hash"])
    ) % UINT64_MODULUS == compute_array_scan_record(values)["hash"]


def test_a_mask_has_the_same_sketch_in_every_dtype():
    values = np.random.default_rng(3).integers(-50, 50, (40, 40))
    scans = [
        compute_array_scan_record(np.where(np.tri(40, dtype=bool), values, float(mask_value)).astype(dtype))
        for dtype in (np.float32, np.float16, ml_dtypes.bfloat16)
        for mask_value in (-np.inf, ml_dtypes.finfo(dtype).min)
    ]
    for scan in scans:
        np.testing.assert_array_equal(scan["sketch"], scans[0]["sketch"])
        np.testing.assert_array_equal(scan["mask_sketch"], scans[0]["mask_sketch"])


@given(
    st.lists(st.integers(1, 45), min_size=1, max_size=3),
    st.sampled_from(["float32", "float64", "float16", "bfloat16", "int32", "complex64"]),
    st.data(),
)
def test_the_sketches_and_hashes_of_shards_add_up(shape, name, data):
    full_tensor = (np.random.default_rng(0).normal(size=shape) * 9).astype(DTYPES[name].numpy_dtype)
    if name != "int32":
        full_tensor.flat[data.draw(st.integers(0, full_tensor.size - 1))] = data.draw(
            st.sampled_from([1, np.nan, -np.inf])
        )
    axis = data.draw(st.integers(0, len(shape) - 1))
    split_index, strides = (
        data.draw(st.integers(0, shape[axis])),
        [byte_stride // full_tensor.itemsize for byte_stride in full_tensor.strides],
    )
    shards = zip(
        (part.copy() for part in np.split(full_tensor, [split_index], axis)),
        (0, split_index * strides[axis]),
        strict=True,
    )
    scans = [
        np.frombuffer(
            compute_shard_global_hash_and_sketch(
                compute_array_scan_record(shard).tobytes(), shard, first_index, strides
            ),
            SCAN_RECORD_DTYPE,
        )[0]
        for shard, first_index in shards
    ]
    expected = compute_array_scan_record(full_tensor)
    assert sum(int(scan["hash"]) for scan in scans) % UINT64_MODULUS == expected["hash"]
    total = sum(scan["sketch"] * scan["sketch_norm"] for scan in scans)
    np.testing.assert_allclose(total, expected["sketch"] * expected["sketch_norm"], atol=1e-4 * expected["sketch_norm"])
    np.testing.assert_array_equal(sum(scan["mask_sketch"] for scan in scans), expected["mask_sketch"])
