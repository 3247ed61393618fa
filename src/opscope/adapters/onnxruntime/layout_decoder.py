"""Convert ONNX Runtime's blocked, channels-last and quantized values to the logical values of the user's model."""

from collections.abc import MutableMapping
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from opscope.adapters.onnx import blocked_layout
from opscope.adapters.onnx.dequantization import add_dequantized_output
from opscope.adapters.onnx.model_loading_and_subgraphs import OnnxModel
from opscope.adapters.onnx.trace_types import GraphKernel, RuntimeValue
from opscope.adapters.onnxruntime.optimized_graph_mapping import NCHWC_DOMAIN

_PROBE_CHANNEL_COUNT = 17
_CHANNELS_LAST_PRESERVING_OP_TYPES = (
    "QLinearAdd",
    "QLinearMul",
    "QLinearSigmoid",
    "QLinearLeakyRelu",
    "NhwcMaxPool",
    "QLinearConcat",
)


class OnnxRuntimeLayoutDecoder:
    """Tracks the layout of each value of the optimized graph."""

    def __init__(self, original_model: OnnxModel, temporary_directory: Path) -> None:
        self._original_model, self._temporary_directory = original_model, temporary_directory
        self._channel_counts: dict[str, int] = {}
        self._channels_last_names: set[str] = set()

    @cached_property
    def _block_size(self) -> int:
        """The channel block size. The runtime does not report it, so it is derived from the padding of a small
        convolution.
        """
        weight = numpy_helper.from_array(np.ones((_PROBE_CHANNEL_COUNT, 1, 3, 3), np.float32), "w")
        input_info, output_info = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
            for name, shape in (("x", [1, 1, 8, 8]), ("y", None))
        )
        graph = helper.make_graph(
            [helper.make_node("Conv", ["x", "w"], ["y"])], "probe", [input_info], [output_info], [weight]
        )
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(self._temporary_directory / "probe.onnx"), 4
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        padded_channel_count = max(
            tensor.dims[0]
            for tensor in OnnxModel.from_source(self._temporary_directory / "probe.onnx").initializers.values()
        )
        return {20: 4, 24: 8, 32: 16}[padded_channel_count]

    def _infer_unpadded_channel_count(
        self, kernel: GraphKernel, scope: MutableMapping[str, RuntimeValue]
    ) -> int | None:
        """Return the unpadded channel count of the output of `kernel`, or None if it is not blocked. Ordinary nodes
        propagate the blocked layout.
        """
        node = kernel.node
        input_channel_counts = [self._channel_counts[name] for name in kernel.inputs if name in self._channel_counts]
        if node.op_type == "ReorderOutput" or not (input_channel_counts or node.domain == NCHWC_DOMAIN):
            return None
        if node.op_type == "ReorderInput":
            return int(scope[node.input[0]].raw.shape[-1 if kernel.attributes.get("channels_last") else 1])
        if node.op_type == "Conv":
            weights = (self._original_model.initializers.get(name) for name in kernel.sources)
            filter_counts = (tensor.dims[0] for tensor in weights if tensor and len(tensor.dims) == 4)
            return next(filter_counts, None) or _get_conv_channel_count(
                scope[node.input[1]].raw, kernel, input_channel_counts
            )
        return sum(input_channel_counts) if node.op_type == "Concat" else max(input_channel_counts, default=1 << 30)

    def decode_outputs(self, kernel: GraphKernel, scope: MutableMapping[str, RuntimeValue]) -> None:
        """Set the logical arrays of the blocked outputs of `kernel`, and add its dequantized output."""
        channel_count = self._infer_unpadded_channel_count(kernel, scope)
        for name in kernel.outputs if channel_count else ():
            raw = scope[name].raw if name in scope else None
            if channel_count and isinstance(raw, np.ndarray) and raw.ndim == 4 and raw.shape[1] % self._block_size == 0:
                scope[name].logical_array, scope[name].block_size = (
                    blocked_layout.from_blocked_layout(raw, channel_count, self._block_size),
                    self._block_size,
                )
                self._channel_counts[name] = min(channel_count, raw.shape[1])
        add_dequantized_output(kernel, kernel.node, scope, self._is_channels_last(kernel))

    def _is_channels_last(self, kernel: GraphKernel) -> bool:
        node = kernel.node
        inherits_layout = (
            node.op_type in _CHANNELS_LAST_PRESERVING_OP_TYPES and not self._channels_last_names.isdisjoint(node.input)
        )
        declares_layout = node.op_type == "NhwcMaxPool" or (
            kernel.attributes.get("channels_last") and node.domain != NCHWC_DOMAIN
        )
        self._channels_last_names.update(node.output[:1] if inherits_layout or declares_layout else ())
        return bool(inherits_layout or declares_layout)


def _get_conv_channel_count(weight: np.ndarray, kernel: GraphKernel, input_channel_counts: list[int]) -> int:
    is_depthwise = kernel.attributes.get("group", 1) == weight.shape[0]
    return input_channel_counts[0] if input_channel_counts and is_depthwise else int(weight.shape[0])
