"""Tests that the instrumented copy of an inference session matches the original, or that the run reports a mismatch."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import openvino
import openvino.opset13 as ops
import pytest
from onnx import TensorProto, helper
from openvino.op.util import Variable, VariableInfo
from support.onnx_models import make_onnx_graph, make_onnx_node, make_random_array, make_value_info, save_onnx_model
from support.run_helpers import query_column

import opscope
from opscope.analysis.recording_completeness import describe_incomplete_recording

WEIGHT = np.abs(make_random_array(64, 64))
INPUTS = {"x": np.ones((2, 64), np.float32)}
FLOAT32_CONFIG = {"INFERENCE_PRECISION_HINT": "f32"}


def get_gaps(run_path):
    return describe_incomplete_recording(opscope.open_run(run_path))


def assert_copy_matches_session(run_path):
    run = opscope.open_run(run_path)
    assert not describe_incomplete_recording(run)
    assert run.metadata["observation_error"] == 0
    assert not len(run.find_non_finite_scan_ids())


def save_log_model(path, weight, inputs=(), **options):
    """Save a model that computes log(x @ `weight`), which is NaN if `weight` is negative."""
    nodes = [make_onnx_node("MatMul", "x,w", "h"), make_onnx_node("Log", "h", "y")]
    return save_onnx_model(
        path,
        make_onnx_graph(nodes, [make_value_info("x", ["n", 64]), *inputs], [make_value_info("y", ["n", 64])], w=weight),
        **options,
    )


def create_shared_options(value):
    options = onnxruntime.SessionOptions()
    options.add_initializer("w", value)
    return options


@pytest.mark.parametrize("method", ["shared", "external", "file_in_memory"])
def test_a_replaced_initializer_is_recorded(out, tmp_path, method):
    path = save_log_model(tmp_path / "m.onnx", -WEIGHT, save_as_external_data=method != "shared", location="w.data")
    (tmp_path / "w.data").unlink(missing_ok=True)
    value, data_bytes = onnxruntime.OrtValue.ortvalue_from_numpy(WEIGHT), WEIGHT.tobytes()
    with opscope.record(out):
        options = create_shared_options(value) if method == "shared" else onnxruntime.SessionOptions()
        if method == "external":
            options.add_external_initializers(["w"], [value])
        if method == "file_in_memory":
            options.add_external_initializers_from_files_in_memory(["w.data"], [data_bytes], [len(data_bytes)])
        onnxruntime.InferenceSession(path, options).run(None, INPUTS)
    assert_copy_matches_session(out)
    assert query_column(out, "select max from tensors where name = 'w'") == [WEIGHT.max()]


@pytest.mark.parametrize("file_weight", [-WEIGHT, 2 * WEIGHT], ids=["nan", "finite"])
def test_a_copy_that_differs_is_reported_and_its_nan_is_not(out, tmp_path, file_weight):
    value = onnxruntime.OrtValue.ortvalue_from_numpy(WEIGHT)
    session = onnxruntime.InferenceSession(
        save_log_model(tmp_path / "m.onnx", file_weight), create_shared_options(value)
    )
    with opscope.record(out, tensors=True):
        [expected] = session.run(None, INPUTS)
    run = opscope.open_run(out)
    assert "observed copy" in get_gaps(out)[0]
    assert not len(run.find_non_finite_scan_ids())
    assert np.array_equal(run.tensor(query_column(out, "select value from marks where role = 'output'")[0]), expected)


def test_a_nan_that_the_copy_confirms_keeps_its_origin(out, tmp_path):
    with opscope.record(out):
        onnxruntime.InferenceSession(save_log_model(tmp_path / "m.onnx", -WEIGHT)).run(None, INPUTS)
    assert not get_gaps(out)
    assert opscope.find_nan(out).origin.name == "y_node"


def test_a_lora_adapter_and_a_fed_initializer_are_recorded(out, tmp_path):
    path = save_log_model(tmp_path / "m.onnx", WEIGHT, [make_value_info("w", [64, 64])])
    adapter_weight, content = 3 * WEIGHT, onnxruntime.AdapterFormat()
    parameters = {"w": onnxruntime.OrtValue.ortvalue_from_numpy(adapter_weight)}
    content.set_parameters(parameters)
    content.export_adapter(str(tmp_path / "lora.onnx_adapter"))
    with opscope.record(out):
        session, adapter = onnxruntime.InferenceSession(path), onnxruntime.LoraAdapter()
        adapter.Load(str(tmp_path / "lora.onnx_adapter"))
        run_options = onnxruntime.RunOptions()
        run_options.add_active_adapter(adapter)
        results = [session.run(None, INPUTS), session.run(None, INPUTS | {"w": 2 * WEIGHT})]
        results += [session.run(None, INPUTS, run_options), session.run(None, INPUTS)]
    assert len({result[0].tobytes() for result in results}) == 3
    assert_copy_matches_session(out)


def test_dimension_overrides_and_a_change_of_providers_reach_the_copy(out, tmp_path):
    nodes = [
        make_onnx_node("Shape", "x", "sizes"),
        make_onnx_node("Reshape", "x,sizes", "same"),
        make_onnx_node("Neg", "same", "y"),
    ]
    path = save_onnx_model(
        tmp_path / "m.onnx", make_onnx_graph(nodes, [make_value_info("x", ["n", 64])], [make_value_info("y")])
    )
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    with opscope.record(out):
        session = onnxruntime.InferenceSession(path, options, disabled_optimizers=["ConstantFolding"])
        session.run(None, INPUTS)
        session.set_providers(["CPUExecutionProvider"])  # The new native session has no disabled optimizers.
        session.run(None, INPUTS)
    assert_copy_matches_session(out)
    assert query_column(out, "select step from ops where type = 'onnx.Shape'") == [0]


def test_a_model_file_that_was_replaced_is_reported(out, tmp_path):
    with opscope.record(out):
        session = onnxruntime.InferenceSession(save_log_model(tmp_path / "m.onnx", WEIGHT))
        save_log_model(tmp_path / "m.onnx", -WEIGHT[:, :3])
        session.run(None, INPUTS)
    assert "was changed or removed" in get_gaps(out)[0]


def test_a_model_in_the_hugging_face_cache_layout_is_recorded(out, tmp_path):
    path = save_log_model(tmp_path / "snapshot" / "m.onnx", WEIGHT, save_as_external_data=True, location="w.data")
    (tmp_path / "blobs").mkdir()
    for index, file in enumerate([path, path.with_name("w.data")]):
        file.rename(tmp_path / "blobs" / f"hash{index}")
        file.symlink_to(f"../blobs/hash{index}")
    with opscope.record(out):
        onnxruntime.InferenceSession(path).run(None, INPUTS)
    opscope.record_model(path, tmp_path / "file", inputs=INPUTS)
    for run_path in (out, tmp_path / "file"):
        assert_copy_matches_session(run_path)
        assert query_column(run_path, "select max from tensors where name = 'w'") == [WEIGHT.max()]


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_model_in_ort_format_is_recorded(out, tmp_path, as_bytes):
    options, path = onnxruntime.SessionOptions(), tmp_path / "m.ort"
    options.optimized_model_filepath = str(path)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(save_log_model(tmp_path / "m.onnx", -WEIGHT), options)
    with opscope.record(out):
        onnxruntime.InferenceSession(path.read_bytes() if as_bytes else path).run(None, INPUTS)
    assert not get_gaps(out)
    assert opscope.find_nan(out).origin.name == "y_node"


def create_accumulator_model(initial_value):
    """state += x; y = sqrt(2.5 + initial_value - state), which is NaN in the third inference without a reset."""
    info = VariableInfo()
    info.data_shape, info.data_type, info.variable_id = openvino.PartialShape([4]), openvino.Type.f32, "state"
    variable, x = Variable(info), ops.parameter([4], np.float32, name="x")
    x.output(0).get_tensor().set_names({"x"})
    total = ops.add(ops.read_value(ops.constant(np.full(4, initial_value, np.float32)), variable), x, name="total")
    y = ops.sqrt(ops.subtract(ops.constant(np.full(4, 2.5 + initial_value, np.float32)), total), name="root")
    return openvino.Model([ops.result(y)], [ops.assign(total, variable)], [x], "accumulator")


@pytest.mark.parametrize("steps", [None, "1,3,5-"])
@pytest.mark.parametrize("initial_value", [0, 7])
def test_openvino_state_follows_each_request(out, initial_value, steps):
    x = {"x": np.ones(4, np.float32)}
    with opscope.record(out, steps=steps):
        compiled = openvino.Core().compile_model(create_accumulator_model(initial_value), "CPU", FLOAT32_CONFIG)
        first, second = compiled.create_infer_request(), compiled.create_infer_request()
        for request in (first, second, first, second):
            request.infer(x)
        first.reset_state()
        second.query_state()[0].reset()
        for request in (first, second, first):
            request.infer(x)
        first.reset_state()
        first.query_state()[0].state = openvino.Tensor(np.full(4, -5, np.float32))
        assert first.infer(x)[0] == pytest.approx(np.sqrt(6.5 + initial_value))
    assert_copy_matches_session(out)


def test_a_stateful_model_file_keeps_its_state_between_batches(out, tmp_path):
    openvino.save_model(create_accumulator_model(0), tmp_path / "m.xml", compress_to_fp16=False)
    batches = [{"x": np.ones(4, np.float32)}] * 4
    opscope.record_model(tmp_path / "m.xml", out, on="openvino:precision=f32", inputs=batches, steps="1-")
    origin = opscope.find_nan(out).origin
    assert (origin.name, origin.step, get_gaps(out)) == ("root", 2, [])


def test_a_body_that_is_not_recorded_is_reported(out, tmp_path):
    branches = [
        make_onnx_graph([make_onnx_node(kind, "x", kind)], [], [make_value_info(kind, [3])]) for kind in ("Neg", "Abs")
    ]
    nodes = [make_onnx_node("If", "flag", "y", then_branch=branches[0], else_branch=branches[1])]
    path = save_onnx_model(
        tmp_path / "m.onnx",
        make_onnx_graph(
            nodes, [make_value_info("x", [3]), make_value_info("flag", [], TensorProto.BOOL)], [make_value_info("y")]
        ),
    )
    openvino.save_model(openvino.Core().read_model(path), tmp_path / "m.xml")
    opscope.record_model(tmp_path / "m.xml", out, inputs={"x": make_random_array(3), "flag": np.array(True)})
    assert "The body of the node" in get_gaps(out)[0]
    body = make_onnx_graph(
        [make_onnx_node("Neg", "item", "negated")], [make_value_info("item", [3])], [make_value_info("negated", [3])]
    )
    nodes = [
        make_onnx_node("SequenceConstruct", "x,x", "items"),
        make_onnx_node("SequenceMap", "items", "mapped", body=body),
        make_onnx_node("ConcatFromSequence", "mapped", "y", axis=0),
    ]
    path = save_onnx_model(
        tmp_path / "map.onnx", make_onnx_graph(nodes, [make_value_info("x", [3])], [make_value_info("y")])
    )
    opscope.record_model(path, out, on="reference", overwrite=True)
    assert get_gaps(out) == ["The body of the node mapped_node was left unrecorded."]


RMS_NORM = """
<ir_version: 10, opset_import: ["" : 17]>
rms_norm (float[4, 64] x) => (float[4, 64] y) <float two = {2}> {
    [narrow] half = Cast<to = 10>(x)
    [narrow_two] exponent = Cast<to = 10>(two)
    [square] squared = Pow(half, exponent)
    [mean] variance = ReduceMean<axes = [-1]>(squared)
    [root] root = Sqrt(variance)
    [normalise] scaled = Div(half, root)
    [widen] y = Cast<to = 1>(scaled)
}
"""


@pytest.mark.parametrize("on", ["onnxruntime", "onnxruntime:opt=none"])
@pytest.mark.parametrize(("largest_input", "expected_node"), [(255, None), (500, "square"), (1e5, "narrow")])
def test_a_float16_overflow_masked_by_float32_execution_is_reported(out, tmp_path, on, largest_input, expected_node):
    x = make_random_array(4, 64)
    x[1, 7] = largest_input
    onnx.save(onnx.parser.parse_model(RMS_NORM), tmp_path / "m.onnx")
    opscope.record_model(tmp_path / "m.onnx", out, on=on, inputs={"x": x})
    gaps = get_gaps(out)
    assert f"float16 node {expected_node} in float32" in gaps[0] if expected_node else not gaps


def test_large_float32_values_in_a_float16_model_are_not_reported(out, tmp_path):
    nodes = [make_onnx_node("Cast", "x", "wide", to=TensorProto.FLOAT), make_onnx_node("Mul", "wide,wide", "y")]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT16, [2])]
    path = save_onnx_model(tmp_path / "m.onnx", make_onnx_graph(nodes, inputs, [make_value_info("y")]))
    opscope.record_model(path, out, inputs={"x": np.float16([1, 500])})
    assert_copy_matches_session(out)
