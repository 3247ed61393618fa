"""An operator's local error: the distance of its outputs from a higher-precision rerun on the same inputs."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opscope.dtypes import DTYPES, LOW_PRECISION_DTYPES, get_array_dtype
from opscope.numerics.relative_error import combine_errors
from opscope.numerics.tensor_difference import (
    compute_l2_and_peak_relative_errors,
    compute_mask_value_threshold,
    measure_max_abs_and_underflow_fractions,
)
from opscope.scan.record_format import compute_splitmix64
from opscope.text.plurals_and_suggestions import parse_word_set

RerunFunction = Callable[[dict[str, Any], Sequence[np.ndarray], str], Sequence[np.ndarray | None] | None]
"""Takes the arguments, the inputs and a float dtype name. Returns the outputs, or None if the operator cannot be
rerun.
"""

CHECKED_KINDS = ("compute", "mix", "move", "test", "choose", "each")
LOW_PRECISION_EPSILON = 1e-4
"""Dtypes with a larger epsilon are storage formats: most kernels compute in float32 and round once."""

MIN_RUNTIME_EPSILON = 1e-6
"""Runtimes and compilers approximate functions such as `exp` and `erf` to within a few float32 rounding errors."""

# Allowed errors, in epsilons. A low-precision result is rounded once from float32, whereas float32 is rounded at every
# term of a sum.
_LOW_PRECISION_ERROR_FACTOR, HIGH_PRECISION_ERROR_FACTOR = 1.5, 64.0
_LOW_PRECISION_CANCELLATION_FACTOR, _HIGH_PRECISION_CANCELLATION_FACTOR = 2.0, 16.0

# These kernels accumulate in the low-precision dtype itself.
_LOW_PRECISION_ACCUMULATION_OPS = parse_word_set(
    """native_layer_norm_backward embedding_dense_backward _embedding_bag_dense_backward index_add index_put
    _index_put_impl scatter_add scatter_reduce col2im unfold_backward upsample_nearest2d_backward
    upsample_bilinear2d_backward upsample_bicubic2d_backward nll_loss2d_forward"""
)
_COMPARISON_OPS = parse_word_set("eq ne lt le gt ge")


def estimate_accumulation_error_factor(canonical_name: str, term_count: int, output_count: int) -> float:
    """Return the factor by which accumulating in a low-precision dtype increases the rounding error of a result."""
    return (
        math.sqrt(max(term_count / (output_count or 1), 4))
        if canonical_name in _LOW_PRECISION_ACCUMULATION_OPS and term_count != output_count
        else 1.0
    )


def get_reduced_precision_dtype(type_name: str, device: str, settings: Mapping[str, Any]) -> str | None:
    """Return the dtype with the precision to which PyTorch may round this operator's float32 operands, or None for full
    precision.
    """
    is_cudnn_operator = bool(re.search("conv(?!ert)|rnn", type_name))
    if not (is_cudnn_operator or re.search(r"mm(_|$)|matmul|einsum|tensordot|\b(_tri)?linear|attention", type_name)):
        return None
    setting_name = (
        ("cudnn_conv" if is_cudnn_operator else "cuda_matmul") if device.startswith("cuda") else "mkldnn_matmul"
    )
    mode = settings.get(setting_name, "tf32" if setting_name == "cudnn_conv" else None)
    return {"tf32": "float16", "bf16": "bfloat16"}.get(str(mode))


def get_reduced_precision_epsilon(type_name: str, dtype: str, device: str, settings: Mapping[str, Any]) -> float:
    """Return the epsilon of `get_reduced_precision_dtype`, or 0. `dtype` and `device` are those of the first input."""
    reduced_dtype = dtype == "float32" and get_reduced_precision_dtype(type_name, device, settings)
    return DTYPES[reduced_dtype].epsilon if reduced_dtype else 0.0


class LocalError(NamedTuple):
    """The error of one output against its rerun. The field names are JSON keys and column names."""

    error: float
    """The relative L2 error. For integers, the fraction of elements that differ."""
    peak: float
    """The largest error relative to the largest element."""
    allowed: float
    epsilon: float

    @property
    def error_ratio(self) -> float:
        """The error divided by the allowed error. Rounding does not explain a ratio above 1."""
        return float(compute_error_ratio(self.error, self.peak, self.allowed))


def compute_error_ratio(error: Any, peak: Any, allowed: Any) -> Any:
    """Return the error divided by `allowed`, for scalars or arrays."""
    with np.errstate(over="ignore"):
        return combine_errors(error, peak) / np.maximum(allowed, 1e-300)


def _measure_l2_and_peak_errors(
    exact: np.ndarray, output: np.ndarray, inputs: Sequence[np.ndarray]
) -> tuple[float, float]:
    """Return the relative L2 error and the relative peak error of `output` against `exact`."""
    if not get_array_dtype(output).is_float:
        return np.count_nonzero(exact != output) / (output.size or 1), 0.0
    errors = compute_l2_and_peak_relative_errors(exact, output)
    if errors[0] == math.inf and any(_contains_near_limit_mask_values(array) for array in inputs):
        # Adding to a mask value may overflow.
        return compute_l2_and_peak_relative_errors(exact, output, compute_mask_value_threshold(output, *inputs))
    return errors


def _contains_near_limit_mask_values(values: np.ndarray) -> bool:
    dtype = get_array_dtype(values)
    return (
        dtype.is_float
        and dtype.component_count == 1
        and bool((np.abs(values) >= compute_mask_value_threshold(values)).any())
    )


def _perturb_preserving_ties(values: np.ndarray, epsilon: float) -> np.ndarray:
    """Perturb `values` by up to `epsilon`. Equal elements stay equal and round values are unchanged, since tie-breaking
    is not rounding error.
    """
    float64_values = values.astype(np.float64)
    noise = (compute_splitmix64(float64_values.view(np.uint64)) >> np.uint64(11)) / 2.0**52 - 1
    return np.where(np.frexp(float64_values)[0] * 32 % 1 == 0, float64_values, float64_values * (1 + epsilon * noise))


def _perturb_inputs_by_epsilon(inputs: Sequence[np.ndarray], epsilon: float, preserve_ties: bool) -> list[np.ndarray]:
    """Return `inputs` with each float element perturbed by a relative amount of up to `epsilon`."""
    if preserve_ties:
        return [
            _perturb_preserving_ties(array, epsilon)
            if get_array_dtype(array).is_float and get_array_dtype(array).component_count == 1
            else array
            for array in inputs
        ]
    generator = np.random.default_rng(0)
    return [
        array * (1 + epsilon * generator.uniform(-1, 1, array.shape)) if get_array_dtype(array).is_float else array
        for array in inputs
    ]


def _compute_rounding_tolerance(
    canonical_name: str, output: np.ndarray, inputs: Sequence[np.ndarray], epsilon: float
) -> float:
    """Return the relative error of `output` that rounding explains, without cancellation."""
    dtype = get_array_dtype(output)
    if not dtype.is_float:
        return 0.0
    term_count = max((array.size for array in inputs), default=1)
    if epsilon > LOW_PRECISION_EPSILON:
        return (
            epsilon
            * _LOW_PRECISION_ERROR_FACTOR
            * estimate_accumulation_error_factor(canonical_name, term_count, output.size)
        )
    return epsilon * (HIGH_PRECISION_ERROR_FACTOR + math.sqrt(term_count / (output.size or 1)))


def _compute_subnormal_tolerance(exact: np.ndarray, output: np.ndarray) -> float:
    """Return the relative error that the spacing of subnormal values of the output dtype explains."""
    dtype, mean_abs = get_array_dtype(output), float(np.abs(exact).mean()) if exact.size else 0.0
    return 4 * dtype.smallest_normal * dtype.epsilon / mean_abs if mean_abs and dtype.is_float else 0.0


def _reshape_like_outputs(
    outputs: Sequence[Any], results: Sequence[np.ndarray | None] | None
) -> list[np.ndarray | None]:
    """Reshape each of `results` to its output, or None if sizes differ. A runtime may compute a product as a matrix and
    reshape it later.
    """
    return [
        result.reshape(output.shape)
        if result is not None and output is not None and result.size == output.size
        else None
        for result, output in zip(results or (), outputs, strict=False)
    ]


def measure_local_errors(
    canonical_name: str,
    rerun: RerunFunction,
    arguments: dict[str, Any],
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray | None],
    precisions: Sequence[str] = ("float64",),
    epsilon: float = 0.0,
) -> list[LocalError | None]:
    """Return the local error of each output, or None for one that cannot be checked.

    Each of `precisions` is tried only if the previous one leaves an error above the allowed error.
    """
    arrays = [item for item in (*inputs, *outputs) if item is not None]
    epsilon = max(epsilon, *(get_array_dtype(item).epsilon for item in arrays), 0.0)
    if any(get_array_dtype(item).component_name == "float64" for item in arrays):
        precisions = precisions[-1:]
    # The kernel first rounds the scalar argument to the input dtype.
    if canonical_name in _COMPARISON_OPS and inputs and get_array_dtype(inputs[0]).is_float:
        arguments = {k: float(np.array(v, inputs[0].dtype)) if type(v) is float else v for k, v in arguments.items()}
    local_errors: list[LocalError | None] = []
    exact_outputs: Sequence[np.ndarray | None] = ()
    with np.errstate(all="ignore"):
        for precision in precisions:
            exact_outputs = _reshape_like_outputs(outputs, rerun(arguments, inputs, precision))
            local_errors = [
                LocalError(
                    *_measure_l2_and_peak_errors(exact_output, output, inputs),
                    _compute_rounding_tolerance(canonical_name, output, inputs, epsilon),
                    epsilon,
                )
                if exact_output is not None and output is not None
                else None
                for exact_output, output in zip(exact_outputs, outputs, strict=False)
            ]
            if exact_outputs and not any(item and item.error_ratio > 1 for item in local_errors):
                return local_errors
        # The change in the result when the inputs are perturbed by one rounding error estimates the effect of
        # cancellation.
        perturbed_arguments = {
            name: value * (1 - epsilon / 2) if type(value) is float else value for name, value in arguments.items()
        }
        perturbed_inputs = (
            _perturb_inputs_by_epsilon(inputs, epsilon, "_original" in arguments) if exact_outputs else []
        )
        perturbed_outputs = (
            _reshape_like_outputs(outputs, rerun(perturbed_arguments, perturbed_inputs, precisions[-1]))
            if exact_outputs
            else []
        )
        cancellation_factor = (
            _LOW_PRECISION_CANCELLATION_FACTOR
            if epsilon > LOW_PRECISION_EPSILON
            else _HIGH_PRECISION_CANCELLATION_FACTOR
        )
        for slot, (local_error, exact_output, perturbed_output, output) in enumerate(
            zip(local_errors, exact_outputs, perturbed_outputs, outputs, strict=False)
        ):
            if local_error and exact_output is not None and output is not None and perturbed_output is not None:
                error, peak = _measure_l2_and_peak_errors(exact_output, perturbed_output, inputs)
                accumulation_factor = estimate_accumulation_error_factor(
                    canonical_name, max((item.size for item in inputs), default=1), output.size
                )
                cancellation_tolerance = (
                    cancellation_factor * accumulation_factor * float(combine_errors(error, peak))
                    if error < math.inf
                    else 0.0
                )
                local_errors[slot] = local_error._replace(
                    allowed=local_error.allowed
                    + cancellation_tolerance
                    + _compute_subnormal_tolerance(exact_output, output)
                )
    return local_errors


def generate_local_error_rows(
    canonical_name: str,
    rerun: RerunFunction,
    arguments: dict[str, Any],
    inputs: Sequence[Any],
    outputs: Sequence[np.ndarray | None],
    epsilon: float = 0.0,
) -> Iterator[tuple[Any, ...]]:
    """Yield the slot and the `CHECK_MEASURES` of each output that can be checked. Magnitudes are those of the float64
    rerun.
    """
    results = []
    executed = arguments.get("_executed")
    if executed and "_original" not in arguments and not {"input_blocks", "output_blocks"} & set(executed):
        arguments = arguments | {"_original": executed}  # The runtime inserted this node, so it is its own original.

    def rerun_and_append_outputs(*rerun_args: Any) -> Any:
        results.append(rerun(*rerun_args))
        return results[-1]

    underflow_thresholds = [DTYPES[name].smallest_normal * DTYPES[name].epsilon / 2 for name in LOW_PRECISION_DTYPES]
    for slot, local_error in enumerate(
        measure_local_errors(canonical_name, rerun_and_append_outputs, arguments, inputs, outputs, epsilon=epsilon)
    ):
        if local_error and results[0] and (exact := results[0][slot]) is not None:
            mask_threshold = (
                compute_mask_value_threshold(*inputs)
                if any(map(_contains_near_limit_mask_values, inputs))
                else math.inf
            )
            max_abs, underflow_fractions = (
                measure_max_abs_and_underflow_fractions(exact, underflow_thresholds, mask_threshold)
                if get_array_dtype(exact).is_float
                else (0.0, [0.0] * len(underflow_thresholds))
            )
            yield slot, *local_error, max_abs, *underflow_fractions
