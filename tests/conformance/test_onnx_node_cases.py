"""Tests that each ONNX node test case that a runtime passes without recording also passes while it is recorded."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from support.run_helpers import sample_cases

import opscope
from opscope.adapters.onnx.model_loading_and_subgraphs import OnnxModel
from opscope.adapters.onnx.trace_types import RuntimeValue
from opscope.adapters.runtime_loader import load_runtime
from opscope.backend.runtime_target import parse_runtime_target

# The sampling stride of each target, for single-node cases and for cases expanded into graphs.
SAMPLING_STRIDES = {"onnxruntime": (7, 29), "openvino:precision=f32": (31, 301)}
# OpenVINO 2026.5 crashes on these cases even without opscope, by heap corruption or division by zero.
OPENVINO_CRASH_CASES = {
    "test_constant_pad_negative_pads",
    "test_groupedmatmul_transB_empty_0_2_expanded",
    "test_groupedmatmul_zero_tokens_expanded",
}
# The body of an opset 8 Scan has a batch axis and is not executed separately.
EXPECTED_GAPS = {"test_scan_sum": ["The body of the node y was left unrecorded."]}


def to_numpy_value(value):
    return (
        numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
        if np.isscalar(value)
        else value
    )


def to_stored_arrays(values):
    return [tensor_ref.content() for value in values for tensor_ref in RuntimeValue(to_numpy_value(value)).tensor_refs]


def are_outputs_close(actual, expected, case):
    return len(actual) == len(expected) and all(
        actual_array.shape == expected_array.shape
        and np.allclose(
            actual_array.astype(complex), expected_array.astype(complex), case.rtol, case.atol, equal_nan=True
        )
        for actual_array, expected_array in zip(actual, expected, strict=True)
    )


@pytest.mark.parametrize("on", SAMPLING_STRIDES)
def test_node_cases(tmp_path, on):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        available_cases = [
            case for case in collect_testcases() if on == "onnxruntime" or case.name not in OPENVINO_CRASH_CASES
        ]
    cases = sample_cases((case for case in available_cases if "_expanded" not in case.name), SAMPLING_STRIDES[on][0])
    cases += sample_cases((case for case in available_cases if "_expanded" in case.name), SAMPLING_STRIDES[on][1])
    runtime, passed_count, failures = load_runtime(parse_runtime_target(on)), 0, []
    for case in cases:
        inputs, outputs = case.data_sets[0]
        feeds = dict(zip((proto.name for proto in case.model.graph.input), map(to_numpy_value, inputs), strict=False))
        case.model.ir_version = min(case.model.ir_version, 11)
        try:
            if not are_outputs_close(
                to_stored_arrays(runtime.compile_model(OnnxModel(case.model))(feeds).values()),
                to_stored_arrays(outputs),
                case,
            ):
                continue
        except opscope.TargetError:
            continue
        onnx.save(case.model, tmp_path / "model.onnx")
        try:
            run = opscope.open_run(
                opscope.record_model(
                    tmp_path / "model.onnx", tmp_path / "run", on=on, inputs=feeds, tensors=True, overwrite=True
                ).path
            )
            marks = run.read_table("marks").to_pylist()
            actual = [run.tensor(mark["value"]).numpy() for mark in marks if mark["role"] == "output"]
            is_random = any(
                proto.op_type in ("Dropout", "Bernoulli", "RandomUniformLike") for proto in case.model.graph.node
            )
            problems = [note for note in run.notes if "unrecorded" in note or ("Observing" in note and not is_random)]
            problems += [] if are_outputs_close(actual, to_stored_arrays(outputs), case) else ["other outputs"]
        except opscope.OpscopeError as error:
            problems = [str(error)]
        failures += [(case.name, problems)] if problems != EXPECTED_GAPS.get(case.name, []) else []
        passed_count += not problems
    print(f"{passed_count} of {len(cases)} cases run on {on} and were recorded")
    assert not failures, "\n".join(map(str, failures))
    assert passed_count > len(cases) / 2
