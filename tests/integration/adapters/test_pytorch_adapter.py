"""Tests of the operators, tensors and steps that the PyTorch adapter records."""

import copy
import functools
import gc
import runpy
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.run_helpers import (
    build_small_net,
    find_operators,
    get_current_line,
    get_tensor_bits,
    list_coverage_gaps,
    query_column,
    query_rows,
    record_strictly,
    train_steps,
)
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opscope


def test_an_operator_has_its_location_arguments_and_tensors(out):
    x, y = torch.arange(6.0).reshape(2, 3), torch.ones(3)
    with record_strictly(out, tensors=True):
        z, line = torch.add(x, y, alpha=2.5), get_current_line()
    (op,) = find_operators(out, "aten.add")
    assert (op.file, op.line, op.phase, op.step, op.rank, op.module) == (__file__, line, "forward", 0, 0, None)
    assert op.source.startswith("z, line = torch.add")
    assert op.arguments == {"self": {"tensor": 0}, "other": {"tensor": 1}, "alpha": 2.5}
    assert op.settings["threads"] == torch.get_num_threads()
    for tensor, expected in zip([*op.inputs, *op.outputs], (x, y, z), strict=True):
        np.testing.assert_array_equal(tensor.numpy(), expected.numpy())
    assert (op.outputs[0].stats.min, op.outputs[0].stats.mean) == (2.5, 5.0)


def test_arguments_that_compare_equal_are_distinguished(out):
    x = torch.ones(2)
    with record_strictly(out):
        for factor in (1, 1.0, True, 0.0, -0.0, float("-inf"), 2j):
            x * factor
    actual = [repr(op.arguments["other"]) for op in find_operators(out, "aten.mul")]
    assert actual == ["1", "1.0", "True", "0.0", "-0.0", "{'float': '-inf'}", "{'complex': [0.0, 2.0]}"]


def test_training_has_phases_modules_names_and_links(out):
    with record_strictly(out, tensors=True):
        net = build_small_net()
        train_steps(net, 3)
    assert query_column(out, "select distinct step from ops order by 1") == [0, 1, 2]
    assert query_column(out, "select distinct phase from ops where type = 'aten.uniform_'") == ["setup"]
    assert query_column(out, "select distinct phase from ops where type = 'aten.add_'") == ["optimizer"]
    assert query_column(out, "select module from ops where type = 'aten.addmm' and step = 1") == ["0", "2.0", "3"]
    backward = find_operators(out, "aten.tanh_backward")[1]
    forward = opscope.open_run(out).op(backward.forward)
    assert (forward.type, backward.name, backward.phase) == ("aten.tanh", "TanhBackward0", "backward")
    assert (backward.module, backward.file, backward.line) == ("2.1", forward.file, forward.line)
    run = opscope.open_run(out)
    for role, expected in (("parameter", net[2][0].weight), ("gradient", net[2][0].weight.grad)):
        value_id = query_column(out, f"select max(id) from tensors where role = '{role}' and name = '2.0.weight'")[0]
        np.testing.assert_array_equal(run.tensor(value_id).numpy(), expected.detach().numpy())
    assert query_column(out, "select count(*) from tensors where name = '3.bias:momentum_buffer'") == [3]


def test_a_weight_and_its_transpose_are_stored_once(out):
    net = nn.Linear(512, 512)
    with record_strictly(out, tensors=True), torch.no_grad():
        for _ in range(5):
            net(torch.randn(1, 512))
    assert sum(file.stat().st_size for file in out.rglob("*.bin")) < 1.1 * net.weight.nbytes
    transposed = find_operators(out, "aten.addmm")[-1].inputs[2]
    np.testing.assert_array_equal(transposed.numpy(), net.weight.detach().numpy().T)
    assert transposed.stats.max == net.weight.max().item()
    assert query_column(out, "select distinct step from ops where module is not null order by 1") == [0, 1, 2, 3, 4]


def test_equal_constants_are_stored_once(out):
    with record_strictly(out, tensors=True):
        for _ in range(10):
            torch.arange(10_000)
    assert sum(file.stat().st_size for file in out.rglob("*.bin")) == 80_000


def test_writing_in_place_makes_a_new_value_and_keeps_the_old(out):
    with record_strictly(out, tensors=True):
        x = torch.zeros(3, 4)
        row, other = x[1], x[2]
        row.add_(5)
        x.data.mul_(2)
        other.sum(), row.sum()
    assert [op.inputs[0].stats.max for op in find_operators(out, "aten.sum")] == [0, 10]
    assert not find_operators(out, "aten.zeros")[0].outputs[0].numpy().any()
    before = find_operators(out, "aten.mul_")[0].inputs[0]
    assert before.numpy().sum() == 20
    assert find_operators(out, "aten.add_")[0].output_ids[0] in before.sources


def test_views_store_no_bytes_and_slices_have_separate_statistics(out):
    with record_strictly(out, tensors=True):
        x = torch.arange(24_000.0).view(20, 30, 40)
        x.permute(2, 0, 1).max(), x[3:5, ::2].max(), x[7].unbind()
    assert sum(file.stat().st_size for file in out.rglob("*.bin")) < 97_000
    permuted, sliced = (op.inputs[0] for op in find_operators(out, "aten.max"))
    base = find_operators(out, "aten.view")[0].outputs[0]
    assert base.stats == find_operators(out, "aten.arange")[0].outputs[0].stats
    assert permuted.stats.hash != base.stats.hash
    assert sliced.stats.min == 3600
    np.testing.assert_array_equal(sliced.numpy(), x[3:5, ::2].numpy())
    np.testing.assert_array_equal(find_operators(out, "aten.unbind")[0].outputs[4].numpy(), x[7, 4].numpy())


def test_writes_outside_the_dispatcher_are_detected(out):
    import ctypes

    shared, pointer_written = np.zeros(4, "f4"), torch.zeros(4)
    with record_strictly(out, tensors=True):
        x, numpy_exported = torch.from_numpy(shared), torch.zeros(4)
        for tensor in (x, numpy_exported, pointer_written):
            tensor.sum()
        shared[0] = 1
        numpy_exported.numpy()[0] = 2
        ctypes.c_float.from_address(pointer_written.data_ptr()).value = 3
        for tensor in (x, numpy_exported, pointer_written):
            tensor[:2].sum(), tensor.sum()
    inputs = [op.inputs[0] for op in find_operators(out, "aten.sum")]
    assert [tensor.stats.max for tensor in inputs] == [0, 0, 0, 1, 1, 2, 2, 3, 3]
    assert [tensor.numpy()[0] for tensor in inputs] == [0, 0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_running_statistics_are_outputs_of_batch_norm(out, mode):
    net = nn.BatchNorm1d(3)
    with record_strictly(out, tensors=True), mode():
        net(torch.randn(8, 3) + 5)
    tensor = opscope.open_run(out).tensor(
        query_column(out, "select max(id) from tensors where name = 'running_mean'")[0]
    )
    assert "batch_norm" in opscope.open_run(out).op(tensor.op).type
    np.testing.assert_array_equal(tensor.numpy(), net.running_mean.numpy())


def test_random_state_is_stored(out):
    with record_strictly(out, tensors=True):
        drawn = torch.rand(5)
    run = opscope.open_run(out)
    torch.set_rng_state(torch.tensor(run.tensor(find_operators(out, "aten.rand")[0].random_state).numpy()))
    assert torch.equal(torch.rand(5), drawn)


def test_tensors_stay_resizable_and_are_not_kept_alive(out):
    with record_strictly(out, tensors=True):
        x = torch.randn(100) + 1
        x.untyped_storage().resize_(0)
        x.new_zeros(1)
        x.untyped_storage().resize_(400)
        x.fill_(2)
        y = build_small_net()(torch.randn(2, 4))
        reference = weakref.ref(y)
        del y
        assert reference() is None
    assert find_operators(out, "aten.fill_")[0].outputs[0].stats.mean == 2


def test_the_transformer_fast_path_stays_on(out):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x = torch.randn(2, 5, 16)
    with torch.no_grad():
        expected = layer(x)
        with record_strictly(out):
            assert get_tensor_bits(layer(x)) == get_tensor_bits(expected)
    assert find_operators(out, "aten._transformer_encoder_layer_fwd")


def test_custom_operators_and_functions(out):
    @torch.library.custom_op("opscope_test::double_in_place", mutates_args=["x"])
    def double_in_place(x: torch.Tensor) -> None:
        x.mul_(2)

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(context, gradient):
            context.line = get_current_line() + 1
            return gradient * 3 * context.saved_tensors[0] ** 2

    with record_strictly(out):
        double_in_place(torch.ones(3))
        y = Cube.apply(torch.ones(3, requires_grad=True))
        y.sum().backward()
    assert find_operators(out, "opscope_test.double_in_place")[0].outputs[0].stats.max == 2
    op = find_operators(out, "aten.pow")[1]
    assert (op.phase, op.name, op.line, op.forward) == (
        "backward",
        "CubeBackward",
        y.grad_fn.line,
        find_operators(out, "aten.pow")[0].id,
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(out, reentrant):
    def compute_gradients():
        net = nn.Sequential(build_small_net(), nn.Dropout(0.5))
        with torch.autocast("cpu"):
            y = checkpoint(net, torch.randn(6, 4, requires_grad=True), use_reentrant=reentrant)
        y.float().sum().backward()
        return [get_tensor_bits(parameter.grad) for parameter in net.parameters()]

    expected = compute_gradients()
    with record_strictly(out):
        assert compute_gradients() == expected
    assert [(op.phase, op.module, op.file) for op in find_operators(out, "aten.tanh")] == [
        ("forward", "0.2.1", __file__),
        ("backward", "0.2.1", __file__),
    ]
    assert find_operators(out, "aten.tanh")[0].outputs[0].dtype == "bfloat16"


def test_existing_and_new_threads_are_recorded(out):
    net, x = build_small_net(), torch.randn(2, 4)
    with ThreadPoolExecutor(1, "old") as existing_pool:
        existing_pool.submit(int).result()
        with record_strictly(out):
            threads = [threading.Thread(target=lambda: [x.cos() for _ in range(200)], name=f"new{i}") for i in range(3)]
            [thread.start() for thread in threads]
            existing_pool.submit(net, x).result()
            [thread.join() for thread in threads]
        assert torch.equal(existing_pool.submit(net, x).result(), net(x))
    assert query_rows(out, "select count(*) n, count(distinct thread) t from ops where type = 'aten.cos'") == [
        {"n": 600, "t": 3}
    ]
    assert find_operators(out, "aten.tanh")[0].thread == "old_0"
    assert query_column(out, "select count(*) - count(distinct id) from ops") == [0]


@pytest.mark.parametrize("start", ["fork", "forkserver", "spawn"])
def test_data_loader_workers(out, start):
    data = torch.utils.data.StackDataset(torch.arange(32.0).view(8, 4))
    options = {"batch_size": None, "collate_fn": functools.partial(tree_map, torch.log), "num_workers": 1}
    with record_strictly(out):
        for (batch,) in torch.utils.data.DataLoader(data, multiprocessing_context=start, **options):
            batch.sum().item()
    run = opscope.open_run(out)
    assert [op.inputs[0].stats.max for op in find_operators(out, "aten.sum")] == pytest.approx(
        np.log(np.arange(3, 32, 4))
    )
    assert (run.state, len(run.streams)) == ("complete", 2)  # Only the batch with log(0) is kept.
    assert opscope.find_nan(run).origin.type == "aten.log"


class TrivialTensorSubclass(torch.Tensor):
    pass


def make_unusual_tensors():
    from torch.testing._internal.logging_tensor import LoggingTensor
    from torch.testing._internal.two_tensor import TwoTensor

    dense = torch.tensor([[0.0, 2.0], [3.0, 0.0]])
    return {
        "coo": (dense.to_sparse(), 6),
        "csr": (dense.to_sparse_csr(), 6),
        "nested": (torch.nested.nested_tensor([dense, dense[:1]]), 6),
        "jagged": (torch.nested.nested_tensor([dense, dense[:1]], layout=torch.jagged), 6),
        "meta": (dense.to("meta"), None),
        "mkldnn": (dense.to_mkldnn(), 6),
        "subclass": (dense.as_subclass(TrivialTensorSubclass), 6),
        "wrapper": (TwoTensor(dense, dense.clone()), 6),
        "opaque": (LoggingTensor(dense), None),
        "conjugate": ((dense * 1j).conj(), 0),
        "channels_last": (dense.expand(2, 3, 2, 2).contiguous(memory_format=torch.channels_last), 6),
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    ["coo", "csr", "nested", "jagged", "meta", "mkldnn", "subclass", "wrapper", "opaque", "conjugate", "channels_last"],
)
def test_unusual_tensors(out, name):
    tensor, largest = make_unusual_tensors()[name]
    with record_strictly(out, tensors=True):
        result = tensor.detach() * 2
        repr(result)
    assert type(result) is type(tensor)
    output = find_operators(out, "aten.mul")[0].outputs[0]
    assert (output.stats and output.stats.max) == largest
    assert largest is None or output.numpy().real.max() == largest


@pytest.mark.filterwarnings("ignore")
def test_transforms_lazy_modules_scripts_and_export(out):
    def run_transforms():
        net, x = build_small_net(), torch.randn(3, 4)
        results = [torch.func.vmap(torch.func.grad(lambda row: net(row).sum()))(x), torch.func.jacfwd(net)(x[0])]
        results += [nn.LazyLinear(2)(x), torch.jit._script.script(net)(x), torch.jit._trace.trace(net, x)(x)]
        # Its constants are traced as wrapped numbers (zero-dimensional tensors made from Python scalars).
        results += [torch.jit._trace.trace(lambda rows: rows * 2 + 0.5, x)(x)]
        results += [torch.export.export(net, (x,)).module()(x), torch.fx.symbolic_trace(net)(x)]
        results += [torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).relu().dequantize()]
        return [get_tensor_bits(result) for result in results]

    expected = run_transforms()
    with record_strictly(out):
        assert run_transforms() == expected


def test_other_dispatch_modes_can_be_entered_and_exited(out):
    net = build_small_net()
    with record_strictly(out, steps="1,3"):
        with FlopCounterMode(display=False) as counter:
            train_steps(net, 2)
        train_steps(net, 2)
    assert counter.get_total_flops() > 0
    assert query_column(out, "select distinct step from ops order by 1") == [1, 3]
    assert torch._C._len_torch_dispatch_stack() == 0


def test_steps_can_switch_inside_inference_mode(out):
    net = build_small_net()
    with record_strictly(out, every=2):
        for _ in range(5):
            with torch.inference_mode():
                y = net(torch.ones(2, 4))
            y.cos()
    assert query_column(out, "select step from ops where type = 'aten.tanh'") == [0, 2, 4]
    # Where step 0 ends depends on whether some other optimizer is alive in this process.
    assert query_column(out, "select step from ops where type = 'aten.cos' and step > 0") == [2, 4]


def test_paths_start_at_the_outermost_model_even_if_it_is_never_called(out):
    net = build_small_net()
    with record_strictly(out):
        net[2](torch.ones(1, 8))
    assert (find_operators(out, "aten.tanh")[0].module, find_operators(out, "aten.addmm")[0].inputs[0].name) == (
        "2.1",
        "2.0.bias",
    )


def test_steps_with_a_scaler_a_closure_and_an_idle_optimizer(tmp_path):
    net = build_small_net()
    optimizer, scaler = torch.optim.SGD(net.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    with record_strictly(tmp_path / "scaled"):
        for factor in (1e9, 1e-9, 1e9):
            optimizer.zero_grad()
            scaler.scale(net(torch.ones(2, 4)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert query_column(tmp_path / "scaled", "select ended_by from steps") == ["skipped", "scaled", "skipped"]
    assert query_column(tmp_path / "scaled", "select max(step) from ops") == [2]

    with record_strictly(tmp_path / "evaluation"), torch.no_grad():
        for _ in range(3):
            net(torch.ones(2, 4))
    assert [op.step for op in find_operators(tmp_path / "evaluation", "aten.tanh")] == [0, 1, 2]

    net = build_small_net()

    def closure():
        loss = net(torch.ones(2, 4)).cosh().sum()
        loss.backward()
        return loss

    with record_strictly(tmp_path / "closure"):
        torch.optim.LBFGS(net.parameters(), max_iter=3).step(closure)
    assert {(op.phase, op.step) for op in find_operators(tmp_path / "closure", "aten.cosh")} == {("forward", 0)}


@pytest.mark.parametrize(
    ("options", "steps"), [({}, [0, 0, 1, 1, 2, 2]), ({"steps": 1}, [1, 1]), ({"last": 1}, [2, 2])]
)
def test_manual_steps_override_detected_steps(out, options, steps):
    net = build_small_net()
    with record_strictly(out, **options) as recording:
        for _ in range(3):
            net(torch.ones(2, 4)), net(torch.ones(2, 4))
            recording.step()
    assert [op.step for op in find_operators(out, "aten.tanh")] == steps


def test_an_operator_that_raises_is_recorded_and_all_hooks_are_removed(out):
    def get_global_state():
        owners = (
            torch.Tensor,
            nn.Module,
            torch.optim.Optimizer,
            torch.amp.GradScaler,
            torch.inference_mode,
            threading.Thread,
        )
        hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
        return (
            [dict(vars(owner)) for owner in owners],
            list(sys.meta_path),
            len(hooks),
            torch._C._len_torch_dispatch_stack(),
        )

    net = build_small_net()
    train_steps(net, 1)
    state_before = get_global_state()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), opscope.record(out):
        net(torch.ones(2, 5))
    assert get_global_state() == state_before
    assert find_operators(out, "aten.addmm")[0].output_ids == []
    assert opscope.open_run(out).state == "complete"
    reference = weakref.ref(net)
    del net
    gc.collect()
    assert reference() is None


def test_a_deep_copy_is_a_clone(out):
    x = torch.arange(4.0)
    with record_strictly(out, tensors=True):
        doubled = x * 2
        base, view = copy.deepcopy([doubled, doubled[1:]])
        base.sum()
    assert view.data_ptr() == base[1:].data_ptr() != doubled[1:].data_ptr()
    first, _ = find_operators(out, "aten.clone")
    assert first.input_ids == find_operators(out, "aten.mul")[0].output_ids
    assert not query_column(out, "select id from tensors where dtype = 'uint8'")
    assert opscope.replay(out, first).verdict == "identical"


def test_indexing_a_storage_records_no_read_and_no_write(out):
    with record_strictly(out):
        x = torch.arange(4.0) * 2
        assert x.untyped_storage()[7] == 64
        x.sum()
        assert torch.ones(2, dtype=torch.uint8)[0].item() == 1
    assert find_operators(out, "aten.sum")[0].input_ids == find_operators(out, "aten.mul")[0].output_ids
    assert len(find_operators(out, "aten.select")) == len(find_operators(out, "aten._local_scalar_dense")) == 1


def test_the_library_line_of_a_module_and_a_package_on_the_path(out, tmp_path, monkeypatch):
    (tmp_path / "target/zoo-1.dist-info").mkdir(parents=True)
    (tmp_path / "target/zoo-1.dist-info/RECORD").write_text("zoo.py,,\n")
    (library := tmp_path / "target/zoo.py").write_text("def apply(layer, x):\n    return layer(x)\n")
    monkeypatch.syspath_prepend(library.parent)
    apply = runpy.run_path(str(library))["apply"]
    with record_strictly(out):
        _, line = apply(nn.Linear(2, 2), torch.ones(1, 2)), get_current_line()
    (op,) = find_operators(out, "aten.addmm")
    assert (op.file, op.line, op.library_file, op.library_line) == (__file__, line, str(library), 2)


def test_a_subclass_whose_elements_cannot_be_read_is_unobserved_work(out):
    tensor, _ = make_unusual_tensors()["opaque"]
    with opscope.record(out):
        torch.ones(2).sum(), tensor.neg().log()
    assert "LoggingTensor" in list_coverage_gaps(out)[0]


def test_collectives_keep_no_tensor_alive(out):
    """A functional collective has no `Work`, like a synchronous one under NCCL."""
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with record_strictly(out):
            result = torch.ops._c10d_functional.all_reduce(torch.ones(4), "sum", "0")
            reference = weakref.ref(result)
            alias = result[:2]
            torch.ops._c10d_functional.wait_tensor(result)
            del result, alias
            unused = torch.ops._c10d_functional.all_reduce(torch.ones(4), "sum", "0").detach()
            storage_reference = weakref.ref(unused.untyped_storage())
            with torch._C._DisableTorchDispatch():
                torch.ops._c10d_functional.wait_tensor(unused)
            del unused
            torch.distributed.barrier()
            assert (reference(), storage_reference()) == (None, None)
    finally:
        torch.distributed.destroy_process_group()
    assert find_operators(out, "_c10d_functional.all_reduce")[0].outputs[0].stats.max == 1
