"""Tests of the terms and numbers that reports use for a culprit."""

import math

import pytest
import torch
from support.run_helpers import record_strictly

import opscope
from opscope.report.compare import render_report
from opscope.report.formatters import render_to_string


def compare_programs(directory, reference_program, suspect_program, **options):
    for name, program in (("reference", reference_program), ("suspect", suspect_program)):
        torch.manual_seed(0)
        with record_strictly(directory / name, **options):
            program()
    return opscope.compare(directory / "reference", directory / "suspect")


def train_linear_layer(optimizer_name, **settings):
    layer = torch.nn.Linear(4, 4)
    optimizer = getattr(torch.optim, optimizer_name)(layer.parameters(), **settings)
    for _ in range(2):
        optimizer.zero_grad()
        layer(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    ("optimizer_name", "setting", "reference_value", "suspect_value", "expected"),
    [
        ("SGD", "lr", 0.01, 0.1, "learning rate is 0.1, and 0.01"),
        ("SGD", "weight_decay", 0.01, 0.1, "weight decay is 0.1, and 0.01"),
        ("SGD", "momentum", 0.9, 0.8, "momentum or beta is 0.8, and 0.9"),
        ("Adam", "lr", 0.01, 0.1, "effective learning rate is 1, and 0.1"),
        ("Adam", "betas", (0.9, 0.999), (0.8, 0.999), "beta is 0.8, and 0.9"),
        ("Adam", "betas", (0.9, 0.999), (0.9, 0.95), "beta2 is 0.95, and 0.999"),
        ("Adam", "eps", 1e-8, 1e-3, "epsilon is 0.001, and 1e-08"),
        ("AdamW", "weight_decay", 0.01, 0.2, "learning rate * weight decay is 0.0002, and 1e-05"),
    ],
)
def test_a_hyperparameter_is_named(
    tmp_path, optimizer_name, setting, reference_value, suspect_value, expected, foreach
):
    result = compare_programs(
        tmp_path,
        lambda: train_linear_layer(optimizer_name, foreach=foreach, **{setting: reference_value}),
        lambda: train_linear_layer(optimizer_name, foreach=foreach, **{setting: suspect_value}),
    )
    assert result.reason.startswith(f"A different hyperparameter: {expected} in the reference.")


@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize(
    ("compute_result", "expected_text", "expected_error"),
    [
        (lambda x, is_suspect: x.repeat(1 + is_suspect), "has the shape [32], and [16]", None),
        (lambda x, is_suspect: x * (math.inf if is_suspect else 2.0), "has 16 NaN or Inf, and 0", None),
        (lambda x, is_suspect: x * (2.0 if is_suspect else 0.0), "is all zeros only in the reference", None),
        (lambda x, is_suspect: x * (0.0 if is_suspect else 2.0), "is all zeros only in the suspect", 1.0),
        (lambda x, is_suspect: x * (4.0 if is_suspect else 2.0), "A different argument: other is 4, and 2", 1.0),
    ],
    ids=["shape", "non_finite", "zero_reference", "zero_suspect", "doubled"],
)
def test_only_a_measured_error_is_reported(tmp_path, compute_result, expected_text, expected_error, tensors):
    x = torch.linspace(1, 2, 16)
    result = compare_programs(
        tmp_path, lambda: compute_result(x, False).tolist(), lambda: compute_result(x, True).tolist(), tensors=tensors
    )
    assert expected_text in result.reason
    assert result.as_json()["culprits"][0]["error"] == pytest.approx(expected_error)
    if expected_error is None:
        assert "%" not in render_to_string(render_report(result))


def test_an_overflow_reports_the_signed_input(out):
    x = torch.tensor([-300.0, 2.0], dtype=torch.float16)
    with record_strictly(out):
        (x * x).tolist()
    assert opscope.find_nan(out).cause.endswith("The inputs reach -300.")


def test_a_hit_reports_no_negative_zero(out):
    with record_strictly(out, watch="abs_max < 1e-10"):
        torch.ones(4).mul(0).tolist()
    hit = opscope.open_run(out).hits[0]
    assert "abs_max is 0." in str(hit) and math.copysign(1, hit.measured["abs_max"]) == 1
