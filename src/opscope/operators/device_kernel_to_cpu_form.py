"""Convert PyTorch operators that dispatch to a different kernel on each device to the form of the CPU kernel.

A GPU kernel can then be matched with the CPU kernel or another GPU kernel, and can be rerun on the CPU.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opscope.operators.operator_table import get_operator_spec


class CanonicalOperator(NamedTuple):
    """The device-independent type and arguments of an operator."""

    type: str
    arguments: dict[str, Any]
    """Tensors keep their recorded slots. Arguments that are specific to one kernel are omitted."""
    kernel_specific_outputs: Sequence[int] = ()
    """The output slots that only the same kernel's backward operator can interpret."""


_CANONICAL_ARGUMENT_NAMES = {
    "exponential_average_factor": "momentum",
    "epsilon": "eps",
    "grad_output": "grad_out",
    "grad_out_": "grad_out",
    "save_var": "save_invstd",
    "attn_bias": "attn_mask",
}
_DEFAULT_ARGUMENTS = {"dropout_p": 0.0, "is_causal": False, "train": True, "output_mask": [True] * 3}


def convert_operator_to_cpu_form(type_name: str, arguments: dict[str, Any]) -> CanonicalOperator:
    """Return the CPU form of a device-specific operator. Other operators are returned unchanged."""
    namespace, _, name = type_name.partition(".")
    cpu_form = get_operator_spec(name).cpu_form if namespace == "aten" else None
    if cpu_form is None:
        return CanonicalOperator(type_name, arguments)
    canonical_type, argument_names, kernel_specific_outputs = cpu_form
    renamed_arguments = _DEFAULT_ARGUMENTS | {
        _CANONICAL_ARGUMENT_NAMES.get(name, name): value for name, value in arguments.items()
    }
    return CanonicalOperator(
        canonical_type,
        {name: renamed_arguments[name] for name in argument_names.split() if name in renamed_arguments},
        kernel_specific_outputs,
    )
