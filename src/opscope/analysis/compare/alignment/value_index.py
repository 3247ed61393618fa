"""Find the values of one step group in another, whatever operators computed them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opscope.analysis.compare.alignment.nearest_neighbor import (
    MAX_NEIGHBOR_ERROR,
    find_nearest_by_sketch,
    group_scanned_values_by_size,
)
from opscope.analysis.compare.alignment.row_fingerprints import (
    RowLayout,
    compute_fingerprints,
    get_row_width,
    view_as_rows,
)
from opscope.analysis.compare.alignment.row_index import RowIndex, RowMatches
from opscope.analysis.compare.graph.step_graph import GraphValue
from opscope.analysis.compare.graph.step_group import StepGroup
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon
from opscope.analysis.compare.verdict.step_results import PER_WEIGHT_ROLES

ROW_LAYOUTS: tuple[RowLayout, ...] = ("rows", "channels", "columns", "last", "second_last")


class Correspondence(NamedTuple):
    counterpart: GraphValue
    """The value of the other run that equals this one, or that holds most of its matched rows."""
    error: float
    """Relative L2. A row without a match counts with its whole norm."""
    layout: RowLayout | None = None
    """None if the whole tensors match, element by element."""
    rows: RowMatches | None = None


def get_content_key(value: GraphValue) -> Hashable:
    """Return a key that is equal for values with the same elements in the same order."""
    assert value.scan
    return value.scan.content_key, value.size, value.transposed


class ValueIndex:
    """The values of one step group, searchable by sketch and by row. Fingerprints are computed on first use."""

    def __init__(self, group: StepGroup) -> None:
        self.group = group
        self._per_weight_roots = {result.value.root for result in group.results if result.role in PER_WEIGHT_ROLES}
        self._fingerprints: dict[Hashable, np.ndarray | None] = {}
        self._row_indices: dict[tuple[int, bool], tuple[list[GraphValue], RowIndex] | None] = {}

    def is_per_weight(self, value: GraphValue) -> bool:
        """Whether `value` has the axes of a weight, as gradients and optimizer states do."""
        root = value.root
        is_in_optimizer = root.node is not None and root.node.location.phase == "optimizer"
        return is_in_optimizer or root.is_weight or root in self.group.weight_values or root in self._per_weight_roots

    def get_row_width(self, value: GraphValue, layout: RowLayout) -> int:
        is_usable = get_dtype_epsilon(value.dtype) and not value.dtype.startswith("complex")
        return get_row_width(value.shape, layout, self.is_per_weight(value)) if is_usable else 0

    def get_fingerprints(self, value: GraphValue, layout: RowLayout) -> np.ndarray | None:
        """Return None if `layout` does not apply to `value`, or its elements are not stored."""
        if not (value.scan and (width := self.get_row_width(value, layout))):
            return None
        key = get_content_key(value), layout, width, () if layout in ("rows", "columns") else value.shape
        if key not in self._fingerprints:
            array = self.group.load_array(value)
            self._fingerprints[key] = (
                None if array is None else compute_fingerprints(view_as_rows(array, layout, width))
            )
        return self._fingerprints[key]

    def get_fingerprints_of_width(
        self, value: GraphValue, width: int, preferred_layout: RowLayout
    ) -> np.ndarray | None:
        """Return the fingerprints of `value` in a layout whose rows have `width`."""
        layout = next(
            (layout for layout in (preferred_layout, *ROW_LAYOUTS) if self.get_row_width(value, layout) == width), None
        )
        return self.get_fingerprints(value, layout) if layout else None

    @cached_property
    def _entries_by_width(self) -> dict[tuple[int, bool], list[tuple[GraphValue, RowLayout]]]:
        entries = defaultdict(dict)  # type: ignore[var-annotated]
        for value in self.group.values:
            for layout in ROW_LAYOUTS:
                if width := self.get_row_width(value, layout):
                    key = get_content_key(value), () if layout in ("rows", "columns") else value.shape
                    entries[width, self.is_per_weight(value)].setdefault((key, layout), (value, layout))
        return {key: list(width_entries.values()) for key, width_entries in entries.items()}

    def _get_row_index(self, width: int, is_per_weight: bool) -> tuple[list[GraphValue], RowIndex] | None:
        key = width, is_per_weight
        if key not in self._row_indices:
            entries = (
                (value, self.get_fingerprints(value, layout)) for value, layout in self._entries_by_width.get(key, ())
            )
            stored = [(value, fingerprints) for value, fingerprints in entries if fingerprints is not None]
            self._row_indices[key] = (
                ([value for value, _ in stored], RowIndex([fingerprints for _, fingerprints in stored]))
                if stored
                else None
            )
        return self._row_indices[key]

    def match_whole_values(self, values: Sequence[GraphValue]) -> dict[GraphValue, Correspondence]:
        """Return the nearest value of equal size for each of `values`, by hash or by sketch."""
        by_content = {get_content_key(value): value for value in reversed(self.group.values)}
        queries = {get_content_key(value): value for value in values}
        matches = {key: Correspondence(by_content[key], 0.0) for key in queries.keys() & by_content.keys()}
        candidates = group_scanned_values_by_size(
            [value for value in by_content.values() if get_dtype_epsilon(value.dtype)]
        )
        unmatched = [value for key, value in queries.items() if key not in matches and get_dtype_epsilon(value.dtype)]
        for size, sized_queries in group_scanned_values_by_size(unmatched).items():
            for value, nearest in find_nearest_by_sketch(candidates.get(size, []), sized_queries).items():
                if nearest.distance and nearest.distance.error < MAX_NEIGHBOR_ERROR:
                    matches[get_content_key(value)] = Correspondence(nearest.counterpart, nearest.distance.error)
        return {value: match for value in values if (match := matches.get(get_content_key(value)))}

    def match_rows(
        self, source: "ValueIndex", value: GraphValue, layout: RowLayout, max_error: float
    ) -> Correspondence | None:
        """Search for the rows of `value`, which belongs to `source`. Return None if no row is found."""
        width, is_per_weight = source.get_row_width(value, layout), source.is_per_weight(value)
        matches = []
        # A gradient is known to be one only once it is final, so its terms are listed among the activations.
        for key in ((width, is_per_weight), (width, not is_per_weight)):
            is_forward = value.root.node is None or value.root.node.location.phase in ("setup", "forward")
            if key not in self._entries_by_width or (key[1] != is_per_weight and is_forward and not is_per_weight):
                continue
            fingerprints, index = source.get_fingerprints(value, layout), self._get_row_index(*key)
            if fingerprints is None or index is None:
                continue
            rows = index[1].match_rows(fingerprints, max_error)
            if (is_matched := rows.owners >= 0).any():
                weights = 1 / (rows.row_errors[is_matched] + 0.01)
                counterpart = index[0][np.bincount(rows.owners[is_matched], weights).argmax()]
                matches.append(Correspondence(counterpart, rows.compute_error(), layout, rows))
                if matches[-1].error < max_error / 4:
                    break
        return min(matches, key=lambda match: match.error, default=None)
