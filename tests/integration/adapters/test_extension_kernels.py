"""Tests that writes by a compiled extension outside the dispatcher are recorded as opaque operators."""

import copy
import functools
import os
import sys
import types

import pytest
import torch
from support.external_kernels.cpp_extension import build_extension, load_extension
from support.run_helpers import (
    build_small_net,
    find_operators,
    get_current_line,
    get_tensor_bits,
    list_coverage_gaps,
    query_column,
    record_strictly,
    run_cli,
    write_script,
)

import opscope


@pytest.fixture(scope="session")
def library_path(tmp_path_factory):
    directory = tmp_path_factory.getbasetemp()
    return build_extension(directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory)


@pytest.fixture(scope="module")
def extension(library_path):
    return load_extension(library_path)


class FusedSGD(torch.optim.Optimizer):
    def __init__(self, parameters, update, learning_rate=0.1):
        super().__init__(parameters, {})
        self.update, self.learning_rate = update, learning_rate

    def step(self):
        parameters = self.param_groups[0]["params"]
        self.update([[parameter.grad for parameter in parameters], parameters], self.learning_rate)


def train_with_optimizer(optimizer, net, zero_step=None):
    for step in range(3):
        optimizer.zero_grad(set_to_none=False)
        (net(torch.randn(6, 4)) * (step != zero_step)).square().sum().sqrt().backward()
        optimizer.step()
    return [get_tensor_bits(parameter) for parameter in net.parameters()]


def test_a_script_that_imports_an_extension(out, tmp_path, library_path):
    source = """
        import torch
        from fused import scale

        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(context, tensor):
                return scale(tensor, 2.0)

            @staticmethod
            def backward(context, gradient):
                return scale(gradient.contiguous(), 2.0)

        weight = torch.nn.Parameter(torch.tensor([1.0, -1.0]))
        loss = Scale.apply(weight.log()).sum()
        loss.backward()
        print(loss.item())
    """
    search_path = os.pathsep.join([str(library_path.parent), *sys.path])
    assert run_cli("record", "-o", out, write_script(tmp_path, source), env={"PYTHONPATH": search_path}).returncode == 0
    result = opscope.find_nan(out)
    assert [entry.op.type for entry in result.path] == ["aten.log", "extension.fused.scale", "aten.sum"]
    forward, backward = find_operators(out, "extension.fused.scale")
    assert (forward.line, forward.arguments) == (8, {"arg0": {"tensor": 0}, "arg1": 2.0})
    assert (backward.line, backward.phase, backward.name, backward.forward) == (
        12,
        "backward",
        "ScaleBackward",
        forward.id,
    )


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, lambda source: source])
def test_a_kernel_that_writes_to_its_argument_is_the_origin(out, extension, allocate):
    with record_strictly(out):
        source = torch.tensor([1.0, -1.0]) * 2
        target = allocate(source)
        _, line = extension.log_into(source, target), get_current_line()
        target.tolist()
    origin = opscope.find_nan(out).origin
    assert (origin.type, origin.kind, origin.line) == ("extension.fused.log_into", "opaque", line)
    assert origin.inputs[0].stats.min == -2


@pytest.mark.parametrize(("first", "origin_index"), [(-1.0, 0), (0.5, 1)])
def test_operators_between_the_kernels_of_one_call(out, extension, first, origin_index):
    with record_strictly(out):
        extension.log_cumsum_log(torch.tensor([first, 9.0])).sum().item()
    kernels, (cumsum,) = find_operators(out, "extension.fused.log_cumsum_log"), find_operators(out, "aten.cumsum")
    assert cumsum.input_ids == kernels[0].output_ids
    assert opscope.find_nan(out).origin.id == kernels[origin_index].id


def test_a_function_that_only_runs_operators_adds_none(out, extension):
    with record_strictly(out):
        extension.square_with_operators(torch.ones(3, requires_grad=True)).sum().backward()
    assert find_operators(out, "aten.mul")[0].phase == "forward"
    assert not query_column(out, "select id from ops where kind = 'opaque'")


def test_a_fused_optimizer_keeps_the_statistics_of_the_weights_current(out, extension):
    def make_model_and_optimizer():
        net = build_small_net()
        return net, FusedSGD(net.parameters(), extension.update_parameters)

    net, optimizer = make_model_and_optimizer()
    expected = train_with_optimizer(optimizer, net, zero_step=1)
    net, optimizer = make_model_and_optimizer()
    with record_strictly(out):
        assert train_with_optimizer(optimizer, net, zero_step=1) == expected
    updates = find_operators(out, "extension.fused.update_parameters")
    assert [(op.step, op.phase, len(op.outputs)) for op in updates] == [(step, "optimizer", 6) for step in range(3)]
    result = opscope.find_nan(out)
    assert (result.origin.name, result.origin.step) == ("SqrtBackward0", 1)
    assert "parameter 0.weight" in result.harm


def test_compare_reports_a_fused_optimizer_with_another_learning_rate(tmp_path, extension):
    for name, learning_rate in (("reference", 0.1), ("equal", 0.1), ("faulty", 0.2)):
        net = build_small_net()
        with record_strictly(tmp_path / name):
            train_with_optimizer(FusedSGD(net.parameters(), extension.update_parameters, learning_rate), net)
    assert opscope.compare(tmp_path / "reference", tmp_path / "equal").verdict == "identical"
    culprit = opscope.compare(tmp_path / "reference", tmp_path / "faulty").culprit
    assert (culprit.type, culprit.step) == ("extension.fused.update_parameters", 0)


def test_an_optimizer_that_passes_no_tensor_to_its_kernel(out, extension):
    net = build_small_net()
    net(torch.ones(1, 4)).sum().backward()
    updater = extension.Updater([[parameter.grad for parameter in net.parameters()], list(net.parameters())])
    optimizer = FusedSGD(net.parameters(), lambda lists, learning_rate: updater.step(learning_rate))
    with record_strictly(out):
        train_with_optimizer(optimizer, net, zero_step=1)
    result = opscope.find_nan(out)
    assert (result.origin.name, result.origin.step) == ("SqrtBackward0", 1)
    update = result.path[-1].op
    assert (update.type, update.phase, update.source) == ("native.optimizer_step", "optimizer", "optimizer.step()")


def test_references_from_before_the_recording_are_wrapped_and_restored(out, extension):
    class Layer:
        kernel = extension.scale

    holder, kernels, partial = (
        types.SimpleNamespace(kernel=extension.scale),
        [extension.scale],
        functools.partial(extension.scale),
    )
    closure = (lambda kernel: lambda *args: kernel(*args))(extension.scale)
    updater, source = extension.Updater([]), torch.ones(2)
    with record_strictly(out):
        for function in (Layer().kernel, holder.kernel, kernels[0], partial, closure, copy.deepcopy(holder).kernel):
            function(source, 2.0)
        updater.scale(source)
        stored_during_recording = {"kernel": extension.scale}
        assert (extension.scale.__name__, repr(extension.scale)[:10]) == ("scale", "<built-in ")
    assert len(find_operators(out, "extension.fused.scale")) == 6
    assert len(find_operators(out, "extension.fused.Updater.scale")) == 1
    restored = extension.scale, Layer.kernel, holder.kernel, kernels[0], partial.func, stored_during_recording["kernel"]
    assert {type(function) for function in restored} == {types.BuiltinFunctionType}


@pytest.mark.parametrize("is_called", [False, True])
def test_a_call_that_cannot_be_wrapped_is_unobserved_work(out, extension, is_called):
    kernels = (extension.scale,)
    with opscope.record(out):
        source = torch.ones(2)
        (kernels[0](source, 2.0) if is_called else extension.scale(source, 2.0)).sum().item()
    assert bool(list_coverage_gaps(out)) == is_called
    assert [sys.monitoring.get_tool(tool_id) for tool_id in (3, 4)] == [None, None]


def test_an_error_of_the_extension_reaches_the_program(out, extension):
    with record_strictly(out), pytest.raises(RuntimeError, match="expected scalar type Float"):
        extension.scale(torch.ones(2, dtype=torch.float64), 2.0)
    assert not find_operators(out, "extension.fused.scale")


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_compiled_function_may_call_an_extension(out, extension):
    compiled = torch.compile(lambda source: extension.scale(source.log(), 2.0).sum(), backend="eager")
    with record_strictly(out):
        assert compiled(torch.full((2,), torch.e)).item() == pytest.approx(4)
    (kernel,) = find_operators(out, "extension.fused.scale")
    assert kernel.input_ids[0] == find_operators(out, "compiled.graph")[0].output_ids[0]


def test_a_custom_operator_whose_schema_omits_its_write(out, extension):
    with torch.library._scoped_library("opscope_fused", "FRAGMENT") as operators:
        operators.define("log_into(Tensor source, Tensor target) -> ()")
        operators.impl("log_into", extension.log_into, "CPU")
        with record_strictly(out):
            target = torch.zeros(2)
            torch.ops.opscope_fused.log_into(torch.tensor([1.0, -1.0]), target)
            target.sum().item()
    assert opscope.find_nan(out).origin.type == "opscope_fused.log_into"
