"""Recognize a gross fault where the runs have drifted so far apart that no error budget applies."""

import math
from collections.abc import Sequence

from opscope.analysis.compare.error_model import operator_sensitivity
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon

_MIN_ELEMENT_COUNT = 16
"""A few elements can cancel, or all lie on one side of a kink, by chance."""
_MIN_ERROR, _ERROR_MARGIN = 1.0, 8.0
_MIN_GAIN_RATIO = 16.0
_MAX_AMPLIFICATION = 32.0
"""Beyond it the output is what a cancellation leaves, and its norm depends on the precision."""
_PROBE_ERROR = 1e-4


def is_gross_fault(
    node: OperatorNode, reference_inputs: Sequence[GraphValue | None], change: DifferenceFinding, expected: float
) -> bool:
    """Whether the output in `change` is unrelated though the inputs are close, or the gain from the inputs differs."""
    reference_scan, suspect_scan = change.reference_value.scan, change.suspect_value.scan
    if not (
        node.is_exact_match
        and all(node.inputs_measured)
        and reference_scan
        and suspect_scan
        and get_dtype_epsilon(change.suspect_value.dtype)
    ):
        return False
    nonzero_count = change.suspect_value.size - max(reference_scan.zero_count, suspect_scan.zero_count)
    if nonzero_count < _MIN_ELEMENT_COUNT or reference_scan.masked_count or suspect_scan.masked_count:
        return False
    if change.error > max(_MIN_ERROR, _ERROR_MARGIN * expected):
        return True
    if any(
        error and not get_dtype_epsilon(value.dtype)
        for value, error in zip(node.inputs, node.input_errors, strict=True)
    ):
        return False  # Other indices or masks select other elements.
    if (
        not operator_sensitivity.does_output_norm_follow_inputs(node)
        or _estimate_error_amplification(node, change.suspect_value) > _MAX_AMPLIFICATION
    ):
        return False
    input_ratios = map(_compute_norm_ratio, reference_inputs, node.inputs)
    return (
        _compute_norm_ratio(change.reference_value, change.suspect_value)
        > _MIN_GAIN_RATIO * math.prod(input_ratios) ** 2
    )


def _estimate_error_amplification(node: OperatorNode, output: GraphValue) -> float:
    """Return the factor by which `node` magnifies a small relative error of its floating-point inputs."""
    errors = [_PROBE_ERROR if get_dtype_epsilon(value.dtype) else 0.0 for value in node.inputs]
    return operator_sensitivity.predict_inherited_error(node, errors, output, 0.0) / _PROBE_ERROR if errors else 0.0


def _compute_norm_ratio(reference_value: GraphValue | None, suspect_value: GraphValue) -> float:
    """Return the larger norm divided by the smaller one."""
    if not (reference_value and reference_value.scan and suspect_value.scan):
        return math.inf
    smaller, larger = sorted((reference_value.scan.sketch_norm, suspect_value.scan.sketch_norm))
    return larger / smaller if smaller else math.inf if larger else 1.0
