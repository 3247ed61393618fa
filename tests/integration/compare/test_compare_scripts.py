"""`compare` on two scripts, which it records itself."""

import gc
import shlex

import pytest
from support.run_helpers import parse_strict_json, run_cli, write_script

import opscope

PROGRAM = """
    import random, sys
    import numpy as np
    import torch

    print("{ not JSON")
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        x = torch.tensor(np.random.rand(3, 4) + random.random(), dtype=torch.float32)
        hidden = model(x)
        loss = (hidden.sigmoid() if "--port" in sys.argv else hidden.tanh()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


@pytest.fixture(autouse=True)
def enter_script_directory(tmp_path, monkeypatch):
    write_script(tmp_path, PROGRAM, "train.py")
    monkeypatch.chdir(tmp_path)


def test_the_command_finds_the_fault_and_names_no_temporary_directory(tmp_path):
    (temporary_directory := tmp_path / "temporary").mkdir()
    options = ["--json", "--html", "report.html", "--seed", 3]
    process = run_cli("compare", "train.py", "train.py --port", *options, env={"TMPDIR": str(temporary_directory)})
    result = parse_strict_json(process.stdout)
    assert (process.returncode, result["culprit"]["type"]) == (1, "aten.sigmoid")
    assert result["coverage"]["method"] == "tensors"
    assert "{ not JSON" in process.stderr
    record_command, replay_command = map(shlex.split, result["replay"].split("; "))
    assert record_command == ["opscope", "compare", "train.py", "train.py --port", "--seed=3", "-o", "case"]
    assert replay_command[:3] == ["opscope", "replay", "case/suspect"]
    assert not list(temporary_directory.glob("opscope-*"))
    assert "opscope replay /" not in (tmp_path / "report.html").read_text()


def test_unseeded_scripts_agree_and_either_side_may_be_a_run(tmp_path):
    result = opscope.compare("train.py", tmp_path / "train.py", steps="0-1", out="kept", exact=True, weights=False)
    assert result.verdict == "identical"
    assert set(result.suspect.ops["step"].to_pylist()) == {0, 1}
    assert result.suspect.omits_weights
    assert result.suspect.metadata["options"]["max_size"] > 0

    result = opscope.compare("kept/reference", "train.py", steps="0-1", seed=1)
    assert result.verdict == "diverged"
    temporary_run = result.suspect.path
    del result
    gc.collect()
    assert not temporary_run.exists()
    assert opscope.open_run("kept/reference").state == "complete"


def test_a_failing_script_is_reported_with_its_output(tmp_path):
    write_script(tmp_path, "import sys\nprint('loading', sys.argv[1:])\nraise KeyError('checkpoint')", "broken.py")
    expected_message = (
        r"(?s)reference script `broken.py 'a b' -x` exited with status 1.*loading \['a b', '-x'\].*KeyError"
    )
    with pytest.raises(opscope.TargetError, match=expected_message):
        opscope.compare("broken.py 'a b'", "train.py", args=["-x"])


@pytest.mark.parametrize(
    ("suspect", "options", "expected_message"),
    [
        ("missing.py --port", {}, "there is no script missing.py"),
        ("python train.py", {}, "leave `python` out"),
        ("train.py 'open", {}, "cannot split"),
        ("train.py", {"out": "."}, "is not empty"),
        ("train.py", {"args": "--port"}, "as a list"),
        ("train.py", {"seed": -1}, "the seed of a script"),
        ("train.py", {"max_size": "large"}, "expected a size"),
        (abs, {}, "another module or function"),
    ],
)
def test_invalid_arguments_are_rejected_before_a_script_runs(suspect, options, expected_message, capfd):
    with pytest.raises(opscope.UsageError, match=expected_message):
        opscope.compare("train.py", suspect, **options)
    assert not capfd.readouterr().err
