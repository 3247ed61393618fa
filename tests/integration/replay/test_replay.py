"""Tests of `opscope replay`: bitwise reproduction, other targets and dtypes, and rejected operators."""

import base64
import json
import shlex

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.onnx_models import (
    make_conv_graph,
    make_onnx_graph,
    make_onnx_node,
    make_random_array,
    make_value_info,
    save_onnx_model,
)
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
from opscope.adapters.pytorch.replay import aten_binding
from opscope.analysis.small_tensor_reconstruction import decode_tensor_elements_from_sketch


def get_first_operator(run_path, operator_type):
    return find_operators(run_path, operator_type)[0]


def build_tiny_gpt2():
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=99, bos_token_id=0, eos_token_id=0)
    tokens = torch.randint(99, (2, 16))
    return transformers.GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens}


def build_tiny_resnet():
    config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[32, 64], embedding_size=16)
    net = transformers.ResNetForImageClassification(config).to(memory_format=torch.channels_last)
    return net, {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}


@pytest.mark.parametrize("build", [build_tiny_gpt2, build_tiny_resnet])
@pytest.mark.parametrize("autocast", [False, True])
def test_every_operator_of_a_training_step_replays_bitwise(out, build, autocast):
    net, batch = build()
    optimizer = torch.optim.AdamW(net.train().parameters(), foreach=autocast)
    with record_strictly(out, tensors=True):
        with torch.autocast("cpu", enabled=autocast):
            loss = net(**batch).loss
        loss.backward()
        optimizer.step()
    state = get_tensor_bits(torch.get_rng_state())
    result = opscope.replay(out)
    assert (result.groups, result.counts["identical"]) == ([], len(opscope.open_run(out).ops))
    assert get_tensor_bits(torch.get_rng_state()) == state


@pytest.mark.parametrize("target", ["onnxruntime", "onnxruntime:opt=none", "reference", "openvino:precision=f32"])
def test_every_kernel_of_a_graph_replays(tmp_path, out, target):
    opscope.record_model(
        save_onnx_model(tmp_path / "model.onnx", make_conv_graph()), out, on=target, sizes={"batch": 2}, tensors=True
    )
    result = opscope.replay(out)
    agreeing_count = result.counts["identical"] + result.counts["rounding"] * target.startswith("openvino")
    assert agreeing_count == result.total > 3, result.groups


def test_a_blocked_convolution_with_a_fused_sum_replays_bitwise(tmp_path, out):
    weights = {name: make_random_array(32, 32, 3, 3, seed=index) / 9 for index, name in enumerate("uvw")}
    nodes = [make_onnx_node("Conv", f"{x},{w}", y, pads=[1] * 4) for x, w, y in ("xua", "avb", "bwc")]
    onnx_graph = make_onnx_graph(
        [*nodes, make_onnx_node("Add", "c,a", "d"), make_onnx_node("Relu", "d", "y")],
        [make_value_info("x", [1, 32, 9, 9])],
        [make_value_info("y")],
        **weights,
    )
    opscope.record_model(save_onnx_model(tmp_path / "model.onnx", onnx_graph), out, tensors=True)
    result = opscope.replay(out)
    assert result.counts["identical"] == result.total


def test_strides_aliasing_generators_and_thread_count_are_restored(out):
    x, generator = torch.randn(300, 700), torch.Generator().manual_seed(5)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count + 2)
    with record_strictly(out, tensors=True):
        x.sum()
        x.t()[3::2, 5:].sum(0)
        x[:, :1].expand(300, 40).cumsum(1)
        x.view(-1).unfold(0, 5, 2).mean(1)
        # The second addition reads an element that the first one wrote.
        torch._foreach_add_([x[:, 0], x[0]], [x[:, 1], x[1]])
        torch.rand(9, generator=generator)
        F.dropout(x, 0.5)
        (z := torch.randn(3, 3, dtype=torch.complex64)) @ z.mH
        x.as_strided((4, 4), (2, 3), 17).clone()
        nn.LSTM(700, 4)(x[:3])
    torch.set_num_threads(thread_count)
    result = opscope.replay(out)
    assert result.groups == []
    assert torch.get_num_threads() == thread_count


def test_a_faulty_kernel_diverges_on_replay(out):
    with inject_kernel_fault("tanh", lambda result: result.mul_(1.01)), record_strictly(out, tensors=True):
        torch.randn(50).tanh()
    op = get_first_operator(out, "aten.tanh")
    completed = run_cli("replay", out, op.id, "--json")
    result = parse_strict_json(completed.stdout)
    assert (completed.returncode, result["verdict"], result["op"]["id"]) == (1, "diverged", op.id)
    assert result["outputs"][0]["difference"]["rel_l2"] == pytest.approx(0.01, rel=0.01)
    assert [(group.type, group.verdict) for group in opscope.replay(out).groups] == [("aten.tanh", "diverged")]


@pytest.mark.parametrize(
    "options", [{"precision": "float64"}, {"precision": torch.bfloat16}, {"on": "onnxruntime"}, {"on": "inductor"}]
)
def test_another_precision_or_target_differs_by_rounding(out, options):
    with record_strictly(out, tensors=True):
        torch.randn(40, 30).t().softmax(1)
    result = opscope.replay(out, get_first_operator(out, "aten._softmax"), **options)
    assert (result.verdict, result.against) == ("rounding", "the recording")


def test_an_overflow_at_lower_precision_is_found(out):
    with record_strictly(out, tensors=True):
        (torch.rand(50) + 12).exp()
    result = opscope.replay(out, get_first_operator(out, "aten.exp"), precision="fp16")
    assert (result.verdict, result.outputs[0].difference.unmatched) == ("diverged", 50)


def test_an_onnx_node_replays_in_pytorch_if_it_has_a_translation(tmp_path, out):
    nodes = [make_onnx_node("Tanh", "x", "h"), make_onnx_node("Hardmax", "h", "y")]
    opscope.record_model(
        save_onnx_model(
            tmp_path / "m.onnx", make_onnx_graph(nodes, [make_value_info("x", [9, 9])], [make_value_info("y")])
        ),
        out,
        tensors=True,
    )
    assert opscope.replay(out, 0, on="eager").verdict in ("identical", "rounding")
    with pytest.raises(opscope.TargetError, match="no translation"):
        opscope.replay(out, 1, on="eager")


def test_inputs_are_synthesized_from_statistics_and_reported(out):
    net, batch = build_tiny_gpt2()
    with record_strictly(out):
        net.train()(**batch).loss.backward()
        (torch.randn(500).relu() * 0).log()
        F.cross_entropy(torch.randn(200, 9), torch.randint(9, (200,)).masked_fill(torch.rand(200) < 0.5, -100))
        F.embedding_bag(torch.randint(9, (500,)), torch.randn(9, 20), torch.arange(0, 500, 5))
    result = opscope.replay(out)
    assert result.counts["refused"] == result.counts["diverged"] == 0, result.groups
    synthesized_result = opscope.replay(out, get_first_operator(out, "aten.addmm"), precision="float64")
    assert (synthesized_result.verdict, synthesized_result.against) == ("rounding", "eager")
    assert "mat1" in synthesized_result.made_inputs
    assert opscope.replay(out, get_first_operator(out, "aten.log")).notes == [
        "It produces Inf from inputs that have none."
    ]
    assert (
        "Generated to match the statistics" in run_cli("replay", out, get_first_operator(out, "aten.addmm").id).stdout
    )


def test_shape_constants_are_recovered_from_statistics(tmp_path, out):
    constants = {"shape": np.array([-1, 6]), "start": np.array([1]), "end": np.array([2**63 - 1])}
    nodes = [make_onnx_node("Reshape", "x,shape", "h"), make_onnx_node("Slice", "h,start,end", "y")]
    opscope.record_model(
        save_onnx_model(
            tmp_path / "m.onnx",
            make_onnx_graph(nodes, [make_value_info("x", [30, 4])], [make_value_info("y")], **constants),
        ),
        out,
    )
    assert [opscope.replay(out, index).reason.split(",")[0:2] for index in (0, 1)] == [
        ["It returns float32[20", " 6]"],
        ["It returns float32[19", " 6]"],
    ]


@settings(max_examples=settings().max_examples // 4)
@given(arrays.arrays(st.sampled_from([np.int64, np.int8, np.bool_]), arrays.array_shapes(min_dims=0, max_side=4)))
def test_a_small_tensor_is_recovered_from_its_sketch(tmp_path_factory, values):
    values = values % 100_000 - 50_000 if values.dtype == np.int64 else values
    out = tmp_path_factory.mktemp("small") / "run"
    with record_strictly(out):
        torch.from_numpy(np.array(values)).clone()
    run = opscope.open_run(out)
    np.testing.assert_array_equal(
        decode_tensor_elements_from_sketch(run, get_first_operator(out, "aten.clone").outputs[0]), values, strict=True
    )


def test_an_unreplayable_operator_has_a_reason(out):
    @torch.library.custom_op("replay_test::touch", mutates_args=())
    def clone_and_count_call(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x.clone()

    calls = []
    with record_strictly(out, tensors=True):
        clone_and_count_call(torch.ones(2)).to_sparse() * 2
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    reasons = {group.type: group.reason for group in opscope.replay(out).groups if group.verdict == "refused"}
    assert "not one of ATen's tensor kernels" in reasons["replay_test.touch"]
    assert "not a plain tensor" in reasons["aten.mul"]
    assert "--on inductor" in reasons["compiled.graph"]
    assert calls == [1]
    for invalid_options in ({"precision": "int8"}, {"on": "tpu"}, {"device": "hpu"}, {"shrink": True}):
        with pytest.raises(opscope.OpscopeError):
            opscope.replay(out, 0, **invalid_options)


def make_descriptor(type, overload=None, **attributes):
    tensor = {"name": "self", "kind": "required", "present": True, "dtype": "float32", "shape": [2]}
    return {
        "descriptor_version": 1, "type": type, "overload": overload, "full_name": "x", "device": "cpu",
        "inputs": [tensor], "outputs": [tensor], "attributes": attributes,
    }  # fmt: skip


@pytest.mark.parametrize(
    "name",
    ["aten.from_file", "aten.save", "aten._print", "aten.__class__", "aten.add.int", "prims.abs", "os.system", "aten"],
)
def test_a_descriptor_can_call_only_tensor_kernels(tmp_path, name):
    document = make_descriptor(name, filename=str(tmp_path / "made"), shared=True, size=4) | {"inputs": []}
    with pytest.raises(opscope.TargetError, match="may call nothing else"):
        opscope.replay(document)
    assert not list(tmp_path.iterdir())


def test_no_allowed_kernel_takes_a_file_name():
    names = (name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    allowed_ops = filter(
        None, (aten_binding.find_aten_operator(f"aten.{name}", overload or None) for name, _, overload in names)
    )
    string_parameters = {
        argument.name for op in allowed_ops for argument in op._schema.arguments if "str" in str(argument.type)
    }
    assert "approximate" in string_parameters
    assert not [
        name for name in string_parameters if "file" in name or "path" in name or name in ("s", "msg", "assert_msg")
    ]


def test_stored_nodes_cannot_access_files_or_load_external_code(tmp_path):
    (tmp_path / "secret").write_bytes(bytes(8))
    external_tensor = onnx.TensorProto(name="w", data_type=1, dims=[2], data_location=1)
    external_tensor.external_data.add(key="location", value=str(tmp_path / "secret"))
    constant = onnx.helper.make_node("Constant", [], ["y"], value=external_tensor)
    branch = onnx.helper.make_graph([constant], "branch", [], [make_value_info("y")])
    for unsafe_node in (
        constant,
        onnx.helper.make_node("If", ["x"], ["y"], then_branch=branch, else_branch=branch),
        onnx.helper.make_node("EPContext", ["x"], ["y"], domain="com.microsoft", ep_cache_context="secret"),
        onnx.helper.make_node("PyOp", ["x"], ["y"], domain="ai.onnx.contrib"),
    ):
        model = onnx.helper.make_model(
            onnx.helper.make_graph([unsafe_node], "g", [make_value_info("x")], [make_value_info("y")])
        )
        nodes = {"model": base64.b64encode(model.SerializeToString()).decode(), "inputs": [0], "outputs": [0]}
        with pytest.raises(opscope.TargetError, match="a run or a descriptor may"):
            opscope.replay(make_descriptor("onnx.Relu") | {"nodes": {"_original": nodes}})
    with pytest.raises(opscope.UsageError, match="not a device"):
        opscope.replay(make_descriptor("onnx.Relu") | {"target": "openvino:device=/tmp/plugin.so"})


def test_a_descriptor_above_the_size_limit_is_rejected():
    document = make_descriptor("aten.relu")
    document["inputs"][0]["shape"] = [1 << 20, 1 << 20]
    with pytest.raises(opscope.TargetError, match="limit is 16 GiB"):
        opscope.replay(document)


def test_a_manually_written_or_edited_descriptor_runs(tmp_path, out):
    assert opscope.replay(make_descriptor("onnx.LeakyRelu", alpha=0.5), on="reference").against == "onnxruntime"
    onnx_graph = make_onnx_graph(
        [make_onnx_node("ReduceMax", "x", "y", keepdims=1)], [make_value_info("x", [3, 4])], [make_value_info("y")]
    )
    opscope.record_model(save_onnx_model(tmp_path / "m.onnx", onnx_graph), out)
    changed = opscope.describe(out, 0).as_json()
    assert "float32[1, 1]" in opscope.replay(changed).reason
    changed["attributes"]["keepdims"] = 0
    (tmp_path / "changed.json").write_text(json.dumps(changed))
    assert "float32[]" in run_cli("replay", tmp_path / "changed.json").stdout
    assert not opscope.supports(changed | {"type": "onnx.NoSuchOperator"}, on="onnxruntime").supported
    with pytest.raises(opscope.TargetError, match="no translation"):
        opscope.supports(changed, on="eager")
    with pytest.raises(opscope.TargetError, match=r"choose from .*Tensor"):
        opscope.replay(make_descriptor("aten.add", "__init__"))


def test_a_node_that_the_runtime_adds_runs_on_other_targets(tmp_path, out):
    onnx_graph = make_onnx_graph(
        [make_onnx_node("MatMul", "x,w", "h"), make_onnx_node("Add", "h,b", "y")],
        [make_value_info("x", [2, 3, 4])],
        [make_value_info("y")],
        w=make_random_array(4, 5),
        b=make_random_array(5),
    )
    opscope.record_model(save_onnx_model(tmp_path / "m.onnx", onnx_graph), out, tensors=True)
    result = opscope.replay(out, on="reference")
    assert find_operators(out, "onnx.Reshape")
    assert result.counts["identical"] + result.counts["rounding"] == result.total


def test_nan_compare_and_check_print_a_valid_replay_command(tmp_path):
    with record_strictly(tmp_path / "good", tensors=True):
        train_steps(build_small_net(), 2)
    with (
        inject_kernel_fault("tanh", lambda result: result.mul_(1.01)),
        record_strictly(tmp_path / "b a d", tensors=True),
    ):
        train_steps(build_small_net(), 2, nan_step=1)
    for command, runs, type in (("nan", [], "log"), ("check", [], "tanh"), ("compare", ["good"], "tanh")):
        last_line = run_cli(command, *runs, "b a d", cwd=tmp_path).stdout.splitlines()[-1]
        arguments = shlex.split(last_line.removeprefix("Replay it: "))
        assert arguments[:3] == ["opscope", "replay", "b a d"]
        assert parse_strict_json(run_cli(*arguments[1:], "--json", cwd=tmp_path).stdout)["type"] == f"aten.{type}"


def test_a_command_that_loads_the_exporter_exits_without_leak_warnings(out):
    """Extension modules report a leak if their objects are not collected at the exit."""
    x = torch.randn(3)
    with record_strictly(out, tensors=True):
        x.tanh()
    completed = run_cli("replay", out, 0, "--on", "onnxruntime")
    assert completed.returncode == 0 and "leaked" not in completed.stderr, completed.stderr


@pytest.mark.parametrize("draw", [torch.poisson, torch._standard_gamma, torch.normal])
def test_a_generator_is_stored_as_a_positional_or_keyword_argument(out, draw):
    with record_strictly(out, tensors=True):
        draw(torch.full((1000,), 4.0), generator=torch.Generator().manual_seed(5))
    result = opscope.replay(out)
    assert result.counts["identical"] == result.total == 2
