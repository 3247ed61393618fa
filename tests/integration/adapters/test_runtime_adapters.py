"""Tests of recording ONNX Runtime, OpenVINO and ONNX's reference evaluator."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import openvino
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support.onnx_models import (
    FLOAT,
    TARGETS,
    make_conv_graph,
    make_onnx_graph,
    make_onnx_node,
    make_random_array,
    make_value_info,
    save_onnx_model,
)
from support.run_helpers import (
    get_current_line,
    parse_strict_json,
    query_column,
    query_rows,
    record_strictly,
    run_cli,
    write_script,
)

import opscope
from opscope.backend.runtime_target import parse_input_size_options, parse_runtime_target

parametrize_target = pytest.mark.parametrize("on", TARGETS)
INPUTS = {"x": make_random_array(2, 3, 10, 10)}


@pytest.fixture
def model_path(tmp_path):
    return save_onnx_model(tmp_path / "model" / "net.onnx", make_conv_graph())


def list_named_tensors(run_path):
    run = opscope.open_run(run_path)
    return [
        (row["name"], run.tensor(row["id"]))
        for row in query_rows(run_path, "select id, name from tensors where role = 'value' order by id")
    ]


@pytest.mark.parametrize("on", [*TARGETS, "onnxruntime:opt=none"])
def test_each_value_matches_the_reference_evaluator_in_logical_layout(out, model_path, on):
    opscope.record_model(model_path, out, on=on, inputs=INPUTS, tensors=True)
    expected = ReferenceEvaluator(onnx.load(model_path)).run(None, INPUTS, intermediate=True)
    named_tensors = [(name, tensor) for name, tensor in list_named_tensors(out) if name in expected]
    assert {"r0", "r1", "y"} <= {name for name, _ in named_tensors}
    for name, tensor in named_tensors:
        np.testing.assert_allclose(tensor.numpy(), expected[name], rtol=1e-4, atol=1e-4, err_msg=name)
    ops = query_rows(out, "select name, fused, kernel from ops")
    assert {name for op in ops for name in op["fused"] or [op["name"]]} >= {
        onnx_node.name for onnx_node in make_conv_graph().node
    }
    assert {"w0", "b0", "w1", "w2", "w3"} <= set(query_column(out, "select name from tensors where role = 'parameter'"))
    assert list(model_path.parent.iterdir()) == [model_path]


def test_onnx_runtime_keeps_its_fusions_and_is_bitwise_identical(out, model_path):
    opscope.record_model(model_path, out, inputs=INPUTS, tensors=True)
    run = opscope.open_run(out)
    assert ["c0_node", "r0_node"] in run.ops["fused"].to_pylist()
    assert run.metadata["observation_error"] == 0
    unrecorded = onnxruntime.InferenceSession(model_path).run(None, INPUTS)[0]
    assert (
        run.tensor(query_column(out, "select value from marks where role = 'output'")[0]).numpy().tobytes()
        == unrecorded.tobytes()
    )


def test_the_stored_output_comes_from_the_uninstrumented_model(out, model_path):
    opscope.record_model(model_path, out, on="openvino:precision=bf16", inputs=INPUTS, tensors=True)
    run = opscope.open_run(out)
    unrecorded = openvino.Core().compile_model(model_path, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"})(INPUTS)[0]
    assert np.array_equal(
        run.tensor(query_column(out, "select value from marks where role = 'output'")[0]).numpy(), unrecorded
    )
    assert bool(run.metadata["observation_error"]) == any("Observing" in note for note in run.notes)


def build_nested_control_flow():
    counter, condition = make_value_info("i", [], TensorProto.INT64), make_value_info("going", [], TensorProto.BOOL)
    then_branch = make_onnx_graph([make_onnx_node("Mul", "state,x", "grown")], [], [make_value_info("grown", [3])])
    else_branch = make_onnx_graph(
        [make_onnx_node("Sub", "state,four", "less"), make_onnx_node("Sqrt", "less", "root")],
        [],
        [make_value_info("root", [3])],
        four=np.float32(4),
    )
    nodes = [
        make_onnx_node("Less", "i,limit", "early"),
        make_onnx_node("If", "early", "next", then_branch=then_branch, else_branch=else_branch),
        make_onnx_node("Identity", "going", "still"),
    ]
    body = make_onnx_graph(
        nodes,
        [counter, condition, make_value_info("state", [3])],
        [make_value_info("still", [], TensorProto.BOOL), make_value_info("next", [3])],
        limit=2,
    )
    scan_body = make_onnx_graph(
        [make_onnx_node("Add", "total,item", "more")],
        [make_value_info("total", []), make_value_info("item", [])],
        [make_value_info("more", [])],
    )
    nodes = [
        make_onnx_node("Loop", "rounds,yes,x", "last", body=body),
        make_onnx_node("Scan", "zero,last", "y", body=scan_body, num_scan_inputs=1),
    ]
    return make_onnx_graph(
        nodes, [make_value_info("x", [3])], [make_value_info("y", [])], rounds=3, yes=True, zero=np.float32(0)
    )


@parametrize_target
def test_bodies_are_recorded_with_their_iteration(out, tmp_path, on):
    path = save_onnx_model(tmp_path / "m.onnx", build_nested_control_flow())
    opscope.record_model(path, out, on=on, inputs={"x": np.array([2, 3, 4], np.float32)})
    body_rows = query_rows(
        out,
        "select o.name, graph, iteration, max from ops o join tensors t on t.op = o.id "
        "where graph is not null order by o.id",
    )
    branch_rows = [
        (row["name"], row["iteration"], round(row["max"], 2)) for row in body_rows if row["graph"].endswith("branch")
    ]
    assert branch_rows == [("grown_node", 0, 16), ("grown_node", 1, 64), ("less_node", 2, 60), ("root_node", 2, 7.75)]
    assert [row["iteration"] for row in body_rows if row["name"] == "more_node"] == [0, 1, 2]
    opscope.record_model(path, out, on=on, inputs={"x": np.array([2, 1, 4], np.float32)}, overwrite=True)
    origin = opscope.find_nan(out).origin
    assert (origin.name, origin.iteration, origin.graph) == ("root_node", 2, "last_node/body/next_node/else_branch")


@parametrize_target
@pytest.mark.parametrize("control", ["If", "Loop"])
def test_a_body_reads_constant_nodes_of_the_enclosing_graph(out, tmp_path, on, control):
    def make_constant_node(name, value):
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))

    body_nodes = [
        make_onnx_node("Unsqueeze", "x,axes", "row"),
        make_onnx_node("Mul", "row,three", "tripled"),
        make_onnx_node("Sub", "tripled,root", "lowered"),
        make_onnx_node("Squeeze", "lowered,axes", "less"),
        make_onnx_node("Log", "less", "logged"),
    ]
    nodes = [
        make_constant_node("three", np.float32(3)),
        make_constant_node("axes", [0]),
        make_constant_node("sixteen", np.float32(16)),
    ]
    nodes.append(make_onnx_node("Sqrt", "sixteen", "root"))
    if control == "If":
        branches = (
            make_onnx_graph(body_nodes, [], [make_value_info("logged", [3])]),
            make_onnx_graph([make_onnx_node("Neg", "x", "other")], [], [make_value_info("other", [3])]),
        )
        nodes.append(make_onnx_node("If", "yes", "y", then_branch=branches[0], else_branch=branches[1]))
    else:
        body_inputs = [
            make_value_info("i", [], TensorProto.INT64),
            make_value_info("going", [], TensorProto.BOOL),
            make_value_info("state", [3]),
        ]
        body_outputs = [make_value_info("still", [], TensorProto.BOOL), make_value_info("logged", [3])]
        body = make_onnx_graph([*body_nodes, make_onnx_node("Identity", "going", "still")], body_inputs, body_outputs)
        nodes.append(make_onnx_node("Loop", "rounds,yes,x", "y", body=body))
    onnx_graph = make_onnx_graph(
        nodes,
        [make_value_info("x", [3]), make_value_info("yes", [], TensorProto.BOOL)],
        [make_value_info("y", [3])],
        rounds=2,
    )
    inputs = {"x": np.float32([1, 2, 3]), "yes": np.array(True)}
    opscope.record_model(save_onnx_model(tmp_path / "m.onnx", onnx_graph), out, on=on, inputs=inputs, tensors=True)
    origin = opscope.find_nan(out).origin
    assert (origin.name, origin.inputs[0].numpy().tolist()) == ("logged_node", [-1, 2, 5])
    assert opscope.check(out).culprit is None


@parametrize_target
def test_nan_is_attributed_to_the_node_and_not_to_the_mask(out, tmp_path, on):
    nodes = [
        make_onnx_node("Add", "x,mask", "masked"),
        make_onnx_node("Softmax", "masked", "p"),
        make_onnx_node("Div", "p,d", "q"),
        make_onnx_node("Sin", "q", "y"),
    ]
    mask = np.array([0, 0, -np.inf], np.float32)
    path = save_onnx_model(
        tmp_path / "m.onnx",
        make_onnx_graph(
            nodes, [make_value_info("x", [2, 3]), make_value_info("d", [3])], [make_value_info("y")], mask=mask
        ),
    )
    for divisor, expected_name in (([1, 1, 1], None), ([1, 1, 0], "q_node")):
        opscope.record_model(
            path, out, on=on, inputs={"x": make_random_array(2, 3), "d": np.float32(divisor)}, overwrite=True
        )
        actual_origin = opscope.find_nan(out).origin
        assert expected_name in (actual_origin.fused or [actual_origin.name] if actual_origin else [None])


@parametrize_target
@pytest.mark.parametrize("options", [{"tensors": True}, {"check": True}])
def test_check_passes_healthy_kernels(out, model_path, on, options):
    opscope.record_model(model_path, out, on=on, inputs=INPUTS, **options)
    result = opscope.check(out)
    assert result.culprit is None
    assert result.checked >= 4


def test_filters_and_several_batches(out, model_path, tmp_path):
    np.savez(tmp_path / "a.npz", **INPUTS)
    np.save(tmp_path / "b.npy", INPUTS["x"][:1])
    for batch_size in (10, 2):
        directory = tmp_path / "data" / f"test_data_set_{batch_size}"
        directory.mkdir(parents=True)
        (directory / "input_0.pb").write_bytes(
            numpy_helper.from_array(make_random_array(batch_size, 3, 10, 10)).SerializeToString()
        )
    inputs = [argument for name in ("a.npz", "b.npy", "data") for argument in ("--inputs", tmp_path / name)]
    assert (
        run_cli(
            "record", "-o", out, "--on", "onnxruntime:opt=none", "--type", "relu", "--steps", "1-", *inputs, model_path
        ).returncode
        == 0
    )
    op_rows = query_rows(
        out, 'select o.step, name, shape[1] as batch from ops o join "values" v on v.op = o.id order by o.id'
    )
    assert [tuple(row.values()) for row in op_rows] == [
        (s, n, b) for s, b in ((1, 1), (2, 2), (3, 10)) for n in ("r0_node", "r1_node")
    ]


def test_filters_match_nodes_inside_fused_kernels(out, model_path):
    opscope.record_model(model_path, out, inputs=INPUTS, type="conv|fusedconv", name="^r0_node$")
    assert query_column(out, "select name from ops") == ["c0_node"]


def test_random_inputs_follow_the_seed(tmp_path, model_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        opscope.record_model(model_path, tmp_path / name, sizes={"x": (2, 3, 10, 10)}, seed=seed)
    assert opscope.compare(tmp_path / "a", tmp_path / "b").verdict == "identical"
    assert opscope.compare(tmp_path / "a", tmp_path / "c").culprit.type == "input"


@pytest.mark.parametrize("on", ["onnxruntime", "reference"])
def test_rare_types_and_containers(out, tmp_path, on):
    nodes = [
        make_onnx_node("Cast", "half", "wide", to=FLOAT),
        make_onnx_node("Cast", "wide", "eight", to=TensorProto.FLOAT8E4M3FN),
        make_onnx_node("Cast", "wide", "four", to=TensorProto.INT4),
        make_onnx_node("SequenceConstruct", "wide,wide", "both"),
        make_onnx_node("Optional", "wide", "maybe"),
        make_onnx_node("StringConcat", "text,text", "twice"),
        make_onnx_node("Cast", "four", "back", to=FLOAT),
        make_onnx_node("ConcatFromSequence", "both", "joined", axis=0),
        make_onnx_node("OptionalGetElement", "maybe", "surely"),
    ]
    outputs = [
        make_value_info("eight", None, TensorProto.FLOAT8E4M3FN),
        make_value_info("twice", None, TensorProto.STRING),
        *map(make_value_info, ("back", "joined", "surely")),
    ]
    path = save_onnx_model(
        tmp_path / "m.onnx",
        make_onnx_graph(
            nodes,
            [make_value_info("half", [3], TensorProto.BFLOAT16), make_value_info("text", [2], TensorProto.STRING)],
            outputs,
        ),
    )
    np.savez(tmp_path / "in.npz", half=np.array([-1, 2, 3], ml_dtypes.bfloat16), text=np.array(["a", "é"]))
    opscope.record_model(path, out, on=on, inputs=tmp_path / "in.npz", tensors=True)
    named_tensors = list_named_tensors(out)
    assert bytes(dict(named_tensors)["twice"].numpy()).decode() == "aa\0éé"
    assert dict(named_tensors)["eight"].dtype == "float8_e4m3fn"
    for name in ("half", "eight", "four", "both", "back", "surely"):
        assert [tensor.numpy().tolist() for key, tensor in named_tensors if key == name] == [[-1, 2, 3]] * (
            2 if name == "both" else 1
        )
    assert not opscope.open_run(out).notes


@parametrize_target
def test_external_weights(out, tmp_path, on):
    path = save_onnx_model(
        tmp_path / "model" / "m.onnx",
        make_conv_graph(),
        save_as_external_data=True,
        location="w.data",
        size_threshold=0,
    )
    opscope.record_model(path, out, on=on, inputs=INPUTS)
    assert query_column(out, "select max from tensors where name = 'w2'") == [
        (make_random_array(40, 24, 1, 1) / np.float32(4)).max()
    ]
    assert sorted(file.name for file in path.parent.iterdir()) == ["m.onnx", "w.data"]
    (path.parent / "w.data").unlink()
    with pytest.raises(opscope.UsageError, match=r"weights in w\.data, which is missing"):
        opscope.record_model(path, tmp_path / "other", on=on, inputs=INPUTS)


def test_openvino_ir(out, model_path, tmp_path):
    openvino.save_model(openvino.Core().read_model(model_path), tmp_path / "net.xml", compress_to_fp16=False)
    opscope.record_model(tmp_path / "net.xml", out, on="openvino:precision=f32", inputs=INPUTS)
    assert "openvino.Convolution" in query_column(out, "select type from ops")
    opscope.record_model(model_path, tmp_path / "ort", inputs=INPUTS)
    assert opscope.compare(tmp_path / "ort", out).verdict == "rounding"
    assert (
        opscope.compare(
            tmp_path / "net.xml", on=["openvino:precision=f32", "openvino:precision=bf16"], inputs=INPUTS
        ).culprit
        is None
    )
    (tmp_path / "net.bin").unlink()
    with pytest.raises(opscope.UsageError, match=r"net\.bin, which is missing"):
        opscope.record_model(tmp_path / "net.xml", tmp_path / "other", inputs=INPUTS)


def test_sessions_created_by_the_program_are_recorded_and_restored(out, model_path, tmp_path):
    session, original_run = onnxruntime.InferenceSession(model_path.read_bytes()), onnxruntime.InferenceSession.run
    unrecorded = session.run(None, INPUTS)[0]
    with record_strictly(out):
        line = get_current_line() + 1
        results = [session.run(["y"], INPUTS)[0], session.run(None, {"x": INPUTS["x"][:1].tolist()})[0]]
    assert results[0].tobytes() == unrecorded.tobytes()
    assert query_rows(out, "select distinct step, line from ops order by 1") == [
        {"step": step, "line": line} for step in (0, 1)
    ]
    assert onnxruntime.InferenceSession.run is original_run
    with record_strictly(tmp_path / "openvino"):
        float32_config = {"INFERENCE_PRECISION_HINT": "f32"}
        openvino.Core().compile_model(model_path, "CPU", float32_config)(INPUTS)
        compiled = openvino.compile_model(openvino.Core().read_model(model_path), "CPU", float32_config)
        compiled.create_infer_request().infer([INPUTS["x"][:1]])
    result = opscope.compare(out, tmp_path / "openvino")
    assert (result.verdict, result.coverage.steps) == ("rounding", [0, 1])


IMPORT_CHECK_SCRIPT = """
import os, sys
class Spy:
    def find_spec(self, name, *_):
        variable = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}.get(name)
        if variable:
            print(name, os.environ.get(variable), flush=True)
            if os.environ.get(variable) != "1":
                os._exit(3)  # The runtime must not load with its reports on.
sys.meta_path.insert(0, Spy())
import opscope
"""


@pytest.mark.parametrize(
    "use",
    [
        "opscope.compare(MODEL, on=['onnxruntime', 'openvino'], sizes={'batch': 1})",
        "with opscope.record(OUT): import onnxruntime, openvino",
    ],
)
def test_telemetry_is_disabled_before_a_runtime_is_imported(out, model_path, use):
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    code = f"{IMPORT_CHECK_SCRIPT}\nMODEL, OUT = {str(model_path)!r}, {str(out)!r}\n{use}"
    completed = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )
    assert set(completed.stdout.splitlines()) == {"onnxruntime 1", "openvino 1"}


def test_a_telemetry_release_that_ignores_the_opt_out_is_not_imported(out, model_path, tmp_path):
    (tmp_path / "openvino_telemetry-2025.2.0.dist-info").mkdir()
    (tmp_path / "openvino_telemetry-2025.2.0.dist-info" / "METADATA").write_text("Version: 2025.2.0\n")
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('openvino_telemetry was imported')")
    completed = run_cli("record", "-o", out, "--on", "openvino", "--size", "batch=1", model_path, cwd=tmp_path)
    assert completed.returncode == 0, completed.stderr


def test_a_script_that_uses_a_runtime(out, model_path, tmp_path):
    source = f"""
        import numpy, onnxruntime
        session = onnxruntime.InferenceSession({str(model_path)!r})
        print(session.run(None, {{"x": numpy.full((1, 3, 10, 10), numpy.nan, "f")}}))
    """
    assert run_cli("record", "-o", out, write_script(tmp_path, source)).returncode == 0
    assert parse_strict_json(run_cli("nan", out, "--json").stdout)["origin"]["type"] == "input"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"inputs": {"X": INPUTS["x"]}},
            r"contains 'X', which is not a model input. The model takes x \(float32\[batch, 3, 10, 10\]\)",
        ),
        ({"inputs": {}}, "lacks the input 'x'"),
        ({"inputs": {"x": INPUTS["x"][0]}}, r"has the shape \[3, 10, 10\], and the model takes \[batch, 3, 10, 10\]"),
        ({"inputs": {"x": INPUTS["x"].astype(float)}}, "is float64, and the model takes float32"),
        ({"inputs": __file__}, "cannot read the inputs"),
        ({}, "dynamic sizes.*--size batch=1"),
        ({"sizes": {"bach": 1}}, "'bach' is neither"),
        ({"sizes": {"batch": 10**9}}, "more than 2"),
        ({"on": "tensorrt"}, "is not a target"),
        ({"on": "onnxruntime:opt=fast"}, "opt cannot be 'fast'"),
        ({"on": "openvino:opt=none"}, "is not an option of openvino"),
    ],
)
def test_invalid_input_is_reported_and_creates_no_run(out, model_path, given, message):
    with pytest.raises(opscope.UsageError, match=message):
        opscope.record_model(model_path, out, **given)
    assert not out.exists()


@parametrize_target
def test_an_unknown_operator_and_a_non_onnx_file_are_rejected(out, tmp_path, on):
    path = save_onnx_model(
        tmp_path / "m.onnx",
        make_onnx_graph(
            [helper.make_node("Frobnicate", ["x"], ["y"])], [make_value_info("x", [1])], [make_value_info("y")]
        ),
    )
    completed = run_cli("record", "-o", out, "--on", on, path)
    assert completed.returncode == 2
    assert "Frobnicate" in completed.stderr
    assert "Traceback" not in completed.stderr
    assert not out.exists()
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(opscope.UsageError, match="ONNX"):
        opscope.record_model(path, out, on=on)


@given(st.text("onxruntime:opt=,1 x", max_size=24))
def test_any_target_or_size_is_parsed_or_rejected(text):
    for parse in (lambda: parse_runtime_target(f"onnxruntime:{text}"), lambda: parse_input_size_options([text])):
        try:
            parsed = parse()
        except opscope.UsageError:
            continue
        assert all(parsed if isinstance(parsed, dict) else parsed.options.values())
