"""Compare two given values directly, also where one holds only some of the other's tokens or samples."""

import math
from typing import NamedTuple

import numpy as np

from opscope.analysis.compare.alignment.group_matcher import compute_search_radius
from opscope.analysis.compare.alignment.row_fingerprints import RowLayout
from opscope.analysis.compare.alignment.row_index import RowIndex, RowMatches
from opscope.analysis.compare.error_model.agreement import Agreement
from opscope.analysis.compare.graph.step_graph import GraphValue
from opscope.analysis.compare.graph.value_distance import estimate_value_distance
from opscope.numerics.tensor_difference import TensorDifference, compute_tensor_difference_metrics

AxisMaps = dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]
"""For an axis with a (suspect, reference) pair of sizes: the indices that correspond in each."""


class ComparedSides(NamedTuple):
    """The run in which a culprit is sought, and the other."""

    own: Agreement
    other: Agreement

    def match_rows(self, value: GraphValue, other_value: GraphValue, layout: RowLayout = "rows") -> RowMatches | None:
        """Return where the rows of `value` lie in `other_value`, or None if their widths differ."""
        width = self.own.index.get_row_width(value, layout)
        other_rows = (
            self.other.index.get_fingerprints_of_width(other_value, width, layout)
            if width and value.size and other_value.size
            else None
        )
        rows = None if other_rows is None else self.own.index.get_fingerprints(value, layout)
        if rows is None or other_rows is None:
            return None
        return RowIndex([other_rows]).match_rows(rows, compute_search_radius(self.own.epsilon))

    def share_rows(
        self,
        value: GraphValue,
        other_value: GraphValue,
        layouts: tuple[RowLayout, ...] = ("rows", "channels", "columns"),
    ) -> bool:
        """Whether the two values agree as a whole, or in at least half the rows of the smaller."""
        allowed_error = self.own.get_bound(value).allowed
        distance = estimate_value_distance(other_value, value)
        if distance and not distance.is_lower_bound and distance.error <= allowed_error:
            return True
        for layout in layouts:
            if matches := self.match_rows(value, other_value, layout):
                shared_count = np.count_nonzero((matches.row_errors <= 2 * allowed_error) & (matches.owners >= 0))
                if 2 * shared_count > len(matches.owners) * min(other_value.size / value.size, 1):
                    return True
        return False

    def find_axis_maps(self, value: GraphValue, other_value: GraphValue) -> AxisMaps:
        """Return how the indices correspond along each axis whose size differs, judged by the rows that match."""
        matches = self.match_rows(value, other_value) if len(value.shape) == len(other_value.shape) > 1 else None
        if (
            matches is None
            or value.shape == other_value.shape
            or value.shape[-1] != other_value.shape[-1]
            or self.own.index.is_per_weight(value)
        ):
            return {}
        rows = np.flatnonzero((matches.row_errors <= 2 * self.own.get_bound(value).allowed) & (matches.owners >= 0))
        coordinates = (
            np.unravel_index(rows, value.shape[:-1]),
            np.unravel_index(matches.rows[rows], other_value.shape[:-1]),
        )
        maps: AxisMaps = {}
        for size, other_size, indices, other_indices in zip(value.shape, other_value.shape, *coordinates, strict=False):
            pairs = np.unique(np.stack([indices, other_indices]), axis=1)
            # Repeated tokens match at several indices, so only indices with one counterpart are used.
            is_unique = np.bincount(pairs[0], minlength=1)[pairs[0]] == 1
            if size != other_size and is_unique.any():
                maps[size, other_size] = pairs[0][is_unique], pairs[1][is_unique]
        return maps

    def measure_error(self, value: GraphValue, other_value: GraphValue, axis_maps: AxisMaps) -> float | None:
        """Return the relative error at the corresponding indices, or None if the shapes do not correspond."""
        if value.shape == other_value.shape and (distance := estimate_value_distance(other_value, value)):
            return distance.error
        difference = self.compute_difference(value, other_value, axis_maps)
        return None if difference is None else math.inf if difference.unmatched else difference.rel_l2

    def compute_difference(
        self, value: GraphValue, other_value: GraphValue, axis_maps: AxisMaps
    ) -> TensorDifference | None:
        """Return the difference of the stored elements at the corresponding indices, or None if there are none."""
        array, other_array = self.own.group.load_array(value), self.other.group.load_array(other_value)
        if array is None or other_array is None or array.ndim < other_array.ndim:
            return None
        other_array = other_array.reshape((1,) * (array.ndim - other_array.ndim) + other_array.shape)
        for axis, sizes in enumerate(zip(array.shape, other_array.shape, strict=True)):
            if sizes[0] != sizes[1] and sizes in axis_maps and (sizes[0] > 1 or axis or array.ndim == 1):
                array, other_array = array.take(axis_maps[sizes][0], axis), other_array.take(axis_maps[sizes][1], axis)
        if any(
            size != other_size and min(size, other_size) > 1
            for size, other_size in zip(array.shape, other_array.shape, strict=True)
        ):
            return None
        array, other_array = np.broadcast_arrays(array, other_array)
        return compute_tensor_difference_metrics(other_array, array)
