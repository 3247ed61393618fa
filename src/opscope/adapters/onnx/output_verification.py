"""Compare the outputs of a model's observed copy with the outputs that the model itself returned."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from opscope.adapters.onnx.trace_types import RuntimeValue, to_scannable_array
from opscope.dtypes import get_array_dtype
from opscope.numerics.tensor_difference import MIN_NONZERO_ERROR, compute_l2_and_peak_relative_errors

_FLOAT32_ROUNDING_ERROR = 3e-5
_ALLOWED_EPSILON_COUNT = 8


def _get_arrays(value: RuntimeValue | None) -> list[np.ndarray]:
    return [to_scannable_array(array)[0] for array in value.get_arrays()] if value else []


def has_non_finite(values: Iterable[RuntimeValue]) -> bool:
    arrays = (array for value in values for array in _get_arrays(value))
    return any(get_array_dtype(array).is_float and not np.isfinite(array).all() for array in arrays)


def measure_output_error(real_value: RuntimeValue, observed_value: RuntimeValue | None) -> float:
    """Return the relative L2 error: 0 for equal bits, and infinity if a shape, dtype, NaN or Inf is unmatched."""
    real_arrays, observed_arrays = _get_arrays(real_value), _get_arrays(observed_value)
    if [(array.shape, array.dtype) for array in real_arrays] != [
        (array.shape, array.dtype) for array in observed_arrays
    ]:
        return math.inf
    pairs = zip(real_arrays, observed_arrays, strict=True)
    changed_pairs = [pair for pair in pairs if pair[0].tobytes() != pair[1].tobytes()]
    return max(
        (max(compute_l2_and_peak_relative_errors(*pair)[0], MIN_NONZERO_ERROR) for pair in changed_pairs), default=0.0
    )


def _compute_output_rounding_tolerance(value: RuntimeValue, runtime_epsilon: float) -> float:
    epsilon = max((get_array_dtype(array).epsilon for array in _get_arrays(value)), default=0.0)
    return max(_FLOAT32_ROUNDING_ERROR, _ALLOWED_EPSILON_COUNT * max(epsilon, runtime_epsilon)) if epsilon else 0.0


def find_differing_outputs(
    real_outputs: Mapping[str, RuntimeValue], errors: Mapping[str, float], runtime_epsilon: float
) -> list[str]:
    """Return the outputs whose error exceeds rounding. `runtime_epsilon` is that of the inference precision, or 0."""
    return [
        name
        for name, value in real_outputs.items()
        if errors[name] > _compute_output_rounding_tolerance(value, runtime_epsilon)
    ]


def is_non_finite_confirmed_by_outputs(
    real_outputs: Mapping[str, RuntimeValue], observed_outputs: Mapping[str, RuntimeValue], runtime_epsilon: float
) -> bool:
    """Return whether a NaN or Inf inside the copy can be attributed to the model.

    It can if the outputs agree, or if they have NaN or Inf at the same indices.
    """
    errors = {name: measure_output_error(value, observed_outputs.get(name)) for name, value in real_outputs.items()}
    if not find_differing_outputs(real_outputs, errors, runtime_epsilon):
        return True
    return math.inf not in errors.values() and has_non_finite(real_outputs.values())
