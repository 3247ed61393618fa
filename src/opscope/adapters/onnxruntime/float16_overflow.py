"""Detect float16 overflows that ONNX Runtime hides by computing float16 nodes in float32."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import TensorProto

from opscope.adapters.onnx.model_loading_and_subgraphs import OnnxModel, get_node_name, iter_graph_and_nested_subgraphs
from opscope.adapters.onnx.trace_types import GraphKernel, RuntimeValue

_UPCAST_PREFIX = "InsertedPrecisionFreeCast_"
_OVERFLOW_THRESHOLD = 65520.0
"""The smallest magnitude that float16 rounds to infinity."""


def _get_declared_float16_names(proto: onnx.ModelProto) -> set[str]:
    graphs = list(iter_graph_and_nested_subgraphs(proto.graph))
    infos = (info for graph in graphs for info in (*graph.input, *graph.value_info, *graph.output))
    return {info.name for info in infos if info.type.tensor_type.elem_type == TensorProto.FLOAT16}


def _infer_float16_value_names(model: OnnxModel) -> set[str]:
    """Return the names of the model's float16 values."""
    has_float16 = (
        _get_declared_float16_names(model.proto)
        or any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.initializers.values())
        or any(
            attribute.name == "to" and attribute.i == TensorProto.FLOAT16
            for node in model.producers.values()
            for attribute in node.attribute
        )
    )
    if not has_float16:
        return set()
    try:
        return _get_declared_float16_names(onnx.shape_inference.infer_shapes(model.proto))
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):  # The runtime is more lenient.
        return _get_declared_float16_names(model.proto)


def _overflows_float16(value: RuntimeValue | None) -> bool:
    if value is None or not isinstance(array := value.raw, np.ndarray) or array.dtype != np.float32:
        return False
    magnitudes = np.abs(array)
    return bool(((magnitudes >= _OVERFLOW_THRESHOLD) & (magnitudes < np.inf)).any())


class Float16OverflowDetector:
    def __init__(self, original: OnnxModel) -> None:
        self._producers = original.producers
        self._nodes = {node.name: node for node in original.producers.values() if node.name}
        self._float16_names = _infer_float16_value_names(original)
        self._overflowed_names: set[str] = set()

    def _find_float16_outputs(self, kernel: GraphKernel) -> Iterator[tuple[str, str]]:
        """Yield the runtime's name and the model's name of each output that the model has in float16."""
        original_node = self._nodes.get(kernel.node.name)
        outputs_by_slot = dict(enumerate(original_node.output if original_node else ()))
        for slot, name in enumerate(kernel.node.output):
            if name.startswith(_UPCAST_PREFIX):
                yield name, name.removeprefix(_UPCAST_PREFIX)
            elif (
                original_name := outputs_by_slot.get(slot, kernel.original_output_names.get(name))
            ) in self._float16_names:
                yield name, str(original_name)

    def _find_inputs_with_removed_fp16_cast(self, kernel: GraphKernel, outputs: list[str]) -> Iterator[tuple[str, str]]:
        """Yield the runtime's name and the model's name of each input whose Cast to float16 the runtime has removed."""
        for node in filter(None, map(self._producers.get, outputs)):
            for name, original_name in zip(kernel.node.input, node.input, strict=False):
                producer = self._producers.get(original_name)
                if producer and producer.op_type == "Cast" and original_name in self._float16_names:
                    yield name, original_name

    def describe_overflow(self, kernel: GraphKernel, scope: Mapping[str, RuntimeValue]) -> str | None:
        """Return a message that names the node in which an overflow originates, or None if `kernel` has no overflow or
        only inherits one.
        """
        self._overflowed_names.difference_update(kernel.node.output)
        outputs = dict(self._find_float16_outputs(kernel))
        values = dict(self._find_inputs_with_removed_fp16_cast(kernel, list(outputs.values()))) | outputs
        overflowed_names = [name for name in values if _overflows_float16(scope.get(name))]
        is_inherited = not self._overflowed_names.isdisjoint(kernel.node.input)
        self._overflowed_names.update(name for name in overflowed_names if name in outputs)
        if not overflowed_names or is_inherited:
            return None
        producer = self._producers.get(values[overflowed_names[0]])
        return (
            f"ONNX Runtime computed the float16 node {get_node_name(producer) if producer else kernel.name} in "
            f"float32, "
            "and its value exceeds 65504, so it would overflow in float16. The float16 computation was not observed: "
            "record the model with --on reference."
        )
