"""Tests of recording, replaying and compiling on a CUDA device."""

import subprocess
import sys
import time
import weakref

import pytest
import torch
import transformers
from support.compiler_faults import FAULTS, build_model, find_marked_line, inject_fault
from support.device_scan import assert_device_scan_matches_cpu
from support.external_kernels.triton_kernels import get_grid, sqrt_kernel
from support.run_helpers import find_operators, get_current_line, get_tensor_bits, list_coverage_gaps, record_strictly
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import opscope
from opscope.adapters.pytorch import kernel_settings
from opscope.dtypes import DTYPES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def build_gpt2(dropout=0.1):
    dropout_options = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), dropout)
    config = transformers.GPT2Config(n_layer=2, n_embd=128, n_head=2, vocab_size=999, **dropout_options)
    tokens = torch.randint(999, (4, 64))
    return transformers.GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens}


def build_resnet(dropout=0.0):
    config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[64, 128], embedding_size=32)
    batch = {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(2, (8,))}
    return transformers.ResNetForImageClassification(config), batch


def prepare_model_and_batch(build, device="cuda", **options):
    torch.manual_seed(0)
    net, batch = build(**options)
    return net.to(device).train(), {name: value.to(device) for name, value in batch.items()}


def train_model(net, batch, dtype=None, step_count=1):
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4)
    for _ in range(step_count):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, enabled=bool(dtype)):
            loss = net(**batch).loss
        loss.backward()
        optimizer.step()
    return loss


parametrize_model = pytest.mark.parametrize("build", [build_gpt2, build_resnet])
parametrize_dtype = pytest.mark.parametrize("dtype", [None, torch.bfloat16])


@pytest.fixture(autouse=True)
def deterministic_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@parametrize_model
@parametrize_dtype
def test_recording_is_bitwise_neutral_and_links_backward_operators(out, build, dtype):
    expected = get_tensor_bits(train_model(*prepare_model_and_batch(build), dtype, step_count=2).cpu())
    model_and_batch = prepare_model_and_batch(build)
    with record_strictly(out):
        loss = train_model(*model_and_batch, dtype, step_count=2)
    assert get_tensor_bits(loss.cpu()) == expected
    ops = opscope.open_run(out).ops.to_pylist()
    backward = [op for op in ops if op["phase"] == "backward" and op["kind"] == "mix"]
    assert {op["step"] for op in backward} == {0, 1}
    assert all(op["module"] and ops[op["forward"]]["module"] == op["module"] for op in backward)


@parametrize_model
@parametrize_dtype
def test_a_training_step_replays(out, build, dtype):
    model_and_batch = prepare_model_and_batch(build)
    with record_strictly(out, tensors=True):
        train_model(*model_and_batch, dtype)
        torch.rand(5, device="cuda")
    result = opscope.replay(out)
    assert all("not deterministic" in group.reason for group in result.groups), result.groups
    assert result.counts["identical"] >= 0.99 * result.total
    assert not [group for group in opscope.replay(out, device="cpu").groups if group.verdict == "diverged"]


@parametrize_model
def test_the_gpu_agrees_with_the_cpu_and_with_float64(tmp_path, build):
    for device in ("cpu", "cuda"):
        model_and_batch = prepare_model_and_batch(build, device, dropout=0.0)
        with record_strictly(tmp_path / device, tensors=True):
            train_model(*model_and_batch)
    assert opscope.compare(tmp_path / "cpu", tmp_path / "cuda").verdict == "rounding"
    assert opscope.check(tmp_path / "cuda").culprit is None
    assert not [
        group for group in opscope.replay(tmp_path / "cpu", device="cuda").groups if group.verdict == "diverged"
    ]


@pytest.mark.parametrize("options", [{"check": True}, {"tensors": True}], ids=str)
@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_check_allows_tf32_error_only_when_tf32_is_enabled(out, options, precision):
    x, weight = torch.randn(9, 64, 32, 32, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")
    with (
        kernel_settings.override_torch_settings({"cuda_matmul": precision, "cudnn_conv": precision}),
        record_strictly(out, **options),
    ):
        (torch.conv2d(x, weight, padding=1).view(-1, 576) @ weight.view(576, 64)).tanh()
    result, product_epsilon = opscope.check(out), 2.0 ** (-10 if precision == "tf32" else -23)
    assert result.culprit is None
    epsilons = {entry.op.type: entry.own.epsilon for entry in result.ranking}
    assert epsilons == {"aten.convolution": product_epsilon, "aten.mm": product_epsilon, "aten.tanh": 2.0**-23}


@pytest.mark.parametrize("backend", ["EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_attention_kernel_is_checked_and_matches_the_cpu_kernel(tmp_path, backend, dtype):
    heads, weight = torch.randn(3, 2, 4, 200, 64).to(dtype), torch.randn(2, 4, 200, 64).to(dtype)
    for device, kernel in (("cpu", "FLASH_ATTENTION"), ("cuda", backend)):
        inputs, target = [head.to(device).clone().requires_grad_() for head in heads], weight.to(device)
        with sdpa_kernel(getattr(SDPBackend, kernel)), record_strictly(tmp_path / device, tensors=True):
            (nn.functional.scaled_dot_product_attention(*inputs, is_causal=True) * target).sum().backward()
    check_result, compare_result = (
        opscope.check(tmp_path / "cuda"),
        opscope.compare(tmp_path / "cpu", tmp_path / "cuda"),
    )
    assert (check_result.culprit, check_result.unchecked) == (None, {})
    assert (compare_result.verdict, compare_result.notes) == ("rounding", [])


def test_a_nan_of_the_backward_pass_is_found_and_reproduced(tmp_path, out):
    weight = nn.Parameter(torch.ones(4, device="cuda"))
    optimizer = torch.optim.SGD([weight], 0.1)
    with record_strictly(out, tensors=True):
        loss, line = (weight - 1).square().sqrt().sum(), get_current_line()
        loss.backward()
        optimizer.step()
    origin = opscope.find_nan(out).origin
    assert (origin.line, origin.phase) == (line, "backward")
    reproducer = opscope.replay(out, origin, out=tmp_path / "case", shrink=True).reproducer
    assert (
        "The fault reproduces."
        in subprocess.run([sys.executable, reproducer.script], capture_output=True, text=True).stdout
    )


def test_a_guarded_step_is_run_again_with_the_same_dropout(out):
    def run_training(wrap):
        net, batch = prepare_model_and_batch(build_gpt2)
        optimizer = torch.optim.AdamW(net.parameters(), 1e-4)

        def train_step(factor):
            optimizer.zero_grad()
            (net(**batch).loss * factor).backward()
            optimizer.step()

        train_step = wrap(train_step)
        for factor in [1] * 7 + [1000]:
            train_step(factor)
        return net.transformer.ln_f.weight

    with record_strictly(out, light=True) as recording:
        actual = run_training(recording.guard)
    recorded_run = opscope.open_run(out)
    assert torch.equal(actual, run_training(lambda step: step))
    assert ((recorded_run.hits[0].role, recorded_run.hits[0].step), set(recorded_run.ops["step"].to_pylist())) == (
        ("loss", 7),
        {7},
    )


def test_a_cuda_graph_can_be_captured_while_recording(out):
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with record_strictly(out):
        with torch.cuda.graph(graph):
            y = x * 2
        x.add_(1)
        graph.replay()
        total = y.sum()
    assert total.item() == 16
    assert find_operators(out, "aten.sum")[0].inputs[0].stats.max == 4


def test_the_replay_of_a_cuda_graph_is_unobserved_work(out):
    source, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled, label = source * 2, source.log().argmax()
    with opscope.record(out):
        source.neg_(), doubled.sum()
        _, line = graph.replay(), get_current_line()
        doubled.sum(), label.item()
    assert find_operators(out, "aten.sum")[1].inputs[0].stats.max == -2
    (gap,) = list_coverage_gaps(out)
    assert f"CUDA graph at test_cuda.py:{line}" in gap


def test_a_compiled_function_that_uses_cuda_graphs_is_one_operator(out):
    compiled = torch.compile(lambda source: source.sin() * 2, mode="reduce-overhead")
    with record_strictly(out):
        totals = [compiled(torch.full((9000,), float(step), device="cuda")).sum().item() for step in range(4)]
    assert [op.outputs[0].stats.mean * 9000 for op in find_operators(out, "compiled.graph")] == pytest.approx(
        totals, rel=1e-4
    )
    assert not list_coverage_gaps(out)


def test_nccl_results_are_scanned_and_not_kept_alive(out):
    device = torch.device("cuda", 0)
    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1, device_id=device
    )
    try:
        with record_strictly(out) as recording:
            references = []
            for step in range(20):
                source, target = torch.full((9000,), float(step), device=device), torch.empty(9000, device=device)
                torch.distributed.all_gather_into_tensor(target, source)
                recording.step()
                references.append(weakref.ref(target.untyped_storage()))
            assert [reference() is not None for reference in references] == [False] * 19 + [True]
    finally:
        torch.distributed.destroy_process_group()
    assert [op.outputs[0].stats.max for op in find_operators(out, "c10d._allgather_base_")] == list(range(20))


def test_a_kernel_that_is_launched_with_raw_pointers(out):
    source = torch.ones(9000, device="cuda")
    compiled = sqrt_kernel[get_grid(source)](source, source, 9000, BLOCK=1024)
    with record_strictly(out):
        negative, target = source.neg(), torch.empty_like(source)
        compiled[9, 1, 1](negative.data_ptr(), target.data_ptr(), 9000, 1024)
        target.sum().item()
    origin = opscope.find_nan(out).origin
    assert (origin.type, origin.inputs[0].stats.max) == ("native.pointer_write", -1)


def test_a_non_blocking_copy_to_the_host_is_scanned_after_it_completes(out):
    with record_strictly(out):
        source = torch.full((1 << 20,), 3.0, device="cuda")
        source.to("cpu", non_blocking=True).zero_()  # The next copy reuses this pinned memory, and does not wait.
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        copy = source.to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        copy.sum()
    assert find_operators(out, "aten.sum")[0].inputs[0].stats.min == 3


def test_the_background_thread_does_not_interfere_with_a_long_graph_capture(out):
    x, graph = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
    with record_strictly(out, tensors=True):
        x.mul_(3)
        with torch.cuda.graph(graph):
            y = x * 2
            time.sleep(1.5)
        graph.replay()
    assert y.max().item() == 6
    assert find_operators(out, "aten.mul_")[0].outputs[0].stats.min == 3
    assert all("replay of a CUDA graph" in note for note in opscope.open_run(out).notes)


@pytest.mark.parametrize("method", ["triton", "operators"])
@pytest.mark.parametrize("name", DTYPES)
def test_scans_of_large_tensors_match_the_cpu(method, name):
    dtype, itemsize = getattr(torch, name), DTYPES[name].itemsize
    assert_device_scan_matches_cpu(
        torch.randint(2 if name == "bool" else 256, (3001 * 1777 * itemsize,), dtype=torch.uint8).view(dtype), method
    )
    values = (torch.randn(3001, 1777) * 9 + 40).to(dtype)
    assert_device_scan_matches_cpu(values, method)
    assert_device_scan_matches_cpu(values.T, method)
    assert_device_scan_matches_cpu(values[5:, 100:900], method, 5 * 1777 + 100, (1777, 1))


@pytest.mark.parametrize("method", ["triton", "operators"])
@pytest.mark.parametrize("tensors", [False, True])
def test_no_operator_synchronizes_with_the_gpu(out, monkeypatch, method, tensors):
    monkeypatch.setenv("OPSCOPE_DEVICE_SCAN", method)
    x, sleep_finished = torch.randn(600, 600, device="cuda"), torch.cuda.Event()
    with record_strictly(out, tensors=tensors) as recording:
        # The first iteration compiles the kernels and allocates the buffers for the second.
        for is_warm in (False, True):
            torch.cuda._sleep(5_000_000_000)
            sleep_finished.record()
            torch.cuda.set_sync_debug_mode("error" if is_warm else "default")
            try:
                x.sin().T.cos().sum()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert not (is_warm and sleep_finished.query())
            recording.step()
    assert not opscope.open_run(out).notes
    assert all(op.outputs[0].stats for op in find_operators(out, "aten.sum"))


def test_stored_elements_are_unaffected_by_later_writes_and_memory_reuse(out):
    with record_strictly(out, tensors=True), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000_000)
        for start in range(0, 40, 4):
            torch.full((5_000_000,), float(start), device="cuda").add_(1).add_(2)
    for op, expected in zip(find_operators(out, "aten.add_"), range(1, 40, 2), strict=True):
        assert op.outputs[0].stats.mean == expected
        assert (op.outputs[0].numpy() == expected).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_a_tensor_is_scanned_on_its_own_gpu(out):
    with record_strictly(out):
        torch.full((99_999,), 2.0, device="cuda:1").neg()
    assert find_operators(out, "aten.neg")[0].outputs[0].stats.max == -2
    assert not opscope.open_run(out).notes


@pytest.mark.parametrize("name", FAULTS)
def test_an_injected_compiler_fault_is_attributed_to_its_line(name):
    net, x = build_model("cuda")
    with inject_fault(name):
        result = opscope.compare(net, args=(x,), on=["eager", "inductor"])
    assert result.culprit and result.culprit.line == find_marked_line(name), result


@parametrize_model
@parametrize_dtype
def test_healthy_compiled_training_is_rounding(build, dtype):
    net, batch = prepare_model_and_batch(build)
    result = opscope.compare(
        torch.compiler.disable(train_model), args=(torch.compile(net), batch, dtype, 2), on=["eager", "inductor"]
    )
    assert result.verdict == "rounding", result
