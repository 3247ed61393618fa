"""Tests that a generated reproducer script reproduces its fault without opscope."""

import ast
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from support.onnx_models import build_case, make_onnx_graph, make_onnx_node, make_value_info, save_onnx_model
from support.run_helpers import (
    CASES_DIRECTORY,
    find_operators,
    inject_kernel_fault,
    parse_strict_json,
    record_strictly,
    run_cli,
)

import opscope

WITHOUT_OPSCOPE = "import runpy, sys; sys.modules['opscope'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"


def run_reproducer(directory):
    completed = subprocess.run(
        [sys.executable, "-I", "-c", WITHOUT_OPSCOPE, directory / "reproduce.py"], capture_output=True, text=True
    )
    assert completed.stdout.splitlines()[-1:] == [
        ["The fault does not reproduce.", "The fault reproduces."][completed.returncode]
    ], completed.stderr
    return completed


@pytest.mark.parametrize("script", sorted(CASES_DIRECTORY.glob("runtime/*.py")), ids=lambda path: path.stem)
def test_a_runtime_fault_is_reproduced(tmp_path, script):
    _, targets = build_case(script, tmp_path)
    targets = [target.replace("openvino", "openvino:precision=f32") for target in targets]
    result = opscope.compare(tmp_path / "model.onnx", on=targets, inputs=tmp_path / "inputs.npz")
    if result.culprit is None:
        pytest.skip("these releases of the runtimes no longer behave as the case says")
    record_arguments, replay_arguments = (shlex.split(command)[1:] for command in result.replay.split(" && "))
    assert run_cli(*record_arguments, cwd=tmp_path).returncode == 0
    completed = run_cli(*replay_arguments, "-o", "case", "--shrink", "--json", cwd=tmp_path)
    reproducer = parse_strict_json(completed.stdout)["reproducer"]
    assert (completed.returncode, reproducer["shows_fault"]) == (1, True)
    assert reproducer["elements"] < reproducer["elements_before"]
    assert run_reproducer(tmp_path / "case").returncode == 1
    onnx.checker.check_model(tmp_path / "case/model.onnx", full_check=True)
    # Without a second target, replay chooses the reference target itself.
    assert opscope.replay(tmp_path / "culprit", result.culprit.id, out=tmp_path / "plain").reproducer.shows_fault


def test_a_nan_shrinks_to_its_element(tmp_path, out):
    x, y = torch.rand(40, 30, 20) + 1, torch.rand(30, 1) + 1
    x[17, 4, 9] = y[4] = 0
    with record_strictly(out, tensors=True):
        x.div_(y)
    reproducer = opscope.replay(out, find_operators(out, "aten.div_")[0], out=tmp_path / "case", shrink=True).reproducer
    assert (reproducer.elements_before, reproducer.elements) == (24_030, 2)
    assert "NaN in the result: 1;" in run_reproducer(tmp_path / "case").stdout


def test_shrinking_keeps_the_layout_that_a_fault_needs(tmp_path, out):
    with inject_kernel_fault("tanh", lambda result: result.is_contiguous() or result.mul_(1.1)):
        with record_strictly(out, tensors=True):
            torch.randn(50, 60).t().tanh()
        reproducer = opscope.replay(
            out, find_operators(out, "aten.tanh")[0], out=tmp_path / "case", shrink=True
        ).reproducer
    assert (reproducer.shows_fault, reproducer.elements) == (True, 4)
    assert not torch.load(tmp_path / "case/inputs.pt")["inputs"][0].is_contiguous()


def test_shrinking_leaves_indices_within_their_bounds(tmp_path, out):
    x = torch.randn(2, 4, 64, 64).half().requires_grad_()
    with record_strictly(out, tensors=True):
        torch.nn.functional.max_pool2d(x, 5, 1, 2).backward(torch.full_like(x, 3e4))
    op = find_operators(out, "aten.max_pool2d_with_indices_backward")[0]
    assert opscope.replay(out, op, out=tmp_path / "case", shrink=True).reproducer.shows_fault
    assert torch.load(tmp_path / "case/inputs.pt")["inputs"][0].shape == (1, 1, 64, 64)


def test_an_opaque_backward_node_reproduces_its_nan(tmp_path, out):
    with record_strictly(out, tensors=True):
        (torch.linalg.eigh(torch.eye(9, requires_grad=True))[1] * torch.randn(9, 9)).sum().backward()
    result = opscope.replay(out, find_operators(out, "autograd.LinalgEighBackward0")[0], out=tmp_path / "case")
    assert result.verdict == "identical"
    assert run_reproducer(tmp_path / "case").returncode == 1


def test_sign_ambiguity_and_resized_outputs_are_not_faults(tmp_path, out):
    with record_strictly(out, tensors=True):
        torch.linalg.svd(torch.randn(30, 20))
        torch.sort(torch.randn(6, 6), out=(torch.empty(0), torch.empty(0, dtype=torch.long)))
    for type in ("aten._linalg_svd", "aten.sort"):
        assert not opscope.replay(out, find_operators(out, type)[0], out=tmp_path / type).reproducer.shows_fault
    assert run_reproducer(tmp_path / "aten.sort").returncode == 0


def test_a_healthy_random_operator_passes_and_the_output_directory_is_never_overwritten(tmp_path, out):
    with record_strictly(out, tensors=True):
        torch.native_dropout(torch.randn(9, dtype=torch.bfloat16), 0.5, True)
    op = find_operators(out, "aten.native_dropout")[0]
    assert not opscope.replay(out, op, out=tmp_path / "case").reproducer.shows_fault
    assert run_reproducer(tmp_path / "case").returncode == 0
    with pytest.raises(opscope.UsageError, match="not empty"):
        opscope.replay(out, op, out=tmp_path / "case")


def test_names_cannot_inject_code_into_a_reproducer(tmp_path, out):
    malicious_name = "x'\"\"\"\n__import__('pathlib').Path('pwned').touch()#\\"
    onnx_graph = make_onnx_graph(
        [make_onnx_node("Sqrt", malicious_name, malicious_name + "y")],
        [make_value_info(malicious_name, [3])],
        [make_value_info(malicious_name + "y")],
    )
    onnx_graph.node[0].name = malicious_name
    opscope.record_model(
        save_onnx_model(tmp_path / "m.onnx", onnx_graph),
        out,
        inputs={malicious_name: -np.ones(3, np.float32)},
        tensors=True,
    )
    opscope.replay(out, 0, out=tmp_path / "graph")
    assert run_reproducer(tmp_path / "graph").returncode == 1
    tensor = {"name": "self", "kind": "required", "present": True, "dtype": "float32", "shape": [2]}
    gelu = {
        "descriptor_version": 1,
        "type": "aten.gelu",
        "full_name": malicious_name,
        "device": "cpu",
        "inputs": [tensor],
        "outputs": [],
    }
    opscope.replay(gelu | {"attributes": {}}, out=tmp_path / "torch")
    for directory in ("graph", "torch"):
        tree = ast.parse((tmp_path / directory / "reproduce.py").read_text())
        assert malicious_name in [ast_node.value for ast_node in ast.walk(tree) if isinstance(ast_node, ast.Constant)]
        assert "__import__" not in [ast_node.id for ast_node in ast.walk(tree) if isinstance(ast_node, ast.Name)]
    for attributes in (
        {"approximate": malicious_name},
        {malicious_name: 1},
        {"approximate": {"dtype": malicious_name}},
        {"approximate": {"device": malicious_name}},
    ):
        with pytest.raises(opscope.TargetError):
            opscope.replay(gelu | {"attributes": attributes}, out=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
