"""The types of the rows of the operator table."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

OperatorKind = Literal[
    "compute", "mix", "move", "view", "fill", "allocate", "load", "test", "choose", "read", "each", "opaque"
]
"""A framework-independent classification of what an operator does with its inputs. Runs store these strings."""


class AtenCall(NamedTuple):
    """The ATen call that replays a graph operator without attributes."""

    overload: str
    parameter_names: tuple[str, ...]
    """The parameter that receives each input."""
    graph_types: str = ""
    """The ONNX and Ascend types with exactly this semantics, separated by spaces. Default: the capitalized name."""


class CpuForm(NamedTuple):
    """The CPU kernel that corresponds to a device-specific kernel."""

    type: str
    argument_names: str
    """The arguments that all kernels share, in the CPU kernel's order and separated by spaces."""
    kernel_specific_outputs: Sequence[int] = ()
    """The output slots that only the same kernel's backward operator can interpret."""


class OperatorSpec(NamedTuple):
    """The facts about one operator. The defaults describe an operator that is not in the table."""

    graph_types: str = ""
    """The types of ONNX, OpenVINO and MindSpore that have this canonical name, separated by spaces. Any other type has
    its lowercase name as its canonical name.
    """
    aten_kind: OperatorKind | None = None
    """The kind of the ATen operator, or None if the PyTorch adapter infers it from the name and the schema."""
    graph_kind: OperatorKind = "compute"
    """The kind of a graph node. It can differ from `aten_kind`: ATen's `equal` returns a Python bool."""
    is_layout_only: bool = False
    """Whether the operator changes only the shape or the order of the elements."""
    equivalent_name: str | None = None
    """The canonical name of the operator that computes the same function, as which a comparison treats this one."""
    family: str | None = None
    """The name under which the operator is matched with another framework's in a dump, if it is not its own."""
    backward_family: str | None = None
    """The family of its backward operator, if that is not its name followed by `_backward`."""
    export_decomposition: tuple[str, ...] = ()
    """The canonical names of the nodes into which ONNX exporters decompose the operator."""
    aten_call: AtenCall | None = None
    cpu_form: CpuForm | None = None
