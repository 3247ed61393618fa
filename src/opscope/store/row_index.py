"""Look up single table rows by id, with only the ids and a few segments in memory."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from opscope.store.parallel_map import map_in_threads
from opscope.store.stream_reader import SegmentReader

_ROW_BATCH_SIZE = 1024
ColumnAccessors = dict[str, Callable[[int], Any]]
"""Maps each column name to a function from a row index to the cell's value."""


def _make_column_accessor(column: pa.ChunkedArray) -> Callable[[int], Any]:
    if column.null_count == len(column):
        return lambda _: None
    if not column.null_count and (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        return column.to_numpy().item
    return lambda row_index: column[row_index].as_py()


def load_column_accessors(segment: SegmentReader, table_name: str) -> ColumnAccessors:
    """Return accessors for the columns of one table. Slicing a row instead would create several Arrow objects per
    cell.
    """
    table = segment.read_table(table_name)
    return dict(zip(table.column_names, map(_make_column_accessor, table.columns), strict=True))


def iter_rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    """Yield the rows of `table` as dicts. They are converted in batches, since Python objects take ten times the
    memory.
    """
    return (row for batch in table.to_batches(_ROW_BATCH_SIZE) for row in batch.to_pylist())


class RowIndex:
    """A sorted index of one key column of a table, over all segments of a rank."""

    def __init__(
        self,
        segments: Sequence[SegmentReader],
        table_name: str,
        key_column: str,
        load_accessors: Callable[[SegmentReader, str], ColumnAccessors],
    ) -> None:
        """`load_accessors` is a cached `load_column_accessors`."""
        self.segments = segments
        keys = list(
            map_in_threads(
                lambda segment: segment.read_table(table_name, [key_column])[key_column].to_numpy(), segments
            )
        )
        self._segment_start_rows = list(itertools.accumulate(map(len, keys), initial=0))
        all_keys = np.concatenate([np.empty(0, np.int64), *keys])
        self._sort_order = np.argsort(all_keys, kind="stable")
        self._sorted_keys = all_keys[self._sort_order]
        self._load_accessors = lambda segment_index: load_accessors(segments[segment_index], table_name)

    def _find_segment_and_row_indices(self, key: int) -> list[tuple[int, int]]:
        """Return the segment index and the row index within that segment of each row with `key`."""
        if not 0 <= key < 1 << 63:
            return []
        rows = self._sort_order[
            self._sorted_keys.searchsorted(key) : self._sorted_keys.searchsorted(key, "right")
        ].tolist()
        return [
            (
                segment_index := bisect.bisect(self._segment_start_rows, row) - 1,
                row - self._segment_start_rows[segment_index],
            )
            for row in rows
        ]

    def find_rows(self, key: int) -> list[dict[str, Any]]:
        return [
            {name: get_cell(row_index) for name, get_cell in self._load_accessors(segment_index).items()}
            for segment_index, row_index in self._find_segment_and_row_indices(key)
        ]

    def find_segment_containing_key(self, key: int) -> SegmentReader:
        return self.segments[self._find_segment_and_row_indices(key)[0][0]]
