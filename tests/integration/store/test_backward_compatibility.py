"""Tests that runs written by earlier releases stay fully readable. Never regenerate these runs; add new ones instead.

The archive includes the program that wrote them. `nan-0.2` is from release 0.2.0, and the rest are from 0.3.0.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.run_helpers import DATA_DIRECTORY

import opscope


@pytest.fixture(scope="module")
def archived_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(DATA_DIRECTORY / "stored_runs" / "version-1.zip", directory)
    return directory


@pytest.mark.parametrize(("name", "state"), [("healthy", "complete"), ("nan-0.2", "complete"), ("killed", "killed")])
def test_an_archived_run_is_fully_readable(archived_runs, name, state):
    run = opscope.open_run(archived_runs / name)
    assert (run.state, len(run.ops), [summary.step for summary in run.summaries]) == (state, 86, [0, 1])
    (log,) = run.query("select id from ops where type = 'aten.log' and step = 0")["id"].to_pylist()
    assert (Path(run.op(log).file).name, run.op(log).line) == ("train.py", 19)
    np.testing.assert_allclose(run.op(log).outputs[0].numpy(), np.log(np.arange(1, 9).reshape(2, 4)), rtol=1e-6)
    assert repr(opscope.check(run)).startswith("<0 of ")


@pytest.mark.parametrize("name", ["nan", "nan-0.2"])
def test_analysis_results_of_an_archived_run_are_unchanged(archived_runs, name):
    run = opscope.open_run(archived_runs / name)
    assert repr(opscope.find_nan(run)).startswith("<originated in aten.log, step 1:")
    assert len(run.hits) == 4
    assert opscope.compare(archived_runs / "healthy", run).culprit.type == "aten.sub"


def test_a_journal_matches_its_sealed_counterpart(archived_runs):
    assert opscope.compare(archived_runs / "healthy", archived_runs / "killed").verdict == "inconclusive"
    assert opscope.compare(archived_runs / "healthy", archived_runs / "killed", steps="0-1").verdict == "identical"


@pytest.mark.parametrize("name", ["healthy", "onnx"])
def test_archived_tensors_pass_their_checksums(archived_runs, name):
    run = opscope.open_run(archived_runs / name)
    tensors = [run.tensor(value_id) for value_id in run.query("select id from tensors where stored")["id"].to_pylist()]
    assert tensors
    assert all(tensor.numpy().shape == tuple(tensor.shape) for tensor in tensors)
