"""Match every value of one step group in another: as a whole tensor if possible, and otherwise row by row."""

import math
from collections.abc import Hashable

from opscope.analysis.compare.alignment.value_index import ROW_LAYOUTS, Correspondence, ValueIndex, get_content_key
from opscope.analysis.compare.graph.step_graph import GraphValue
from opscope.analysis.compare.verdict.rounding_error_propagation import compute_baseline_error

MAX_ROW_ERROR = 0.35
_SEARCH_RADIUS_FACTOR = 30
"""Rows are searched for within this multiple of the square root of epsilon: 1% in float32."""
_MIN_IMPROVEMENT = 0.7
"""Rows replace a whole match only if they are clearly nearer, since both errors are estimates."""
_MIN_MATCHED_FRACTION = 0.1


def compute_close_error(epsilon: float) -> float:
    """Return the error below which two values probably differ by rounding alone, without regard to their inputs."""
    return 0.7 * math.sqrt(epsilon)


def compute_search_radius(epsilon: float) -> float:
    return min(_SEARCH_RADIUS_FACTOR * math.sqrt(epsilon), MAX_ROW_ERROR)


def match_group(source: ValueIndex, target: ValueIndex) -> dict[GraphValue, Correspondence]:
    """Return the best match in `target` of each value of `source` that has one."""
    matches = target.match_whole_values(source.group.values)
    if not (source.group.accessor.has_tensors and target.group.accessor.has_tensors):
        return matches
    epsilon = max(source.group.epsilon, target.group.epsilon)
    row_matches: dict[Hashable, Correspondence | None] = {}
    for value in source.group.values:
        whole_error = matches[value].error if value in matches else math.inf
        if whole_error > compute_baseline_error(epsilon):
            key = get_content_key(value), value.shape, source.is_per_weight(value)
            if key not in row_matches:
                row_matches[key] = _match_in_any_layout(source, target, value, epsilon, whole_error)
            if (match := row_matches[key]) and (
                match.error < _MIN_IMPROVEMENT * whole_error or _is_partial(match, epsilon)
            ):
                matches[value] = match
    return matches


def _is_partial(match: Correspondence, epsilon: float) -> bool:
    """Whether some rows agree and others do not, as in a padded batch."""
    if match.rows is None:
        return False
    errors = match.rows.row_errors[match.rows.squared_norms > 0]
    close_error = compute_close_error(epsilon)
    return bool((errors < close_error).mean() > _MIN_MATCHED_FRACTION and errors.max() > 3 * close_error)


def _match_in_any_layout(
    source: ValueIndex, target: ValueIndex, value: GraphValue, epsilon: float, whole_error: float
) -> Correspondence | None:
    best = None
    for layout in ROW_LAYOUTS:
        match = target.match_rows(source, value, layout, compute_search_radius(epsilon))
        best = min(filter(None, (best, match)), key=lambda candidate: candidate.error, default=None)
        if min(whole_error, best.error if best else math.inf) < compute_close_error(epsilon):
            break
    return best
