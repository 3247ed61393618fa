"""Tests of the Triton scan and the operator-based scan against the CPU scan. Without a GPU, Triton is interpreted."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.device_scan import assert_device_scan_matches_cpu
from support.run_helpers import PROGRAMS_DIRECTORY

from opscope.adapters.pytorch.device import tensor_scan_without_triton, transfer_channel
from opscope.dtypes import DTYPES
from opscope.scan.device import kernel_launcher
from opscope.store.stride_arithmetic import compute_row_major_strides

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN", "ignore:ComplexHalf")
parametrize_scan_method = pytest.mark.parametrize("method", ["triton", "operators"])
FEWER_EXAMPLES = settings(max_examples=15 * settings().max_examples // 100)


@pytest.fixture(autouse=True)
def use_short_chunks(monkeypatch):
    """Shrink the scan chunks so that a few thousand elements produce several rows, some of them full."""
    monkeypatch.setattr(kernel_launcher, "_MIN_BLOCKS_PER_PROGRAM", 2)
    monkeypatch.setattr(tensor_scan_without_triton, "_BLOCKS_PER_ROW", 2)


def make_normal_tensor(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@parametrize_scan_method
@pytest.mark.parametrize("name", DTYPES)
def test_device_scan_of_random_bits_in_every_dtype(method, name):
    dtype = DTYPES[name]
    data_bytes = torch.randint(
        2 if name == "bool" else 256, (1024 // dtype.component_count * dtype.itemsize,), dtype=torch.uint8
    )
    assert_device_scan_matches_cpu(data_bytes.view(getattr(torch, name)), method)


def concatenate_as_float64(first, rest):
    return torch.cat([first.double(), rest.double()])


EDGE_CASES = {
    "empty": lambda info: make_normal_tensor(3, 0),
    "one number": lambda info: make_normal_tensor(),
    "zeros": lambda info: torch.zeros(2048),
    "a constant": lambda info: torch.full((2100,), 0.1),
    "all but one the same": lambda info: concatenate_as_float64(
        torch.full((2047,), 0.1), torch.tensor([0.1 * (1 + info.eps)])
    ),
    "all NaN": lambda info: torch.full((70,), math.nan),
    "a late NaN": lambda info: concatenate_as_float64(
        make_normal_tensor(2045), torch.tensor([math.nan, math.inf, -math.inf])
    ),
    "a mask": lambda info: make_normal_tensor(32, 32).where(make_normal_tensor(32, 32, seed=1) > 0, info.min),
    "the largest": lambda info: torch.tensor([info.max, info.min, info.max], dtype=torch.float64).repeat(30),
    "all masked": lambda info: torch.full((123,), info.min, dtype=torch.float64),
    "subnormals": lambda info: make_normal_tensor(2048) * 9 * info.tiny * info.eps,
    "zeros, then tiny": lambda info: concatenate_as_float64(torch.zeros(3072), make_normal_tensor(1024) * info.tiny),
    "tiny, then huge": lambda info: concatenate_as_float64(
        make_normal_tensor(1024) * info.tiny, (make_normal_tensor(1024) + 1e3) * min(info.max / 1e4, 1e24)
    ),
    "an offset after a spike": lambda info: concatenate_as_float64(
        torch.eye(32).view(-1) * 1e3, make_normal_tensor(1024) + 1e4
    ),
}


@parametrize_scan_method
@pytest.mark.parametrize("case", EDGE_CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_numerical_edge_cases(method, case, dtype):
    assert_device_scan_matches_cpu(EDGE_CASES[case](torch.finfo(dtype)).to(dtype), method)


@parametrize_scan_method
@FEWER_EXAMPLES
@given(
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.integers(-44, 33),
    st.sampled_from([0, 1, 1e4]),
    st.integers(1, 3000),
)
def test_any_scale_and_offset(method, dtype, exponent, offset, length):
    assert_device_scan_matches_cpu(
        ((make_normal_tensor(length, seed=length) + offset) * 10.0**exponent).to(dtype), method
    )


@st.composite
def draw_tensor_and_slices(draw):
    """Draw a tensor and one slice for each of its axes."""
    shape = draw(st.lists(st.integers(2, 7), min_size=1, max_size=5).filter(lambda shape: math.prod(shape) < 3000))
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float32, torch.int64, torch.int8, torch.complex64]))
    starts = [draw(st.integers(0, size // 2)) for size in shape]
    slices = [slice(start, None, draw(st.integers(1, 2))) for start in starts]
    return (make_normal_tensor(*shape) * 9).to(dtype), tuple(slices)


@parametrize_scan_method
@FEWER_EXAMPLES
@given(draw_tensor_and_slices(), st.data())
def test_any_strides(method, boxed, data):
    tensor = boxed[0][boxed[1]].expand(data.draw(st.integers(1, 3)), *[-1] * boxed[0].dim())
    assert_device_scan_matches_cpu(tensor.permute(data.draw(st.permutations(range(tensor.dim())))), method)


@parametrize_scan_method
@pytest.mark.parametrize("start", [0, 1, 4])
def test_full_blocks_of_transposed_heads_at_any_alignment(method, start):
    assert_device_scan_matches_cpu(
        make_normal_tensor(start + 2560).float()[start:].view(40, 8, 8).transpose(0, 1), method
    )


@parametrize_scan_method
def test_full_blocks_of_a_transpose(method):
    assert_device_scan_matches_cpu(make_normal_tensor(48, 64).float().T, method)


@parametrize_scan_method
@FEWER_EXAMPLES
@given(draw_tensor_and_slices(), st.sampled_from([0, 1000, 5 << 33]), st.booleans())
def test_a_shard_is_scanned_at_its_global_indices(method, boxed, before, is_packed):
    shard = boxed[0][boxed[1]]
    assert_device_scan_matches_cpu(
        shard.contiguous() if is_packed else shard, method, before + shard.storage_offset(), shard.stride()
    )


@parametrize_scan_method
def test_rows_of_a_shard_that_begins_inside_a_block(method):
    assert_device_scan_matches_cpu(
        make_normal_tensor(50, 100).float(), method, 700, compute_row_major_strides((90, 100))
    )


@parametrize_scan_method
def test_rows_that_exceed_the_batch_size(method, monkeypatch):
    monkeypatch.setattr(transfer_channel, "BATCH_BYTES", 256)
    assert_device_scan_matches_cpu(make_normal_tensor(2100).float(), method)


def test_the_kernel_compiles_for_hopper():
    command = [sys.executable, PROGRAMS_DIRECTORY / "compile_triton_kernel.py", "bfloat16:0", "int64:2"]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    bfloat16_kernel, int64_kernel = map(json.loads, output.splitlines())
    for kernel in (bfloat16_kernel, int64_kernel):
        assert kernel["target"].startswith("sm_90") and not kernel["flushes_subnormals"]
        # If threads exchanged the values of every block, there would be thousands of shuffles and the kernel would be
        # 20 times slower.
        assert kernel["loads_runs"] and kernel["shuffles"] < 500
    assert not bfloat16_kernel["uses_float64"] and bfloat16_kernel["registers"] <= 128
