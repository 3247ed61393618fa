"""Compare compiled with eager results. The rounding tolerance is measured by perturbing each eager operator's
output.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opscope.adapters.pytorch import kernel_settings
from opscope.adapters.pytorch.compiler.isolated_call_runner import (
    CallSnapshot,
    GraphFunction,
    GraphRunResult,
    get_storage_byte_range,
    is_plain_tensor,
)
from opscope.adapters.pytorch.private_api import TorchDispatchMode
from opscope.adapters.pytorch.replay.aten_binding import list_operator_outputs
from opscope.adapters.pytorch.tracing.call_parser import CallParser
from opscope.dtypes import DTYPES
from opscope.numerics.local_error import HIGH_PRECISION_ERROR_FACTOR, LOW_PRECISION_EPSILON, get_reduced_precision_dtype
from opscope.numerics.relative_error import combine_errors, measure_relative_error
from opscope.numerics.tensor_difference import MASK_THRESHOLD_FRACTION
from opscope.store.stride_arithmetic import is_dense

# In units of epsilon. A larger perturbation flips more near ties, such as a ReLU's gate, than real rounding does.
_HIGH_PRECISION_PERTURBATION, _LOW_PRECISION_PERTURBATION = 32.0, 1.0
_MAX_PERTURBED_RUNS, _NOISE_MARGIN = 3, 2.0
_MIN_MASK_MAGNITUDE = 9e3
"""A mask value such as -1e4 or -1e9 would dominate the norm, so the smaller elements are also measured separately."""
_MAX_REUSED_TOLERANCE = 2e-4
_INTEGER_POISON_VALUE = 77
_PERTURBED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_call_parser = CallParser()


def compute_relative_error(expected: Any, actual: Any) -> float:
    """Return the larger of the relative L2 error and half the maximum error divided by the maximum magnitude.

    For integer tensors, return the fraction of elements that differ.
    """
    if not isinstance(expected, Tensor) or not isinstance(actual, Tensor):
        is_number = isinstance(expected, int | float) and isinstance(actual, int | float)
        return compute_relative_error(*torch.tensor([expected, actual], dtype=torch.float64)) if is_number else 0.0
    if expected.shape != actual.shape or expected.dtype != actual.dtype:
        return math.inf
    if expected.is_nested or expected.is_meta or not expected.numel():
        return 0.0
    expected, actual = (tensor.detach().to_dense() for tensor in (expected, actual))
    if not (expected.is_floating_point() or expected.is_complex()):
        return float((expected != actual).sum()) / expected.numel()
    mask_threshold = MASK_THRESHOLD_FRACTION * torch.finfo(expected.dtype).max
    if expected.element_size() < 4:
        expected, actual = expected.float(), actual.float()
    if torch.equal(expected, actual):
        return 0.0
    expected, actual = (
        torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor for tensor in (expected, actual)
    )
    error = measure_relative_error([(expected, actual)], mask_threshold, torch)
    # A mask value against an ordinary number would give an error large enough to become a useless tolerance.
    if error.max_error + error.reference_max_abs >= mask_threshold and not torch.equal(
        expected.abs() < mask_threshold, actual.abs() < mask_threshold
    ):
        return math.inf
    errors = [error]
    if error.reference_max_abs >= _MIN_MASK_MAGNITUDE:
        is_small = expected.abs() <= error.reference_max_abs / 100
        small_elements = tuple(torch.where(is_small, tensor, 0) for tensor in (expected, actual))
        if small_elements[0].any():
            errors.append(measure_relative_error([small_elements], xp=torch))
    return max(float(combine_errors(error.l2, error.peak)) for error in errors)


def add_rounding_noise_to_tensor(tensor: Tensor, seed: int, epsilon: float = 0.0) -> Tensor:
    """Return `tensor` with a pseudo-random relative perturbation of rounding magnitude.

    Equal elements remain equal, and round numbers and mask values are unchanged, because tie breaking is not rounding.
    """
    if tensor.is_complex():
        return torch.view_as_complex(add_rounding_noise_to_tensor(torch.view_as_real(tensor.resolve_conj()), seed))
    if tensor.dtype not in _PERTURBED_DTYPES or tensor.layout != torch.strided:
        return tensor
    dtype_info = torch.finfo(tensor.dtype)
    epsilon = max(epsilon, dtype_info.eps)
    promoted = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
    mantissa = torch.frexp(promoted).mantissa
    noise = torch.frac(mantissa.double() * (7919.7 + 1009.3 * seed) ** 2).abs_().to(promoted.dtype) * 2 - 1
    perturbed = promoted * (
        1
        + epsilon
        * (_LOW_PRECISION_PERTURBATION if epsilon > LOW_PRECISION_EPSILON else _HIGH_PRECISION_PERTURBATION)
        * noise
    )
    is_unchanged = (mantissa * (16 if dtype_info.eps > LOW_PRECISION_EPSILON else 4096) % 1 == 0) | ~(
        promoted.abs() < MASK_THRESHOLD_FRACTION * dtype_info.max
    )
    return torch.where(is_unchanged, promoted, perturbed).to(tensor.dtype)


class _PerturbationMode(TorchDispatchMode):
    """Perturbs the floating-point outputs of each arithmetic operator."""

    supports_higher_order_operators = True

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed, self._settings = seed, kernel_settings.get_current_torch_settings()
        self.epsilon = 0.0
        """The epsilon of the lowest precision encountered so far."""
        self.has_allocated = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, row = op(*args, **kwargs), _call_parser.parse_dispatched_operator_call(op, args, kwargs)[0].row
        self.has_allocated |= row.kind == "allocate"
        # A compiler may skip a downcast and keep the value in higher precision.
        if row.kind in ("compute", "mix", "each", "opaque") or (
            row.type == "aten._to_copy" and _is_downcast(args[0], result)
        ):
            for tensor in list_operator_outputs(op, args, kwargs, result):
                is_simple = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
                if (
                    is_simple
                    and (tensor.is_floating_point() or tensor.is_complex())
                    and is_dense(tensor.shape, tensor.stride())
                ):
                    reduced_dtype = tensor.dtype == torch.float32 and get_reduced_precision_dtype(
                        row.type, tensor.device.type, self._settings
                    )
                    epsilon = DTYPES[reduced_dtype].epsilon if reduced_dtype else torch.finfo(tensor.dtype).eps
                    self.epsilon = max(self.epsilon, epsilon)
                    tensor.data.copy_(add_rounding_noise_to_tensor(tensor, self._seed, epsilon))
        return result


class _PoisonAllocationMode(TorchDispatchMode):
    """Fills uninitialized allocations with NaN or `_INTEGER_POISON_VALUE`."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        is_allocation = _call_parser.parse_dispatched_operator_call(op, args, kwargs or {})[0].row.kind == "allocate"
        return (
            result.fill_(math.nan if result.is_floating_point() else _INTEGER_POISON_VALUE) if is_allocation else result
        )


def _shares_memory_with_input(output: Any, inputs: Sequence[Any]) -> bool:
    plain_tensors = [tensor for tensor in (output, *inputs) if isinstance(tensor, Tensor) and is_plain_tensor(tensor)]
    if not plain_tensors or plain_tensors[0] is not output:
        return False
    start, end = get_storage_byte_range(output)
    input_ranges = (
        get_storage_byte_range(tensor)
        for tensor in plain_tensors[1:]
        if tensor.untyped_storage() is output.untyped_storage()
    )
    return any(start < other_end and other_start < end for other_start, other_end in input_ranges)


def is_input_aliased_only_when_compiled(expected: GraphRunResult, actual: GraphRunResult, slot: int) -> bool:
    """Return whether the output at `slot` aliases an input in `actual` but not in `expected`."""
    is_output = slot < min(len(actual.outputs), len(expected.outputs))
    return (
        is_output
        and _shares_memory_with_input(actual.outputs[slot], actual.inputs)
        and not _shares_memory_with_input(expected.outputs[slot], expected.inputs)
    )


def _is_downcast(source: Tensor, result: Tensor) -> bool:
    return source.is_floating_point() and result.element_size() < source.element_size()


def _compute_min_tolerance(value: Any, epsilon: float = 0.0) -> float:
    if isinstance(value, float):
        return HIGH_PRECISION_ERROR_FACTOR * DTYPES["float32"].epsilon
    if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()):
        return 0.0
    epsilon = max(epsilon, torch.finfo(value.dtype).eps)
    return epsilon * (1.5 if epsilon > LOW_PRECISION_EPSILON else HIGH_PRECISION_ERROR_FACTOR)


class ResultMismatch(NamedTuple):
    """A result whose error exceeds the rounding tolerance."""

    slot: int
    """Index into the outputs followed by the inputs or, for a backward pass, into the gradients."""
    error: float
    allowed_error: float


class EagerComparator:
    """Compares results with those of `eager_function` on one `CallSnapshot`."""

    def __init__(
        self, eager_function: GraphFunction, snapshot: CallSnapshot, known_tolerances: Sequence[float] = ()
    ) -> None:
        """`known_tolerances` are allowed errors from earlier calls. Reusing them avoids perturbed runs."""
        self._eager_function, self.snapshot = eager_function, snapshot
        self.expected = snapshot.run_function_on_input_copies(eager_function)
        self._expected_values = self.expected.get_gradients_or_outputs_and_inputs(snapshot.backward)
        self.allowed_errors = list(map(_compute_min_tolerance, self._expected_values))
        # A large tolerance from a rounding-sensitive call, such as a warm-up on all ones, must not apply to later
        # calls.
        for slot, allowed_error in enumerate(
            known_tolerances if len(known_tolerances) == len(self._expected_values) else ()
        ):
            self.allowed_errors[slot] = (
                allowed_error if allowed_error <= _MAX_REUSED_TOLERANCE else self.allowed_errors[slot]
            )
        self.errors: list[float] = []
        """The errors of the most recently compared result."""
        self._uninitialized_masks: list[Any] = []
        self._perturbed_run_count = 0

    def _compute_errors_against_eager(self, values: Sequence[Any]) -> list[float]:
        if len(values) != len(self._expected_values):
            return [math.inf]
        pairs = zip(self._expected_values, values, self._uninitialized_masks or [None] * len(values), strict=True)
        return [
            compute_relative_error(expected_value, other_value)
            if uninitialized_mask is None or getattr(other_value, "shape", None) != uninitialized_mask.shape
            else compute_relative_error(
                expected_value.masked_fill(uninitialized_mask, 0), other_value.masked_fill(uninitialized_mask, 0)
            )
            for expected_value, other_value, uninitialized_mask in pairs
        ]

    def _compute_uninitialized_element_masks(self) -> None:
        """Mask the elements that come from `empty` and are never written, since their values are arbitrary."""
        poisoned = self.snapshot.run_function_on_input_copies(
            self._eager_function, _PoisonAllocationMode()
        ).get_gradients_or_outputs_and_inputs(self.snapshot.backward)
        self._uninitialized_masks = [
            other_value != expected_value
            if isinstance(expected_value, Tensor)
            and is_plain_tensor(expected_value)
            and other_value.shape == expected_value.shape
            else None
            for expected_value, other_value in zip(self._expected_values, poisoned, strict=True)
        ]

    def _raise_tolerances_from_perturbed_run(self) -> None:
        """Run the eager function once with perturbation, and raise `allowed_errors` to cover the observed noise."""
        self._perturbed_run_count += 1
        perturbation_mode = _PerturbationMode(self._perturbed_run_count)
        perturbed_result = self.snapshot.copy_with_transformed_inputs(
            lambda tensor: add_rounding_noise_to_tensor(tensor, self._perturbed_run_count)
        ).run_function_on_input_copies(self._eager_function, perturbation_mode)
        if perturbation_mode.has_allocated and not self._uninitialized_masks:
            self._compute_uninitialized_element_masks()
        noise_levels = self._compute_errors_against_eager(
            perturbed_result.get_gradients_or_outputs_and_inputs(self.snapshot.backward)
        )
        for slot, (noise, value) in enumerate(zip(noise_levels, self._expected_values, strict=False)):
            allowed_error = _compute_min_tolerance(value, perturbation_mode.epsilon) + (
                _NOISE_MARGIN * noise if noise < math.inf else 0.0
            )
            self.allowed_errors[slot] = max(self.allowed_errors[slot], allowed_error)

    def _cap_tolerance_for_in_place_update(self, slot: int, allowed_error: float) -> float:
        """Return `allowed_error`, reduced for an input that is updated in place.

        An optimizer's entire update may be smaller than the parameter's tolerance, and must still be approximately
        correct.
        """
        input_index = slot - len(self.expected.outputs)
        if self.snapshot.backward or input_index < 0 or allowed_error > _MAX_REUSED_TOLERANCE:
            return allowed_error
        min_tolerance = _compute_min_tolerance(self._expected_values[slot]) / 16
        update_size = compute_relative_error(self.snapshot.inputs[input_index], self._expected_values[slot])
        return min(allowed_error, max(update_size / 4, min_tolerance)) if update_size > min_tolerance else allowed_error

    def find_mismatches(self, actual: GraphRunResult) -> list[ResultMismatch]:
        """Return the values of `actual` whose error exceeds the rounding tolerance."""
        self.errors = []
        while True:
            if not self.errors or self._uninitialized_masks:
                errors = enumerate(
                    self._compute_errors_against_eager(
                        actual.get_gradients_or_outputs_and_inputs(self.snapshot.backward)
                    )
                )
                self.errors = [
                    math.inf
                    if not self.snapshot.backward and is_input_aliased_only_when_compiled(self.expected, actual, slot)
                    else e
                    for slot, e in errors
                ]
            pairs = enumerate(zip(self.errors, self.allowed_errors, strict=False))
            candidates = (
                ResultMismatch(slot, error, self._cap_tolerance_for_in_place_update(slot, allowed_error))
                for slot, (error, allowed_error) in pairs
                if error
            )
            mismatches = [mismatch for mismatch in candidates if mismatch.error > mismatch.allowed_error]
            if not mismatches or self._perturbed_run_count == _MAX_PERTURBED_RUNS:
                return mismatches
            self._raise_tolerances_from_perturbed_run()

    def is_mismatch_caused_by_near_tie(self, function: GraphFunction) -> bool:
        """Return whether the mismatch of `function` disappears with perturbed inputs, which means that rounding flipped
        a tie.
        """
        for seed in (-1, -2):
            comparator = EagerComparator(
                self._eager_function,
                self.snapshot.copy_with_transformed_inputs(partial(add_rounding_noise_to_tensor, seed=seed)),
                self.allowed_errors,
            )
            if not comparator.find_mismatches(comparator.snapshot.run_function_on_input_copies(function)):
                return True
        return False
