"""Decide whether two results of one operator on the same inputs differ by more than rounding."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from opscope.adapters import replay_dispatch
from opscope.backend.operator_case import ExecutionConfig, OperatorCase
from opscope.dtypes import DTYPES, get_array_dtype
from opscope.errors import TargetError
from opscope.numerics.local_error import MIN_RUNTIME_EPSILON, measure_local_errors
from opscope.numerics.tensor_difference import TensorDifference, compute_tensor_difference_metrics
from opscope.operators.canonical_names import get_canonical_name

_MAX_INTEGER_MISMATCH_FRACTION = 0.25
"""The largest fraction of integer elements that rounding may change substantially."""

OutputVerdict = Literal["identical", "rounding", "diverged"]


@dataclass(frozen=True)
class OutputComparison:
    """The comparison of one output. The field names are JSON keys."""

    slot: int
    verdict: OutputVerdict
    dtype: str
    shape: tuple[int, ...]
    allowed: float | None = None
    """The relative L2 error that rounding explains."""
    difference: TensorDifference | None = None
    """None if the bits are equal or the shapes differ."""

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


def has_same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    bits_dtype = np.dtype(f"u{first.itemsize}" if first.itemsize <= 8 else f"V{first.itemsize}")
    is_comparable = first.dtype == second.dtype and first.size == second.size
    return is_comparable and np.array_equal(first.view(bits_dtype), second.reshape(first.shape).view(bits_dtype))


def _get_compute_epsilon(case: OperatorCase, configs: Sequence[ExecutionConfig]) -> float:
    precisions = [name for config in configs for name in replay_dispatch.get_compute_precisions(case, config)]
    is_eager = all(config.target.name == "eager" for config in configs)
    min_epsilon = 0.0 if is_eager else MIN_RUNTIME_EPSILON * (2 if case.is_fused else 1)
    return max([min_epsilon, *(DTYPES[name].epsilon for name in precisions if name in DTYPES)])


def compare_outputs(
    case: OperatorCase,
    expected: Sequence[np.ndarray | None],
    actual: Sequence[np.ndarray | None],
    configs: tuple[ExecutionConfig, ExecutionConfig],
) -> list[OutputComparison]:
    """Compare `expected`, computed with `configs[0]`, with `actual`, computed with `configs[1]`. Slots that are None in
    either are skipped.
    """
    pairs = {
        slot: (expected_array, actual_array)
        for slot, (expected_array, actual_array) in enumerate(zip(expected, actual, strict=False))
        if expected_array is not None and actual_array is not None
    }
    differing_slots = {slot for slot, pair in pairs.items() if not has_same_bits(*pair)}
    values = [operand.values for operand in case.operands]

    def rerun_case_with_perturbed_inputs(arguments: dict[str, Any], inputs: Sequence[np.ndarray], _: str) -> Any:
        try:
            perturbed_case = replace(case.replace_operand_values(inputs), arguments=arguments)
            return actual if inputs is values else replay_dispatch.run_case(perturbed_case, configs[1]).outputs
        except TargetError:
            return None

    differing_outputs = [array if slot in differing_slots else None for slot, array in enumerate(expected)]
    canonical_name = get_canonical_name(case.type)
    errors = (
        measure_local_errors(
            canonical_name,
            rerun_case_with_perturbed_inputs,
            case.arguments,
            values,
            differing_outputs,
            ("",),
            _get_compute_epsilon(case, configs),
        )
        if differing_slots
        else []
    )
    outputs = []
    for slot, (expected_array, actual_array) in pairs.items():
        output = OutputComparison(slot, "identical", get_array_dtype(actual_array).name, actual_array.shape)
        if slot in differing_slots:
            local_error = errors[slot]
            exact_difference = (
                compute_tensor_difference_metrics(expected_array, actual_array, has_masks=False)
                if local_error
                else None
            )
            if (
                local_error
                and exact_difference
                and not get_array_dtype(actual_array).is_float
                and exact_difference.rel_l2 > 8 * local_error.epsilon
            ):
                local_error = local_error._replace(allowed=min(local_error.allowed, _MAX_INTEGER_MISMATCH_FRACTION))
            verdict: OutputVerdict = "rounding" if local_error and local_error.error_ratio <= 1 else "diverged"
            output = replace(
                output, verdict=verdict, allowed=local_error and local_error.allowed, difference=exact_difference
            )
        outputs.append(output)
    return outputs


def select_worst_output(outputs: Sequence[OutputComparison]) -> OutputComparison:
    def get_output_severity_sort_key(output: OutputComparison) -> tuple[Any, ...]:
        exact_difference = output.difference
        return (
            output.verdict == "diverged",
            output.verdict == "rounding",
            exact_difference.rel_l2 if exact_difference else math.inf,
        )

    return max(outputs, key=get_output_severity_sort_key)


def _any_float_element_satisfies(predicate: Any, tensors: Sequence[np.ndarray | None]) -> bool:
    return any(
        tensor is not None and get_array_dtype(tensor).is_float and bool(predicate(tensor).any()) for tensor in tensors
    )


def detect_new_non_finite(case: OperatorCase, outputs: Sequence[np.ndarray | None]) -> str | None:
    """Return `NaN` or `Inf` if `outputs` contain such a value and the inputs of `case` do not, and otherwise None."""
    input_arrays = [operand.values for operand in case.operands if operand.is_read]
    if _any_float_element_satisfies(np.isnan, input_arrays) or get_canonical_name(case.type).startswith(
        ("masked_fill", "full", "fill", "scalar_tensor")
    ):
        return None
    return (
        "NaN"
        if _any_float_element_satisfies(np.isnan, outputs)
        else "Inf"
        if _any_float_element_satisfies(np.isinf, outputs) and not _any_float_element_satisfies(np.isinf, input_arrays)
        else None
    )
