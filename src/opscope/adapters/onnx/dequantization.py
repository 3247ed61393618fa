"""Dequantize the outputs of quantized operators, so that they can be compared with those of a float model."""

from collections.abc import MutableMapping

import numpy as np
from onnx import NodeProto

from opscope.adapters.onnx.trace_types import GraphKernel, RuntimeValue

# The input index of each operator's output scale. The zero point is the next input.
_OUTPUT_SCALE_INDICES = {
    "QLinearConcat": 0,
    "QuantizeLinear": 1,
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), 3),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    "QGemm": 7,
}


def add_dequantized_output(
    kernel: GraphKernel, producer: NodeProto, scope: MutableMapping[str, RuntimeValue], channels_last: bool = False
) -> None:
    """Append the dequantized first output of `kernel`, which the node `producer` computes, to its outputs and to
    `scope`.
    """
    scale_index, output_name = (
        _OUTPUT_SCALE_INDICES.get(producer.op_type, len(producer.input)),
        next(iter(kernel.outputs), ""),
    )
    quantization_parameters = [
        scope[parameter].raw for parameter in producer.input[scale_index : scale_index + 2] if parameter in scope
    ]
    if (
        not quantization_parameters
        or any(parameter.size != 1 for parameter in quantization_parameters)
        or output_name not in scope
        or scope[output_name].raw.dtype.kind not in "iu"
    ):
        return
    scale, zero_point = (np.float32(parameter.item()) for parameter in [*quantization_parameters, np.zeros(1)][:2])
    dequantized = (scope[output_name].raw.astype(np.float32) - zero_point) * scale
    dequantized = np.moveaxis(dequantized, -1, 1) if channels_last and dequantized.ndim > 2 else dequantized
    scope[f"{output_name}:real"] = RuntimeValue(np.asarray(dequantized, order="C"), note="dequantised")
    kernel.outputs = [*kernel.outputs, f"{output_name}:real"]
