"""Look up a stored ATen operator and bind its arguments. A run is untrusted data, so it may select only tensor
kernels.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from opscope.adapters.pytorch import operator_traits
from opscope.adapters.pytorch.private_api import describe_operator_registrations, list_operator_names
from opscope.adapters.pytorch.tracing.call_parser import CallParser, flatten_tensors
from opscope.backend.operator_case import FormalParameter, UnsupportedCaseError, get_dtype_for_precision

_ENUM_TYPES = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
_ALLOWED_STRING_PATTERN = re.compile(r"[\w ,.>-]*", re.ASCII)  # Sufficient for every mode string and einsum equation.
_call_parser = CallParser()


@cache
def _list_aten_names() -> frozenset[str]:
    return frozenset(name[6:] for name in list_operator_names() if name.startswith("aten::"))


@cache
def find_aten_operator(type_name: str, overload: str | None) -> Any:
    """Return the operator overload, or None unless it is one of ATen's built-in tensor kernels."""
    namespace, _, name = type_name.partition(".")
    full_name = name if overload in (None, "default") else f"{name}.{overload}"
    if namespace != "aten" or not re.fullmatch(r"\w+(\.\w+)?", full_name, re.ASCII) or "." in name:
        return None
    if operator_traits.UNSAFE_OPERATOR_PATTERN.search(name) or full_name not in _list_aten_names():
        return None
    # The dispatcher also holds TorchScript's built-ins, and anything that a library has registered under this name.
    if "RegisterSchema.cpp" not in describe_operator_registrations(f"aten::{full_name}"):
        return None
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def require_aten_operator(type_name: str, overload: str | None) -> Any:
    """Return the operator overload, or raise `UnsupportedCaseError` unless it is one of ATen's built-in tensor
    kernels.
    """
    op = find_aten_operator(type_name, overload)
    if op is None:
        related_names = (
            name.partition(".") for name in _list_aten_names() if f"aten.{name}.".startswith(f"{type_name}.")
        )
        if overloads := sorted(
            overload_name or "default"
            for _, _, overload_name in related_names
            if find_aten_operator(type_name, overload_name or None)
        ):
            raise UnsupportedCaseError(
                f"the overload of {type_name} cannot be {overload!r}: choose from {', '.join(overloads)}"
            )
        raise UnsupportedCaseError(
            f"{type_name} is not one of ATen's tensor kernels, and a run or a descriptor may call nothing else"
        )
    return op


def get_formal_parameters(
    type_name: str, overload: str | None, arguments: dict[str, Any]
) -> tuple[list[FormalParameter], list[FormalParameter]] | None:
    """Return the tensor inputs and outputs in the operator's schema, or None for an unknown operator."""
    op = find_aten_operator(type_name, overload)
    if op is None:
        return None

    def list_formal_tensor_parameters(schema_arguments: Sequence[Any]) -> list[FormalParameter]:
        names_and_types = (
            (parameter.name, str(parameter.type)) for parameter in schema_arguments if "Tensor" in str(parameter.type)
        )
        return [
            FormalParameter(
                name, "variadic" if "List" in type_text else "optional" if "Optional" in type_text else "required"
            )
            for name, type_text in names_and_types
        ]

    output_parameters, output_mask = (
        list_formal_tensor_parameters(op._schema.returns),
        arguments.get("output_mask") or (),
    )
    return list_formal_tensor_parameters(op._schema.arguments), [
        FormalParameter(
            parameter.name or f"output_{index}",
            "optional" if output_mask else parameter.kind,
            all(output_mask[index : index + 1]),
        )
        for index, parameter in enumerate(output_parameters)
    ]


def _decode_argument(
    value: Any, tensors: Sequence[Any], precision: str | None, device: Callable[[str], torch.device]
) -> Any:
    if isinstance(value, list):
        return [_decode_argument(item, tensors, precision, device) for item in value]
    if isinstance(value, str) and not _ALLOWED_STRING_PATTERN.fullmatch(value):
        raise ValueError(f"string argument {value[:80]!r} contains unsupported characters")
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind in ("float", "complex"):
        return float(content) if kind == "float" else complex(*_decode_argument(content, tensors, precision, device))
    if kind == "device":
        return device(content)
    if value == {"object": "Generator"}:
        return None  # The recorded state is set on the default generator instead.
    enum_value = vars(torch).get(
        get_dtype_for_precision(content, precision) if kind == "dtype" and precision else content
    )
    if kind not in _ENUM_TYPES or not isinstance(enum_value, _ENUM_TYPES[kind]):
        raise ValueError(f"an argument of the type {content} is not stored")
    return enum_value


def bind_arguments(
    op: Any, arguments: dict[str, Any], tensors: Sequence[Any], precision: str | None,
    device: Callable[[str], torch.device],
) -> tuple[tuple[Any, ...], dict[str, Any]]:  # fmt: skip
    """Return `args` and `kwargs` for `op`. Arguments are positional where possible: `self` and `from` cannot be
    keywords.
    """
    schema_arguments = op._schema.arguments
    if unknown_names := set(arguments) - {schema_argument.name for schema_argument in schema_arguments}:
        raise ValueError(f"the operator has no argument {min(unknown_names)!r}")
    decoded_arguments = {name: _decode_argument(value, tensors, precision, device) for name, value in arguments.items()}
    decoded_arguments |= (
        {"half_to_float": False} if "half_to_float" in decoded_arguments and precision not in (None, "float16") else {}
    )
    positional_arguments = itertools.takewhile(
        lambda schema_argument: schema_argument.name in decoded_arguments and not schema_argument.kwarg_only,
        schema_arguments,
    )
    return tuple(
        decoded_arguments.pop(schema_argument.name) for schema_argument in list(positional_arguments)
    ), decoded_arguments


def get_uncomparable_outputs(op: Any, as_recorded: bool) -> tuple[int, ...]:
    """Return the indices of the outputs that do not indicate whether `op` is correct."""
    return operator_traits.UNINITIALIZED_OUTPUTS.get(op._opname, ()) + (
        () if as_recorded else operator_traits.NON_UNIQUE_OUTPUTS.get(op._opname, ())
    )


def list_operator_outputs(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[torch.Tensor]:
    """Return the results of `op` and its overwritten inputs, in recording order."""
    call, inputs = _call_parser.parse_dispatched_operator_call(op, args, kwargs)
    return call.list_results_and_mutated_inputs(inputs, flatten_tensors([result]))
