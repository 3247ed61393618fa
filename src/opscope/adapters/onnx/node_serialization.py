"""Serialize and validate the small ONNX model that a run stores for each kernel. A run is untrusted data, so these
models must not access files or execute programs.
"""

import base64
import binascii
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import NodeProto, TensorProto, numpy_helper

from opscope.adapters.onnx.model_loading_and_subgraphs import (
    OnnxModel,
    get_control_flow_subgraphs,
    get_subgraph_inputs,
    iter_tensor_protos,
)
from opscope.backend.operator_case import UnsupportedCaseError
from opscope.text.plurals_and_suggestions import parse_word_set

_ALLOWED_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc")
_FORBIDDEN_OP_TYPES = parse_word_set(
    "EPContext Snpe PythonOp PythonOpGrad ATen SaveCheckpoint Send Recv StringNormalizer"
)
_RANDOM_OP_PREFIXES = ("Random", "Bernoulli", "Multinomial")
_FLOAT_ELEMENT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


class SerializedNodes(NamedTuple):
    """The nodes of one kernel as a standalone model. The field names are keys in the run format."""

    model: str
    """The serialized `ModelProto` in base64."""
    form: str
    """A structural hash, which is equal for nodes that differ only in names."""
    inputs: list[str]
    outputs: list[str]


def _compute_structure_hash(proto: onnx.ModelProto) -> str:
    value_ids: dict[str, int] = {"": -1}
    versions = {entry.domain: entry.version for entry in proto.opset_import}
    nodes = [
        (
            node.domain, node.op_type, versions.get(node.domain),
            [value_ids.setdefault(name, len(value_ids)) for name in (*node.input, *node.output)],
            [entry.SerializeToString() for entry in sorted(node.attribute, key=lambda entry: entry.name)],
        )
        for node in proto.graph.node
    ]  # fmt: skip
    return hashlib.sha256(repr(nodes).encode()).hexdigest()[:16]


def serialize_nodes(model: OnnxModel, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> SerializedNodes | None:
    """Serialize `nodes` as a model. Return None if they have bodies or tensor attributes with external data."""
    if any(map(get_control_flow_subgraphs, nodes)):
        return None
    input_names = get_subgraph_inputs(nodes)
    subgraph_proto = model.extract_subgraph(nodes, dict.fromkeys(input_names), outputs).proto
    for node in subgraph_proto.graph.node:  # Drop the stack traces, which are long.
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    if any(tensor.external_data for tensor in iter_tensor_protos(subgraph_proto.graph)):
        return None
    return SerializedNodes(
        base64.b64encode(subgraph_proto.SerializeToString()).decode(),
        _compute_structure_hash(subgraph_proto),
        input_names,
        list(outputs),
    )


def _iter_nested_protobuf_messages(message: Message) -> Iterator[Message]:
    """Yield `message` and all protobuf messages nested in it."""
    yield message
    for field_descriptor, value in message.ListFields():
        if field_descriptor.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _iter_nested_protobuf_messages(child)


def reject_unsafe_stored_model(proto: onnx.ModelProto) -> None:
    """Raise UnsupportedCaseError if `proto` refers to a file, uses an operator that is not allowed, or contains a
    Loop.
    """
    local_functions = {(function.domain, function.name) for function in proto.functions}
    for message in _iter_nested_protobuf_messages(proto):
        if isinstance(message, TensorProto) and (
            message.external_data or message.data_location == TensorProto.EXTERNAL
        ):
            raise UnsupportedCaseError("its stored nodes refer to a file, which a run or a descriptor may not do")
        if not isinstance(message, NodeProto):
            continue
        if (
            message.domain not in _ALLOWED_DOMAINS and (message.domain, message.op_type) not in local_functions
        ) or message.op_type in _FORBIDDEN_OP_TYPES:
            raise UnsupportedCaseError(
                f"{message.domain}.{message.op_type} is not a built-in tensor operator of the runtimes, "
                "and a run or a descriptor may call only those"
            )
        if message.op_type == "Loop":
            raise UnsupportedCaseError("a Loop node is not rerun, because it might not terminate")


def has_random_nodes(proto: onnx.ModelProto) -> bool:
    nodes = (message for message in _iter_nested_protobuf_messages(proto) if isinstance(message, NodeProto))
    return any(
        node.op_type.startswith(_RANDOM_OP_PREFIXES) or (node.op_type == "Dropout" and node.input[2:]) for node in nodes
    )


def parse_and_validate_stored_model(stored_entry: Mapping[str, Any]) -> onnx.ModelProto:
    """Parse and validate the model in `stored_entry`. Raise UnsupportedCaseError if it is damaged or not allowed."""
    try:
        proto = onnx.ModelProto.FromString(base64.b64decode(stored_entry["model"]))
        if (len(proto.graph.input), len(proto.graph.output)) != (
            len(stored_entry["inputs"]),
            len(stored_entry["outputs"]),
        ):
            raise ValueError("the slot counts do not match the model's inputs and outputs")
    except (LookupError, TypeError, ValueError, binascii.Error, DecodeError) as error:
        raise UnsupportedCaseError(f"its stored nodes are damaged: {error}") from error
    reject_unsafe_stored_model(proto)
    return proto


def set_float_precision(proto: onnx.ModelProto, precision: np.dtype) -> None:
    """Change the floating-point casts and constants in `proto` to `precision`."""
    element_type = onnx.helper.np_dtype_to_tensor_dtype(precision)
    for attribute in (attribute for node in proto.graph.node for attribute in node.attribute):
        if attribute.name == "to" and attribute.i in _FLOAT_ELEMENT_TYPES:
            attribute.i = element_type
    for tensor in iter_tensor_protos(proto.graph):
        if tensor.data_type in _FLOAT_ELEMENT_TYPES:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(precision), tensor.name))
