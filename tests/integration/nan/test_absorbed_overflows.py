"""Tests that an overflow that becomes finite again is reported if and only if it changed the result."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
import torch.nn.functional as F
from support.run_helpers import get_current_line, record_strictly, run_cli

import opscope

pytestmark = pytest.mark.filterwarnings("ignore")

FORMULAS = {
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "silu": lambda x: x / (1 + (-x).exp()),
    "tanh": lambda x: 1 - 2 / ((2 * x).exp() + 1),
    "mish": lambda x: x * x.exp().log1p().tanh(),
    "gaussian": lambda x: (-x.square()).exp(),
    "cauchy": lambda x: 1 / (1 + x.square()),
    "clamped_square": lambda x: x.square().clamp(max=100),
    "rms_norm": lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt(),
    "rms_norm_by_power": lambda x: x * (x * x).sum(-1, keepdim=True).pow(-0.5),
    "softsign_by_root": lambda x: x / (1 + x * x).sqrt(),
    "sine_of_angle": lambda x: torch.atan2(x, x.square().sqrt() + 1).sin(),
    "clamped_root": lambda x: x.square().sqrt().clamp(max=1e4),
    "hinge": lambda x: (1000 - x.square().sqrt()).relu(),
    "radius_test": lambda x: (x.square().sqrt() < 1000).to(x.dtype),
    "mean_ratio": lambda x: x.abs() / x.abs().mul(100).sum(-1, keepdim=True) * 100,
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "group_norm": lambda x: F.group_norm(x[..., None], 2)[..., 0],
    "fused_rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-3),
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(
    ("dtype", "outlier", "is_inference"),
    [
        (torch.float16, 400.0, False),
        (torch.float16, -30000.0, True),
        (torch.float32, -1e22, False),
        (torch.bfloat16, 1e22, True),
    ],
)
def test_the_verdict_agrees_with_float64(out, name, dtype, outlier, is_inference):
    x = torch.randn(8, 32).to(dtype)
    x[3, 5] = outlier
    with record_strictly(out), torch.inference_mode(is_inference):
        result = FORMULAS[name](x)
        result.tolist()
    expected = FORMULAS[name](x.double())
    error = ((result - expected).abs().max() / expected.abs().max()).item()
    assert opscope.find_nan(out).verdict == ("clean" if error < 0.02 else "found"), error


def test_a_zero_row_that_outlives_the_block_is_traced_to_its_overflow(out):
    x = torch.randn(4, 64).half()
    x[1, 7] = 500
    with record_strictly(out):
        squares, line = x.square(), get_current_line()
        result = x * squares.mean(-1, keepdim=True).rsqrt()
    assert not result[1].any()
    nan_result = opscope.find_nan(out)
    assert (nan_result.origin.line, nan_result.path[-1].op.type) == (line, "aten.mul")
    assert "Overflow of float16" in nan_result.cause
    assert "can exceed rounding, in aten.mul" in nan_result.harm


def test_a_division_by_masked_zeros_is_attributed_to_the_division(out):
    with record_strictly(out):
        weights = torch.randn(2, 4).masked_fill(torch.tensor([[True], [False]]), -torch.inf).exp()
        probabilities, line = weights / weights.sum(-1, keepdim=True), get_current_line()
        probabilities.tolist()
    assert opscope.find_nan(out).origin.line == line


def test_a_float16_rms_norm_in_onnx(out, tmp_path):
    model = """
        <ir_version: 10, opset_import: ["" : 17]>
        rms_norm (float[4, 64] x) => (float[4, 64] y) <float exponent = {2}> {
            narrow = Cast<to = 10>(x)
            two = Cast<to = 10>(exponent)
            [square] squared = Pow(narrow, two)
            variance = ReduceMean<axes = [-1]>(squared)
            root = Sqrt(variance)
            scale = Reciprocal(root)
            product = Mul(narrow, scale)
            y = Cast<to = 1>(product)
        }
    """
    onnx.save(onnx.parser.parse_model(model), tmp_path / "model.onnx")
    x = np.random.default_rng(0).standard_normal((4, 64), dtype=np.float32) * 10
    x[1, 7] = 500
    np.savez(tmp_path / "inputs.npz", x=x)
    run_cli("record", "-o", out, "--on", "reference", "--inputs", "inputs.npz", "model.onnx", cwd=tmp_path, check=True)
    assert opscope.find_nan(out).origin.name == "square"
