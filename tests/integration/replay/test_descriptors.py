"""Tests of operator descriptors in opscope's JSON format and in the TBE format."""

import codecs
import contextlib
import copy
import json
import subprocess
import sys

import jsonschema
import numpy as np
import openvino
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.onnx_models import (
    make_conv_graph,
    make_onnx_graph,
    make_onnx_node,
    make_random_array,
    make_value_info,
    save_onnx_model,
)
from support.run_helpers import (
    REPOSITORY_ROOT,
    build_small_net,
    find_operators,
    parse_strict_json,
    record_strictly,
    run_cli,
    train_steps,
)

import opscope
from opscope.analysis.describe.tbe_hash import compute_std_hash, hash_op_list

SCHEMA = json.loads((REPOSITORY_ROOT / "docs/descriptor.schema.json").read_text())
TBE_SAMPLE_PATH = REPOSITORY_ROOT.parent / "shared/samples/kernel-json/square_12484080525657478220_2.info"


def describe_operators(run_path, operator_type):
    return [opscope.describe(run_path, op) for op in find_operators(run_path, operator_type)]


def summarize_ports(ports):
    return [(descriptor_port.name, descriptor_port.kind, descriptor_port.present) for descriptor_port in ports]


def make_tbe_descriptor(type="Relu", shape=(2, 32, 224, 224), **tensor_fields):
    tensor = {
        "kind": "required",
        "present": True,
        "dtype": "float32",
        "shape": list(shape),
        "layout": "NCHW",
    } | tensor_fields
    return opscope.describe({
        "descriptor_version": 1, "type": f"tbe.{type}", "full_name": f"Default/{type}-op0", "device": "ascend",
        "inputs": [tensor | {"name": "x"}], "outputs": [tensor | {"name": "y"}], "attributes": {},
    })  # fmt: skip


def test_the_published_schema_is_the_one_in_use():
    assert parse_strict_json(run_cli("describe", "--schema").stdout) == SCHEMA


def test_kinds_layouts_and_attributes_of_aten(out):
    x = torch.randn(2, 3, 8, 8).to(memory_format=torch.channels_last)
    with record_strictly(out):
        F.conv2d(x, torch.randn(4, 3, 3, 3), stride=2)
        torch.cat([x, x, x], 1)[:, torch.tensor([0])]
        x[..., ::2].clamp(max=float("inf"))
    (conv,), (cat,), (index,), (clamp,) = (
        describe_operators(out, f"aten.{n}") for n in ("convolution", "cat", "index", "clamp")
    )
    assert summarize_ports(conv.inputs) == [
        ("input", "required", True),
        ("weight", "required", True),
        ("bias", "optional", False),
    ]
    first = conv.inputs[0]
    assert (first.shape, first.device_shape, first.device_layout) == ([2, 3, 8, 8], [2, 8, 8, 3], "NHWC")
    assert (conv.attributes["stride"], conv.device, "bias" in conv.attributes) == ([2, 2], "cpu", False)
    assert summarize_ports(cat.inputs) == [("tensors", "variadic", True)] * 3
    assert summarize_ports(index.inputs)[1:] == [("indices", "variadic", False), ("indices", "variadic", True)]
    assert (clamp.inputs[0].device_layout, clamp.attributes["max"]) == ("strided", {"float": "inf"})


def test_constants_ranges_and_absent_ports_of_a_graph(tmp_path, out):
    constants = {"top": np.float32(0.5), "shape": np.array([-1, 2])}
    nodes = [make_onnx_node("Clip", "x,,top", "h"), make_onnx_node("Reshape", "h,shape", "y")]
    path = save_onnx_model(
        tmp_path / "m.onnx",
        make_onnx_graph(nodes, [make_value_info("x", ["batch", 6])], [make_value_info("y")], **constants),
    )
    opscope.record_model(path, out, inputs=[{"x": make_random_array(size, 6)} for size in (4, 2, 9)])
    clip, reshape = opscope.describe(out, 0), opscope.describe(out, 1)
    assert summarize_ports(clip.inputs) == [
        ("input", "required", True),
        ("min", "optional", False),
        ("max", "optional", True),
    ]
    assert (clip.inputs[0].ranges, clip.inputs[2].value, reshape.inputs[1].value) == ([(2, 9), (6, 6)], [0.5], [-1, 2])
    compute_node = reshape.as_tbe()["job_content"]["op_list"][-1]
    data, shape = compute_node["input_desc"]
    assert (data["shape"], data["range"], compute_node["unknown_shape"]) == ([-1, 6], [[2, 9], [6, 6]], True)
    assert shape["const_value"] == [-1, 2]
    assert "const_value" not in reshape.as_tbe("select")["job_content"]["op_list"][-1]["input_desc"][1]
    absent = clip.as_tbe()["job_content"]["op_list"][-1]["input_desc"][1]
    assert absent == {
        "name": "min_optional_",
        "param_type": "optional",
        "valid": False,
        "shape": "NULL",
        "data_type": 0,
    }


def test_the_hash_depends_on_the_kernel_and_not_on_the_data(out):
    with record_strictly(out):
        for x in (
            torch.randn(4, 4),
            torch.rand(9, 4)[5:],
            torch.randn(4, 4).t(),
            torch.randn(4, 5),
            torch.rand(4, 4).half(),
        ):
            x.softmax(1)
        torch.randn(4, 4).softmax(0)
    hashes = [item.hash for item in describe_operators(out, "aten._softmax")]
    assert hashes[0] == hashes[1] and len(set(hashes)) == 5
    counts = {row["hash"]: row["count"] for row in parse_strict_json(run_cli("describe", out, "--json").stdout)}
    assert [counts[item] for item in hashes] == [2, 2, 1, 1, 1, 1]
    assert sum(counts.values()) == len(opscope.open_run(out).ops)
    expression = f"opscope.describe({str(out)!r}, {find_operators(out, 'aten._softmax')[0].id}).hash"
    code = f"import sys, opscope; sys.modules['torch'] = None; print({expression})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == hashes[0]


@pytest.mark.parametrize("target", ["onnxruntime", "openvino:precision=f32", "reference"])
def test_nodes_that_differ_only_in_names_and_weights_are_one_kernel(tmp_path, out, target):
    weights = {name: make_random_array(8, 8, seed=index) for index, name in enumerate("uv")}
    nodes = [
        make_onnx_node("MatMul", "x,u", "a"),
        make_onnx_node("Hardmax", "a", "b", axis=0),
        make_onnx_node("MatMul", "b,v", "c"),
    ]
    onnx_graph = make_onnx_graph(
        [*nodes, make_onnx_node("Hardmax", "c", "y", axis=1)],
        [make_value_info("x", [8, 8])],
        [make_value_info("y")],
        **weights,
    )
    opscope.record_model(save_onnx_model(tmp_path / "m.onnx", onnx_graph), out, on=target)
    counts = [(kernel.descriptor.type, kernel.count) for kernel in opscope.describe(out)]
    assert counts == [("onnx.MatMul", 2), ("onnx.Hardmax", 1), ("onnx.Hardmax", 1)]


@pytest.mark.parametrize("source", ["pytorch", "onnxruntime", "openvino", "reference", "ir"])
def test_every_descriptor_validates_and_round_trips_in_both_formats(tmp_path, out, source):
    path = save_onnx_model(tmp_path / "m.onnx", make_conv_graph())
    if source == "pytorch":
        with record_strictly(out):
            train_steps(build_small_net(), 1)
            torch.rand(4, 6).t()[::2].to(torch.float16).gt(0.1).logical_not()
    elif source == "ir":
        openvino.save_model(openvino.convert_model(path), tmp_path / "m.xml")
        opscope.record_model(tmp_path / "m.xml", out, inputs={"x": make_random_array(2, 3, 10, 10)})
    else:
        opscope.record_model(path, out, on=source, sizes={"batch": 2})
    run = opscope.open_run(out)
    listed_hashes = {kernel.descriptor.hash for kernel in opscope.describe(run)}
    validator = jsonschema.Draft202012Validator(SCHEMA)
    for operator_id in run.ops["id"].to_pylist():
        descriptor = opscope.describe(run, operator_id)
        validator.validate(descriptor.as_json())
        assert descriptor.hash in listed_hashes
        assert opscope.describe(descriptor.as_json()) == descriptor
        for variant in ("check", "select", "build"):
            tbe_document = json.loads(json.dumps(descriptor.as_tbe(variant), allow_nan=False))
            reparsed = opscope.describe(tbe_document)
            assert reparsed.as_tbe(variant)["job_content"] == tbe_document["job_content"]
        assert reparsed.hash == descriptor.hash, descriptor.type


def test_the_tbe_hash_matches_test_vectors():
    expected_hashes = {b"": 6142509188972423790, b"abc": 3663726644998027833, b"0123456789": 15068358565474034197}
    assert {text: compute_std_hash(text) for text in expected_hashes} == expected_hashes
    relu = make_tbe_descriptor(device_shape=[2, 2, 224, 224, 16], device_layout="NC1HWC0")
    nodes = relu.as_tbe()["job_content"]["op_list"]
    assert hash_op_list(nodes, with_output_data=False) == 17413190217831512531  # From MindSpore's own test.
    assert opscope.describe(relu.as_tbe("check")).inputs[0].device_shape == [2, 32, 224, 224]


@pytest.mark.skipif(not TBE_SAMPLE_PATH.exists(), reason="the shared samples are not beside this checkout")
def test_the_real_sample_round_trips_with_its_hash(tmp_path):
    sample = json.loads(TBE_SAMPLE_PATH.read_text())
    (tmp_path / "own.json").write_text(run_cli("describe", TBE_SAMPLE_PATH).stdout)
    assert parse_strict_json(run_cli("describe", tmp_path / "own.json", "--tbe", "build").stdout) == sample
    descriptor = opscope.describe(sample["job_content"])
    assert (set(descriptor.tbe), descriptor.inputs[0].tbe, descriptor.notes) == (
        {"content"},
        {},
        [],
    )  # Only the chip settings are preserved as TBE-specific fields.
    descriptor.inputs[0].dtype = "float16"
    assert descriptor.as_tbe()["job_content"]["fusion_op_name"] != TBE_SAMPLE_PATH.stem
    assert opscope.supports(TBE_SAMPLE_PATH, on="eager").supported


def test_a_newer_tbe_file_with_attributes_and_variadic_inputs_round_trips():
    document = make_tbe_descriptor("ConcatD", [6, 3]).as_tbe()["job_content"]
    data, compute_node = document["op_list"]
    first = compute_node["input_desc"][0] | {
        "param_type": "dynamic",
        "shape": [-1, 3],
        "ori_shape": [-1, 3],
        "range": [[1, -1], [3, 3]],
    }
    data |= {"name": "x_dynamic", "output_desc": [first | {"name": f"x_dynamic_{index}"} for index in (0, 1)]}
    attrs = [
        {"name": "axis", "valid": True, "value": 1, "dtype": "int32"},
        {"name": "N", "valid": False, "dtype": "int32"},
    ]
    compute_node |= {"input_desc": [data["output_desc"]], "attrs": attrs, "attr_desc": [1], "unknown_shape": True}
    document["fusion_op_name"] = compute_node["op_name"] = f"concat_d_{hash_op_list(document['op_list'], False)}_0"
    descriptor = opscope.describe(document)
    assert (summarize_ports(descriptor.inputs), descriptor.inputs[1].ranges) == (
        [("x", "variadic", True)] * 2,
        [(1, None), (3, 3)],
    )
    assert (descriptor.attributes, descriptor.notes) == ({"axis": 1, "N": None}, [])
    assert opscope.describe(descriptor.as_json()).as_tbe()["job_content"] == document
    compute_node["attr_desc"] = [2]
    assert "does not match its content" in opscope.describe(document).notes[0]


def test_bom_crlf_and_utf16_files_are_read_and_invalid_files_are_reported(tmp_path):
    descriptor, path = make_tbe_descriptor(), tmp_path / "kernel.INFO"
    text = json.dumps(descriptor.as_tbe(), indent=1).replace("\n", "\r\n")
    for content in (codecs.BOM_UTF8 + text.encode(), text.encode("utf-16")):
        path.write_bytes(content)
        assert opscope.describe(path).inputs[0].shape == descriptor.inputs[0].shape
    for content, message in (
        ("", "as a descriptor in JSON"),
        ("[]", "one JSON object"),
        ('{"binFileName": ""}', r"\.info file"),
        ("{}", "missing required field"),
    ):
        path.write_text(content)
        with pytest.raises(opscope.UsageError, match=message):
            opscope.describe(path)


def iterate_json_paths(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from iterate_json_paths(value[key], (*path, key))


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 9) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=4 * settings().max_examples)
@given(st.data(), st.sampled_from(["own", "tbe", "origin"]), JSON_VALUES)
def test_a_corrupted_descriptor_is_parsed_or_rejected(data, notation, junk):
    descriptor = make_tbe_descriptor(shape=[2, 3], ranges=[[1, 4], [3, 3]])
    descriptor = (
        descriptor
        if notation == "tbe"
        else opscope.describe(descriptor.as_json() | {"type": "aten.relu", "device": "cpu"})
    )
    descriptor.inputs[0].name = "self"
    document = copy.deepcopy(descriptor.as_json() if notation == "own" else descriptor.as_tbe())
    *path, last_key = data.draw(st.sampled_from(list(iterate_json_paths(document))[1:]))
    container = document
    for key in path:
        container = container[key]
    container[last_key] = junk
    with contextlib.suppress(opscope.OpscopeError):
        parsed = opscope.describe(document)
        assert parsed.hash == opscope.describe(parsed.as_json()).hash
        parsed.as_tbe()
        opscope.replay(parsed)


def test_supports_lists_the_dtypes_of_a_target(tmp_path, out):
    with record_strictly(out):
        torch.randn(4, 4).softmax(1)
    softmax = opscope.supports(out, find_operators(out, "aten._softmax")[0], on="eager")
    assert (softmax.supported, softmax.dtypes) == (True, ["float64", "float32", "float16", "bfloat16"])
    path = tmp_path / "tan.json"
    path.write_text(
        json.dumps(make_tbe_descriptor("Tan", [3], dtype="int32").as_json() | {"type": "onnx.Tan", "device": "cpu"})
    )
    completed = run_cli("describe", path, "--on", "onnxruntime", "--json")
    report = parse_strict_json(completed.stdout)
    assert (completed.returncode, report["supported"], "float32" in report["dtypes"]) == (1, False, True)
    assert "int32" in report["reason"]
