"""Tests that a `torch.compile` region stays compiled during recording and is recorded as one operator."""

import pytest
import torch
from support.run_helpers import (
    build_small_net,
    find_operators,
    get_current_line,
    get_tensor_bits,
    query_column,
    record_strictly,
    train_steps,
)
from torch._dynamo.utils import counters

import opscope


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    counters.clear()


def train_compiled_model():
    net = build_small_net()
    train_steps(torch.compile(net), 3)
    return [get_tensor_bits(parameter) for parameter in net.parameters()]


def test_training_under_inductor(out):
    expected = train_compiled_model()
    graph_count = counters["stats"]["unique_graphs"]
    torch.compiler.reset()
    with record_strictly(out):
        assert train_compiled_model() == expected
    assert counters["stats"]["unique_graphs"] == 2 * graph_count
    assert not find_operators(out, "aten.tanh") and not find_operators(out, "aten.mm")
    forward, backward = find_operators(out, "compiled.graph"), find_operators(out, "compiled.backward")
    assert [op.step for op in forward] == [op.step for op in backward] == [0, 1, 2]
    assert [op.forward for op in backward] == [op.id for op in forward]
    assert "2.0.weight" in [tensor.name for tensor in forward[1].inputs]
    assert "2.0.weight" in [tensor.name for tensor in backward[1].outputs]


def test_a_graph_compiled_earlier_with_a_break_and_a_mutation(out):
    calls = []

    def compile_with_call_counter(graph, _):
        return lambda *args: calls.append(1) or graph(*args)

    @torch.compile(backend=compile_with_call_counter)
    def accumulate_and_log(x, total):
        total += x.sum()
        torch._dynamo.graph_break()
        return x.log()

    x, total = -torch.ones(3), torch.zeros(())
    accumulate_and_log(x, total)
    with record_strictly(out, tensors=True):
        result, line = accumulate_and_log(x, total), get_current_line()
    accumulate_and_log(x, total)
    assert len(calls) == 6
    assert counters["stats"]["unique_graphs"] == 2
    first, _ = find_operators(out, "compiled.graph")
    assert [tensor.numpy().item() for tensor in first.outputs] == [-6]
    origin = opscope.find_nan(out).origin
    assert result.isnan().all()
    assert (origin.type, origin.file) == ("compiled.graph", __file__)
    assert line - 12 < origin.line <= line


def test_fullgraph_with_modules_reads_and_inference_mode(out):
    net = build_small_net()

    def run_inference(x):
        with torch.inference_mode():
            return net(x) * len(torch.arange(3).tolist())

    expected = run_inference(torch.ones(2, 4))
    with record_strictly(out):
        assert torch.equal(torch.compile(run_inference, backend="eager", fullgraph=True)(torch.ones(2, 4)), expected)
    assert len(find_operators(out, "compiled.graph")) == 1


@pytest.mark.parametrize("options", [{}, {"steps": "1,3"}])
def test_a_compiled_training_step_counts_steps(out, options):
    net = build_small_net()
    optimizer = torch.optim.Adam(net.parameters())

    @torch.compile(backend="aot_eager")
    def train_step(x):
        net(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    with record_strictly(out, **options):
        for _ in range(4):
            train_step(torch.ones(2, 4))
    steps = query_column(out, "select distinct step from ops where type = 'compiled.graph' order by 1")
    assert steps == ([1, 3] if options else [0, 1, 2, 3])
    assert torch.equal(torch.ones(1) + 1, torch.full((1,), 2.0))


def test_higher_order_operators(out):
    x = torch.ones(3)
    with record_strictly(out):
        result = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    assert torch.equal(result, x.sin())
    assert find_operators(out, "compiled.graph")[0].outputs[0].stats.max == x.sin().max().item()
