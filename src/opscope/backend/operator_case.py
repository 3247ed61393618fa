"""Framework-independent description of one operator with everything that is needed to run it in isolation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from opscope.backend.runtime_target import RuntimeTarget
from opscope.dtypes import DTYPES, get_array_dtype
from opscope.errors import TargetError


class UnsupportedCaseError(TargetError):
    """opscope cannot or must not run the case on a target. The target itself has reported no error."""


@dataclass(frozen=True)
class CaseOperand:
    """One input tensor of an `OperatorCase`: its elements and its memory layout."""

    values: np.ndarray
    strides: tuple[int, ...]
    storage_id: int
    """Operands with the same `storage_id` share memory."""
    offset: int = 0
    """The storage offset in elements."""
    device: str = "cpu"
    is_constant: bool = False
    is_read: bool = True
    lazy_transform: str | None = None
    """`conjugated`, `negated` or both, if the storage holds the elements from before that transform."""


class BackwardSpec(NamedTuple):
    """Selects the operator's backward pass instead of its forward pass."""

    output_gradient_slots: list[int | None]
    """For each output of the operator, the index of the operand that is its gradient."""
    differentiated_slots: list[int]
    """The indices of the operands whose gradients are returned."""


@dataclass(frozen=True)
class OperatorCase:
    """One operator with its arguments, operands and backend settings."""

    type: str
    overload: str | None
    arguments: dict[str, Any]
    """The arguments as a run stores them: `{"tensor": n}` refers to `operands[n]`."""
    operands: list[CaseOperand]
    settings: dict[str, Any] = field(default_factory=dict)
    random_state: np.ndarray | None = None
    device: str = "cpu"
    is_fused: bool = False
    backward: BackwardSpec | None = None

    def replace_operand_values(self, values: Sequence[np.ndarray]) -> "OperatorCase":
        """Return a copy whose operands hold `values`, each cast to the dtype of the operand that it replaces."""
        pairs = zip(self.operands, values, strict=True)
        return replace(
            self,
            operands=[
                replace(operand, values=np.asarray(new_values, operand.values.dtype)) for operand, new_values in pairs
            ],
        )


@dataclass(frozen=True)
class ExecutionConfig:
    """The target, device and precision with which a case runs."""

    target: RuntimeTarget
    device: str | None = None
    precision: str | None = None
    as_recorded: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return " ".join(
            filter(
                None, (str(self.target), self.device and f"on {self.device}", self.precision and f"in {self.precision}")
            )
        )


class CaseResult(NamedTuple):
    """The result of running an `OperatorCase`."""

    outputs: list[np.ndarray | None]
    """The outputs in recording order. An entry is None if its elements are undefined or unavailable."""
    strides: Sequence[tuple[int, ...] | None] = ()
    is_random: bool = False
    scalar: complex | None = None
    """The return value, if the operator returns a number instead of a tensor."""


class FormalParameter(NamedTuple):
    """A tensor parameter as the operator's schema declares it."""

    name: str
    kind: str
    is_used: bool = True
    """False for an output that the call omits."""


class ReproducerSource(NamedTuple):
    """Source code for the suspect or the reference of a reproducer. The last block defines a function that returns the
    outputs.
    """

    imports: list[str]
    blocks: list[str]


def get_dtype_for_precision(dtype: str, precision: str | None) -> str:
    """Return the dtype that replaces `dtype` at `precision`. Non-floating dtypes, and all dtypes if `precision` is
    None, are unchanged.
    """
    if precision is None or not DTYPES[dtype].is_float:
        return dtype
    return precision if DTYPES[dtype].component_count == 1 else "complex128" if precision == "float64" else "complex64"


def cast_to_precision(values: np.ndarray, precision: str | None) -> np.ndarray:
    """Cast floating-point or complex `values` to `precision`, without overflow warnings."""
    with np.errstate(all="ignore"):
        return np.asarray(values, DTYPES[get_dtype_for_precision(get_array_dtype(values).name, precision)].numpy_dtype)
