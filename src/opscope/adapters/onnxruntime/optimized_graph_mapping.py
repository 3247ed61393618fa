"""Map each value of the optimized graph to its name in the user's model, and thereby each kernel to its original
nodes.
"""

import re
from collections import defaultdict

import onnx
from onnx import NodeProto

from opscope.adapters.onnx.kernel_provenance import attach_original_nodes, convert_onnx_node_to_kernel, get_node_site
from opscope.adapters.onnx.model_loading_and_subgraphs import (
    OnnxModel,
    get_input_and_outer_scope_names,
    iter_graph_and_nested_subgraphs,
)
from opscope.adapters.onnx.node_serialization import serialize_nodes
from opscope.adapters.onnx.trace_types import GraphKernel

NCHWC_DOMAIN = "com.microsoft.nchwc"
_VALUE_PRESERVING_OP_TYPES = ("ReorderOutput", "Reshape", "Cast")
_TOKEN_SUFFIX_PATTERN = re.compile(r"_token_[0-9]+$")
_FUSION_NAME_PATTERN = re.compile(r"(.+)/\w+Fusion/?(_token_[0-9]+)?")
_NCHWC_NAME_PATTERN = re.compile(r"(.+?)(_bn|_mul)?_nchwc(_token_[0-9]+)?")


def _map_value_names_to_consumer_nodes(model: OnnxModel) -> dict[str, list[NodeProto]]:
    consumers = defaultdict(list)
    for graph in iter_graph_and_nested_subgraphs(model.proto.graph):
        for node in graph.node:
            for name in get_input_and_outer_scope_names(node):
                consumers[name].append(node)
    return consumers


class OnnxRuntimeKernelPlanner:
    def __init__(self, original_model: OnnxModel, optimized_model: OnnxModel, provider: str) -> None:
        self._original_model, self._optimized_model, self._provider = original_model, optimized_model, provider
        self._consumers, self._runtime_consumers = (
            _map_value_names_to_consumer_nodes(original_model),
            _map_value_names_to_consumer_nodes(optimized_model),
        )
        self._original_nodes = {node.name: node for node in original_model.producers.values() if node.name}
        graphs = iter_graph_and_nested_subgraphs(optimized_model.proto.graph)
        input_names = [
            *optimized_model.initializers,
            *(graph_input.name for graph in graphs for graph_input in graph.input),
        ]
        # Maps an original value name to the runtime's value that has the same elements and logical shape.
        self._runtime_names = {name: name for name in input_names}

    def _get_sole_consumer_output(self, name: str, *op_types: str) -> str | None:
        """Return the first output of the only consumer of `name`, if that consumer has one of `op_types`."""
        consumers = self._consumers.get(name, [])
        return consumers[0].output[0] if len(consumers) == 1 and consumers[0].op_type in op_types else None

    def _find_original_name_after_reorder(self, name: str) -> str | None:
        """Return the original name that the value `name` has after the runtime reshapes, reorders or casts it back."""
        for consumer in self._runtime_consumers.get(name, []):
            if (
                consumer.op_type in _VALUE_PRESERVING_OP_TYPES
                and consumer.input[0] == name
                and consumer.name not in self._original_nodes
            ):
                is_channels_last = any(
                    attribute.name == "channels_last" and attribute.i for attribute in consumer.attribute
                )
                if not is_channels_last:
                    return (
                        consumer.output[0]
                        if consumer.output[0] in self._original_model.producers
                        else self._find_original_name_after_reorder(consumer.output[0])
                    )
        return None

    def _guess_original_output_name(self, kernel: GraphKernel) -> str | None:
        """Guess the original name of the output of `kernel` from its node name.

        A blocked kernel is named after its first node, and may include a fused sum and activation.
        """
        node = kernel.node
        if node.domain != NCHWC_DOMAIN:
            if (
                (fusion := _FUSION_NAME_PATTERN.fullmatch(node.name))
                and fusion[1] in self._original_nodes
                and node.op_type == "QuickGelu"
            ):
                return str(self._original_nodes[fusion[1]].output[0])
            original_node = self._original_nodes.get(node.name)
            if (
                original_node is None
                or original_node.op_type != node.op_type
                or len(original_node.output) != len(node.output)
            ):
                return None
            return (
                original_node.output[0]
                if node.op_type not in ("Transpose", "Reshape", "Shape", "QuantizeLinear", "DequantizeLinear")
                else None
            )
        match = _NCHWC_NAME_PATTERN.fullmatch(node.name)
        name = match[1] if match and match[1] in self._original_model.producers else None
        if (
            name
            and len(node.input) > 3
            and node.input[3]
            and self._original_model.producers[name].op_type not in ("Add", "Sum")
        ):
            name = self._get_sole_consumer_output(name, "Add", "Sum") or name
        activation = kernel.attributes.get("activation")
        return (name and activation and self._get_sole_consumer_output(name, activation)) or name

    def plan_kernels(self, graph: onnx.GraphProto) -> list[GraphKernel]:
        """Return one kernel for each node of the optimized `graph`, with its original nodes."""
        kernels = list(map(convert_onnx_node_to_kernel, graph.node))
        mapped_names: set[str] = set()
        for kernel in kernels:
            kernel.implementation = f"{kernel.type.removeprefix('onnx.')} on {self._provider}"
            kernel.executed_node = serialize_nodes(
                self._optimized_model, [kernel.node], list(filter(None, kernel.outputs))
            )
            runtime_names = {name: name for name in kernel.outputs if name in self._original_model.producers}
            first_output = next(iter(kernel.outputs), "")
            if first_output and first_output not in runtime_names:
                restored_name = self._find_original_name_after_reorder(first_output)
                original_name = restored_name or self._guess_original_output_name(kernel)
                if original_name:
                    runtime_names, kernel.original_output_names, kernel.is_mapping_guessed = (
                        {original_name: first_output} | runtime_names,
                        {first_output: original_name},
                        not restored_name,
                    )
            if original_node := self._original_nodes.get(_TOKEN_SUFFIX_PATTERN.sub("", kernel.name)):
                kernel.name, kernel.site = original_node.name, get_node_site(original_node)
            unmapped_outputs = {
                original_name: name
                for original_name, name in runtime_names.items()
                if original_name not in mapped_names
            }
            attach_original_nodes(kernel, self._original_model, unmapped_outputs, self._runtime_names)
            mapped_names.update(unmapped_outputs)
            is_reshaped = any(
                consumer.op_type in ("Reshape", "Cast") for consumer in self._runtime_consumers.get(first_output, [])
            )
            self._runtime_names |= {
                source_name: runtime_name
                for source_name, runtime_name in runtime_names.items()
                if source_name == runtime_name or kernel.is_mapping_guessed or not is_reshaped
            }
        return kernels
