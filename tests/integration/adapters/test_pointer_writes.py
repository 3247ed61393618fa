"""Tests that a write through `Tensor.data_ptr()` is recorded as an opaque operator, at no cost to other programs."""

import contextlib
import ctypes

import pytest
import torch
from support.run_helpers import (
    build_small_net,
    find_operators,
    get_current_line,
    list_coverage_gaps,
    query_column,
    record_strictly,
    train_steps,
)

import opscope
from opscope.scan.cpu_scanner import CpuScanner

POINTER_WRITE = "native.pointer_write"


def get_pointer(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def copy_through_pointers(source, target):
    ctypes.memmove(get_pointer(target), get_pointer(source), source.nbytes)
    return target


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like])
def test_nan_propagates_through_a_chain_of_writes(out, allocate):
    with record_strictly(out):
        tensor = torch.tensor([1.0, -1.0]).log()
        for _ in range(3):
            tensor = copy_through_pointers(tensor, allocate(tensor))
        tensor.tolist()
    result = opscope.find_nan(out)
    assert (result.origin.type, result.path[-1].op.type) == ("aten.log", POINTER_WRITE)
    assert result.path[-1].op.source.startswith("ctypes.memmove(")


@pytest.mark.parametrize("allocate", [torch.empty, torch.ones])
def test_the_write_that_makes_the_nan_is_the_origin(out, allocate):
    with record_strictly(out):
        first, second, third = torch.ones(2), allocate(2), allocate(2)
        copy_through_pointers(first, second)
        _, line = ctypes.memset(third.data_ptr(), 0xFF, third.nbytes), get_current_line()
        (second + third).sum().item()
    origin = opscope.find_nan(out).origin
    assert (origin.type, origin.kind, origin.file, origin.line) == (POINTER_WRITE, "opaque", __file__, line)


def test_a_pointer_that_is_used_for_several_writes(out):
    with record_strictly(out):
        source, target = torch.zeros(2), torch.zeros(2)
        addresses = target.data_ptr(), source.data_ptr()
        for fill_value in (1.0, 2.0, 3.0):
            source.fill_(fill_value)
            ctypes.memmove(*addresses, source.nbytes)
            target.sum()
    assert [op.inputs[0].stats.max for op in find_operators(out, "aten.sum")] == [1, 2, 3]
    for fill, write in zip(find_operators(out, "aten.fill_"), find_operators(out, POINTER_WRITE), strict=True):
        assert fill.output_ids[0] in write.input_ids


def test_writes_inside_a_custom_function_link_forward_and_backward(out):
    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(context, source):
            return copy_through_pointers(source, torch.empty(source.shape))

        @staticmethod
        def backward(context, gradient):
            return copy_through_pointers(gradient, torch.empty(gradient.shape))

    with record_strictly(out):
        Copy.apply(torch.ones(3, requires_grad=True).exp()).tanh().sum().backward()
    forward, backward = find_operators(out, POINTER_WRITE)
    assert (backward.phase, backward.name, backward.forward) == ("backward", "CopyBackward", forward.id)
    assert find_operators(out, "aten.tanh_backward")[0].forward == find_operators(out, "aten.tanh")[0].id


def test_more_rows_than_are_tracked_in_one_storage(out):
    with record_strictly(out):
        source = torch.arange(600.0).view(600, 1).sub(1).log()
        target = torch.empty_like(source)
        for index in range(600):
            copy_through_pointers(source[index], target[index])
        target.sum().item()
    result = opscope.find_nan(out)
    assert (result.origin.type, find_operators(out, "aten.sum")[0].inputs[0].stats.nan) == ("aten.log", 1)


def test_an_optimizer_that_writes_through_pointers(out):
    class CopyGradients(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                copy_through_pointers(parameter.grad, parameter)

    net = build_small_net()
    with record_strictly(out):
        train_steps(net, 3, CopyGradients(net.parameters(), {}), nan_step=1)
    result = opscope.find_nan(out)
    assert (result.origin.type, result.origin.step) == ("aten.log", 1)
    assert (result.path[-1].op.type, result.path[-1].op.phase) == (POINTER_WRITE, "optimizer")
    assert "in step 1" in result.harm


@pytest.mark.parametrize("use", ["item", "tolist", "weight"])
def test_a_write_through_a_pointer_taken_before_the_recording_is_a_gap(out, use):
    net = torch.nn.Linear(1, 1)
    tensor = net.bias if use == "weight" else torch.ones(1)
    address = tensor.data_ptr()
    with opscope.record(out):
        net(tensor)
        ctypes.memset(address, 0xFF, tensor.nbytes)
        if use != "weight":
            getattr(tensor, use)()
    assert opscope.find_nan(out).hidden
    assert "was changed by code that was not recorded" in list_coverage_gaps(out)[0]


def test_an_address_that_is_only_inspected_adds_no_operator(out):
    torch.use_deterministic_algorithms(True)  # `empty` is then filled with NaN.
    try:
        with record_strictly(out):
            history, unused = torch.empty(4, 2), torch.empty(4)
            assert history.data_ptr() != unused.data_ptr()
            for index in range(3):
                history[index] = index
            history[:3].sum().item()
    finally:
        torch.use_deterministic_algorithms(False)
    assert not query_column(out, "select id from ops where kind = 'opaque'")
    assert opscope.find_nan(out).origin is None


def test_taking_a_pointer_does_not_keep_the_storage_alive(out):
    with record_strictly(out):
        tensor = torch.ones(4)
        tensor.data_ptr()
        reference = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
        del tensor
        assert reference.expired()


@pytest.mark.parametrize("mode", [contextlib.nullcontext(), torch.device("cpu")])
def test_training_performs_no_unstored_scans(out, monkeypatch, mode):
    """The exceptions are one check of each `item()`, and one of each weight and gradient when the recording ends."""
    scan, scanned_addresses = CpuScanner.scan_memory, []
    monkeypatch.setattr(CpuScanner, "scan_memory", lambda *args: scanned_addresses.append(args[1]) or scan(*args))
    net, step_count = build_small_net(), 5
    with mode, record_strictly(out):
        train_steps(net, step_count)
    (stored_count,) = query_column(out, "select count(*) from scans")
    assert len(scanned_addresses) == stored_count + step_count + 2 * len(list(net.parameters()))
