"""Search a few arrays for the rows of another, also as chunks of wider rows or in another order of features."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from opscope.analysis.compare.alignment.group_matcher import compute_search_radius
from opscope.analysis.compare.alignment.row_fingerprints import compute_fingerprints, replace_masks
from opscope.analysis.compare.alignment.row_index import RowIndex
from opscope.analysis.compare.error_model.agreement import ErrorBound

RowForm = Literal["plain", "sorted", "largest"]
"""`largest` keeps the largest elements of each row, which for probabilities do not depend on the masked keys."""

_LARGEST_COUNT = 8
_MIN_WIDTH, _MIN_SIZE = 2, 4


def _get_rows(array: np.ndarray, form: RowForm, width: int = 0) -> np.ndarray:
    """Return the rows along the last axis. A statistic of each row, whose last axis is 1, forms a single row."""
    rows = replace_masks(array.reshape(-1, width or _get_width(array)))
    if form == "largest":
        return np.pad(np.sort(rows), ((0, 0), (_LARGEST_COUNT, 0)))[:, -_LARGEST_COUNT:]
    return np.sort(rows) if form == "sorted" else rows


def _get_width(array: np.ndarray) -> int:
    return array.shape[-1] if array.ndim and array.shape[-1] > 1 else array.size


def _can_split(array: np.ndarray, width: int) -> bool:
    """Whether the rows of `array` consist of chunks of `width`. Very short chunks would match by chance."""
    return _get_width(array) == width or (width >= _MIN_SIZE and not _get_width(array) % width)


class ArrayPool:
    def __init__(self, arrays: Sequence[np.ndarray], epsilon: float) -> None:
        self._arrays, self._radius = [array for array in arrays if array.size], compute_search_radius(epsilon)
        self._indices: dict[tuple[RowForm, int], RowIndex | None] = {}

    def _get_index(self, form: RowForm, width: int) -> RowIndex | None:
        if (form, width) not in self._indices:
            if form == "largest":
                parts = [_get_rows(array, form) for array in self._arrays]
            else:
                parts = [_get_rows(array, form, width) for array in self._arrays if _can_split(array, width)]
            self._indices[form, width] = RowIndex(list(map(compute_fingerprints, parts))) if parts else None
        return self._indices[form, width]

    def contains_rows(self, array: np.ndarray, bound: ErrorBound, form: RowForm = "plain") -> bool:
        """Whether the rows of `array`, along its last axis or its channel axis, are in the pool within `bound`."""
        for candidate in (array, np.moveaxis(array, 1, -1)) if array.ndim > 2 and form != "largest" else (array,):
            rows = _get_rows(candidate, form)
            if (
                rows.shape[1] >= _MIN_WIDTH
                and rows.size >= _MIN_SIZE
                and rows.std()
                and (index := self._get_index(form, rows.shape[1]))
            ):
                matches = index.match_rows(compute_fingerprints(rows), self._radius)
                nearest = np.argsort(matches.row_errors)[: max(round(bound.shared_fraction * len(rows)), 1)]
                if matches.squared_norms[nearest].any() and matches.compute_error(nearest) <= bound.allowed:
                    return True
        return False
