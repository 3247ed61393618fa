"""Load an ONNX model with lazily read weights, traverse its graph and extract subgraphs."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, external_data_helper, helper, numpy_helper

from opscope.errors import UsageError

_MAX_INLINE_BYTES = 1 << 12


def get_control_flow_subgraphs(node: NodeProto) -> dict[str, GraphProto]:
    """Return the control-flow bodies of `node` by attribute name."""
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}


def get_input_and_outer_scope_names(node: NodeProto) -> list[str]:
    """Return the names of the inputs of `node` and of the outer-scope values that its bodies use."""
    names = list(node.input)
    for body in get_control_flow_subgraphs(node).values():
        local_names = {entry.name for entry in (*body.input, *body.initializer)} | {
            output_name for entry in body.node for output_name in entry.output
        }
        used_names = [
            *(name for entry in body.node for name in get_input_and_outer_scope_names(entry)),
            *(entry.name for entry in body.output),
        ]
        names += [name for name in used_names if name not in local_names]
    return list(filter(None, dict.fromkeys(names)))


def iter_graph_and_nested_subgraphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield `graph` and all control-flow bodies nested in it."""
    yield graph
    for node in graph.node:
        for body in get_control_flow_subgraphs(node).values():
            yield from iter_graph_and_nested_subgraphs(body)


def iter_tensor_protos(graph: GraphProto) -> Iterator[TensorProto]:
    """Yield the initializers and the tensor attributes of `graph` and of its nested bodies."""
    for subgraph in iter_graph_and_nested_subgraphs(graph):
        yield from subgraph.initializer
        for attribute in (attribute for node in subgraph.node for attribute in node.attribute):
            yield from (*([attribute.t] if attribute.HasField("t") else []), *attribute.tensors)


def get_node_name(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def infer_type_proto(value: Any, exact_shape: bool = True) -> onnx.TypeProto | None:
    """Return the ONNX type of `value`, or None if it cannot be inferred, as for an empty sequence."""
    if isinstance(value, np.ndarray | np.generic):
        element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor_type_proto(element_type, value.shape if exact_shape else [None] * value.ndim)
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return helper.make_sequence_type_proto(
            helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
        )
    return None


class OnnxModel:
    """An ONNX model whose external weights are read only on request."""

    def __init__(self, proto: ModelProto, weights_directory: Path | None = None) -> None:
        self.proto, self.weights_directory = proto, weights_directory
        graphs = list(iter_graph_and_nested_subgraphs(proto.graph))
        self.initializers = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self.producers = {name: node for graph in graphs for node in graph.node for name in node.output if name}
        self._value_indices = {name: index for index, name in enumerate(self.producers)}

    @classmethod
    def from_source(
        cls,
        source: Path | bytes,
        temporary_directory: Path | None = None,
        edit_proto: Callable[[ModelProto], None] | None = None,
    ) -> "OnnxModel":
        """Load the model in `source`. With `temporary_directory`, move embedded weights out of memory into a file
        there.

        `edit_proto` may modify the model before its external data is located.
        """
        try:
            proto = ModelProto.FromString(source if isinstance(source, bytes) else source.read_bytes())
        except (OSError, DecodeError) as error:
            raise UsageError(
                f"cannot read {'the model' if isinstance(source, bytes) else source} as ONNX: {error}"
            ) from error
        if not proto.graph.output:
            raise UsageError(f"{source!s:.200} is not an ONNX model: it has no graph with outputs")
        if edit_proto:
            edit_proto(proto)
        weights_directory = None if isinstance(source, bytes) else source.parent
        external_locations = {
            external_data_helper.ExternalDataInfo(tensor).location
            for tensor in iter_tensor_protos(proto.graph)
            if tensor.external_data
        }
        for location in external_locations if weights_directory else ():
            if weights_directory and not (weights_directory / location).is_file():
                raise UsageError(
                    f"{source!s} stores its weights in {location}, which is missing from {weights_directory.absolute()}"
                )
        if external_locations and isinstance(source, Path):
            weights_directory = _resolve_external_data_symlinks(proto, source, external_locations)
        if temporary_directory is None or external_locations:
            return cls(proto, weights_directory)
        _externalize_weights(proto, temporary_directory / "weights")
        # Parse a new copy, because a protobuf message never frees the memory of a cleared field.
        return cls(ModelProto.FromString(proto.SerializeToString()), temporary_directory)

    def load_initializer(self, name: str) -> np.ndarray:
        """Return the initializer `name` as an array, memory-mapped if it is external and its dtype allows that."""
        tensor = self.initializers[name]
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor = TensorProto.FromString(tensor.SerializeToString())
            info, dtype = (
                external_data_helper.ExternalDataInfo(tensor),
                helper.tensor_dtype_to_np_dtype(tensor.data_type),
            )
            weights_path = (self.weights_directory or Path()) / info.location
            if dtype.kind in "fiu" and not Path(info.location).is_absolute() and ".." not in Path(info.location).parts:
                with contextlib.suppress(ValueError):  # An empty tensor cannot be mapped.
                    return np.memmap(weights_path, dtype, "r", info.offset or 0, tuple(tensor.dims) or (1,)).reshape(
                        tensor.dims
                    )
        return numpy_helper.to_array(tensor, str(self.weights_directory or ""))

    def find_ancestor_nodes(
        self, names: Iterable[str], known_names: Container[str], max_node_count: int = 1 << 30
    ) -> list[NodeProto]:
        """Return the nodes that compute `names` from `known_names`, in graph order, or an empty list if there are more
        than `max_node_count`.
        """
        nodes_by_index: dict[int, NodeProto] = {}
        pending = [name for name in names if name in self.producers]
        while pending and len(nodes_by_index) <= max_node_count:
            node = self.producers[pending.pop()]
            index = self._value_indices[next(filter(None, node.output))]
            if index not in nodes_by_index:
                nodes_by_index[index] = node
                pending += [
                    name
                    for name in get_input_and_outer_scope_names(node)
                    if name in self.producers and name not in known_names
                ]
        return [nodes_by_index[index] for index in sorted(nodes_by_index)] if not pending else []

    def extract_subgraph(
        self, nodes: Sequence[NodeProto], input_types: Mapping[str, onnx.TypeProto | None], outputs: Iterable[str]
    ) -> "OnnxModel":
        """Return a model that contains only `nodes`. A value that they read becomes an input if it is in `input_types`,
        and otherwise an initializer.
        """
        input_names = get_subgraph_inputs(nodes)
        graph = GraphProto(
            name="part",
            node=nodes,
            input=[
                onnx.ValueInfoProto(name=name, type=input_types[name]) for name in input_names if name in input_types
            ],
            output=[onnx.ValueInfoProto(name=name) for name in outputs],
            initializer=[
                self.initializers[name] for name in input_names if name not in input_types and name in self.initializers
            ],
            sparse_initializer=[
                sparse_tensor
                for sparse_tensor in self.proto.graph.sparse_initializer
                if sparse_tensor.values.name in input_names
            ],
        )
        source_proto = self.proto
        may_call_functions = any(
            node.domain == function.domain for function in source_proto.functions for node in nodes
        ) or any(map(get_control_flow_subgraphs, nodes))
        proto = ModelProto(
            ir_version=max(source_proto.ir_version, 4),
            opset_import=source_proto.opset_import,
            graph=graph,
            functions=source_proto.functions if may_call_functions else [],
        )
        return OnnxModel(proto, self.weights_directory)

    def copy_proto_with_external_data_loaded(self) -> ModelProto:
        """Return a copy of the proto with its external data loaded, for runtimes that accept no weights directory for
        an in-memory model.
        """
        proto = ModelProto.FromString(self.proto.SerializeToString())
        external_data_helper.load_external_data_for_model(proto, str(self.weights_directory or ""))
        return proto


def load_onnx_model_unless_openvino_ir(path: Path, temporary_directory: Path) -> OnnxModel | None:
    """Load the ONNX model at `path`. Return None if `path` is OpenVINO IR."""
    return None if path.suffix.lower() == ".xml" else OnnxModel.from_source(path, temporary_directory)


def get_subgraph_inputs(nodes: Sequence[NodeProto]) -> list[str]:
    """Return the names of the values that `nodes` read but do not produce."""
    produced_names = {name for node in nodes for name in node.output}
    return list(
        dict.fromkeys(
            name for node in nodes for name in get_input_and_outer_scope_names(node) if name not in produced_names
        )
    )


def _resolve_external_data_symlinks(proto: ModelProto, path: Path, locations: set[str]) -> Path:
    """Return the directory of the external data, and make its locations relative to that.

    In the Hugging Face cache the model and its data are symbolic links into one directory. ONNX Runtime accepts that
    only for a model that it loads by path.
    """
    directory = path.resolve().parent
    targets = {location: (path.parent / location).resolve() for location in locations}
    if not all(target.is_relative_to(directory) for target in targets.values()):
        return path.parent
    for entry in (entry for tensor in iter_tensor_protos(proto.graph) for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = str(targets[entry.value].relative_to(directory))
    return directory


def _externalize_weights(proto: ModelProto, path: Path) -> None:
    """Move each initializer larger than `_MAX_INLINE_BYTES` from `proto` to the file `path`."""
    with path.open("wb") as file:
        for tensor in proto.graph.initializer:
            data = tensor.raw_data
            if len(data) > _MAX_INLINE_BYTES:
                file.seek(-(-file.tell() // _MAX_INLINE_BYTES) * _MAX_INLINE_BYTES)
                external_data = {"location": path.name, "offset": file.tell(), "length": file.write(data)}
                tensor.external_data.extend(
                    onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in external_data.items()
                )
                tensor.data_location = TensorProto.EXTERNAL
                tensor.ClearField("raw_data")
