"""The behavior that every adapter must implement, tested on the same model in each framework."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import conformance_model
from support.conformance_model import BATCHES, FIRST_WEIGHT, SECOND_WEIGHT
from support.run_helpers import MINDSPORE_PYTHON, needs_mindspore, query_column

import opscope

PROGRAM = Path(conformance_model.__file__)
FRAMEWORKS = [
    pytest.param(name, marks=[needs_mindspore] * ("mindspore" in name)) for name in conformance_model.BUILDERS
]


@pytest.fixture(scope="module", params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture(scope="module")
def runs_directory(framework, tmp_path_factory):
    directory = tmp_path_factory.mktemp(framework)
    if "mindspore" in framework:
        completed = subprocess.run(
            [MINDSPORE_PYTHON, PROGRAM, framework, directory], capture_output=True, text=True, cwd=directory
        )
        assert completed.returncode == 0, completed.stderr
    else:
        conformance_model.record_all(framework, directory)
    return directory


def list_operators(directory, canonical_name):
    run = opscope.open_run(directory)
    return [op for op in map(run.op, run.ops["id"].to_pylist()) if op.canonical_name == canonical_name]


def test_recording_keeps_results_bitwise_identical(runs_directory):
    unrecorded = np.load(runs_directory / "unrecorded.npy")
    np.testing.assert_allclose(unrecorded, np.log(BATCHES) @ FIRST_WEIGHT.T @ SECOND_WEIGHT.T, rtol=1e-4, atol=1e-5)
    assert (
        np.load(runs_directory / "whole.npy").tobytes()
        == np.load(runs_directory / "filtered.npy").tobytes()
        == unrecorded.tobytes()
    )


def test_the_run_is_complete_and_stores_its_framework(runs_directory, framework):
    run = opscope.open_run(runs_directory / "whole")
    assert (run.state, run.notes) == ("complete", [])
    assert run.metadata["framework"] == framework.partition("_")[0]
    assert run.metadata["framework_version"]


def test_stored_tensors_have_the_expected_values(runs_directory):
    for x, log in zip(BATCHES, list_operators(runs_directory / "whole", "log"), strict=True):
        np.testing.assert_array_equal(log.inputs[0].numpy(), x)
        np.testing.assert_allclose(log.outputs[0].numpy(), np.log(x), atol=1e-6)
        assert log.outputs[0].stats.max == log.outputs[0].numpy().max()


def test_an_input_is_linked_to_its_producer(runs_directory):
    run = opscope.open_run(runs_directory / "whole")
    ops = list(map(run.op, run.ops["id"].to_pylist()))
    consumers = {tensor.op: op for op in ops for tensor in op.inputs}
    actual = [
        (consumers[log.id].step, consumers[log.id].canonical_name)
        for log in list_operators(runs_directory / "whole", "log")
    ]
    assert actual in ([(step, product_name) for step in range(3)] for product_name in ("mm", "matmul", "linear"))


def test_weights_have_names(runs_directory):
    run = opscope.open_run(runs_directory / "whole")
    parameter_rows = run.query("select id, name from tensors where role = 'parameter'").to_pylist()
    weights = {row["name"]: run.tensor(row["id"]).numpy() for row in parameter_rows}
    assert weights.keys() == {"first.weight", "second.weight"}
    np.testing.assert_array_equal(weights["first.weight"], FIRST_WEIGHT)
    np.testing.assert_array_equal(weights["second.weight"], SECOND_WEIGHT)


def test_each_call_is_a_step(runs_directory):
    assert [log.step for log in list_operators(runs_directory / "whole", "log")] == [0, 1, 2]
    assert opscope.open_run(runs_directory / "whole").read_table("steps")["ended_by"].to_pylist() == ["model"] * 3


def test_step_and_operator_filters_apply(runs_directory):
    assert query_column(runs_directory / "filtered", "select step from ops") == [1]
    (log,) = list_operators(runs_directory / "filtered", "log")
    assert log.outputs[0].stats.hash == list_operators(runs_directory / "whole", "log")[1].outputs[0].stats.hash


def test_a_rule_hits_the_matching_operator_and_saves_its_inputs(runs_directory):
    run = opscope.open_run(runs_directory / "spoiled")
    (hit,) = run.hits
    assert (hit.step, run.op(hit.op).canonical_name) == (1, "log")
    np.testing.assert_array_equal(run.op(hit.op).inputs[0].numpy(), -BATCHES[1])


def test_the_origin_of_a_nan_is_reported(runs_directory, framework):
    assert opscope.find_nan(runs_directory / "whole").origin is None
    origin = opscope.find_nan(runs_directory / "spoiled").origin
    assert (origin.canonical_name, origin.step) == ("log", 1)
    if framework in ("onnxruntime", "openvino"):
        assert origin.name == "log"
    else:
        assert Path(origin.file) == PROGRAM
        assert PROGRAM.read_text().splitlines()[origin.line - 1].endswith(f"# origin in {framework.partition('_')[0]}")
