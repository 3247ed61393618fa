"""Build the descriptor of a recorded operator."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.adapters import replay_dispatch
from opscope.analysis.cross_step_operator_lookup import find_operator_calls_across_steps
from opscope.analysis.describe import memory_layout_inference
from opscope.analysis.describe.descriptor import Descriptor
from opscope.analysis.describe.descriptor_fields import Port
from opscope.analysis.small_tensor_reconstruction import load_small_tensor
from opscope.analysis.table_join import join_table_rows_by_rank_and_id
from opscope.backend.operator_case import FormalParameter
from opscope.backend.runtime_target import RuntimeTarget, parse_runtime_target
from opscope.operators.canonical_names import is_graph_runtime_operator_type
from opscope.store.op_and_tensor import INTERNAL_ARGUMENT_NAMES, Op, Tensor
from opscope.store.run_reader import Run

_MAX_SHAPE_TENSOR_SIZE = 8
LAZY_NOTES = (None, "conjugated", "negated", "conjugated negated")


def infer_operator_runtime_target(run: Run, op: Op) -> RuntimeTarget:
    """Return the target that ran `op`. A program may use several frameworks, so it is inferred from `op.settings`."""
    if not is_graph_runtime_operator_type(op.type):
        return RuntimeTarget("eager")
    if "target" in run.metadata:
        return parse_runtime_target(run.metadata["target"])
    settings = {key: str(value) for key, value in op.settings.items()}
    name = "onnxruntime" if "opt" in settings else "openvino" if "device" in settings else "reference"
    return parse_runtime_target(f"{name}:{','.join(f'{key}={value}' for key, value in settings.items())}")


def restore_lift_fresh_input(op: Op) -> Op:
    """Return `op`, with its input restored if it is `aten.lift_fresh`.

    The tensor that `torch.tensor` passes to that operator is also its result, and is recorded only as an output.
    """
    if op.type != "aten.lift_fresh":
        return op
    return replace(op, kind="move", arguments={"self": {"tensor": 0}}, input_ids=op.output_ids)


def get_operator_device(op: Op) -> str:
    """Return the first non-CPU device among the outputs and inputs of `op`, or "cpu"."""
    return next((tensor.device for tensor in (*op.outputs, *op.inputs) if tensor.device != "cpu"), "cpu")


def _contains_tensor(value: Any) -> bool:
    return (
        any(map(_contains_tensor, value)) if isinstance(value, list) else isinstance(value, dict) and "tensor" in value
    )


def _list_tensor_ids_per_step(run: Run, op: Op) -> list[list[int]]:
    """Return the input and output tensor ids of the same operator in each step."""
    rows = find_operator_calls_across_steps(run, op).to_pylist()
    counts = len(op.input_ids), len(op.output_ids)
    return [row["inputs"] + row["outputs"] for row in rows if (len(row["inputs"]), len(row["outputs"])) == counts]


def _compute_shape_ranges(run: Run, op: Op) -> dict[int, list[tuple[int, int | None]]]:
    """Return the minimum and maximum size of each axis, for each tensor of `op` whose shape differs between steps.

    The key is the tensor's index in the inputs followed by the outputs.
    """
    ranges: dict[int, list[tuple[int, int | None]]] = {}
    tensor_ids = np.array(_list_tensor_ids_per_step(run, op), np.int64)
    if len(tensor_ids) < 2 or not tensor_ids.size:
        return ranges
    shapes = join_table_rows_by_rank_and_id(
        run, "values", "id", np.full(tensor_ids.size, op.rank), tensor_ids.T.reshape(-1), ["shape"]
    )["shape"]
    for index, tensor in enumerate([*op.inputs, *op.outputs]):
        distinct_shapes = {
            tuple(shape) for shape in shapes.slice(index * len(tensor_ids), len(tensor_ids)).drop_null().to_pylist()
        }
        if len(distinct_shapes := {shape for shape in distinct_shapes if len(shape) == len(tensor.shape)}) > 1:
            ranges[index] = [(min(sizes), max(sizes)) for sizes in zip(*distinct_shapes, strict=True)]
    return ranges


def _to_json_number(number: Any) -> Any:
    return number if not isinstance(number, float) or math.isfinite(number) else {"float": str(number)}


class _PortBuilder:
    """Builds the `Port` objects of one recorded operator."""

    def __init__(self, run: Run, op: Op, ranges: dict[int, Any]) -> None:
        self._run, self._op, self._ranges = run, op, ranges
        self._tensors, self._device = [*op.inputs, *op.outputs], get_operator_device(op)
        executed = op.arguments.get("_executed", {})
        self._block_sizes = {int(slot): blocking[1] for slot, blocking in executed.get("input_blocks", {}).items()}
        self._block_sizes |= {
            len(op.inputs) + int(index): blocking[1] for index, blocking in executed.get("output_blocks", {}).items()
        }

    def _read_small_constant_elements(self, tensor: Tensor, is_constant: bool) -> list[Any] | None:
        """Return the elements of `tensor` if it is a small constant or shape tensor, and otherwise None."""
        is_shape = is_graph_runtime_operator_type(self._op.type) and tensor.dtype == "int64" and len(tensor.shape) < 2
        is_needed = is_constant or (is_shape and tensor.size <= _MAX_SHAPE_TENSOR_SIZE)
        values = load_small_tensor(self._run, tensor) if is_needed and "complex" not in tensor.dtype else None
        return None if values is None else list(map(_to_json_number, values.reshape(-1).tolist()))

    def build_tensor_port_descriptor(
        self, parameter: FormalParameter, slot: int | None, index: int | None = None
    ) -> Port:
        """Return the port for the tensor in `slot`, or an absent port if `slot` is None."""
        kind: Any = parameter.kind
        if slot is None:
            return Port(
                name=parameter.name, kind="optional" if kind == "required" else kind, present=False, index=index
            )
        tensor, block_size = self._tensors[slot], self._block_sizes.get(slot)
        layout = memory_layout_inference.infer_device_layout(tensor.shape, tensor.strides, block_size)
        is_layout_known = "device" not in self._op.settings  # OpenVINO does not expose its layouts.
        lazy: Any = tensor.note if tensor.note in LAZY_NOTES else None
        is_input, stats = slot < len(self._op.input_ids), tensor.stats
        is_constant = is_input and is_graph_runtime_operator_type(self._op.type) and tensor.role == "parameter"
        return Port(
            name=parameter.name, kind=kind, present=True, index=index, dtype=tensor.dtype, shape=list(tensor.shape),
            layout="ND", device_layout=layout if is_layout_known else None, lazy=lazy,
            device_shape=memory_layout_inference.to_device_shape(tensor.shape, layout, block_size)
            if is_layout_known
            else None,
            strides=None if block_size or not is_layout_known else list(tensor.strides), ranges=self._ranges.get(slot),
            device=None if tensor.device == self._device else tensor.device, constant=is_constant,
            value=self._read_small_constant_elements(tensor, is_constant) if is_input else None, value_name=tensor.name,
            bounds=(stats.min, stats.max) if is_input and stats and stats.min is not None and stats.max is not None
            else None,
        )  # fmt: skip

    def build_argument_ports(self, parameter: FormalParameter, argument: Any) -> Iterator[Port]:
        """Yield the ports of `argument`, which is in its stored JSON form."""
        if not isinstance(argument, list):
            yield self.build_tensor_port_descriptor(
                parameter, argument["tensor"] if _contains_tensor(argument) else None
            )
            return
        variadic = FormalParameter(parameter.name, "variadic")
        for index, item in enumerate(argument):
            for port in self.build_argument_ports(variadic, item):
                port.index = index
                yield port
        yield from [] if argument else [self.build_tensor_port_descriptor(variadic, None)]

    def build_positional_ports(
        self, parameters: Sequence[FormalParameter], arguments: list[Any], name_prefix: str
    ) -> Iterator[Port]:
        """Yield the ports of the positional `arguments`. Those beyond `parameters` are named
        `{name_prefix}_{index}`.
        """
        index = 0
        for parameter in parameters:
            if parameter.kind == "variadic":
                yield from self.build_argument_ports(parameter, arguments[index:])
                index = len(arguments)
            else:
                yield from self.build_argument_ports(
                    parameter, arguments[index] if parameter.is_used and index < len(arguments) else None
                )
                index += parameter.is_used
        for extra_index in range(index, len(arguments)):
            yield from self.build_argument_ports(
                FormalParameter(f"{name_prefix}_{extra_index}", "required"), arguments[extra_index]
            )


def build_descriptor(run: Run, op: Op, is_complete: bool = True) -> Descriptor:
    """Return the descriptor of `op`.

    If `is_complete` is false, omit the shape ranges and do not load the framework's schema. The hash is the same.
    """
    op = restore_lift_fresh_input(op)
    schema = replay_dispatch.get_formal_parameters(op.type, op.overload, op.arguments) if is_complete else None
    declared_inputs, declared_outputs = schema or ([], [])
    port_builder = _PortBuilder(run, op, _compute_shape_ranges(run, op) if is_complete else {})
    arguments = {name: value for name, value in op.arguments.items() if name not in INTERNAL_ARGUMENT_NAMES}
    sources: list[Port] = []
    if is_graph_runtime_operator_type(op.type):
        inputs = list(port_builder.build_positional_ports(declared_inputs, arguments.pop("inputs", []), "input"))
        sources = [
            port
            for port in port_builder.build_argument_ports(
                FormalParameter("sources", "variadic"), arguments.pop("sources", [])
            )
            if port.present
        ]
    else:
        # A number passed for a tensor parameter remains an attribute.
        tensor_parameters = {
            parameter.name: parameter
            for parameter in declared_inputs
            if not isinstance(arguments.get(parameter.name), int | float | dict)
        }
        tensor_parameters |= {
            name: next(
                (parameter for parameter in declared_inputs if parameter.name == name),
                FormalParameter(name, "required"),
            )
            for name, value in arguments.items()
            if _contains_tensor(value)
        }
        parameter_names = [
            name for name in dict.fromkeys([*arguments, *tensor_parameters]) if name in tensor_parameters
        ]
        inputs = [
            port
            for name in parameter_names
            for port in port_builder.build_argument_ports(tensor_parameters[name], arguments.pop(name, None))
        ]
    output_arguments = [{"tensor": len(op.input_ids) + index} for index in range(len(op.output_ids))]
    is_schema_missing = is_complete and schema is None
    return Descriptor(
        descriptor_version=1,
        type=op.type,
        overload=op.overload,
        full_name=_format_scoped_operator_name(op),
        device=get_operator_device(op),
        inputs=inputs,
        outputs=list(port_builder.build_positional_ports(declared_outputs, output_arguments, "output")),
        attributes=arguments,
        target=str(infer_operator_runtime_target(run, op)),
        kernel=op.kernel,
        fused=op.fused,
        sources=sources,
        nodes={key: op.arguments[key] for key in INTERNAL_ARGUMENT_NAMES if key in op.arguments},  # type: ignore[misc]
        notes=["The operator schema is unavailable, so port names and kinds are inferred from the call."]
        * is_schema_missing,
    )


def _format_scoped_operator_name(op: Op) -> str:
    local_name = (
        op.name if is_graph_runtime_operator_type(op.type) and op.name else f"{op.type.rpartition('.')[2]}-op{op.id}"
    )
    return (
        local_name
        if is_graph_runtime_operator_type(op.type)
        else "/".join(filter(None, (op.model, op.module, local_name)))
    )
