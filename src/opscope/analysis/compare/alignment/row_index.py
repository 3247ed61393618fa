"""Match the rows of one tensor among the rows of many, wherever they lie in a batch, a sequence or a shard."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MAX_RETRY_ERROR = 0.05
"""A search is fast if its radius is small, so every row is searched for where the matches are this close."""


class RowMatches(NamedTuple):
    """Each array has an entry for every row of the matched tensor."""

    owners: np.ndarray
    """The position in the index of the tensor that holds the nearest row, or -1."""
    rows: np.ndarray
    """The index of the nearest row within that tensor."""
    squared_distances: np.ndarray
    """Equal to the squared norm for a row without a match."""
    squared_norms: np.ndarray

    @property
    def row_errors(self) -> np.ndarray:
        return np.sqrt(self.squared_distances / np.where(self.squared_norms > 0, self.squared_norms, 1))

    def compute_error(self, is_selected: np.ndarray | slice = slice(None)) -> float:
        """Return the relative L2 error over the selected rows."""
        squared_norm = self.squared_norms[is_selected].sum()
        return math.sqrt(self.squared_distances[is_selected].sum() / squared_norm) if squared_norm else 0.0


class RowIndex:
    """The row fingerprints of tensors with one row width."""

    def __init__(self, fingerprints: Sequence[np.ndarray]) -> None:
        self._starts = np.cumsum([0, *map(len, fingerprints)])
        self._rows = np.concatenate(fingerprints)
        self._order = np.argsort(self._rows[:, 0])
        self._sorted_rows = self._rows[self._order]
        self._keys = np.ascontiguousarray(self._sorted_rows[:, 0])

    def match_rows(self, fingerprints: np.ndarray, max_error: float, is_exhaustive: bool = False) -> RowMatches:
        """Return the nearest row for each of `fingerprints`, if it is within the relative `max_error`."""
        from opscope.analysis.compare.alignment.row_search import find_nearest_rows  # Numba is slow to import.

        squared_norms = np.einsum("ij,ij->i", fingerprints, fingerprints, dtype=np.float64)
        tables = self._rows, self._sorted_rows, self._keys, self._order
        indices, squared_distances = find_nearest_rows(
            np.ascontiguousarray(fingerprints), squared_norms, *tables, max_error, is_exhaustive
        )
        is_missed = indices < 0
        if not is_exhaustive and is_missed.any() and not is_missed.all():
            # The search skips rows after a miss, and so the first tokens behind padding.
            radius = 3 * math.sqrt(np.median(squared_distances[~is_missed] / squared_norms[~is_missed])) + 1e-5
            if radius < min(max_error, _MAX_RETRY_ERROR):
                indices[is_missed], squared_distances[is_missed] = find_nearest_rows(
                    fingerprints[is_missed], squared_norms[is_missed], *tables, radius, True
                )
        owners = np.searchsorted(self._starts, indices, "right") - 1
        return RowMatches(owners, indices - self._starts[owners], squared_distances, squared_norms)
