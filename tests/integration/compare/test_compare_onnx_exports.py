"""Tests of `compare` between a PyTorch run and its ONNX export, and between a float model and its quantized form."""

import copy

import numpy as np
import onnx
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from injection import onnx_faults
from onnxruntime import quantization
from support.onnx_models import make_onnx_graph, make_onnx_node, make_random_array, make_value_info, save_onnx_model
from support.run_helpers import build_small_net, record_strictly

import opscope

RUNTIMES = ("onnxruntime", "openvino:precision=f32")


@pytest.mark.parametrize(("model", "dynamo"), [("bert", False), ("bert", True), ("resnet", True), ("convnext", False)])
def test_faults_in_an_export_are_attributed_to_their_pytorch_line(tmp_path, model, dynamo):
    trials = list(onnx_faults.run_export_trials(tmp_path, model, dynamo, seed=0))
    assert len(trials) > 7
    assert [trial for trial in trials if not trial.is_correct] == []


@pytest.mark.parametrize("dynamo", [False, True])
def test_the_culprit_has_its_module_path_or_weight_name(tmp_path, dynamo):
    net, x = build_small_net().eval(), torch.randn(2, 5, 4)
    # Export a copy, because the exporter leaves a wrapper module that would become the outermost model.
    torch.onnx.export(copy.deepcopy(net), (x,), tmp_path / "m.onnx", input_names=["x"], dynamo=dynamo, verbose=False)
    opscope.record_model(tmp_path / "m.onnx", tmp_path / "runtime", inputs={"x": x.numpy()})

    def compare_with_export(data):
        with record_strictly(tmp_path / "torch", overwrite=True), torch.no_grad():
            net(data)
        return opscope.compare(tmp_path / "torch", tmp_path / "runtime")

    assert compare_with_export(x).culprit is None
    assert opscope.compare(tmp_path / "runtime", tmp_path / "torch").culprit is None
    assert compare_with_export(x.flip(0)).culprit.type == "input"
    net[2][1] = torch.nn.Sigmoid()
    culprit = compare_with_export(x).culprit
    assert (culprit.type, culprit.module, culprit.file) == ("onnx.Tanh", "2.1", __file__)
    net[2][0].weight.data += 0.1
    culprit = compare_with_export(x).culprit
    assert (culprit.type, culprit.name) == ("parameter", "2.0.weight")


def test_an_export_of_another_model_is_rejected(tmp_path):
    with record_strictly(tmp_path / "torch"):
        build_small_net()(torch.randn(5, 4))
    opscope.record_model(save_float_model(tmp_path), tmp_path / "runtime")
    with pytest.raises(opscope.RunError, match="too little in common"):
        opscope.compare(tmp_path / "torch", tmp_path / "runtime")


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "distilbert/distilbert-base-uncased"])
def test_pretrained_models_differ_from_their_exports_by_rounding(tmp_path, name):
    torch.manual_seed(0)
    if "resnet" in name:
        net = transformers.AutoModelForImageClassification.from_pretrained(name)
        batch = {"pixel_values": torch.randn(1, 3, 224, 224)}
    else:
        net = transformers.AutoModelForMaskedLM.from_pretrained(name, attn_implementation="eager")
        batch = {"input_ids": torch.randint(1000, 9000, (2, 12)), "attention_mask": torch.ones(2, 12).tril(9).long()}
    feeds = onnx_faults.record_and_export(net, batch, tmp_path, dynamo=False)
    for on in RUNTIMES:
        opscope.record_model(tmp_path / "model.onnx", tmp_path / "runtime", on=on, inputs=feeds, overwrite=True)
        result = opscope.compare(tmp_path / "torch", tmp_path / "runtime")
        assert result.verdict == "rounding", result
        assert result.coverage.compared >= 0.9 * result.coverage.total


def test_a_third_party_export_agrees_across_runtimes():
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    result = opscope.compare(model, on=RUNTIMES, sizes={"batch_size": 2, "sequence_length": 16})
    assert result.verdict == "rounding", result
    assert result.coverage.compared > 0.7 * result.coverage.total


def save_float_model(directory, outlier_layer=None):
    nodes, weights = [], {}
    for layer, source in enumerate(["x", "t0", "t1", "t2"]):
        weights[f"w{layer}"] = make_random_array(64, 64, seed=layer) / np.float32(8)
        weights[f"w{layer}"][0, 0] = 6 if layer == outlier_layer else 0
        nodes += [
            make_onnx_node("MatMul", f"{source},w{layer}", f"m{layer}"),
            make_onnx_node("Tanh", f"m{layer}", f"t{layer}"),
        ]
    return save_onnx_model(
        directory / "float.onnx",
        make_onnx_graph(nodes, [make_value_info("x", [32, 64])], [make_value_info("t3", [32, 64])], **weights),
        opset=17,
    )


@pytest.mark.parametrize("layer", [1, 2])
@pytest.mark.parametrize(
    ("form", "on"), [("dynamic", "onnxruntime"), ("QOperator", "onnxruntime"), *(("QDQ", on) for on in RUNTIMES)]
)
def test_the_layer_with_the_largest_quantization_error_is_ranked_first(tmp_path, layer, form, on):
    source, target, feeds = save_float_model(tmp_path, layer), tmp_path / "int8.onnx", {"x": make_random_array(32, 64)}

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    unsigned = quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=unsigned)
    else:
        quantization_format = quantization.QuantFormat[form]
        quantization.quantize_static(
            source, target, Calibration(), quantization_format, activation_type=unsigned, weight_type=unsigned
        )
    for path in (source, target):
        opscope.record_model(path, path.with_suffix(""), on=on, inputs=feeds)
    layers = opscope.compare(source.with_suffix(""), target.with_suffix("")).culprits
    assert {finding.cause for finding in layers} == {"quantisation"}
    assert layers[0].counterpart.name == f"m{layer}_node"
    assert layers[0].details["share"] > 1 / 3
    assert [finding.error for finding in layers] == sorted((finding.error for finding in layers), reverse=True)


@pytest.mark.parametrize(
    ("change", "cause", "name"),
    [("attribute", "argument", "p_node"), ("drop", "dropped", "r_node"), ("weight", "weight", "w")],
)
def test_a_change_between_two_graphs_is_the_culprit(tmp_path, change, cause, name):
    for side, changed in (("a", None), ("b", change)):
        nodes = [make_onnx_node("MatMul", "x,w", "h"), make_onnx_node("Relu", "h", "r")][
            : 1 if changed == "drop" else 2
        ]
        nodes += [
            make_onnx_node("Softmax", nodes[-1].output[0], "p", axis=0 if changed == "attribute" else 1),
            make_onnx_node("Log", "p", "y"),
        ]
        weight = make_random_array(8, 8) + np.float32(0.01 * (changed == "weight"))
        path = save_onnx_model(
            tmp_path / f"{side}.onnx",
            make_onnx_graph(nodes, [make_value_info("x", [4, 8])], [make_value_info("y")], w=weight),
        )
        opscope.record_model(path, tmp_path / side, on="onnxruntime:opt=none")
    assert [
        (finding.cause, finding.op.name) for finding in opscope.compare(tmp_path / "a", tmp_path / "b").culprits
    ] == [(cause, name)]


@pytest.mark.parametrize("on", RUNTIMES)
def test_a_model_of_more_than_two_gigabytes(tmp_path, on):
    row_count, width, tables = 280_000, 1024, ("first", "second")
    onnx_graph = make_onnx_graph(
        [
            *(make_onnx_node("Gather", f"{t},ids", f"{t}_rows") for t in tables),
            make_onnx_node("Add", "first_rows,second_rows", "y"),
        ],
        [make_value_info("ids", [2], onnx.TensorProto.INT64)],
        [make_value_info("y")],
    )
    for index, name in enumerate(tables):
        with (tmp_path / name).open("wb") as file:
            file.seek((row_count - 1) * width * 4)
            file.write(np.full(width, index + 1, np.float32).tobytes())
        tensor = onnx_graph.initializer.add(
            name=name,
            data_type=onnx.TensorProto.FLOAT,
            dims=[row_count, width],
            data_location=onnx.TensorProto.EXTERNAL,
        )
        tensor.external_data.add(key="location", value=name)
    opscope.record_model(
        save_onnx_model(tmp_path / "m.onnx", onnx_graph),
        tmp_path / "run",
        on=on,
        inputs={"ids": np.array([0, row_count - 1])},
    )
    maxima = opscope.open_run(tmp_path / "run").query(
        "select name, max from tensors where name in ('first', 'second', 'y')"
    )
    assert dict(zip(*maxima.to_pydict().values(), strict=True)) == {"first": 1, "second": 2, "y": 3}


def test_a_different_integer_output_is_not_rounding(tmp_path):
    net, x = build_small_net(), torch.randn(6, 4)
    with record_strictly(tmp_path / "torch"), torch.no_grad():
        torch.nn.functional.linear(x, net[0].weight, net[0].bias).topk(2)
    weights = {"w": net[0].weight.detach().numpy(), "b": net[0].bias.detach().numpy(), "k": np.array([2])}
    for largest, culprit in ((1, None), (0, "onnx.TopK")):
        nodes = [
            make_onnx_node("Gemm", "x,w,b", "h", transB=1),
            make_onnx_node("TopK", "h,k", "top,at", largest=largest),
        ]
        onnx_graph = make_onnx_graph(
            nodes, [make_value_info("x", [6, 4])], [make_value_info("at", None, onnx.TensorProto.INT64)], **weights
        )
        opscope.record_model(
            save_onnx_model(tmp_path / "m.onnx", onnx_graph), tmp_path / "run", inputs={"x": x.numpy()}, overwrite=True
        )
        assert getattr(opscope.compare(tmp_path / "torch", tmp_path / "run").culprit, "type", None) == culprit
