"""Tests of `compare --on eager --on inductor`, which finds faults that `torch.compile` introduces."""

import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.compiler_faults import FAULTS, build_model, find_marked_line, inject_fault
from support.run_helpers import (
    CASES_DIRECTORY,
    get_current_line,
    get_tensor_bits,
    parse_strict_json,
    run_cli,
    write_script,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import opscope

TARGETS = ["eager", "inductor"]
TARGET_FLAGS = ["--on", "eager", "--on", "inductor"]


def make_rewriting_backend(rewrite_node):
    """Return a backend that applies `rewrite_node` to each graph node and needs no C++ compiler."""

    def compile_graph(module, _):
        for node in list(module.graph.nodes):
            rewrite_node(node)
        module.recompile()
        return module.forward

    return compile_graph


@pytest.mark.parametrize("path", sorted(CASES_DIRECTORY.glob("compile/*.py")), ids=lambda path: path.stem)
def test_a_known_inductor_fault_has_its_line_and_a_reproducer(tmp_path, path):
    completed = run_cli("compare", path, *TARGET_FLAGS, "--json", "-o", tmp_path / "kept")
    if float(completed.stderr.rpartition("max difference")[2].split()[0]) < 1e-3:
        pytest.skip("this release of PyTorch has no such fault")
    result = parse_strict_json(completed.stdout)
    marked_line = next(
        line_number for line_number, line in enumerate(path.read_text().splitlines(), 1) if line.endswith("# origin")
    )
    culprit = result["culprit"]
    assert (completed.returncode, result["verdict"]) == (1, "diverged")
    assert (culprit["type"], culprit["file"], culprit["line"]) == (
        runpy.run_path(path)["CULPRIT"],
        str(path),
        marked_line,
    )
    assert opscope.compare(tmp_path / "kept/reference", tmp_path / "kept/suspect").culprit.line == marked_line
    reproduced = subprocess.run(
        [sys.executable, tmp_path / "kept/reproducer/reproduce.py"], capture_output=True, text=True
    )
    assert (reproduced.returncode, reproduced.stdout.splitlines()[-1:]) == (1, ["The fault reproduces."]), (
        reproduced.stderr
    )


@pytest.mark.parametrize("name", FAULTS)
def test_an_injected_fault_is_attributed_to_its_line(name):
    net, x = build_model()
    with inject_fault(name):
        result = opscope.compare(net, args=(x,), on=TARGETS)
    culprit = result.culprit
    assert culprit, result
    assert (culprit.type, culprit.phase, culprit.line, culprit.module) == (
        *FAULTS[name][1:],
        find_marked_line(name),
        "1",
    ), result
    assert len(result.culprits[0].details["group"]) == {"fused": 2, "second_of_its_kind": 2}.get(name, 1)


@pytest.mark.parametrize("autocast", [True, False])
def test_healthy_training_is_rounding_and_restores_the_model_state(autocast):
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.3), nn.Flatten(), nn.Linear(288, 4)
    )
    compiled, optimizer = torch.compile(net), torch.optim.Adam(net.parameters(), 0.01)

    @torch.compiler.disable
    def train_model(x, labels):
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=autocast):
                F.cross_entropy(compiled(x), labels).backward()
            optimizer.step()

    arguments = torch.randn(6, 3, 8, 8), torch.randint(4, (6,))
    state_before = [*map(get_tensor_bits, net.state_dict().values()), get_tensor_bits(torch.get_rng_state())]
    result = opscope.compare(train_model, args=arguments, on=TARGETS)
    assert result.verdict == "rounding", result
    assert "3 forward and 3 backward" in result.notes[0]
    assert [*map(get_tensor_bits, net.state_dict().values()), get_tensor_bits(torch.get_rng_state())] == state_before
    assert not optimizer.state and net[0].weight.grad is None


def test_a_discontinuity_crossed_by_rounding_is_not_a_fault():
    def replace_division_with_reciprocal(node):
        if node.target == "div":
            node.target, node.args = "mul", (node.args[0], 1 / node.args[1])

    function = torch.compile(
        lambda x: x.div(0.7).floor(), backend=make_rewriting_backend(replace_division_with_reciprocal)
    )
    x = torch.rand(1 << 20, generator=torch.Generator().manual_seed(0)) * 8
    x[:200] = torch.nextafter(torch.arange(200) % 11 * 0.7, torch.tensor(0.0)).clamp(min=0.1)
    assert not torch.equal(function(x), x.div(0.7).floor())
    assert opscope.compare(function, args=(x,), on=TARGETS).verdict == "rounding"


def make_substituting_backend(old_target, new_target):
    def substitute_target(node):
        node.target = new_target if node.target == old_target else node.target

    return make_rewriting_backend(substitute_target)


def compute_masked_tanh(x):
    return x.tanh().masked_fill(x > 1, -1e9)


def compute_normalized_tanh(x):
    return F.batch_norm(x * 1.7, None, None, training=True).tanh()


@pytest.mark.parametrize(
    ("function", "backend", "type"),
    [
        (compute_masked_tanh, make_substituting_backend("tanh", "sigmoid"), "aten.tanh"),
        (lambda x: (x.clone(), x.sum()), make_substituting_backend("clone", "detach"), "aten.clone"),
        (
            lambda x: torch.round((x * 50).floor() / 2),
            make_substituting_backend(torch.round, lambda x: (x + 0.5).floor()),
            "aten.round",
        ),
        (lambda x: checkpoint(lambda y: F.dropout(y).cos() * 2, x, use_reentrant=False), "aot_eager", None),
        (lambda x: torch.empty(2, 9, 9).index_copy_(0, torch.tensor([0]), x[None]), "aot_eager", None),
    ],
    ids=["under a mask", "an alias", "an exact tie", "a checkpoint with dropout", "partly empty"],
)
def test_faults_are_distinguished_from_rounding(function, backend, type):
    x = torch.randn(9, 9, generator=torch.Generator().manual_seed(0), requires_grad=True)
    result = opscope.compare(torch.compile(function, backend=backend), args=(x,), on=TARGETS)
    assert (result.culprit and result.culprit.type) == type, result


def test_an_ill_conditioned_first_call_does_not_mask_a_later_fault():
    compiled = torch.compile(
        lambda x: compute_normalized_tanh(x).sin(), backend=make_substituting_backend("sin", "tanh")
    )
    calls = torch.compiler.disable(lambda x: [compiled(1 + x * 1e-6), compiled(x)])
    assert opscope.compare(calls, args=(torch.randn(9, 9),), on=TARGETS).culprit.type == "aten.sin"


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_compiled_step_with_its_backward_and_its_optimizer(is_faulty):
    net, x = build_model()
    optimizer, counts = torch.optim.Adam(net.parameters(), 0.01), []

    def train_step():
        optimizer.zero_grad()
        net(x).square().sum().backward()
        optimizer.step()

    compiled = torch.compile(train_step, backend=make_substituting_backend("sqrt", "abs") if is_faulty else "aot_eager")

    def train_model(report):
        compiled(), compiled()
        report(optimizer.state[net[0].weight]["step"].item())

    result = opscope.compare(torch.compiler.disable(train_model), args=(counts.append,), on=TARGETS)
    assert counts == [2, 2]
    assert not is_faulty or result.culprit.phase == "optimizer"
    assert (result.culprit and result.culprit.type) == ("aten.sqrt" if is_faulty else None), result


def test_a_fault_triggered_by_a_later_input_is_found_in_a_failing_script(tmp_path):
    path = write_script(
        tmp_path,
        """
        import sys, torch

        def backend(module, _):
            for node in module.graph.find_nodes(op="call_method", target="abs"):
                node.target = "clone"
            module.recompile()
            return module.forward

        @torch.compile(backend=backend)
        def function(x):
            y = x + 1
            torch._dynamo.graph_break()
            return y.abs().sum()

        print("arguments", sys.argv[1:])
        for shift in (0, 0, float(sys.argv[2])):
            total = function(torch.rand(5) + shift)
        assert total > 0
        """,
    )
    completed = run_cli("compare", path, *TARGET_FLAGS, "--json", "--", "--shift", "-9")
    result = parse_strict_json(completed.stdout)
    assert (result["culprit"]["type"], result["culprit"]["line"]) == ("aten.abs", 14)
    assert completed.stderr.count("arguments ['--shift', '-9']") == 2
    assert any("exits with status 1" in note for note in result["notes"])
    assert result["replay"].endswith("-- --shift -9 && python case/reproducer/reproduce.py")


def test_a_graph_with_a_stale_constant_is_the_culprit():
    factors = [2.0]

    @torch.compiler.assume_constant_result
    def get_factor():
        return factors[0]

    scaled = torch.compile(lambda x: x * get_factor(), backend="eager")

    @torch.compile(backend="eager", disable=True)
    def call_twice(x):
        scaled(x)
        factors[0] = 3.0
        return scaled(x)

    culprit = opscope.compare(call_twice, args=(torch.ones(3),), on=TARGETS).culprit
    assert (culprit.type, culprit.file) == ("compiled.call", __file__)
    assert culprit.line < get_current_line()
    assert factors == [2.0]


def test_a_nondeterministic_program_is_inconclusive():
    compiled = torch.compile(lambda container: container.weight.sin(), backend="eager")

    def call_with_random_weight():
        return compiled(SimpleNamespace(weight=torch.tensor(np.random.default_rng().normal(size=9))))

    result = opscope.compare(torch.compiler.disable(call_with_random_weight), on=TARGETS)
    assert (result.verdict, "from run to run" in result.reason) == ("inconclusive", True)


def test_an_uncompiled_program_or_invalid_targets_are_an_error(tmp_path):
    for source, message in (("import torch; torch.ones(2) + 1", "nothing was compiled"), ("1 / 0", "turned off")):
        completed = run_cli("compare", write_script(tmp_path, source), *TARGET_FLAGS)
        assert completed.returncode == 2
        assert message in completed.stderr
    for on, message in ((TARGETS[::-1], "in that order"), (["eager", "onnxruntime"], "in that order")):
        with pytest.raises(opscope.UsageError, match=message):
            opscope.compare(torch.sin, args=(torch.ones(1),), on=on)


class HookedNet(nn.Module):
    def __init__(self, has_break):
        super().__init__()
        self.encoder, self.head, self.has_break = nn.Linear(8, 16), nn.Linear(16, 4), has_break

    def forward(self, inputs):
        features = self.encoder(inputs).tanh()
        outputs = self.head(features)
        if self.has_break:
            torch._dynamo.graph_break()
            features.register_hook(lambda gradient: None if gradient is None else gradient * 0.1)
        return outputs.square().mean()


@pytest.mark.parametrize("has_break", [False, True])
def test_a_hook_that_compilation_bypasses_is_the_culprit(has_break):
    net, inputs, gradients = HookedNet(has_break), torch.randn(5, 8), []
    compiled = torch.compile(net, backend="aot_eager")
    for function in (net, compiled):
        gradients += torch.autograd.grad(function(inputs), net.encoder.weight)
    if torch.allclose(*gradients) == has_break:
        pytest.skip("this release of PyTorch has no such fault")
    result = opscope.compare(compiled, args=(inputs,), on=TARGETS)
    assert result.verdict == ("diverged" if has_break else "identical")
    assert not has_break or "gradient * 0.1" in result.culprit.source
