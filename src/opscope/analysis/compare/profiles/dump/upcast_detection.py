"""Detect arrays that were computed in low precision and saved as float32, since .npy has no bfloat16."""

import numpy as np

from opscope.analysis.compare.graph.step_graph import StepGraph
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon
from opscope.analysis.compare.profiles.dump.value_matches_and_error_bounds import is_distinctive
from opscope.dtypes import DTYPES
from opscope.formats.arrays.array_reader import SAVED_TENSOR_TYPE
from opscope.numerics.scan_result_type import ValueScan

_MIN_REPRESENTABLE_FRACTION = 0.5


def _are_extremes_exact_in_dtype(scan: ValueScan, dtype: str) -> bool:
    """Whether the extremes of `scan` are representable in `dtype`, and are not round numbers as from a clamp or an
    integer.
    """
    extremes = np.array([scan.min, scan.max])
    with np.errstate(over="ignore"):
        rounded = extremes.astype(DTYPES[dtype].numpy_dtype).astype(np.float64)
    return bool(np.array_equal(rounded, extremes) and np.any(extremes * 4 % 1))


def infer_epsilon_before_upcast(step: StepGraph) -> float:
    """Return the epsilon of the dtype that represents most saved float32 arrays of `step`, or 0 if there is none."""
    saved = (value for node in step.nodes if node.signature.type == SAVED_TENSOR_TYPE for value in node.outputs)
    scans = [value.scan for value in saved if value.scan and value.dtype == "float32" and is_distinctive(value)]
    for dtype in ("bfloat16", "float16"):
        if sum(_are_extremes_exact_in_dtype(scan, dtype) for scan in scans) > _MIN_REPRESENTABLE_FRACTION * len(scans):
            return get_dtype_epsilon(dtype)
    return 0.0
