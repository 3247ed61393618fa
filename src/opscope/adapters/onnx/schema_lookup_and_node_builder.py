"""Look up the schemas of ONNX operators, and build the nodes that a descriptor specifies."""

import base64
import contextlib
from dataclasses import replace
from typing import Any

import onnx
from onnx import defs, helper

from opscope.adapters.onnx import node_serialization
from opscope.adapters.onnx.kernel_provenance import convert_onnx_node_to_kernel
from opscope.backend.operator_case import FormalParameter, OperatorCase
from opscope.errors import TargetError
from opscope.store.op_and_tensor import INTERNAL_ARGUMENT_NAMES

DEFAULT_OPSET = 21
_PARAMETER_KINDS = {"Single": "required", "Optional": "optional", "Variadic": "variadic"}


def _split_domain_and_op_type(type_name: str) -> tuple[str, str]:
    """Return the ONNX domain and the operator name in `type_name`."""
    domain, _, name = type_name.rpartition(".")
    return "" if domain == "onnx" else domain, name


def _find_onnxruntime_schema(domain: str, name: str) -> Any:
    try:
        from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
    except ImportError:
        return None
    return next(
        (schema for schema in get_all_operator_schema() if (schema.domain, schema.name) == (domain, name)), None
    )


def get_formal_parameters(
    type_name: str, overload: str | None, arguments: dict[str, Any]
) -> tuple[list[FormalParameter], list[FormalParameter]] | None:
    """Return the declared inputs and outputs of the operator `type_name`, or None if it has no known schema."""
    domain, name = _split_domain_and_op_type(type_name)
    stored_entry = arguments.get("_executed") or arguments.get("_original")
    proto = onnx.ModelProto()
    schema: Any = None
    with contextlib.suppress(defs.SchemaError, TargetError):
        proto = node_serialization.parse_and_validate_stored_model(stored_entry) if stored_entry else proto
        versions = {entry.domain: entry.version for entry in proto.opset_import}
        schema = defs.get_schema(name, versions.get(domain, defs.onnx_opset_version()), domain)
    schema = schema or (_find_onnxruntime_schema(domain, name) if domain.startswith("com.m") else None)
    if schema is None:
        return None
    output_names = next((list(node.output) for node in proto.graph.node if node.op_type == name), [])
    return [FormalParameter(entry.name, _PARAMETER_KINDS[entry.option.name]) for entry in schema.inputs], [
        FormalParameter(entry.name, _PARAMETER_KINDS[entry.option.name], all(output_names[index : index + 1]))
        for index, entry in enumerate(schema.outputs)
    ]


def _make_attribute(name: str, value: Any) -> onnx.AttributeProto:
    value = float(value["float"]) if isinstance(value, dict) and "float" in value else value
    return helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS if value == [] else None)


def _encode_model_as_base64(proto: onnx.ModelProto) -> str:
    return base64.b64encode(proto.SerializeToString()).decode()


def _build_serialized_single_node_model(case: OperatorCase, output_count: int, opset: int) -> dict[str, Any]:
    """Build a single-node model for `case`, in the format in which a run stores nodes."""
    domain, name = _split_domain_and_op_type(case.type)
    input_references = case.arguments["inputs"]
    inputs = [f"input_{entry['tensor']}" if entry else "" for entry in input_references]
    node = helper.make_node(name, inputs, [f"output_{index}" for index in range(output_count)], domain=domain)
    input_infos, output_infos = (
        [onnx.ValueInfoProto(name=entry) for entry in value_names if entry] for value_names in (node.input, node.output)
    )
    opset_imports = [helper.make_opsetid(entry, 1 if entry else opset) for entry in dict.fromkeys(("", domain))]
    proto = helper.make_model(
        helper.make_graph([node], "kernel", input_infos, output_infos), opset_imports=opset_imports, ir_version=10
    )
    slots = [entry["tensor"] for entry in input_references if entry]
    return {"model": _encode_model_as_base64(proto), "inputs": slots, "outputs": list(range(output_count))}


def rebuild_onnx_nodes_from_attributes(case: OperatorCase, output_count: int, opset: int | None) -> OperatorCase:
    """Return `case` with stored nodes that match its attributes, because a descriptor may be written or edited by
    hand.
    """
    arguments = dict(case.arguments)
    requested_attributes = {
        name: value for name, value in arguments.items() if name not in ("inputs", "sources", *INTERNAL_ARGUMENT_NAMES)
    }
    with TargetError.wrap_exceptions_as_target_error(f"cannot build a {case.type} node from the descriptor"):
        stored_protos = [
            node_serialization.parse_and_validate_stored_model(arguments[key])
            for key in INTERNAL_ARGUMENT_NAMES
            if key in arguments
        ]
        if not any(
            (node.domain, node.op_type) == _split_domain_and_op_type(case.type)
            for entry in stored_protos
            for node in entry.graph.node
        ):
            arguments = {name: value for name, value in arguments.items() if name not in INTERNAL_ARGUMENT_NAMES}
        if not any(key in arguments for key in INTERNAL_ARGUMENT_NAMES) and not case.type.startswith("openvino."):
            arguments["_original"] = _build_serialized_single_node_model(case, output_count, opset or DEFAULT_OPSET)
        for key in set(INTERNAL_ARGUMENT_NAMES) & set(arguments):
            proto = node_serialization.parse_and_validate_stored_model(arguments[key])
            nodes = [
                node for node in proto.graph.node if (node.domain, node.op_type) == _split_domain_and_op_type(case.type)
            ]
            for node in nodes[-1:]:
                current_attributes = convert_onnx_node_to_kernel(node).attributes
                unchanged_attributes = [
                    entry
                    for entry in node.attribute
                    if requested_attributes.get(entry.name) == current_attributes[entry.name]
                ]
                changed_attributes = [
                    _make_attribute(name, value)
                    for name, value in requested_attributes.items()
                    if current_attributes.get(name) != value
                ]
                node.CopyFrom(onnx.NodeProto(
                    name=node.name, op_type=node.op_type, domain=node.domain, input=node.input, output=node.output,
                    attribute=[*unchanged_attributes, *changed_attributes],
                ))  # fmt: skip
            arguments[key] = arguments[key] | {"model": _encode_model_as_base64(proto)}
    return replace(case, arguments=arguments)
