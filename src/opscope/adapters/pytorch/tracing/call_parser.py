"""Convert an operator and its arguments to a `TorchCall` and a flat list of input tensors."""

import json
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opscope.adapters.pytorch import operator_traits
from opscope.adapters.pytorch.private_api import (
    DispatchKey,
    OpOverload,
    allows_numbers_as_tensors,
    has_dispatcher_kernel,
)
from opscope.operators.canonical_names import is_collective
from opscope.operators.operator_spec import OperatorKind
from opscope.operators.operator_table import get_operator_spec
from opscope.recording.operator_call import OperatorCall
from opscope.store.schema import CallRow

_MAX_CACHED_CALLS = 1 << 12
_HASHABLE_ARGUMENT_TYPES = frozenset(
    (int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
)
_PLAIN_TENSOR_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


@dataclass(slots=True, eq=False)
class TorchCall(OperatorCall):
    """A `Call` with the precomputed properties that the tracer needs for a PyTorch operator."""

    is_ignored: bool = False
    is_random: bool = False
    is_collective: bool = False
    waits_for_collective: bool = False
    is_transpose: bool = False
    sets_storage: bool = False
    may_call_operators: bool = False
    """Whether its kernel may run other operators."""
    propagates_autocast: bool = False
    conjugates_only_complex_input: bool = False
    """Whether its nested operators receive a lazy conjugate only if its first input is complex."""
    needs_special_handling: bool = False
    """Whether the tracer must do more than record its inputs and outputs."""
    is_view: bool = False
    is_host_read: bool = False
    is_allocation: bool = False
    may_write_undeclared: bool = False
    """A custom operator whose schema declares no write. A schema that C++ infers never does."""
    op: Any = None
    run_operator: Any = None
    run_unprofiled: Any = None
    """Like `run_operator`, but without a profiler event. The dispatcher has already emitted one for the program's
    call.
    """

    def list_results_and_mutated_inputs(
        self, inputs: list[torch.Tensor], results: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Return the outputs in recording order: `results`, then the other `inputs` that the operator overwrote."""
        result_ids = set(map(id, results))
        return [
            *results,
            *{
                id(inputs[slot]): inputs[slot] for slot in self.written_slots if id(inputs[slot]) not in result_ids
            }.values(),
        ]

    def convert_view_call_to_copy(self) -> "TorchCall":
        """Return the call to record for a view operator that copied its first input."""
        is_read = [True, *self.reads_input[1:]]
        return TorchCall(self.row._replace(kind="move", unread=self.row.unread[1:]), is_read)


def _encode_process_group_or_reduce_op(handle: Any) -> dict[str, str]:
    """Encode `handle`, a process group or reduce operation in the dispatcher's boxed form."""
    class_name = handle._type().name()
    if class_name == "ProcessGroup":
        return {"group": torch.distributed.ProcessGroup.unbox(handle).group_name}
    if class_name == "ReduceOp":
        return {"reduce": torch.distributed.ReduceOp.RedOpType(handle.op()).name.lower()}
    return {"object": class_name}


def _build_arg_key_and_collect_tensors(values: Any, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """Return a hashable key for the non-tensor `values`, and append their tensors to `tensors`."""
    key: list[Any] = []
    for value in values:
        value_type = type(value)
        if value_type in _PLAIN_TENSOR_TYPES:
            tensors.append(value)
            key.append(...)
        elif value_type in _HASHABLE_ARGUMENT_TYPES:
            key.append(value)
        elif value_type is list:
            key.append(
                tuple(value)
                if _HASHABLE_ARGUMENT_TYPES.issuperset(map(type, value))
                else _build_arg_key_and_collect_tensors(value, tensors)
            )
        elif value_type is float:
            key.append((float, value.hex()))  # As dict keys, 1.0 equals 1 and 0.0 equals -0.0.
        elif value_type is bool or value_type is complex:
            key.append((value_type, repr(value)))
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            key.append(...)
        elif value_type is torch.ScriptObject:
            key.append(tuple(_encode_process_group_or_reduce_op(value).items()))
        else:
            key.append(
                _build_arg_key_and_collect_tensors(value, tensors) if isinstance(value, list | tuple) else value_type
            )
    return tuple(key)


def flatten_tensors(values: Any) -> list[torch.Tensor]:
    """Return the tensors in `values`, including those in nested lists and tuples."""
    tensors: list[torch.Tensor] = []
    _build_arg_key_and_collect_tensors(values, tensors)
    return tensors


def encode_argument(value: Any, tensor_argument_names: list[str], name: str) -> Any:
    """Return `value` in the run's JSON encoding. Append `name` to `tensor_argument_names` once for each tensor in
    it.
    """
    if isinstance(value, torch.Tensor):
        tensor_argument_names.append(name)
        return {"tensor": len(tensor_argument_names) - 1}
    if isinstance(value, list | tuple):
        return [encode_argument(item, tensor_argument_names, name) for item in value]
    if type(value) is float and not math.isfinite(value):
        return {"float": str(value)}
    if type(value) is complex:
        return {"complex": [encode_argument(part, tensor_argument_names, name) for part in (value.real, value.imag)]}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in _HASHABLE_ARGUMENT_TYPES:
        return {type(value).__name__: str(value).removeprefix("torch.")}
    return (
        _encode_process_group_or_reduce_op(value)
        if type(value) is torch.ScriptObject
        else {"object": type(value).__name__}
    )


def _build_call_row(
    type_name: str, overload: str | None, kind: OperatorKind, arguments: Any, is_read: list[bool]
) -> CallRow:
    unread_slots = tuple(slot for slot, is_slot_read in enumerate(is_read) if not is_slot_read)
    return CallRow(type_name, overload, kind, json.dumps(arguments), unread_slots)


def create_code_region_operator_call(type_name: str, values: Any, kind: OperatorKind = "opaque") -> TorchCall:
    """Return the call for a code region that is recorded as one operator with the inputs `values`."""
    tensor_argument_names: list[str] = []
    arguments = {"inputs": encode_argument(values, tensor_argument_names, "")}
    is_read = [True] * len(tensor_argument_names)
    return TorchCall(
        _build_call_row(type_name, None, kind, arguments, is_read), is_read, has_lazy_outputs=kind == "load"
    )


def _is_non_blocking_copy_to_cpu(name: str, arguments_by_name: dict[str, Any]) -> bool:
    return (
        name == "_to_copy"
        and bool(arguments_by_name.get("non_blocking"))
        and str(arguments_by_name.get("device")) == "cpu"
    )


def _build_torch_call_from_schema(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TorchCall:
    """Build the `TorchCall` for `op` from its schema and the tables in `operator_traits`."""
    if not isinstance(op, OpOverload):
        return create_code_region_operator_call(f"{op.namespace}.{op.name()}", [*args, *kwargs.values()])
    namespace, _, full_name = op._schema.name.partition("::")
    name = full_name.removesuffix("_") if namespace == "aten" else ""
    schema_arguments = op._schema.arguments
    arguments_by_name = (
        dict(zip((schema_argument.name for schema_argument in schema_arguments), args, strict=False)) | kwargs
    )
    tensor_argument_names: list[str] = []
    encoded_arguments = {
        key: encode_argument(value, tensor_argument_names, key) for key, value in arguments_by_name.items()
    }

    kind = get_operator_spec(name).aten_kind or (
        "each" if name.startswith(("_foreach", "_fused_", "_amp_foreach")) else "compute"
    )
    type_name = f"{namespace}.{full_name}"
    is_collective_op, is_wait = is_collective(type_name), type_name in operator_traits.COLLECTIVE_WAIT_OPS
    if kind != "load" and (op.is_view or torch.Tag.inplace_view in op.tags or is_wait):
        kind = "view"
    written_names = {
        schema_argument.name
        for schema_argument in schema_arguments
        if schema_argument.alias_info and schema_argument.alias_info.is_write
    }
    if name in operator_traits.RUNNING_STATISTICS_FLAGS and arguments_by_name.get(
        operator_traits.RUNNING_STATISTICS_FLAGS[name] or "", True
    ):
        written_names |= {"running_mean", "running_var"}
    unread_names = {schema_argument.name for schema_argument in schema_arguments if schema_argument.is_out}
    if name in operator_traits.SELF_METADATA_ONLY_OPS or (
        name in operator_traits.IN_PLACE_SELF_METADATA_ONLY_OPS and name != full_name
    ):
        unread_names.add("self")
    if is_collective_op:
        output_names = {
            argument_name
            for argument_name in tensor_argument_names
            if argument_name.startswith("output") or type_name in operator_traits.RECEIVE_ONLY_COLLECTIVES
        }
        written_names |= output_names or ({"tensors"} if full_name.endswith("_") else set())
        unread_names |= output_names
    if kind == "load":
        encoded_arguments, tensor_argument_names = {}, []
    is_read = [kind != "view" and argument_name not in unread_names for argument_name in tensor_argument_names]

    call = TorchCall(
        _build_call_row(type_name, op._overloadname, kind, encoded_arguments, is_read),
        is_read,
        written_slots=[
            slot
            for slot, argument_name in enumerate(tensor_argument_names)
            if argument_name in written_names and kind != "view"
        ],
        # A non-blocking device-to-host copy has not completed when the operator returns.
        has_lazy_outputs=kind in ("allocate", "view")
        or is_collective_op
        or _is_non_blocking_copy_to_cpu(name, arguments_by_name),
        is_lookup=name in operator_traits.LOOKUP_OPS,
        is_ignored=namespace in operator_traits.IGNORED_NAMESPACES,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        has_opaque_backward=f"{name}.{op._overloadname}" in operator_traits.MODE_SENSITIVE_BACKWARD_OPS,
        is_collective=is_collective_op,
        waits_for_collective=is_wait and full_name == "wait_tensor",
        is_transpose=name == "t",
        sets_storage=name == "set" and op._overloadname.startswith("source_Storage"),
    )
    is_composite = op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
    call.may_call_operators = (kind in ("compute", "mix") and torch.Tag.pointwise not in op.tags) or (
        is_composite and kind != "view"
    )
    call.propagates_autocast = is_composite or namespace != "aten" or name in operator_traits.AUTOCAST_PROPAGATING_OPS
    call.conjugates_only_complex_input = kind == "mix" and not call.propagates_autocast
    call.is_view, call.is_host_read = kind == "view", kind == "read"
    call.is_allocation = kind == "allocate" and not written_names
    call.may_write_undeclared = namespace != "aten" and kind == "compute" and not (written_names or is_collective_op)
    call.needs_special_handling = call.has_opaque_backward or call.is_host_read
    return call


def _find_scalars_passed_as_tensors(op: Any, args: tuple[Any, ...]) -> list[int]:
    """Return the indices in `args` of Python numbers where `op` requires a tensor.

    A mode receives a wrapped number, such as a constant of a traced graph, as a Python number.
    """
    if op.namespace == "prims" or allows_numbers_as_tensors(op._opname):
        return []
    pairs = enumerate(zip(args, op._schema.arguments, strict=False))
    return [
        index
        for index, (value, schema_argument) in pairs
        if type(value) in _NUMBER_DTYPES and str(schema_argument.type) == "Tensor"
    ]


def _run_with_scalars_as_tensors(run_operator: Any, indices: list[int], /, *args: Any, **kwargs: Any) -> Any:
    """Call `run_operator` with the Python numbers at `indices` of `args` converted to tensors."""
    arguments = list(args)
    for index in indices:
        arguments[index] = torch.tensor(args[index], dtype=_NUMBER_DTYPES[type(args[index])], device="cpu")
    return run_operator(*arguments, **kwargs)


class CallParser:
    """Parses dispatcher calls and caches the result per operator and non-tensor arguments."""

    def __init__(self) -> None:
        self._cache: dict[tuple[Any, ...], TorchCall] = {}

    def parse_dispatched_operator_call(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[TorchCall, list[torch.Tensor]]:
        """Return the `TorchCall` for `op` and its input tensors."""
        tensors: list[torch.Tensor] = []
        key: tuple[Any, ...] = (id(op), _build_arg_key_and_collect_tensors(args, tensors))
        if kwargs:
            key = (key, tuple(kwargs), _build_arg_key_and_collect_tensors(kwargs.values(), tensors))
        call = self._cache.get(key)
        if call is None:
            if len(self._cache) > _MAX_CACHED_CALLS:
                self._cache.clear()
            self._cache[key] = call = _build_torch_call_from_schema(op, args, kwargs)
            call.op = op  # Keeps its id from being reused.
            call.run_operator = call.run_unprofiled = op._op if type(op) is OpOverload else op
            if type(op) is OpOverload and has_dispatcher_kernel(op.name()):
                # A call for one key is not profiled, and this key's kernel only redispatches to the remaining keys.
                call.run_unprofiled = partial(op._op_dk, DispatchKey.PythonTLSSnapshot)
            if type(op) is OpOverload and (indices := _find_scalars_passed_as_tensors(op, args)):
                call.run_operator = call.run_unprofiled = partial(
                    _run_with_scalars_as_tensors, call.run_operator, indices
                )
                call.is_ignored, call.may_call_operators = not tensors, False
        return call, tensors if call.reads_input else []
