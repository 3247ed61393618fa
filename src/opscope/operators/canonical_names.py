"""Map the operator types of all frameworks to canonical names, which are ATen's, and to operator kinds."""

from functools import cache

from opscope.operators.operator_spec import AtenCall, OperatorKind
from opscope.operators.operator_table import OPERATOR_SPECS, get_operator_spec

UNOBSERVED_OUTPUT_TYPE = "opscope.unobserved"
"""The pseudo-operator from a model's instrumented output to its uninstrumented output, where the two differ."""

BACKWARD_SEED_TYPE = "aten.ones_like"
"""The operator that autograd runs on the loss to create the initial gradient."""

_COLLECTIVE_PREFIXES = ("c10d.", "_c10d_functional", "_dtensor.")

_GRAPH_TYPE_PREFIXES = ("onnx.", "ai.onnx", "com.microsoft", "openvino.", "mindspore.", "msprobe.", "saved.")
_CANONICAL_NAMES = {
    graph_type: name for name, spec in OPERATOR_SPECS.items() for graph_type in spec.graph_types.split()
}
_ATEN_CALLS = {
    graph_type: (name, spec.aten_call)
    for name, spec in OPERATOR_SPECS.items()
    if spec.aten_call
    for graph_type in spec.aten_call.graph_types.split() or [name.capitalize()]
}


def is_collective(type_name: str) -> bool:
    """Return whether the operator `type_name` exchanges tensors with other ranks."""
    return type_name.startswith(_COLLECTIVE_PREFIXES) and get_canonical_name(type_name) not in (
        "wait_tensor",
        "_wrap_tensor_autograd",
    )


def is_graph_runtime_operator_type(type_name: str) -> bool:
    return type_name.startswith(_GRAPH_TYPE_PREFIXES)


@cache
def get_canonical_name(type_name: str) -> str:
    """Return the canonical name of `type_name`: without its namespace, and the same for in-place and foreach
    variants.
    """
    name = type_name.rpartition(".")[2]
    name = name.removesuffix("View").removesuffix("Ext") if type_name.startswith("mindspore.") else name
    return (
        _CANONICAL_NAMES.get(name, name.lower())
        if is_graph_runtime_operator_type(type_name)
        else name.removeprefix("_foreach_").removesuffix("_")
    )


def get_graph_node_kind(type_name: str) -> OperatorKind:
    return get_operator_spec(get_canonical_name(type_name)).graph_kind


def find_aten_call_for_graph_type(graph_type: str) -> tuple[str, AtenCall] | None:
    """Return the name and the call of the ATen operator that replays `graph_type`, which has no namespace."""
    return _ATEN_CALLS.get(graph_type)
