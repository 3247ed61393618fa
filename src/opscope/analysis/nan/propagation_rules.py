"""IEEE 754 rules for which inputs of an operator can give a NaN, an Inf of one sign, or a zero in its output.

An operator that no rule covers is assumed to turn an Inf of either sign into anything non-finite.
"""

from collections.abc import Iterator
from typing import Literal

from opscope.analysis.nan.operand_ranges import get_divisor_slot, get_operator_power_exponent, list_operand_value_ranges
from opscope.store.op_and_tensor import Op, Tensor
from opscope.text.plurals_and_suggestions import parse_word_set

NonFiniteKind = Literal["nan", "pos_inf", "neg_inf", "zero"]
"""A zero is followed only where an Inf became one, and an operator then divided by it or took its logarithm."""
NonFiniteSource = tuple[int, NonFiniteKind]
"""An input's slot, and the kind of non-finite value in that input."""

INFINITIES: tuple[NonFiniteKind, NonFiniteKind] = ("pos_inf", "neg_inf")
LOGARITHMS = parse_word_set("log log2 log10")
EXPONENTIALS = parse_word_set("exp exp2 expm1")
SOFTMAXES = parse_word_set("softmax _softmax _safe_softmax log_softmax _log_softmax")

_OPPOSITE_SIGN: dict[NonFiniteKind, NonFiniteKind] = {"pos_inf": "neg_inf", "neg_inf": "pos_inf"}
_SIGN_PRESERVING_OPERATORS = parse_word_set(
    "sum nansum mean cumsum logsumexp logaddexp logcumsumexp max_pool2d avg_pool2d leaky_relu"
)
_POSITIVE_INF_ONLY_OPERATORS = EXPONENTIALS | LOGARITHMS | parse_word_set("log1p sqrt relu softplus")
_SIGN_DISCARDING_OPERATORS = parse_word_set("abs square cosh norm linalg_vector_norm")
SUMS = parse_word_set("add sub rsub")
_ELEMENTWISE_OPERATORS = SUMS | _POSITIVE_INF_ONLY_OPERATORS | parse_word_set("mul div pow square _to_copy to cast")
_ZERO_PRESERVING_OPERATORS = parse_word_set("mul sum mean cumsum tanh sin expm1 log1p norm linalg_vector_norm")


def count_nan_inf_or_zero_elements(tensor: Tensor, non_finite_kind: NonFiniteKind) -> int | None:
    """Return the number of elements of `non_finite_kind` in `tensor`, or None if it was not scanned."""
    return (
        None
        if tensor.stats is None
        else getattr(tensor.stats, "zeros" if non_finite_kind == "zero" else non_finite_kind) or 0
    )


def _is_input_subtracted(op: Op, slot: int, output_slot: int) -> bool:
    """Return whether a sum subtracts the input in `slot`."""
    is_first = slot == op.get_dependency_slots(output_slot)[0] and not isinstance(op.arguments.get("self"), int | float)
    alpha = op.arguments.get("alpha")
    is_scaled = is_first == (op.canonical_name == "rsub")
    return is_scaled and (op.canonical_name != "add") != (isinstance(alpha, int | float) and alpha < 0)


def _list_inf_signs_of_product_input(
    op: Op, slot: int, output_slot: int, non_finite_kind: NonFiniteKind
) -> list[NonFiniteKind]:
    factors = [operand for operand in list_operand_value_ranges(op, output_slot) if operand.slot != slot]
    inputs = op.inputs
    if len(factors) != 1 or any(
        count_nan_inf_or_zero_elements(inputs[other_slot], sign)
        for other_slot in op.get_dependency_slots(output_slot)
        if other_slot != slot
        for sign in INFINITIES
    ):
        return list(INFINITIES)
    return [non_finite_kind] * (factors[0].max >= 0) + [_OPPOSITE_SIGN[non_finite_kind]] * (factors[0].min < 0)


def _list_input_inf_signs_for_output(
    op: Op, slot: int, output_slot: int, non_finite_kind: NonFiniteKind
) -> list[NonFiniteKind]:
    canonical_name = op.canonical_name
    if slot == get_divisor_slot(op, output_slot):
        return []
    if canonical_name == "neg" or (canonical_name in SUMS and _is_input_subtracted(op, slot, output_slot)):
        return [_OPPOSITE_SIGN[non_finite_kind]]
    if canonical_name in _POSITIVE_INF_ONLY_OPERATORS:
        return ["pos_inf"] if non_finite_kind == "pos_inf" else []
    if canonical_name in _SIGN_DISCARDING_OPERATORS:
        return list(INFINITIES)
    if canonical_name in ("mul", "div"):
        return _list_inf_signs_of_product_input(op, slot, output_slot, non_finite_kind)
    if op.kind == "move" or canonical_name in SUMS | _SIGN_PRESERVING_OPERATORS | SOFTMAXES:
        return [non_finite_kind]
    return list(INFINITIES)


def list_inputs_that_can_yield_inf(op: Op, output_slot: int, non_finite_kind: NonFiniteKind) -> list[NonFiniteSource]:
    """Return the infinities among the inputs that can produce an Inf with the sign of `non_finite_kind`."""
    slots = op.get_dependency_slots(output_slot)
    return [
        (slot, sign)
        for slot in slots
        for sign in _list_input_inf_signs_for_output(op, slot, output_slot, non_finite_kind)
    ]


def list_inf_inputs_that_can_yield_nan(op: Op, output_slot: int) -> list[NonFiniteSource]:
    """Return the infinities among the inputs that can give a NaN."""
    slots, inputs, canonical_name = op.get_dependency_slots(output_slot), op.inputs, op.canonical_name
    sources = [
        (slot, sign) for slot in slots for sign in INFINITIES if count_nan_inf_or_zero_elements(inputs[slot], sign) != 0
    ]
    infinite_slots = {slot for slot, _ in sources}
    if canonical_name in SOFTMAXES:  # One +Inf makes its row NaN, whereas -Inf has to fill a row.
        return [source for source in sources if source[1] == "pos_inf"] or sources
    if canonical_name in LOGARITHMS | {"sqrt", "rsqrt", "log1p"}:
        has_negatives = any(operand.min < 0 for operand in list_operand_value_ranges(op, output_slot))
        return [source for source in sources if source[1] == "neg_inf" and not has_negatives]
    if canonical_name == "div" and len(slots) == 2:
        return sources if len(infinite_slots) == 2 else []
    if canonical_name in SUMS and len(slots) == 2:
        signs = {
            (slot, sign): _OPPOSITE_SIGN[sign] if _is_input_subtracted(op, slot, output_slot) else sign
            for slot, sign in sources
        }
        return [
            source
            for source, sign in signs.items()
            if any(other[0] != source[0] and other_sign != sign for other, other_sign in signs.items())
        ]
    return sources


def list_inputs_singular_at_zero(op: Op, output_slot: int) -> list[int]:
    """Return the slot of the input whose zeros make the output non-finite, if it has any."""
    first_slot = next(iter(op.get_dependency_slots(output_slot)), None)  # A dump may hold no inputs.
    slot = first_slot if op.canonical_name in LOGARITHMS else get_divisor_slot(op, output_slot)
    return [slot] if slot is not None and count_nan_inf_or_zero_elements(op.inputs[slot], "zero") else []


def iter_inputs_that_can_yield_zero(op: Op, output_slot: int) -> Iterator[NonFiniteSource]:
    """Yield the infinities and the zeros among the inputs that can give a zero."""
    slots, divisor_slot = op.get_dependency_slots(output_slot), get_divisor_slot(op, output_slot)
    keeps_zeros = (
        op.kind == "move"
        or op.canonical_name in _ZERO_PRESERVING_OPERATORS | {"div"}
        or (get_operator_power_exponent(op, output_slot) or 0) > 0
    )
    for slot in slots:
        if slot == divisor_slot:
            yield from ((slot, sign) for sign in INFINITIES)
        elif op.canonical_name in ("exp", "exp2", "sigmoid", "softmax", "_softmax", "_safe_softmax"):
            yield slot, "neg_inf"
        elif keeps_zeros and op.inputs[slot].dtype.startswith(("float", "bfloat")):
            yield slot, "zero"


def has_new_infinities(op: Op, output: Tensor, non_finite_kind: NonFiniteKind) -> bool:
    """Return whether an elementwise `output` has more infinities of one sign than its inputs account for."""
    if op.canonical_name not in _ELEMENTWISE_OPERATORS:
        return False
    inherited_count = 0
    for slot, sign in list_inputs_that_can_yield_inf(op, output.slot or 0, non_finite_kind):
        source = op.inputs[slot]
        source_count = count_nan_inf_or_zero_elements(source, sign)
        if source_count is None:
            return False
        inherited_count += source_count * (output.size // max(source.size, 1))  # Broadcasting repeats each element.
    return (count_nan_inf_or_zero_elements(output, non_finite_kind) or 0) > inherited_count
