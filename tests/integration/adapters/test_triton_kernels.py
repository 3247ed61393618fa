"""A Triton launch is recorded as one opaque operator. These tests use a GPU if there is one."""

import contextlib

import pytest
import torch
import triton
from support.external_kernels.triton_kernels import DEVICE, SqrtLayer, get_grid, scale_kernel, sqrt_kernel
from support.run_helpers import find_operators, get_current_line, get_tensor_bits, record_strictly
from torch import nn

import opscope

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes in NumPy.
ELEMENT_COUNT = 5000  # Above the size up to which a device transfers a tensor to the host without scanning it.


def make_source():
    return torch.arange(1.0, ELEMENT_COUNT + 1, device=DEVICE)


@contextlib.contextmanager
def fill_empty_with_nan():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, lambda source: source])
def test_a_launch_has_its_line_arguments_and_tensors(out, allocate):
    with record_strictly(out, tensors=True):
        source = make_source()
        target = allocate(source)
        _, line = scale_kernel[get_grid(source)](source, target, 2.0, ELEMENT_COUNT, BLOCK=1024), get_current_line()
        target.sum()
    (op,) = find_operators(out, "triton.scale_kernel")
    assert (op.kind, op.file, op.line, op.phase) == ("opaque", __file__, line, "forward")
    expected = {"source": {"tensor": 0}, "target": {"tensor": 1}, "factor": 2.0, "count": ELEMENT_COUNT, "BLOCK": 1024}
    assert op.arguments == expected
    assert [tensor.numpy().max() for tensor in (op.inputs[0], *op.outputs)] == [ELEMENT_COUNT, 2 * ELEMENT_COUNT]
    assert find_operators(out, "aten.sum")[0].input_ids == op.output_ids
    assert not find_operators(out, "aten.set_")  # Operators that the Triton interpreter runs are not recorded.


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, lambda source: source])
@pytest.mark.parametrize("origin", ["aten.log", "triton.sqrt_kernel"])
def test_nan_propagates_through_a_kernel_or_originates_in_it(out, allocate, origin):
    with record_strictly(out):
        source = make_source() - 3
        source = source.log().abs() if origin == "aten.log" else source
        target = allocate(source)
        sqrt_kernel[get_grid(source)](source, target, ELEMENT_COUNT, BLOCK=1024)
        target.tolist()
    assert opscope.find_nan(out).origin.type == origin


def test_a_kernel_that_fills_slices_of_a_buffer_is_the_origin(out):
    with record_strictly(out), fill_empty_with_nan():
        rows = torch.tensor([[1.0], [4.0], [-1.0], [9.0]], device=DEVICE).repeat(1, 8)
        target = torch.empty_like(rows)
        for index in range(4):
            sqrt_kernel[(1,)](rows[index], target[index], 8, BLOCK=1024)
        target.sum().item()
    launches = find_operators(out, "triton.sqrt_kernel")
    assert [op.unread for op in launches[:2]] == [[1], [1]]
    origin = opscope.find_nan(out).origin
    # The kernel's NaN differs from the NaN fill of the allocation: by its sign bit on a CPU, and its payload on a GPU.
    assert origin.id == launches[2].id


@pytest.mark.parametrize("is_unfilled_part_read", [False, True])
def test_a_partly_filled_buffer_is_harmful_only_if_the_rest_is_read(out, is_unfilled_part_read):
    with record_strictly(out), fill_empty_with_nan():
        source = make_source()
        workspace, target = torch.empty_like(source), torch.empty_like(source)
        for buffer in (workspace, target):
            sqrt_kernel[(1,)](source, buffer, 100, BLOCK=1024)
        target[: 101 if is_unfilled_part_read else 100].sum().item()
    origin = opscope.find_nan(out).origin
    assert (origin and origin.type) == ("aten.empty_like" if is_unfilled_part_read else None)


def train_with_kernels(zero_step=None):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 8), nn.Softplus(), SqrtLayer(), nn.Linear(8, 1)).to(DEVICE)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        batch = torch.randn(4, 8, device=DEVICE) * (1e4 if step == zero_step else 1)
        net(batch).square().mean().backward()
        optimizer.step()
    return get_tensor_bits(net[0].weight.cpu())


def test_a_backward_kernel_has_the_module_of_its_forward_kernel(out):
    expected = train_with_kernels(zero_step=1)
    with record_strictly(out):
        assert train_with_kernels(zero_step=1) == expected
    origin = opscope.find_nan(out).origin
    assert (origin.type, origin.phase, origin.step, origin.module) == (
        "triton.sqrt_backward_kernel",
        "backward",
        1,
        "2",
    )
    assert origin.forward == find_operators(out, "triton.sqrt_kernel")[1].id
    assert origin.source.startswith("sqrt_backward_kernel[")


@pytest.mark.parametrize("tensors", [False, True])
def test_compare_reports_the_kernel_whose_argument_differs(tmp_path, tensors):
    for name, factor in (("reference", 2.0), ("equal", 2.0), ("faulty", 2.5)):
        with record_strictly(tmp_path / name, tensors=tensors):
            source = make_source().sin()
            target = torch.empty_like(source)
            scale_kernel[get_grid(source)](source, target, factor, ELEMENT_COUNT, BLOCK=1024)
            target.square().sum().item()
    assert opscope.compare(tmp_path / "reference", tmp_path / "equal").verdict == "identical"
    assert opscope.compare(tmp_path / "reference", tmp_path / "faulty").culprit.type == "triton.scale_kernel"


def test_filters_select_a_kernel_and_keep_its_id(tmp_path):
    for name, options in {"all": {}, "type": {"type": "sqrt_backward_kernel"}, "last": {"last": 1}}.items():
        with record_strictly(tmp_path / name, **options):
            train_with_kernels()
    expected = [(op.id, op.outputs[0].stats) for op in find_operators(tmp_path / "all", "triton.sqrt_backward_kernel")]
    for name, first in (("type", 0), ("last", 2)):
        launches = find_operators(tmp_path / name, "triton.sqrt_backward_kernel")
        assert [(op.id, op.outputs[0].stats) for op in launches] == expected[first:]
        assert all(tensor.stats for op in launches for tensor in op.inputs)
    assert len(opscope.open_run(tmp_path / "type").ops) == 3


def test_the_trials_of_an_autotuner_are_one_operator(out):
    def run_once(kernel_call, quantiles):
        kernel_call()
        return [1.0] * len(quantiles)

    configs = [triton.Config({"BLOCK": block}) for block in (512, 1024)]
    tuned = triton.autotune(configs, ["count"], restore_value=["source"], do_bench=run_once)(scale_kernel)
    with record_strictly(out):
        source = make_source()
        tuned[lambda meta: (triton.cdiv(ELEMENT_COUNT, meta["BLOCK"]),)](source, source, 2.0, ELEMENT_COUNT)
    assert opscope.open_run(out).ops["type"].to_pylist() == ["aten.arange", "triton.scale_kernel"]
    assert find_operators(out, "triton.scale_kernel")[0].outputs[0].stats.max == 2 * ELEMENT_COUNT
