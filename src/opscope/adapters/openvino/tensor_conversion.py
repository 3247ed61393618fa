"""Convert between OpenVINO tensors and NumPy arrays. By default, OpenVINO would return bfloat16 as float16 with the
same bits.
"""

from typing import Any

import numpy as np
import openvino
from onnx import TensorProto, helper, numpy_helper

_EXTENSION_ELEMENT_TYPES = {
    "bf16": TensorProto.BFLOAT16,
    "f8e4m3": TensorProto.FLOAT8E4M3FN,
    "f8e5m2": TensorProto.FLOAT8E5M2,
    "f8e8m0": TensorProto.FLOAT8E8M0,
    "f4e2m1": TensorProto.FLOAT4E2M1,
    "i4": TensorProto.INT4,
    "u4": TensorProto.UINT4,
}


def to_numpy_dtype(element_type: openvino.Type) -> np.dtype:
    name = element_type.get_type_name()
    if name in _EXTENSION_ELEMENT_TYPES:
        return helper.tensor_dtype_to_np_dtype(_EXTENSION_ELEMENT_TYPES[name])
    return np.dtype(object) if name == "string" else np.dtype(element_type.to_dtype())


def to_array(tensor: Any) -> np.ndarray:
    """Convert a tensor or a constant to an array, which may share its memory."""
    name = tensor.get_element_type().get_type_name()
    if name == "string":
        return np.asarray(tensor.str_data if hasattr(tensor, "str_data") else tensor.get_value_strings(), object)
    if name not in _EXTENSION_ELEMENT_TYPES:
        return np.asarray(tensor.data)
    return numpy_helper.to_array(
        TensorProto(data_type=_EXTENSION_ELEMENT_TYPES[name], dims=list(tensor.shape), raw_data=tensor.data.tobytes())
    )


def to_tensor(array: np.ndarray, element_type: openvino.Type) -> Any:
    if element_type.get_type_name() not in _EXTENSION_ELEMENT_TYPES:
        return array.astype(str) if array.dtype.kind == "O" else array
    tensor = openvino.Tensor(element_type, list(array.shape))
    tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    return tensor
