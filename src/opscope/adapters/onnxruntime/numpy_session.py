"""An inference session that accepts and returns NumPy arrays of every element type."""

import ctypes
import re
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from opscope.backend.runtime_target import NamedValues
from opscope.errors import TargetError

_NUMPY_TYPE_PATTERN = re.compile(r"tensor\((float|double|float16|bool|string|u?int(8|16|32|64)|complex(64|128))\)")
original_run = onnxruntime.InferenceSession.run
"""`InferenceSession.run` from before any recording patched it."""


def parse_onnxruntime_type_string(text: str) -> onnx.TypeProto:
    """Parse a type in the runtime's notation, such as `seq(tensor(float))`."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind in ("seq", "optional"):
        return (helper.make_sequence_type_proto if kind == "seq" else helper.make_optional_type_proto)(
            parse_onnxruntime_type_string(inner)
        )
    if kind == "map":
        key, _, value = inner.partition(",")
        return helper.make_map_type_proto(
            TensorProto.DataType.Value(key.upper()), parse_onnxruntime_type_string(value.strip())
        )
    return helper.make_tensor_type_proto(TensorProto.DataType.Value((inner or kind).upper()), None)


def _has_extension_dtype(value: Any) -> bool:
    """Return whether `value` is an array whose dtype is not built into NumPy, such as bfloat16."""
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ != "numpy"


def _to_ort_value(value: Any) -> onnxruntime.OrtValue:
    # An `OrtValue` of a sequence or of strings can only be created by running a model.
    if isinstance(value, list) or value.dtype.kind == "O":
        initializers = [
            numpy_helper.from_array(array, str(index))
            for index, array in enumerate(value if isinstance(value, list) else [value])
        ]
        node = helper.make_node(
            "SequenceConstruct" if isinstance(value, list) else "Identity",
            [initializer.name for initializer in initializers],
            ["output"],
        )
        graph = helper.make_graph([node], "value_factory", [], [onnx.ValueInfoProto(name="output")], initializers)
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        return session.run_with_ort_values(["output"], {})[0]
    if not _has_extension_dtype(value):
        return onnxruntime.OrtValue.ortvalue_from_numpy(value)
    tensor = numpy_helper.from_array(value)
    result = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(value.shape), tensor.data_type)
    ctypes.memmove(result.data_ptr(), tensor.raw_data, min(len(tensor.raw_data), result.tensor_size_in_bytes()))
    return result


def from_ort_value(value: Any) -> Any:
    """Convert an `OrtValue` to an array, or to None if it cannot be read. Return any other `value` unchanged."""
    if not isinstance(value, onnxruntime.OrtValue):
        return value
    if _NUMPY_TYPE_PATTERN.fullmatch(value.data_type()):
        return value.numpy()
    if not value.is_tensor() or value.device_name().lower() != "cpu":
        return None
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) if 0 not in value.shape() else b""
    return numpy_helper.to_array(TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data))


class NumpyInferenceSession:
    def __init__(self, model: str | bytes, options: onnxruntime.SessionOptions, **kwargs: Any) -> None:
        with TargetError.wrap_exceptions_as_target_error("ONNX Runtime cannot load the model"):
            self._session = onnxruntime.InferenceSession(model, options, enable_fallback=False, **kwargs)
        type_strings = {output.name: output.type for output in self._session.get_outputs()}
        self.output_types = {
            name: parse_onnxruntime_type_string(type_string) for name, type_string in type_strings.items()
        }
        # For an output with an extension dtype, `run` would raise or return the bit patterns as integers.
        self._extension_dtype_outputs = [
            name
            for name, type_string in type_strings.items()
            if type_string.startswith("tensor") and not _NUMPY_TYPE_PATTERN.search(type_string)
        ]
        self._standard_outputs = [name for name in type_strings if name not in self._extension_dtype_outputs]

    def __call__(self, feeds: NamedValues) -> NamedValues:
        results: NamedValues = dict.fromkeys(self.output_types)
        with TargetError.wrap_exceptions_as_target_error("ONNX Runtime failed"):
            if self._standard_outputs:
                converted_feeds = {
                    name: _to_ort_value(value) if _has_extension_dtype(value) else value
                    for name, value in feeds.items()
                }
                results |= zip(
                    self._standard_outputs,
                    original_run(self._session, self._standard_outputs, converted_feeds),
                    strict=True,
                )
            if self._extension_dtype_outputs:
                converted_feeds = {name: _to_ort_value(value) for name, value in feeds.items() if value is not None}
                values = self._session.run_with_ort_values(self._extension_dtype_outputs, converted_feeds)
                results |= zip(self._extension_dtype_outputs, map(from_ort_value, values), strict=True)
        return results
