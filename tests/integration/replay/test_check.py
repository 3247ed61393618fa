"""Tests of `opscope check`, which reruns each operator at high precision to measure its local error."""

import contextlib
from functools import partial

import pyarrow.parquet
import pytest
import torch
from support.onnx_models import make_onnx_graph, make_onnx_node, make_random_array, make_value_info, save_onnx_model
from support.run_helpers import (
    build_small_net,
    find_operators,
    get_tensor_bits,
    inject_kernel_fault,
    parse_strict_json,
    record_strictly,
    run_cli,
    train_steps,
)
from torch import nn

import opscope
from opscope.adapters.pytorch import kernel_settings
from opscope.adapters.pytorch.replay.high_precision_rerun import rerun_operator
from opscope.numerics.local_error import measure_local_errors

parametrize_check_mode = pytest.mark.parametrize(
    "check_options", [{"tensors": True}, {"check": True}], ids=["stored", "live"]
)


@parametrize_check_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_healthy_training_is_within_rounding(out, check_options, dtype):
    torch.manual_seed(0)
    layers = (nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(2), nn.LayerNorm(25))
    net = nn.Sequential(*layers, nn.TransformerEncoderLayer(25, 5, 32, batch_first=True)).to(dtype)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9, foreach=True)
    with record_strictly(out, **check_options):
        for _ in range(2):
            net(torch.randn(4, 3, 12, 12, dtype=dtype)).softmax(-1).square().mean().backward()
            optimizer.step()
    result = opscope.check(out)
    assert result.culprit is None
    assert result.checked > 100
    assert set(result.unchecked) == {"aten.randn", "aten.bernoulli_"}


@parametrize_check_mode
def test_reduced_precision_tolerance_applies_only_to_matrix_products(out, check_options):
    x = torch.rand(64, 64)
    with kernel_settings.override_torch_settings({"mkldnn_matmul": "bf16"}), record_strictly(out, **check_options):
        (x @ x).lgamma()
    result = opscope.check(out)
    assert result.culprit is None
    assert {entry.op.type: entry.own.epsilon for entry in result.ranking} == {
        "aten.mm": 2.0**-7,
        "aten.lgamma": 2.0**-23,
    }


@parametrize_check_mode
@pytest.mark.parametrize("corrupt_result", [lambda y: y.mul_(1.001), lambda y: y[0, 0].add_(0.01)], ids=["all", "one"])
def test_a_faulty_kernel_is_reported_and_its_consumers_are_not(out, check_options, corrupt_result):
    net = build_small_net()
    with inject_kernel_fault("tanh", corrupt_result), record_strictly(out, **check_options):
        net(torch.randn(600, 4))
    result = opscope.check(out)
    assert (result.culprit.type, result.culprit.module, result.faulty) == ("aten.tanh", "2.1", 1)


@parametrize_check_mode
def test_cancellation_and_masks_are_not_faults(out, check_options):
    torch.manual_seed(0)
    x, scores = torch.randn(4, 50_000), -torch.rand(8, 8).half() * 100
    with record_strictly(out, **check_options):
        (x - x.mean(1, keepdim=True)).sum(1)
        (scores + torch.full((8, 8), torch.finfo(torch.float16).min).half().triu(1)).softmax(-1)
        torch.linalg.svd(x[:, :9])
        x.bfloat16().gt(0.1)
        torch.linalg.inv(torch.vander(torch.linspace(0, 1, 8)))
    assert opscope.check(out).culprit is None


@parametrize_check_mode
def test_an_overflow_is_a_fault_and_the_risk_of_one_is_reported(out, check_options):
    large, small = torch.tensor([300.0, 1.0]), torch.tensor([1e-5, 1.0])
    with record_strictly(out, **check_options):
        large.half().square()
        large * large
        small * small
    result = opscope.check(out)
    assert result.culprit.type == "aten.pow"
    risks = {risk.dtype: risk for risk in result.risks}
    float16_risk = risks["float16"]
    assert (float16_risk.overflowing, float16_risk.largest, float16_risk.underflowing, float16_risk.lost_share) == (
        2,
        90000,
        1,
        0.5,
    )
    assert (float16_risk.largest_op.type, float16_risk.lost_share_op.type) == ("aten.pow", "aten.mul")
    assert risks["bfloat16"].overflowing == risks["bfloat16"].underflowing == 0


def test_live_checking_is_bitwise_neutral_and_stores_no_tensor(out):
    def run_training(context):
        net = nn.Sequential(build_small_net(), nn.BatchNorm1d(2), nn.Dropout(), nn.RReLU())
        with context, torch.autocast("cpu", cache_enabled=False):
            train_steps(net, 3)
        return [get_tensor_bits(tensor) for tensor in (*net.state_dict().values(), torch.get_rng_state())]

    assert run_training(record_strictly(out, check=True)) == run_training(contextlib.nullcontext())
    assert not list(out.rglob("*.bin"))
    run_training(record_strictly(out.with_name("plain")))
    assert opscope.compare(out.with_name("plain"), out).verdict == "identical"


@pytest.mark.parametrize(
    "name", ["aten.save", "aten.from_file", "aten._print", "os.system", "aten.add.__class__", "prims.add"]
)
def test_rerun_rejects_everything_but_tensor_kernels(tmp_path, name):
    arguments = {"item": {"tensor": 0}, "filename": str(tmp_path / "written")}
    assert rerun_operator(name, "default", arguments, [torch.ones(2).numpy()], "float64") is None
    assert not list(tmp_path.iterdir())


def test_check_command_exit_status_and_output(out, tmp_path):
    net = build_small_net()
    with record_strictly(out):
        net(torch.randn(6, 4))
    rejected = run_cli("check", out)
    assert rejected.returncode == 2
    assert "--check" in rejected.stderr
    with inject_kernel_fault("tanh", lambda y: y.mul_(1.05)), record_strictly(out, check=True, overwrite=True):
        net(torch.randn(6, 4))
    completed = run_cli("check", out, "--parquet", tmp_path / "table")
    assert completed.returncode == 1
    assert completed.stdout.startswith("aten.tanh is wrong beyond rounding")
    first_row = pyarrow.parquet.read_table(tmp_path / "table").to_pylist()[0]
    assert (first_row["type"], first_row["faulty"], first_row["error"]) == (
        "aten.tanh",
        True,
        pytest.approx(0.05, 1e-4),
    )
    assert parse_strict_json(run_cli("check", out, "--json").stdout)["culprit"]["module"] == "2.1"


@parametrize_check_mode
@pytest.mark.parametrize(
    ("layer_type", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"bias": False}),
        (nn.GRU, {}),
    ],
)
def test_recurrent_layers_and_loss_scaling_are_rerun(out, check_options, layer_type, options):
    layer, x = layer_type(6, 8, **options), torch.randn(5, 7, 6)
    optimizer, scaler = torch.optim.AdamW(layer.parameters(), fused=True), torch.amp.GradScaler("cpu")
    with record_strictly(out, **check_options):
        sequence, state = layer(x)
        scaler.scale(sequence.square().mean() + state[-1].mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        with torch.inference_mode():
            layer(x)
        nn.utils.rnn.pack_padded_sequence(x, [5, 5, 4, 3, 2, 2, 1])
    result = opscope.check(out)
    assert (result.verdict, result.unchecked) == ("clean", {})


@parametrize_check_mode
def test_nodes_that_a_runtime_inserted_are_rerun(out, tmp_path, check_options):
    nodes = [make_onnx_node("MatMul", "x,weight", "product"), make_onnx_node("Add", "product,bias", "y")]
    model = make_onnx_graph(
        nodes,
        [make_value_info("x", [2, 3, 4])],
        [make_value_info("y")],
        weight=make_random_array(4, 5),
        bias=make_random_array(5),
    )
    opscope.record_model(
        save_onnx_model(tmp_path / "model.onnx", model), out, inputs={"x": make_random_array(2, 3, 4)}, **check_options
    )
    assert find_operators(out, "onnx.Reshape")
    result = opscope.check(out)
    assert (result.verdict, result.unchecked) == ("clean", {})


def test_a_corrupted_lstm_output_exceeds_its_error_bound(out):
    with record_strictly(out, tensors=True):
        nn.LSTM(6, 8)(torch.randn(5, 7, 6))
    (op,) = find_operators(out, "aten.mkldnn_rnn_layer")
    inputs, rerun_op = [tensor.numpy() for tensor in op.inputs], partial(rerun_operator, op.type, op.overload)
    (error,) = measure_local_errors(op.canonical_name, rerun_op, op.arguments, inputs, [op.outputs[0].numpy() * 1.001])
    assert error.error_ratio > 1
