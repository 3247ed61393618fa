"""Estimate the distance between tensors of stored runs, for the profiles that build no step graph."""

import math

from opscope.numerics.scan_result_type import ValueScan
from opscope.numerics.sketch_distance_estimation import ScanDistance, estimate_distance_from_sketches
from opscope.store.op_and_tensor import Tensor
from opscope.store.run_reader import Run


def load_value_scan(run: Run, tensor: Tensor) -> ValueScan | None:
    """Return the scan of `tensor`, or None if it was not scanned."""
    row = run.find_scan(tensor)
    return ValueScan.from_row(row) if row else None


def estimate_tensor_distance(
    reference: Tensor, reference_scan: ValueScan | None, suspect: Tensor, suspect_scan: ValueScan | None
) -> ScanDistance:
    """Return the distance of two tensors of one shape: 0 if either has no scan, and infinite if only one is finite."""
    if reference_scan is None or suspect_scan is None:
        return ScanDistance(0.0, 0.0, 0.0)
    distance = estimate_distance_from_sketches(
        reference_scan, suspect_scan, has_same_order=reference.transposed == suspect.transposed
    )
    if bool(reference_scan.non_finite_count) != bool(suspect_scan.non_finite_count):
        return distance._replace(error_norm=math.inf)
    return distance
