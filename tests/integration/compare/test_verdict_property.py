"""Property test: for any two programs, a passing verdict implies that their results differ only by rounding."""

import pytest
import torch
from hypothesis import example, given, settings
from support.random_programs import InjectedFault, RandomProgram, draw_program, run_program

import opscope

EPSILONS = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7, "autocast": 2.0**-7}

FAULT_BEFORE_UNPAIRED_NORMS = RandomProgram(
    ("tanh", "attention", "layer_norm", "layer_norm"), None, 1, 100, "autocast",
    (None, None, "decomposed", "decomposed"), fault=InjectedFault("roll", 1, 0, 1.0),
)  # fmt: skip


def compute_errors(expected, actual):
    errors = {role: (actual[role] - expected[role]).norm() / expected[role].norm() for role in expected}
    return {role: torch.nan_to_num(error, torch.inf).item() for role, error in errors.items()}


def compute_bounds(program, expected):
    """Return the error bound of each role: four times the unchanged program's error at the suspect's precision, plus a
    margin for one flipped ReLU.
    """
    errors = compute_errors(expected, run_program(program.make_plain(program.precision)))
    epsilon = EPSILONS[program.precision]
    return {role: 4 * error + (2 if role == "gradients" else 0.5) * epsilon**0.5 for role, error in errors.items()}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("verdicts")


@settings(max_examples=max(settings.default.max_examples, 150))
@given(draw_program())
@example(FAULT_BEFORE_UNPAIRED_NORMS)
def test_a_passing_verdict_has_results_within_the_rounding_bound(run_directory, program):
    expected = run_program(program.make_plain("float32"), run_directory / "reference")
    errors = compute_errors(expected, run_program(program, run_directory / "suspect"))
    try:
        result = opscope.compare(run_directory / "reference", run_directory / "suspect")
    except opscope.RunError as error:
        assert "too little in common" in str(error)
        return
    bounds = compute_bounds(program, expected)
    if result.verdict in ("identical", "rounding"):
        assert all(errors[role] <= bounds[role] for role in errors), (result, errors, bounds)
    if result.verdict == "identical":
        assert not any(errors.values()), (result, errors)
    if result.culprits and result.culprits[0].cause == "result":
        assert program.fault or "micro_batches" in program.program_rewrites, (result, errors)
