"""Tests of `compare` on two different implementations of one computation."""

import ast
import functools
import runpy
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from rewrites.trials import ProgramPair
from support.run_helpers import CASES_DIRECTORY, parse_strict_json, record_strictly, run_cli
from torch import nn

import opscope

PASSING_VERDICTS = ("identical", "rounding")
ONLY_FAULTY = ("micro_batch_norm", "summation_order")
ONLY_HEALTHY = (
    "batch_size_one",
    "finfo_min_mask_float16",
    "port_bfloat16_default_scale",
    "port_bfloat16_fused_weights",
)
CASE_NAMES = sorted(path.stem for path in CASES_DIRECTORY.glob("pairs/*.py"))
HEALTHY_CASES = [name for name in CASE_NAMES if name not in ONLY_FAULTY]
FAULTY_CASES = [name for name in CASE_NAMES if name not in (*ONLY_HEALTHY, "summation_order")]

# In these cases the marked line runs no operator, so the culprit is the first operator that it affects.
UNMARKED_CULPRITS = {
    "micro_batch_norm": lambda op: (op.type, op.module) == ("aten.native_batch_norm", "1"),
    "packed_sequences": lambda op: "position_ids = torch.arange" in op.library_source,
    "port_split_order": lambda op: op.module == "1" and "angles.cos()" in op.source,
    "resume_optimizer_state": lambda op: op.name.endswith(":exp_avg"),
}


@pytest.fixture(scope="module")
def record_side(tmp_path_factory):
    """Return a function that records one side of a script in tests/data/cases/pairs with tensors, once."""
    directory = tmp_path_factory.mktemp("pairs")

    @functools.cache
    def record(case_name, side):
        path = CASES_DIRECTORY / "pairs" / f"{case_name}.py"
        with pytest.MonkeyPatch.context() as patch, opscope.record(directory / case_name / side, tensors=True):
            patch.setattr(tempfile, "tempdir", str(directory))
            patch.setattr(sys, "argv", [str(path), side])
            runpy.run_path(str(path), run_name="__main__")
        return directory / case_name / side

    return record


def compare_case(record_side, case_name, side, uses_tensors=True):
    runs = [opscope.open_run(record_side(case_name, name)) for name in ("reference", side)]
    for run in () if uses_tensors else runs:
        del run.metadata["options"]["tensors"]
    return opscope.compare(*runs)


def is_expected_culprit(case_name, op):
    if case_name in UNMARKED_CULPRITS:
        return UNMARKED_CULPRITS[case_name](op)
    source = Path(op.file).read_text()
    statements = (
        node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt) and not hasattr(node, "body")
    )
    last_lines = (node.end_lineno for node in statements if node.lineno <= op.line <= node.end_lineno)
    return any(source.splitlines()[line - 1].endswith("# origin") for line in last_lines)


@pytest.mark.parametrize("case_name", HEALTHY_CASES)
def test_a_healthy_side_passes_and_statistics_report_no_culprit(record_side, case_name):
    assert compare_case(record_side, case_name, "healthy").verdict in PASSING_VERDICTS
    verdict = compare_case(record_side, case_name, "healthy", uses_tensors=False).verdict
    assert verdict in (PASSING_VERDICTS if case_name.startswith("port") else (*PASSING_VERDICTS, "inconclusive"))


@pytest.mark.parametrize("case_name", FAULTY_CASES)
def test_a_faulty_side_names_its_line_and_statistics_name_no_other(record_side, case_name):
    result = compare_case(record_side, case_name, "faulty")
    assert result.verdict == "diverged" and is_expected_culprit(case_name, result.culprit), str(result)
    result = compare_case(record_side, case_name, "faulty", uses_tensors=False)
    if result.verdict == "inconclusive" and "missing_scale" not in case_name:
        assert any("--tensors" in gap.remedy for gap in result.gaps), str(result)
    else:
        assert result.verdict == "diverged" and is_expected_culprit(case_name, result.culprit), str(result)


@pytest.mark.parametrize("case_name", ["kv_cache_position", "packed_sequences", "port_missing_scale"])
def test_the_verdict_does_not_depend_on_which_run_is_the_reference(record_side, case_name):
    reference = record_side(case_name, "reference")
    assert opscope.compare(record_side(case_name, "healthy"), reference).verdict in PASSING_VERDICTS
    assert opscope.compare(record_side(case_name, "faulty"), reference).verdict == "diverged"


def test_the_report_names_the_first_token_that_differs(record_side):
    runs = record_side("kv_cache_position", "reference"), record_side("kv_cache_position", "faulty")
    result = opscope.compare(*runs)
    assert result.positions.differing_indices == [(0, 8), (0, 9), (0, 10), (0, 11)]
    assert "has 7 where the reference has 8" in result.reason
    assert "4 of 12 rows" in str(result) and "first at index [0, 8]" in str(result)
    assert parse_strict_json(run_cli("compare", *runs, "--json").stdout)["positions"]["first_differing"] == [0, 8]
    assert len(result.table())


def record_resumed_training(directory, first_step, convert_state=None):
    """Train to step 6. From `first_step` on, the state comes from the checkpoint that a run from step 0 saved."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer, batches = torch.optim.Adam(model.parameters(), 0.01), torch.randn(6, 5, 8)
    checkpoint_path, run_path = directory / "checkpoint.pt", directory / f"from-{first_step}"
    with record_strictly(run_path, tensors=True):
        if first_step:
            checkpoint = torch.load(checkpoint_path)
            for state in checkpoint["optimizer"]["state"].values():
                state["exp_avg_sq"] = convert_state(state["exp_avg_sq"])
            model.load_state_dict(checkpoint["model"])
            optimizer.load_state_dict(checkpoint["optimizer"])
        for step in range(first_step, 6):
            if step == 3 and not first_step:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_path)
            model(batches[step]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return run_path


def test_optimizer_state_that_was_rounded_on_resumption_is_named(tmp_path):
    runs = record_resumed_training(tmp_path, 0), record_resumed_training(tmp_path, 3, torch.Tensor.bfloat16)
    result = opscope.compare(*runs)
    assert result.culprit.name.endswith(":exp_avg_sq") and "rounded to bfloat16" in result.reason, str(result)
    assert any("step 0 of the suspect is step 3 of the reference" in note for note in result.notes)


def record_batches(directory, model, batches):
    with record_strictly(directory, tensors=True), torch.no_grad():
        for batch in batches:
            model(batch)
    return directory


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 8))


def test_a_skipped_micro_batch_does_not_pass(tmp_path, model):
    inputs = torch.randn(12, 8)
    reference = record_batches(tmp_path / "whole", model, [inputs])
    assert (
        opscope.compare(reference, record_batches(tmp_path / "all", model, inputs.split(4))).verdict in PASSING_VERDICTS
    )
    skipping = record_batches(tmp_path / "some", model, inputs.split(4)[:2])
    assert opscope.compare(reference, skipping).verdict not in PASSING_VERDICTS
    assert opscope.compare(skipping, reference).verdict not in PASSING_VERDICTS


@pytest.mark.parametrize("index", [0, 2, 4, 6, 1, 3, 5, 7])
def test_a_pair_of_the_rewrite_benchmark(tmp_path, index):
    pair = ProgramPair(1, index)
    result = opscope.compare(*pair.record_runs(tmp_path))
    assert pair.is_culprit_correct(result) and result.verdict != "inconclusive", f"{pair.name}\n{result}"
