"""Find the nearest row of an index for each row of a tensor, in about constant time for a row."""

import numba
import numpy as np

_PROBE_COUNT = 8
"""How many evenly spaced rows of a tensor are searched for, while none of its rows is found."""


@numba.njit(cache=True, fastmath=True)
def _compute_squared_distance(first: np.ndarray, first_row: int, second: np.ndarray, second_row: int) -> float:
    total = np.float32(0.0)
    for column in range(first.shape[1]):
        total += (first[first_row, column] - second[second_row, column]) ** 2
    return float(total)


@numba.njit(cache=True)
def _search_sorted_rows(
    queries: np.ndarray, row: int, sorted_rows: np.ndarray, keys: np.ndarray, best: float
) -> tuple[int, float]:
    """Scan outwards from the query's key until the keys alone differ by more than the best distance."""
    key, nearest = queries[row, 0], -1
    above = int(np.searchsorted(keys, key))
    below = above - 1
    while True:
        has_above = above < len(keys) and (keys[above] - key) ** 2 < best
        has_below = below >= 0 and (keys[below] - key) ** 2 < best
        if not (has_above or has_below):
            return nearest, best
        for position in (above if has_above else below, below if has_below else above):
            distance = _compute_squared_distance(queries, row, sorted_rows, position)
            if distance < best:
                nearest, best = position, distance
        above, below = above + has_above, below - has_below


@numba.njit(cache=True)
def find_nearest_rows(
    queries: np.ndarray,
    squared_norms: np.ndarray,
    rows: np.ndarray,
    sorted_rows: np.ndarray,
    keys: np.ndarray,
    order: np.ndarray,
    max_error: float,
    is_exhaustive: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index in `rows` and the squared distance of the match of each query, or -1 and its squared norm.

    `sorted_rows` is `rows[order]`, ascending in its first column, `keys`. A match is within `max_error` times the norm.
    Consecutive queries usually match at a constant stride, so that row is tried first and accepted if it is about as
    near as the last match that was searched for. Unless `is_exhaustive`, ever fewer rows are searched for after a miss.
    """
    indices, distances = np.full(len(queries), -1), squared_norms.copy()
    previous, stride, miss_count, searched_error = -1, 1, 0, 0.0
    probe_stride = max(len(queries) // _PROBE_COUNT, 1)
    for row in range(len(queries)):
        if not squared_norms[row]:
            previous += stride * (previous >= 0)
            continue
        nearest, best = -1, max_error**2 * squared_norms[row]
        for guess in (previous + stride, previous + 1):
            if previous >= 0 and 0 <= guess < len(rows):
                distance = _compute_squared_distance(queries, row, rows, guess)
                if distance < best:
                    nearest, best = guess, distance
        is_due = is_exhaustive or miss_count < 2 or not row % probe_stride
        if is_due and (nearest < 0 or best > 6 * searched_error * squared_norms[row]):
            position, best = _search_sorted_rows(queries, row, sorted_rows, keys, best)
            nearest = order[position] if position >= 0 else nearest
            searched_error = best / squared_norms[row] if nearest >= 0 else searched_error
        if nearest < 0:
            previous, miss_count = previous + stride * (previous >= 0), miss_count + 1
            continue
        indices[row], distances[row] = nearest, best
        previous, stride, miss_count = nearest, nearest - previous if previous >= 0 else 1, 0
    return indices, distances
