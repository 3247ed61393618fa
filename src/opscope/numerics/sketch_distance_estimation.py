"""Estimate the distance between two tensors from their scans."""

import math
from typing import NamedTuple

import numpy as np

from opscope.numerics.scan_result_type import ValueScan


def compute_error_denominator_norm(reference_norm: float, suspect_norm: float) -> float:
    """Return the reference's norm, or half the suspect's if that is larger."""
    return max(reference_norm, suspect_norm / 2)


class ScanDistance(NamedTuple):
    """The L2 norms of the difference of two tensors and of the tensors, without their mask values."""

    error_norm: float
    reference_norm: float
    suspect_norm: float

    @property
    def error(self) -> float:
        """The L2 error relative to the reference, or to the suspect if the reference is all zeros."""
        return self.error_norm / (self.reference_norm or self.suspect_norm or 1.0)

    @property
    def error_denominator_norm(self) -> float:
        return compute_error_denominator_norm(self.reference_norm, self.suspect_norm)

    @property
    def bounded_error(self) -> float:
        """The form of `error` for propagation through later operators, which is at most about 3.

        It equals `error` unless the suspect's norm is more than twice the reference's.
        """
        return self.error_norm / (self.error_denominator_norm or 1.0)


def estimate_distance_from_sketches(
    reference: ValueScan, suspect: ValueScan, reference_scale: float = 1.0, has_same_order: bool = True
) -> ScanDistance:
    """Return the distance of `suspect` from `reference` times `reference_scale`. Both scans must have a sketch.

    The result is never below the difference of the norms, which is all that it uses if `has_same_order` is false.
    """
    reference_norm, suspect_norm = reference.sketch_norm * reference_scale, suspect.sketch_norm
    if reference_scale == 1 and reference.content_key == suspect.content_key:
        return ScanDistance(0.0, reference_norm, suspect_norm)
    error_norm = abs(suspect_norm - reference_norm)
    # Dividing by `unit` keeps the squares from overflowing or underflowing.
    if has_same_order and (unit := compute_error_denominator_norm(reference_norm, suspect_norm)):
        difference = suspect.sketch * (suspect_norm / unit) - reference.sketch * (reference_norm / unit)
        error_norm = max(error_norm, math.sqrt(difference.dot(difference)) * unit)
    return ScanDistance(error_norm, reference_norm, suspect_norm)


def have_different_masked_elements(reference: ValueScan, suspect: ValueScan) -> bool:
    if reference.mask_sketch is None or suspect.mask_sketch is None:
        return reference.masked_count != suspect.masked_count
    return reference.masked_count != suspect.masked_count or not np.array_equal(
        reference.mask_sketch, suspect.mask_sketch
    )


def compute_error_bound_from_statistics(
    reference: ValueScan, suspect: ValueScan, size: int, factor: float = 1.0
) -> float:
    """Return a lower bound of `bounded_error`. No statistic used here changes more than the elements do."""
    rms = compute_error_denominator_norm(reference.sketch_norm * factor, suspect.sketch_norm) / math.sqrt(size) or 1.0
    changes = [abs(getattr(suspect, name) - getattr(reference, name) * factor) for name in ("mean", "mean_abs", "std")]
    changes += [
        abs(getattr(suspect, name) - getattr(reference, name) * factor) / math.sqrt(size) for name in ("min", "max")
    ]
    return max(changes) / rms if reference.masked_count == suspect.masked_count == 0 else 0.0


def compute_relative_statistic_changes(reference: ValueScan, suspect: ValueScan, size: int) -> list[float]:
    """Return the bounded relative change of each order-independent statistic that both scans have."""
    sqrt_size = math.sqrt(size or 1)
    changes = []
    for names, factor in ((("min", "max"), 1.0), (("mean", "mean_abs", "sketch_norm"), sqrt_size)):
        statistic_pairs = [
            (getattr(reference, name), getattr(suspect, name), sqrt_size if name == "sketch_norm" else 1)
            for name in names
        ]
        statistic_pairs = [(a / unit, b / unit, unit) for a, b, unit in statistic_pairs if a == a and b == b]
        largest = (
            abs(extreme)
            for extreme in (reference.min, reference.max)
            if extreme == extreme and (factor == 1 or len(statistic_pairs) == 1)
        )
        scale = max(
            [*largest, *(compute_error_denominator_norm(abs(a), abs(b)) for a, b, _ in statistic_pairs), 1e-300]
        )
        changes += [abs(a - b) / scale for a, b, _ in statistic_pairs]
    return changes
