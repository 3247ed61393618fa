"""The definition of the relative error between two tensors.

Reproducer scripts embed the source of this module, so it may import only NumPy and the standard library.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

_CHUNK_LENGTH = 1 << 13  # BLAS would start its threads for a longer dot product.


def divide_with_zero_handling(numerator: float, denominator: float) -> float:
    """Return `numerator / denominator`, with 0 for 0 / 0 and infinity for any other division by 0."""
    return numerator / denominator if denominator else math.inf if numerator else 0.0


def compute_l2_norm(values: Any, max_abs: float, xp: Any = np) -> float:
    """Return the L2 norm of `values`, rescaled by `max_abs` if squaring could overflow or underflow in float32."""
    if not max_abs or max_abs == math.inf:
        return max_abs
    scale = 1.0 if 1e-12 < max_abs < 1e12 else max_abs
    return float(xp.linalg.norm(values if scale == 1 else values / scale)) * scale


class RelativeError:
    """Accumulates the error of a suspect tensor against its reference, one chunk at a time."""

    def __init__(self) -> None:
        self.error_norm = self.reference_norm = self.max_error = self.reference_max_abs = 0.0

    def accumulate_chunk_error_norms(
        self, errors: Any, reference: Any, max_error: float, reference_max_abs: float, xp: Any = np
    ) -> None:
        """Add the elementwise `errors` of the chunk `reference`, given the largest magnitude in each."""
        self.error_norm = math.hypot(self.error_norm, compute_l2_norm(errors, max_error, xp))
        self.reference_norm = math.hypot(self.reference_norm, compute_l2_norm(reference, reference_max_abs, xp))
        self.max_error = max(self.max_error, max_error)
        self.reference_max_abs = max(self.reference_max_abs, reference_max_abs)

    @property
    def l2(self) -> float:
        """The L2 norm of the error divided by that of the reference."""
        return divide_with_zero_handling(self.error_norm, self.reference_norm)

    @property
    def peak(self) -> float:
        """The largest error divided by the largest magnitude in the reference."""
        return divide_with_zero_handling(self.max_error, self.reference_max_abs)


def combine_errors(l2: Any, peak: Any) -> Any:
    """Return the error to compare with a tolerance, for scalars or arrays. `peak` may be twice as large as `l2`."""
    return np.maximum(l2, peak / 2)


def view_as_real(values: np.ndarray) -> np.ndarray:
    """Return `values` with each complex element viewed as two real scalars. A structured dtype is complex32."""
    if values.dtype.names:
        return values[..., None].view(values.dtype[0])
    return values[..., None].view(values.real.dtype) if values.dtype.kind == "c" else values


def iterate_chunks(*tensors: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield corresponding chunks of `tensors` in row-major order, as real scalars of float64 or a wider type."""
    tensors = tuple(map(view_as_real, tensors))
    # Large integers lose their last digits in float64.
    compute_dtype = np.longdouble if tensors[0].dtype.kind in "iu" and tensors[0].itemsize == 8 else np.float64
    flags: Any = ("external_loop", "buffered", "zerosize_ok")
    for chunks in np.nditer(
        tensors, flags, None, [compute_dtype] * len(tensors), "C", "unsafe", buffersize=_CHUNK_LENGTH
    ):
        yield chunks if len(tensors) > 1 else (chunks,)  # type: ignore[misc]


def zero_non_finite(reference: Any, suspect: Any, mask_threshold: float, xp: Any = np) -> tuple[Any, Any, Any]:
    """Return both chunks with the elements that are not finite in both set to 0, and a mask of the mismatched ones.

    All values of one sign from `mask_threshold` on count as the same infinity.
    """
    is_same_mask = ((reference >= mask_threshold) & (suspect >= mask_threshold)) | (
        (reference <= -mask_threshold) & (suspect <= -mask_threshold)
    )
    is_comparable = xp.isfinite(reference) & xp.isfinite(suspect) & ~is_same_mask
    is_unmatched = ~is_comparable & ~is_same_mask & ~(xp.isnan(reference) & xp.isnan(suspect))
    return xp.where(is_comparable, reference, 0), xp.where(is_comparable, suspect, 0), is_unmatched


def _compute_max_abs(values: Any) -> float:
    return abs(max(float(values.max()), -float(values.min())))


def measure_relative_error(
    chunk_pairs: Iterable[tuple[Any, ...]], mask_threshold: float = math.inf, xp: Any = np
) -> RelativeError:
    """Return the error over pairs of reference and suspect chunks. It is infinite if a NaN or an Inf is unmatched.

    The chunks are non-empty real arrays of the library `xp`: NumPy, or PyTorch to keep tensors on their device.
    """
    result = RelativeError()
    with np.errstate(all="ignore"):
        for reference, suspect in chunk_pairs:
            errors = suspect - reference
            max_error, reference_max_abs = _compute_max_abs(errors), _compute_max_abs(reference)
            if not max_error + reference_max_abs < mask_threshold:
                reference, suspect, is_unmatched = zero_non_finite(reference, suspect, mask_threshold, xp)
                if is_unmatched.any():
                    result.error_norm = result.max_error = math.inf
                    result.reference_norm = 0.0  # An overflowed norm would make the ratio NaN.
                    break
                errors = suspect - reference
                max_error, reference_max_abs = _compute_max_abs(errors), _compute_max_abs(reference)
            result.accumulate_chunk_error_norms(errors, reference, max_error, reference_max_abs, xp)
    return result
