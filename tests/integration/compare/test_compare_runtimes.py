"""Tests of `compare` on one ONNX model that runs on two targets."""

import gc

import numpy as np
import pytest
from support.onnx_models import (
    build_case,
    make_conv_graph,
    make_onnx_graph,
    make_onnx_node,
    make_random_array,
    make_value_info,
    save_onnx_model,
)
from support.run_helpers import CASES_DIRECTORY, parse_strict_json, run_cli

import opscope
from opscope.adapters.onnx import model_bisection
from opscope.adapters.onnx.model_loading_and_subgraphs import OnnxModel, get_node_name
from opscope.adapters.runtime_loader import load_runtime
from opscope.backend.runtime_target import parse_runtime_target

parametrize_openvino_precision = pytest.mark.parametrize("openvino", ["openvino:precision=f32", "openvino"])


def has_different_outputs(directory, targets):
    model, feeds = OnnxModel.from_source(directory / "model.onnx"), dict(np.load(directory / "inputs.npz"))
    reference_outputs, suspect_outputs = (
        load_runtime(parse_runtime_target(target)).compile_model(model)(feeds) for target in targets
    )
    return any(
        model_bisection.compute_relative_error(reference_outputs[name], suspect_outputs[name]) > 1e-3
        for name in reference_outputs
    )


def compare_case(script, directory, openvino):
    case_metadata, targets = build_case(script, directory)
    float32_targets = [target.replace("openvino", "openvino:precision=f32") for target in targets]
    if bool(case_metadata["CULPRIT"]) != has_different_outputs(directory, float32_targets):
        pytest.skip("these releases of the runtimes no longer behave as the case says")
    targets = [target.replace("openvino", openvino) for target in targets]
    return case_metadata, opscope.compare(directory / "model.onnx", on=targets, inputs=directory / "inputs.npz")


@parametrize_openvino_precision
@pytest.mark.parametrize("script", sorted(CASES_DIRECTORY.glob("runtime/*.py")), ids=lambda path: path.stem)
def test_a_runtime_fault_is_the_culprit(tmp_path, script, openvino):
    case_metadata, result = compare_case(script, tmp_path, openvino)
    assert result.culprit, result
    assert result.culprit.name == case_metadata["CULPRIT"], result
    # ONNX's reference evaluator casts to int4 by truncation, so it agrees with neither runtime.
    assert result.culprits[0].details["referee"] == ("neither" if script.stem == "int4_cast_ties" else "reference")
    assert result.culprit_count == 1


@parametrize_openvino_precision
@pytest.mark.parametrize("script", sorted(CASES_DIRECTORY.glob("runtime_agree/*.py")), ids=lambda path: path.stem)
def test_runtimes_that_agree_have_no_culprit(tmp_path, script, openvino):
    assert compare_case(script, tmp_path, openvino)[1].culprit is None


def test_a_graph_optimizer_fault_is_traced_to_its_pass_from_either_side(tmp_path):
    case_metadata, targets = build_case(CASES_DIRECTORY / "runtime/layernorm_keepdims_fusion.py", tmp_path)
    if not has_different_outputs(tmp_path, targets):
        pytest.skip("this release of ONNX Runtime has no such fault")
    for order, expected_referee in ((targets, "reference"), (targets[::-1], "suspect")):
        on = [argument for target in order for argument in ("--on", target)]
        completed = run_cli("compare", tmp_path / "model.onnx", *on, "--inputs", tmp_path / "inputs.npz", "--json")
        finding = parse_strict_json(completed.stdout)["culprits"][0]
        assert completed.returncode == 1
        assert finding["op"]["name"] in (case_metadata["CULPRIT"], *case_metadata["ALSO_INVOLVED"])
        assert finding["referee"] == expected_referee
        assert finding["level"] in ("basic", "extended")
        assert any("LayerNorm" in name for name in finding["passes"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["inputs.npz", "model.onnx"]


def test_bisection_finds_a_fusion_fault_that_full_instrumentation_disables(tmp_path):
    case_metadata, targets = build_case(CASES_DIRECTORY / "runtime/layernorm_keepdims_fusion.py", tmp_path)
    if not has_different_outputs(tmp_path, targets):
        pytest.skip("this release of ONNX Runtime has no such fault")
    model, feeds = OnnxModel.from_source(tmp_path / "model.onnx"), dict(np.load(tmp_path / "inputs.npz"))
    runtimes = tuple(load_runtime(parse_runtime_target(target)) for target in targets)
    faulty_node = model_bisection.bisect_to_first_divergent_node(
        model, model.proto.graph.output[0].name, model_bisection.make_divergence_predicate(model, runtimes, feeds, 1e-3)
    )
    assert get_node_name(faulty_node) in (case_metadata["CULPRIT"], "n12")


@pytest.mark.parametrize("suspect", ["onnxruntime", "onnxruntime:opt=extended", "openvino", "openvino:precision=f32"])
def test_a_healthy_model_agrees_with_the_reference_evaluator(tmp_path, suspect):
    model = save_onnx_model(tmp_path / "m.onnx", make_conv_graph())
    result = opscope.compare(model, on=["reference", suspect], sizes={"batch": 2}, out=tmp_path / "runs")
    assert result.verdict == "rounding"
    assert result.coverage.compared == result.coverage.total
    assert opscope.compare(tmp_path / "runs/reference", tmp_path / "runs/suspect").verdict == "rounding"


def test_a_floor_discontinuity_crossed_by_rounding_is_not_a_fault(tmp_path):
    nodes = [
        make_onnx_node("MatMul", "x,w", "h"),
        make_onnx_node("Mul", "h,scale", "big"),
        make_onnx_node("Floor", "big", "steps"),
        make_onnx_node("Cos", "steps", "y"),
    ]
    onnx_graph = make_onnx_graph(
        nodes,
        [make_value_info("x", [64, 300])],
        [make_value_info("y")],
        w=make_random_array(300, 64),
        scale=np.float32(3000),
    )
    result = opscope.compare(save_onnx_model(tmp_path / "m.onnx", onnx_graph), on=["reference", "onnxruntime"])
    assert (result.verdict, "each node agrees" in result.reason) == ("inconclusive", True)
    assert result.pairs["error"].max() > 1e-3


def test_temporary_runs_are_deleted_with_the_result(tmp_path):
    result = opscope.compare(
        save_onnx_model(tmp_path / "m.onnx", make_conv_graph()),
        on=["reference", "onnxruntime"],
        sizes={"batch": 1},
        tensors=True,
    )
    directory = result.suspect.path
    assert "exact" in result.table()["method"].to_pylist()
    del result
    gc.collect()
    assert not directory.exists()
