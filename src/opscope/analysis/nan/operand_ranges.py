"""The value ranges of an operator's numeric operands, whether they are tensors or scalar arguments."""

import math
from dataclasses import dataclass

from opscope.store.op_and_tensor import Op, Tensor

# The slot of the tensor that an operator divides by.
DIVISOR_SLOTS = {"div": 1, "true_divide": 1, "floor_divide": 1, "reciprocal": 0, "rsqrt": 0, "addcdiv": 2}
_SCALAR_ARGUMENTS = ("other", "scalar", "scalars", "exponent")


@dataclass(frozen=True)
class OperandRange:
    """The range of an operand's finite elements."""

    slot: int | None
    """None for a scalar argument."""
    min: float
    max: float
    typical_magnitude: float
    has_zero: bool

    @property
    def max_magnitude(self) -> float:
        return max(-self.min, self.max)


def _compute_tensor_value_range(slot: int, tensor: Tensor) -> OperandRange | None:
    stats = tensor.stats
    if stats is None or stats.min is None or stats.max is None:
        return None
    has_zero = stats.min <= 0 <= stats.max if stats.zeros is None else stats.zeros > 0
    return OperandRange(slot, stats.min, stats.max, stats.mean_abs or stats.max_magnitude, has_zero)


def list_operand_value_ranges(op: Op, output_slot: int) -> list[OperandRange]:
    """Return the ranges of the operands on which one output depends, in argument order.

    Operands without a recorded finite element are omitted.
    """
    inputs = op.inputs
    operands = [_compute_tensor_value_range(slot, inputs[slot]) for slot in op.get_dependency_slots(output_slot)]
    for name in _SCALAR_ARGUMENTS:
        value = op.arguments.get(name)
        if isinstance(value, list) and value:  # A foreach operator has one scalar for each tensor.
            value = value[output_slot % len(value)]
        if isinstance(value, int | float) and math.isfinite(value):
            operands.append(OperandRange(None, value, value, abs(value), value == 0))
    return list(filter(None, operands))


def get_operator_power_exponent(op: Op, output_slot: int) -> float | None:
    """Return the constant power to which `op` raises its first input, or None if it is no such operator."""
    if op.canonical_name != "pow":
        return {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "square": 2.0}.get(op.canonical_name)
    if isinstance(op.arguments.get("self"), int | float) or not op.get_dependency_slots(output_slot):
        return None
    base_slot = op.get_dependency_slots(output_slot)[0]
    exponents = [operand for operand in list_operand_value_ranges(op, output_slot) if operand.slot != base_slot]
    return exponents[0].min if exponents and exponents[0].min == exponents[0].max else None


def get_divisor_slot(op: Op, output_slot: int) -> int | None:
    """Return the slot of the input tensor whose zeros give Inf and whose infinities give 0."""
    slots = op.get_dependency_slots(output_slot)
    index = (
        0
        if op.canonical_name == "pow" and (get_operator_power_exponent(op, output_slot) or 0) < 0
        else DIVISOR_SLOTS.get(op.canonical_name)
    )
    if index == 1 and isinstance(op.arguments.get("self"), int | float):  # A Python number is the dividend.
        index = 0
    return slots[index] if index is not None and index < len(slots) else None
