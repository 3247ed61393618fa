"""Parse the graph files of a dump: each kernel's full name, attributes, source line and input producers."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opscope.errors import DumpError
from opscope.formats.mindspore.csv_reader import read_csv_rows
from opscope.formats.mindspore.parameter_roles import get_overwritten_input_slots
from opscope.formats.protobuf_class_builder import build_protobuf_message_classes, parse_protobuf_message
from opscope.text.plurals_and_suggestions import parse_word_set

_MAX_FILE_BYTES = 1 << 30
_GraphModelProto = build_protobuf_message_classes(
    "proto2",
    Model="4 graph Graph",
    Graph="1 nodes Node*, 3 parameters Parameter*, 4 outputs Name*, 5 constants Named*",
    Node="1 inputs Name*, 2 name bytes, 3 type bytes, 5 attributes Named*, 6 output Type, 8 full bytes, 9 source bytes",
    Name="1 name bytes",
    Parameter="1 name bytes, 2 type Type",
    Named="1 key bytes, 2 value Value, 3 full bytes",
    Value="2 flag bool, 3 int int64, 4 uint uint64, 5 single float, 6 double double, 7 text bytes, 18 items Value*",
    Type="2 tensor Tensor, 3 sequence Sequence",
    Tensor="2 shape Shape",
    Sequence="1 items Type*",
    Shape="1 axes Axis*",
    Axis="1 size int64",
)["Model"]
_ALIASING_NODE_TYPES = parse_word_set("Load Depend")
_ORDERING_NODE_TYPES = parse_word_set("UpdateState")
_INTERNAL_ATTRIBUTE_PATTERN = re.compile(
    r"IsFeatureMap|(in|out)put_names$|side_effect|_?visited|pri_format|cust_aicpu|(left|right)_format|_"
)
_STACK_FRAME_PATTERN = re.compile(r"In file (.+?):(\d+)(?:, [\d~]+)?/(.*)/$", re.M)
_LIBRARY_PATH_PATTERN = re.compile(
    r"[/\\](site|dist)-packages[/\\]|[/\\]mindspore[/\\](nn|ops|common|mint|train|_extends)[/\\]"
)

OptionalShape = tuple[int, ...] | None


class KernelInputSource(NamedTuple):
    """The source of a kernel input: a kernel output, a parameter, a constant, or a value passed in by another graph."""

    kind: str
    name: str = ""
    slot: int = 0
    shape: OptionalShape = None
    value: Any = None


@dataclass(eq=False)
class MindSporeGraphKernel:
    name: str
    output_shapes: list[OptionalShape] = field(default_factory=list)
    inputs: list[KernelInputSource] | None = None
    """None if the kernel appears only in the execution order file."""
    attributes: dict[str, Any] = field(default_factory=dict)
    source_location: tuple[str, int, str] | None = None


@dataclass
class MindSporeKernelGraph:
    kernels: list[MindSporeGraphKernel] = field(default_factory=list)
    parameters: dict[str, bool] = field(default_factory=dict)
    """Maps each parameter name to True for a weight, or False for a graph input."""


def _decode_text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _decode_protobuf_attribute_value(value: Any) -> Any:
    for field_descriptor, field_value in value.ListFields():
        if isinstance(field_value, float):
            return (
                float(str(np.float32(field_value) if field_descriptor.name == "single" else field_value))
                if math.isfinite(field_value)
                else {"float": str(field_value)}
            )
        return (
            _decode_text(field_value)
            if isinstance(field_value, bytes)
            else field_value
            if isinstance(field_value, int)
            else list(map(_decode_protobuf_attribute_value, field_value))
        )
    return None


def _decode_shape(type_message: Any) -> OptionalShape:
    """Return the tensor shape in `type_message`, or None if it is not a tensor or has a dynamic axis."""
    sizes = tuple(axis.size for axis in type_message.tensor.shape.axes)
    return sizes if type_message.HasField("tensor") and min(sizes, default=0) >= 0 else None


def _find_user_frame(trace: str) -> tuple[str, int, str] | None:
    """Return the file, line and source text of the innermost frame of `trace` that is not in a library."""
    user_frames = (
        frame for frame in _STACK_FRAME_PATTERN.finditer(trace) if not _LIBRARY_PATH_PATTERN.search(frame[1])
    )
    return next(((frame[1], int(frame[2][:9]), frame[3].strip()) for frame in user_frames), None)


def _parse_kernels_from_graph_protobuf(graph_message: Any, graph: MindSporeKernelGraph) -> None:
    """Add the kernels and parameters of `graph_message` to `graph`.

    Nodes are in topological order. Those that only alias, group or order values have no kernel.
    """
    sources: dict[bytes, list[KernelInputSource]] = {}
    for item in graph_message.constants:
        data_name_match = re.search(r"data-\d+$", _decode_text(item.full))
        constant = KernelInputSource(
            "constant",
            data_name_match[0] if data_name_match else "",
            value=_decode_protobuf_attribute_value(item.value),
        )
        sources[item.key] = [] if item.HasField("value") and not item.value.ByteSize() else [constant]
    for item in graph_message.parameters:
        name = _decode_text(item.name)
        is_passed_by_caller = re.fullmatch(r"Parameter_\d+|", name)
        sources[item.name] = [
            KernelInputSource("passed" if is_passed_by_caller else "parameter", name, shape=_decode_shape(item.type))
        ]
        graph.parameters.update({} if is_passed_by_caller else {name: False})
    for node in graph_message.nodes:
        node_type, input_groups = (
            _decode_text(node.type),
            [sources.get(item.name, [KernelInputSource("passed")]) for item in node.inputs],
        )
        input_sources = [source for group in input_groups for source in group]
        # A weight is loaded or overwritten. Other optimizer inputs, such as a learning rate, may be graph arguments.
        weights = (
            input_sources
            if node_type == "Load"
            else [input_sources[slot] for slot in get_overwritten_input_slots(node_type) if slot < len(input_sources)]
        )
        graph.parameters.update({item.name: True for item in weights if item.kind == "parameter"})
        if node_type in _ALIASING_NODE_TYPES or node_type in _ORDERING_NODE_TYPES:
            sources[node.name] = input_groups[0] if input_groups and node_type in _ALIASING_NODE_TYPES else []
        elif node_type in ("MakeTuple", "MakeList"):
            sources[node.name] = input_sources
        elif node_type in ("TupleGetItem", "ListGetItem"):
            index = input_groups[1][0].value if len(input_groups) == 2 and input_groups[1] else None
            selected_sources = input_groups[0][index:][:1] if isinstance(index, int) else []
            sources[node.name] = selected_sources or [KernelInputSource("passed", shape=_decode_shape(node.output))]
        else:
            name, output_types = _decode_text(node.full), node.output.sequence.items or [node.output]
            attributes = {
                _decode_text(item.key): _decode_protobuf_attribute_value(item.value) for item in node.attributes
            }
            attributes = {
                key: value
                for key, value in attributes.items()
                if value is not None and not _INTERNAL_ATTRIBUTE_PATTERN.match(key)
            }
            kernel = MindSporeGraphKernel(
                name,
                list(map(_decode_shape, output_types)),
                input_sources,
                attributes,
                _find_user_frame(_decode_text(node.source)),
            )
            sources[node.name] = [
                KernelInputSource("output", name, slot, shape) for slot, shape in enumerate(kernel.output_shapes)
            ]
            graph.kernels.append(kernel)


def read_mindspore_kernel_graph(rank_directory: Path, graph_id: str) -> MindSporeKernelGraph:
    """Read the graph from its graph file, or else only from its execution order. It is empty if the dump has
    neither.
    """
    graph, file = MindSporeKernelGraph(), rank_directory / "graphs" / f"ms_output_trace_code_graph_{graph_id}.pb"
    if file.is_file():
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise DumpError(f"{file} is larger than 1 GiB")
        _parse_kernels_from_graph_protobuf(
            parse_protobuf_message(_GraphModelProto, file.read_bytes(), file).graph, graph
        )
    execution_order = [
        row[0] for row in read_csv_rows(rank_directory / "execution_order" / f"ms_execution_order_graph_{graph_id}.csv")
    ]
    execution_indices = {
        name: index for index, name in enumerate(execution_order) if not name.lower().startswith("nodeexecutionorder")
    }
    graph.kernels = graph.kernels or [MindSporeGraphKernel(name) for name in execution_indices]
    graph.kernels.sort(key=lambda kernel: execution_indices.get(kernel.name, len(execution_order)))
    return graph


def read_graph_iteration_numbers(rank_directory: Path, graph_id: str) -> list[int]:
    """Return the iteration number of each execution of the graph."""
    rows = read_csv_rows(rank_directory / "execution_order" / f"ms_global_execution_order_graph_{graph_id}.csv")
    return [int(row[0]) for row in rows if re.fullmatch(r"[0-9]{1,18}", row[0])]
