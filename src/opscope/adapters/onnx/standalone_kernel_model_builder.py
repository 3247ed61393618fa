"""Build a standalone ONNX model from the nodes that a run stores for one kernel."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from opscope.adapters.onnx import blocked_layout, node_serialization
from opscope.adapters.onnx.model_loading_and_subgraphs import OnnxModel, infer_type_proto
from opscope.adapters.onnx.trace_types import to_scannable_array
from opscope.backend.operator_case import (
    OperatorCase,
    UnsupportedCaseError,
    cast_to_precision,
)
from opscope.backend.runtime_target import NamedValues
from opscope.dtypes import DTYPES
from opscope.errors import TargetError

_PACKED_ELEMENT_TYPES = (TensorProto.INT4, TensorProto.UINT4, TensorProto.FLOAT4E2M1)


class KernelModel(NamedTuple):
    """A standalone model of one kernel, with its inputs."""

    model: OnnxModel
    feeds: NamedValues
    output_slots: list[int]
    """For each output of the model, the index of the corresponding kernel output."""

    def order_outputs_by_slot(self, results: NamedValues) -> list[np.ndarray | None]:
        """Return the model's `results` as a list that is indexed by the kernel's output slots."""
        results_by_slot = {
            slot: results.get(output.name)
            for slot, output in zip(self.output_slots, self.model.proto.graph.output, strict=True)
        }
        arrays = (results_by_slot.get(slot) for slot in range(max(results_by_slot, default=-1) + 1))
        return [
            to_scannable_array(np.asarray(output))[0] if isinstance(output, np.ndarray | np.generic) else None
            for output in arrays
        ]


def cast_outputs_to_float32(proto: onnx.ModelProto, element_types: tuple[int, ...] = _PACKED_ELEMENT_TYPES) -> None:
    """Cast the outputs whose type is in `element_types` to float32. Not every runtime can return packed types, and they
    are recorded unpacked.
    """
    inferred_outputs = onnx.shape_inference.infer_shapes(proto).graph.output
    for output, inferred_output in zip(proto.graph.output, inferred_outputs, strict=True):
        if inferred_output.type.tensor_type.elem_type in element_types:
            proto.graph.node.append(
                helper.make_node("Cast", [output.name], [f"{output.name}:float"], to=TensorProto.FLOAT)
            )
            output.name += ":float"
            output.ClearField("type")


def convert_inputs_to_initializers(proto: onnx.ModelProto, feeds: NamedValues, names: list[str]) -> None:
    """Turn the inputs `names` into initializers of `proto`, and remove them from `feeds`."""
    for index in reversed(range(len(proto.graph.input))):
        if proto.graph.input[index].name in names:
            name = proto.graph.input.pop(index).name
            proto.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))


def build_onnx_model_from_stored_nodes(
    case: OperatorCase, nodes_key: str = "_original", precision: str | None = None, freeze_constants: bool = True
) -> KernelModel:
    """Build a model from the nodes that `case` stores under `nodes_key`.

    With `freeze_constants`, weights become initializers again, because a runtime selects kernels by which inputs are
    constant.
    """
    if not isinstance(stored_entry := case.arguments.get(nodes_key), Mapping):
        raise UnsupportedCaseError(
            f"the run holds no ONNX nodes for {case.type}. Nodes are not stored for OpenVINO IR, for a node with "
            f"a body, "
            "or for a node that reads sequences, strings or packed types"
        )
    proto = node_serialization.parse_and_validate_stored_model(stored_entry)
    with TargetError.wrap_exceptions_as_target_error("its stored nodes do not match its inputs"):
        operands = {
            entry.name: case.operands[slot]
            for entry, slot in zip(proto.graph.input, stored_entry["inputs"], strict=True)
        }
        feeds = {
            name: np.asarray(cast_to_precision(entry.values, precision), order="C") for name, entry in operands.items()
        }
        for name, slot in zip(operands, stored_entry["inputs"], strict=True):
            if block_layout := stored_entry.get("input_blocks", {}).get(str(slot)):
                feeds[name] = blocked_layout.to_blocked_layout(feeds[name], *block_layout)
        for entry in proto.graph.input:
            entry.type.CopyFrom(infer_type_proto(feeds[entry.name]) or entry.type)
        for entry in proto.graph.output:
            entry.ClearField("type")
        del proto.graph.value_info[:]
        if precision:
            node_serialization.set_float_precision(proto, DTYPES[precision].numpy_dtype)
        if any(
            entry.i in _PACKED_ELEMENT_TYPES
            for node in proto.graph.node
            for entry in node.attribute
            if entry.name == "to"
        ) or any(node.op_type == "QuantizeLinear" for node in proto.graph.node):
            cast_outputs_to_float32(proto)
        convert_inputs_to_initializers(
            proto, feeds, [name for name, entry in operands.items() if entry.is_constant and freeze_constants]
        )
        slots = [int(slot) for slot in stored_entry["outputs"] if 0 <= slot < 1 << 16]
    return KernelModel(OnnxModel(proto), feeds, slots)
