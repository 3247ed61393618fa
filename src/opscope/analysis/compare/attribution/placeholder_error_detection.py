"""Distinguish the measured error of a finding from a placeholder."""

import math

from opscope.analysis.compare.graph.step_graph import DifferenceFinding
from opscope.analysis.compare.graph.value_distance import (
    UNRELATED_ERROR,
    estimate_value_distance,
    is_all_zeros,
    is_placeholder_error,
)


def is_error_measured(finding: DifferenceFinding) -> bool:
    """Return whether `finding.error` is a relative error, and not a placeholder that only ranks the finding."""
    if finding.faulty_side or finding.error_fraction:
        return math.isfinite(finding.error)
    if finding.error == UNRELATED_ERROR:
        distance = estimate_value_distance(finding.reference_value, finding.suspect_value)
        return distance is not None and not is_placeholder_error(finding.error, distance.gain)
    return 0 < finding.error < math.inf and not is_all_zeros(finding.reference_value.scan)
