"""Tests of the MindSpore adapter, which run the real package in a separate virtual environment."""

import json
import os
import subprocess

import numpy as np
import pytest
from support.run_helpers import (
    MINDSPORE_PYTHON,
    PROGRAMS_DIRECTORY,
    find_operators,
    needs_mindspore,
    query_column,
    run_cli,
    write_script,
)

import opscope
from opscope.analysis.recording_completeness import describe_incomplete_recording

pytestmark = needs_mindspore
TRAINING_SCRIPT = PROGRAMS_DIRECTORY / "mindspore_training.py"
BLOCKS_SCRIPT = PROGRAMS_DIRECTORY / "mindspore_recording_blocks.py"
parametrize_execution_mode = pytest.mark.parametrize("mode", ["pynative", "graph"])
WEIGHT_NAMES = {"blocks.0.conv.weight", "blocks.0.norm.gamma", "blocks.0.norm.beta", "head.weight", "head.bias"}


def find_marked_line(file, marker):
    return next(
        line_number for line_number, line in enumerate(file.read_text().splitlines(), 1) if line.endswith(f"# {marker}")
    )


def run_mindspore_python(*arguments, **options):
    completed = subprocess.run([MINDSPORE_PYTHON, *arguments], capture_output=True, text=True, **options)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout


@pytest.fixture(scope="module", params=["pynative loop", "pynative jit", "graph model"])
def training_run(request, tmp_path_factory):
    """The run directory, and the script's output with and without recording."""
    directory, arguments = tmp_path_factory.mktemp("training"), request.param.split()
    temporary_directory = directory / "scratch"
    temporary_directory.mkdir()
    env = {"TMPDIR": str(temporary_directory)}
    completed = run_cli(
        "record", "-o", "run", TRAINING_SCRIPT, *arguments, python=MINDSPORE_PYTHON, cwd=directory, env=env
    )
    assert completed.returncode == 0, completed.stderr
    assert not list(temporary_directory.glob("opscope-*"))
    return directory / "run", completed.stdout, run_mindspore_python(TRAINING_SCRIPT, *arguments, cwd=directory)


def test_training_is_bitwise_identical(training_run):
    out, recorded, unrecorded = training_run
    assert recorded == unrecorded != ""
    assert opscope.open_run(out).notes == []


def test_check_and_replay_reject_mindspore_operators(tmp_path):
    program = write_script(tmp_path, "import mindspore\n(mindspore.ops.ones(3) * 2).asnumpy()")
    completed = run_cli("record", "-o", tmp_path / "run", "--check", "--tensors", program, python=MINDSPORE_PYTHON)
    assert "--check has checked none" in completed.stderr
    with pytest.raises(opscope.RunError, match="cannot be checked"):
        opscope.check(tmp_path / "run")
    with pytest.raises(opscope.OpscopeError, match=r"Mul.* cannot be replayed"):
        opscope.replay(tmp_path / "run", opscope.open_run(tmp_path / "run").ops["id"][-1].as_py())


def test_steps_end_with_the_optimizer(training_run):
    steps = opscope.open_run(training_run[0]).read_table("steps").to_pydict()
    assert (steps["step"], steps["ended_by"]) == ([0, 1, 2, 3], ["optimizer"] * 4)
    updates = find_operators(training_run[0], "mindspore.ApplyMomentum")
    assert [(op.step, op.phase) for op in updates] == [(step, "optimizer") for step in range(4) for _ in WEIGHT_NAMES]


def test_operators_have_their_module_and_line_forward_and_backward(training_run):
    sql_suffix = "from ops where step = 1 and type like 'mindspore.Conv2D%' order by id"
    assert query_column(training_run[0], f"select phase {sql_suffix}") == ["forward", "backward"]
    assert query_column(training_run[0], f"select module {sql_suffix}") == ["blocks.0.conv"] * 2
    assert (
        query_column(training_run[0], f"select line {sql_suffix}") == [find_marked_line(TRAINING_SCRIPT, "block")] * 2
    )
    assert query_column(training_run[0], f"select file {sql_suffix}") == [str(TRAINING_SCRIPT)] * 2


def test_dataflow_links_a_gradient_its_update_and_the_next_use_of_the_weight(training_run):
    run = opscope.open_run(training_run[0])
    for role in ("parameter", "gradient"):
        assert set(query_column(training_run[0], f"select name from tensors where role = '{role}'")) == WEIGHT_NAMES
    weight = find_operators(training_run[0], "mindspore.Conv2D")[1].inputs[1]
    update = run.op(weight.op)
    assert (weight.name, update.type, update.step) == ("blocks.0.conv.weight", "mindspore.ApplyMomentum", 0)
    (gradient,) = [tensor for tensor in update.inputs if tensor.role == "gradient"]
    assert (gradient.name, run.op(gradient.op).phase) == (weight.name, "backward")


def test_a_nan_in_a_branch_has_its_line_though_a_later_line_calls_the_same_function(training_run):
    origin = opscope.find_nan(training_run[0]).origin
    assert (origin.type, origin.step, origin.line) == ("mindspore.Log", 3, find_marked_line(TRAINING_SCRIPT, "origin"))


def test_all_summary_kinds_are_recorded(training_run):
    summaries = {
        (entry.tag, entry.kind, entry.step): entry.values for entry in opscope.open_run(training_run[0]).summaries
    }
    kinds = {"total": "scalar", "picture": "image", "spread": "histogram", "batch": "tensor"}
    assert summaries.keys() == {(*pair, step) for pair in kinds.items() for step in range(4)}
    batch = np.random.default_rng(0).random((4, 2, 1, 4, 4), "float32")[1]
    np.testing.assert_array_equal(summaries["batch", "tensor", 1], [batch])
    np.testing.assert_allclose(summaries["total", "scalar", 1], [batch.sum()], rtol=1e-6)


@pytest.fixture(scope="module")
def blocks_directory(tmp_path_factory):
    directory, temporary_directory = tmp_path_factory.mktemp("blocks"), tmp_path_factory.mktemp("scratch")
    run_mindspore_python(BLOCKS_SCRIPT, directory, cwd=directory, env=os.environ | {"TMPDIR": str(temporary_directory)})
    return directory


@pytest.fixture(scope="module")
def script_results(blocks_directory):
    return json.loads((blocks_directory / "facts.json").read_text())


@parametrize_execution_mode
def test_an_attention_mask_is_not_a_fault(blocks_directory, mode):
    assert query_column(blocks_directory / mode / "mask", "select count(*) from tensors where neg_inf > 0") != [0]
    assert opscope.find_nan(blocks_directory / mode / "mask").origin is None


@parametrize_execution_mode
def test_steps_are_selected_and_leave_no_files(blocks_directory, script_results, mode):
    assert query_column(blocks_directory / mode / "mask", "select distinct step from ops order by step") == [1, 3]
    assert script_results[mode]["files"] == [0] * 4


@parametrize_execution_mode
def test_a_rule_hits_the_loss(blocks_directory, mode):
    (hit,) = opscope.open_run(blocks_directory / mode / "mask").hits
    assert (hit.role, hit.step, hit.count) == ("loss", 1, 2)


@parametrize_execution_mode
def test_an_inf_that_originates_in_the_backward_pass_has_the_forward_line(blocks_directory, mode):
    origin = opscope.find_nan(blocks_directory / mode / "backward").origin
    assert (origin.phase, origin.step, origin.line) == ("backward", 0, find_marked_line(BLOCKS_SCRIPT, "origin"))


@parametrize_execution_mode
def test_a_rule_can_raise_and_the_block_removes_its_hooks(script_results, mode):
    assert "scale" in script_results[mode]["raised"]
    assert "Cell.__call__" in script_results[mode]["hooks inside"]
    assert script_results[mode]["left"] == []


@parametrize_execution_mode
def test_a_complex_graph_runs_though_the_dump_cannot_describe_it(blocks_directory, script_results, mode):
    inside, after = script_results[mode]["complex"]
    assert inside == after == pytest.approx(np.sqrt(2) * np.abs(np.linspace(-1, 1, 16)).sum())
    run = opscope.open_run(blocks_directory / mode / "complex")
    assert run.ops["type"].to_pylist() == ["mindspore.Complex", "mindspore.Abs", "mindspore.ReduceSum"]
    assert "complex" in run.notes[0]


def test_a_complex_graph_that_is_differentiated_is_one_operator(blocks_directory, script_results):
    assert script_results["complex gradient"] == [4, 4]
    types = query_column(
        blocks_directory / "complex_gradient", "select type from ops where kind = 'opaque' order by id"
    )
    assert types == ["mindspore.Graph", "mindspore.GraphBackward"]
    forward_gap, backward_gap = describe_incomplete_recording(opscope.open_run(blocks_directory / "complex_gradient"))
    assert "one operator" in forward_gap and "backward graph" in backward_gap


def test_work_on_another_thread_is_reported(blocks_directory):
    read_gap, graph_gap = describe_incomplete_recording(opscope.open_run(blocks_directory / "threads"))
    assert "NaN or Inf on a thread" in read_gap and "Graphs that were run on other threads" in graph_gap


def test_both_frameworks_in_one_run_and_dataflow_through_indexing(blocks_directory):
    run = opscope.open_run(blocks_directory / "both")
    assert run.metadata["framework"] == "mindspore"
    assert "aten.ones" in run.ops["type"].to_pylist()
    op = opscope.find_nan(run).origin
    assert (op.type, op.line) == ("mindspore.Sqrt", find_marked_line(BLOCKS_SCRIPT, "born after an assignment"))
    np.testing.assert_array_equal(op.inputs[0].numpy(), [[-1, 2]])
    producer_types = []
    while op.inputs and op.inputs[0].op is not None:
        producer_types.append((op := run.op(op.inputs[0].op)).type.removeprefix("mindspore."))
    assert producer_types == ["Cast", "Cast", "getitem", "Transpose", "setitem", "Muls"]
