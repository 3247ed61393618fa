"""Describe the likely cause of a NaN or Inf from the type of its origin operator and the statistics of the inputs."""

from collections.abc import Callable

from opscope.analysis.nan.origin_tracer import PropagationPath, iter_non_finite_literals
from opscope.analysis.nan.propagation_rules import NonFiniteKind
from opscope.dtypes import DTYPES
from opscope.recording.normalization_overflow_constants import INVERSE_DEVIATION_SLOTS, MAX_SQUARABLE_MAGNITUDE
from opscope.store.op_and_tensor import Op, Statistics, Tensor
from opscope.store.tensor_note_codes import TensorNoteCode

_DIVISOR_SLOTS = {
    "div": 1,
    "true_divide": 1,
    "floor_divide": 1,
    "remainder": 1,
    "fmod": 1,
    "reciprocal": 0,
    "addcdiv": 2,
}
_LOGARITHMS = ("log", "log2", "log10")
_DOMAIN_ERRORS: dict[str, tuple[str, Callable[[float, float], bool]]] = {
    **dict.fromkeys(("sqrt", "rsqrt"), ("The square root of a negative number", lambda low, _: low < 0)),
    **dict.fromkeys(_LOGARITHMS, ("The logarithm of a negative number", lambda low, _: low < 0)),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), ("An input outside -1 to 1", lambda a, b: a < -1 or b > 1)),
    "log1p": ("log1p of a number below -1", lambda low, _: low < -1),
    "acosh": ("acosh of a number below 1", lambda low, _: low < 1),
    "logit": ("logit of a number outside 0 to 1", lambda low, high: low < 0 or high > 1),
    "pow": ("A negative number to a fractional power", lambda low, _: low < 0),
}
_POLE_DESCRIPTIONS = {
    **dict.fromkeys(_LOGARITHMS, "The logarithm of 0"),
    "rsqrt": "The reciprocal square root of 0",
    "pow": "0 to a negative power",
}
_INFINITE_DOMAIN_BOUNDARIES = {"log1p": (-1,), "atanh": (-1, 1), "erfinv": (-1, 1), "logit": (0, 1)}
_VARIANCE_OPERATORS = ("std", "var", "std_mean", "var_mean")


def _describe_tensor_zero_count(tensor: Tensor) -> str:
    zero_count = (tensor.stats and tensor.stats.zeros) or 0
    return "is 0" if tensor.size == 1 else f"is 0 in {zero_count:,} of {tensor.size:,} elements"


def _explain_nan_from_inf_mask(op: Op) -> str:
    if any(substring in op.canonical_name for substring in ("softmax", "attention", "logsumexp", "transformer")):
        return "A fully masked row: every score in it is -Inf, so its softmax is 0/0."
    if op.canonical_name == "mul":
        return "0 times the Inf of a mask is NaN."
    if op.canonical_name in ("sub", "add", "rsub"):
        return "Inf minus Inf is NaN, as when the maximum of a fully masked row is subtracted from it."
    return f"The Inf of a mask reached {op.canonical_name}, which is undefined for it."


def _explain_externally_supplied_nan(op: Op, path: PropagationPath, value_name: str) -> str:
    """Explain a NaN or Inf that no operator computed. `value_name` is "NaN" or "Inf"."""
    if path.origin_kind == "uninitialised":
        return (
            f"Memory from {op.canonical_name} was used before it was filled, or was filled by code that runs no "
            f"operator."
        )
    if path.origin_kind == "deliberate" and op.kind not in ("fill", "move"):
        names = [name for name, value in op.arguments.items() if value_name.lower() in iter_non_finite_literals(value)]
        return f"Its argument `{names[0]}` was already {value_name}: Python code computed or passed that number."
    if path.origin_kind == "deliberate" or (op.kind == "load" and path.origin_tensor.size == 1):
        return f"The program itself wrote {value_name} here, and later computed with it."
    if path.origin_tensor.origin == "changed":
        return f"The {value_name} was written into this tensor without an operator: through NumPy, or by an extension."
    if op.type == "parameter":
        return (
            f"This {path.origin_tensor.role} already contained {value_name} when it was first recorded: check what "
            f"it was loaded from."
        )
    if op.canonical_name == "set":
        return f"The data already contained {value_name} when it arrived from a file or a worker process."
    return f"The data already contained {value_name} when it was converted from NumPy, Python numbers or a file."


def _explain_division_by_zero(op: Op, inputs: list[Tensor], non_finite_kind: NonFiniteKind) -> str | None:
    slot = _DIVISOR_SLOTS[op.canonical_name]
    if slot >= len(inputs):
        return ("0/0." if non_finite_kind == "nan" else "Division by 0.") if op.arguments.get("other") == 0 else None
    divisor = inputs[slot]
    if not divisor.stats or not divisor.stats.zeros:
        return None
    text = (
        f"{'0/0' if non_finite_kind == 'nan' else 'Division by 0'}: the divisor {_describe_tensor_zero_count(divisor)}."
    )
    if divisor.dtype == "float16":
        text += " In float16, anything below 3e-8 rounds to 0: small squares do, and so does an eps of 1e-8."
    return text


def _explain_domain_error(op: Op, first_input: Tensor, stats: Statistics, non_finite_kind: NonFiniteKind) -> str | None:
    if stats.min is None or stats.max is None:
        return None
    if (
        non_finite_kind == "nan"
        and op.canonical_name in _DOMAIN_ERRORS
        and _DOMAIN_ERRORS[op.canonical_name][1](stats.min, stats.max)
    ):
        return f"{_DOMAIN_ERRORS[op.canonical_name][0]}: the input ranges from {stats.min:z.8g} to {stats.max:z.8g}."
    exponent = op.arguments.get("exponent")
    if (
        non_finite_kind != "nan"
        and op.canonical_name in _POLE_DESCRIPTIONS
        and stats.zeros
        and not (isinstance(exponent, int | float) and exponent > 0)
    ):
        return f"{_POLE_DESCRIPTIONS[op.canonical_name]}: the input {_describe_tensor_zero_count(first_input)}."
    boundary = next(
        (
            boundary
            for boundary in _INFINITE_DOMAIN_BOUNDARIES.get(op.canonical_name, ())
            if boundary in (stats.min, stats.max)
        ),
        None,
    )
    return None if boundary is None else f"{op.canonical_name} is infinite at {boundary}, and the input reaches it."


def _explain_arithmetic_error(op: Op, inputs: list[Tensor], non_finite_kind: NonFiniteKind) -> str | None:
    if op.canonical_name in _DIVISOR_SLOTS:
        return _explain_division_by_zero(op, inputs, non_finite_kind)
    if non_finite_kind == "nan" and any(tensor.size == 0 for tensor in inputs[:1]):
        return "The mean of an empty tensor is 0/0: nothing was selected."
    if non_finite_kind == "nan" and op.canonical_name in _VARIANCE_OPERATORS:
        return "The variance of a single element is 0/0."
    if non_finite_kind == "nan" and op.canonical_name.startswith(("nll_loss", "cross_entropy")):
        return "A mean over no targets is 0/0: every target is ignored, or has weight 0."
    if non_finite_kind != "nan" and "ctc_loss" in op.canonical_name:
        return "No alignment is possible: a target is too long for its input."
    if (
        non_finite_kind == "nan"
        and op.canonical_name == "mul"
        and isinstance(op.arguments.get("other"), dict)
        and len(inputs) == 1
    ):
        return "0 times Inf is NaN."
    return (
        _explain_domain_error(op, inputs[0], inputs[0].stats, non_finite_kind) if inputs and inputs[0].stats else None
    )


def _find_largest_magnitude_element(tensors: list[Tensor]) -> float | None:
    """Return the finite element of `tensors` with the largest magnitude, with its sign."""
    extremes = (extreme for tensor in tensors if tensor.stats for extreme in (tensor.stats.max, tensor.stats.min))
    return max((extreme for extreme in extremes if extreme is not None), key=abs, default=None)


def _explain_overflow(output: Tensor, inputs: list[Tensor]) -> str:
    text = f"Overflow of {output.dtype}, whose largest value is {DTYPES[output.dtype].max_value:.5g}."
    extreme = _find_largest_magnitude_element(inputs)
    return text if extreme is None else f"{text} The inputs reach {extreme:z.5g}."


def _explain_singular_derivative(forward_op: Op) -> str:
    if any(substring in forward_op.canonical_name for substring in ("eig", "svd")):
        return (
            f"The derivative of {forward_op.canonical_name} is infinite where two eigenvalues or singular "
            f"values are equal."
        )
    prefix = "A second derivative, through" if forward_op.phase == "backward" else "The derivative of"
    boundary_tensors = (*forward_op.inputs[:1], *forward_op.outputs[:1])
    has_zeros = any(tensor.stats and tensor.stats.zeros for tensor in boundary_tensors)
    return (
        f"{prefix} {forward_op.canonical_name} is infinite or undefined "
        f"{'at 0' if has_zeros else 'for some of its inputs'}."
    )


def explain_non_finite_cause(op: Op, path: PropagationPath, forward_op: Op | None) -> str:
    """Return the likely cause of the NaN or Inf that originates in `op`. `forward_op` is set for a backward
    operator.
    """
    first_entry = path.list_entries()[0]
    if first_entry.mask_path and op.kind != "opaque":
        return _explain_nan_from_inf_mask(op)
    if path.origin_kind != "computed":
        return _explain_externally_supplied_nan(op, path, "NaN" if first_entry.non_finite_kind == "nan" else "Inf")
    inputs = [op.inputs[slot] for slot in op.get_dependency_slots(first_entry.tensor.slot or 0)]
    cause = _explain_arithmetic_error(op, inputs, first_entry.non_finite_kind)
    if forward_op and (cause or op.type.startswith("autograd.")):
        return f"{_explain_singular_derivative(forward_op)} {cause or ''}".strip()
    if cause:
        return cause
    if op.kind == "opaque":
        return (
            "It originated inside a region that is recorded as one operator. Record the same code uncompiled to "
            "see its operators."
        )
    extreme = _find_largest_magnitude_element(inputs[:1]) or 0.0
    if (
        op.type in INVERSE_DEVIATION_SLOTS
        and first_entry.non_finite_kind != "nan"
        and abs(extreme) > MAX_SQUARABLE_MAGNITUDE
    ):
        return f"Its sum of squares overflows float32: the input reaches {extreme:.5g}."
    saturates = first_entry.tensor.dtype.startswith("float8") and op.kind == "move"
    if first_entry.non_finite_kind != "nan" or saturates:
        return _explain_overflow(first_entry.tensor, inputs)
    if any(tensor.note == TensorNoteCode.NOT_DUMPED for tensor in inputs):
        return f"{op.canonical_name} is the first operator in the dump to give NaN. Dump its inputs too, to see why."
    return (
        f"{op.canonical_name} produced NaN from finite inputs: an overflow or a 0/0 inside it, or an input outside "
        f"its domain."
    )
