"""Map a kernel to the nodes of the user's model that it implements, and to their modules and source lines."""

import ast
import contextlib
import math
import re
from collections.abc import Container, Sequence
from typing import Any

import onnx
from onnx import NodeProto, helper, numpy_helper

from opscope.adapters.onnx.model_loading_and_subgraphs import (
    OnnxModel,
    get_input_and_outer_scope_names,
    get_node_name,
    get_subgraph_inputs,
)
from opscope.adapters.onnx.node_serialization import serialize_nodes
from opscope.adapters.onnx.trace_types import GraphKernel
from opscope.store.schema import CallSite

_MAX_FUSED_NODES = 128
_MAX_ATTRIBUTE_ELEMENTS = 16
_COMPUTE_INTENSIVE_OP_TYPES = (
    "Conv",
    "ConvTranspose",
    "Gemm",
    "MatMul",
    "MatMulInteger",
    "ConvInteger",
    "QLinearConv",
    "QLinearMatMul",
)
_STACK_FRAME_PATTERN = re.compile(r'File "(.+)", line ([0-9]+), in .*\n\s*(.*)')


def _to_json_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_json_value(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if (
        isinstance(value, onnx.TensorProto)
        and math.prod(value.dims) <= _MAX_ATTRIBUTE_ELEMENTS
        and not value.external_data
    ):
        return _to_json_value(numpy_helper.to_array(value).tolist())
    return value if isinstance(value, int | str) else {"object": type(value).__name__}


def get_domain_qualified_op_type(node: NodeProto) -> str:
    """Return the operator type of `node` with its domain, such as `onnx.Conv`."""
    return f"{node.domain if node.domain not in ('', 'ai.onnx') else 'onnx'}.{node.op_type}"


def _parse_legacy_module_path(node_name: str) -> str | None:
    """Return the module path in a node name of PyTorch's legacy exporter: `layers.0.mlp.1` for
    `/layers.0/mlp/mlp.1/Gemm`.

    Each scope is an attribute name followed by its indices.
    """
    path: list[str] = []
    scopes = node_name.split("/")[1:-1]
    for parent_scope, scope in zip(["", *scopes], scopes, strict=False):
        path.append(scope.removeprefix(f"{parent_scope}.") if parent_scope else scope)
    return ".".join(path) if node_name.startswith("/") else None


def get_node_site(node: NodeProto) -> CallSite:
    """Return the module and the source line that PyTorch's exporters stored in `node`."""
    metadata = {entry.key.removeprefix("pkg.torch.onnx."): entry.value for entry in node.metadata_props}
    module = _parse_legacy_module_path(node.name)
    with contextlib.suppress(LookupError, ValueError, SyntaxError, TypeError, RecursionError):
        module = str(ast.literal_eval(metadata["name_scopes"])[-2])
    frames = [
        frame for frame in _STACK_FRAME_PATTERN.findall(metadata.get("stack_trace", "")) if "-packages/" not in frame[0]
    ]
    return (
        CallSite(None, module, frames[-1][0], int(frames[-1][1][:9]), frames[-1][2])
        if frames
        else CallSite(None, module)
    )


def select_primary_node_of_fused_kernel(nodes: Sequence[NodeProto], kernel_name: str = "") -> NodeProto:
    """Return the node after which a fused kernel is named. The runtime's `kernel_name` often starts with the name of
    that node.
    """
    name_matches = [
        node for node in nodes if node.name and re.match(re.escape(node.name) + r"($|/|_[A-Za-z])", kernel_name)
    ]
    compute_intensive_nodes = [node for node in nodes if node.op_type in _COMPUTE_INTENSIVE_OP_TYPES]
    return (
        compute_intensive_nodes[-1]
        if compute_intensive_nodes
        else max(name_matches, key=lambda node: len(node.name), default=nodes[-1])
    )


def convert_onnx_node_to_kernel(node: NodeProto) -> GraphKernel:
    attributes = {attribute.name: _to_json_value(helper.get_attribute_value(attribute)) for attribute in node.attribute}
    outer_scope_names = [name for name in get_input_and_outer_scope_names(node) if name not in node.input]
    inputs, outputs = list(node.input), list(node.output)
    return GraphKernel(
        get_node_name(node),
        get_domain_qualified_op_type(node),
        inputs,
        outputs,
        attributes,
        outer_scope_names,
        site=get_node_site(node),
        node=node,
    )


def attach_original_nodes(
    kernel: GraphKernel, model: OnnxModel, outputs: dict[str, str], known_values: dict[str, str] | Container[str]
) -> None:
    """Find the original nodes between `known_values` and `outputs`, and set the name, site, sources and nodes of
    `kernel` from them.

    Both arguments map original value names to the runtime's names.
    """
    nodes = model.find_ancestor_nodes(outputs, known_values, _MAX_FUSED_NODES)
    non_constant_nodes = [node for node in nodes if node.op_type != "Constant"] or nodes
    if not nodes:
        return
    primary_node = select_primary_node_of_fused_kernel(non_constant_nodes, kernel.name)
    kernel.name, kernel.site = get_node_name(primary_node), get_node_site(primary_node)
    kernel.fused = tuple(map(get_node_name, non_constant_nodes)) if len(non_constant_nodes) > 1 else None
    original_input_names = get_subgraph_inputs(nodes)
    inputs = [known_values.get(name, name) if isinstance(known_values, dict) else name for name in original_input_names]
    if not all(name in known_values or name in model.initializers for name in original_input_names):
        return
    kernel.sources += [name for name in inputs if name not in kernel.inputs and name not in kernel.sources]
    if serialized_nodes := serialize_nodes(model, nodes, list(outputs)):
        kernel.original_nodes = serialized_nodes._replace(inputs=inputs, outputs=list(outputs.values()))


def build_one_kernel_per_node(model: OnnxModel, graph: onnx.GraphProto, implementation: str) -> list[GraphKernel]:
    """Return one kernel for each node of `graph`, for a runtime that does not fuse."""
    kernels = list(map(convert_onnx_node_to_kernel, graph.node))
    for kernel in kernels:
        kernel.implementation = implementation
        attach_original_nodes(
            kernel,
            model,
            {name: name for name in kernel.outputs if name},
            set(get_input_and_outer_scope_names(kernel.node)),
        )
    return kernels
