"""Copy a range of a strided tensor into a contiguous buffer, in row-major order."""

from typing import Any

import numpy as np

from opscope.scan.numba_intrinsics import as_pointer, jit_inline, jit_strict

_TILE_COLUMNS = 16


@jit_strict
def _copy_strided_rows_to_contiguous(
    source: Any,
    destination: Any,
    source_offset: int,
    destination_offset: int,
    row_count: int,
    column_count: int,
    row_stride: int,
    column_stride: int,
) -> None:
    if column_stride == 1:
        for row in range(row_count):
            for column in range(column_count):
                destination[destination_offset + row * column_count + column] = source[
                    source_offset + row * row_stride + column
                ]
        return
    # A tile of few columns reuses the source's cache lines from one row to the next.
    for tile_start in range(0, column_count, _TILE_COLUMNS):
        for row in range(row_count):
            for column in range(tile_start, min(tile_start + _TILE_COLUMNS, column_count)):
                destination[destination_offset + row * column_count + column] = source[
                    source_offset + row * row_stride + column * column_stride
                ]


@jit_inline
def _copy_typed_strided_range(
    source: Any, destination: Any, rank: int, axes: Any, first_position: int, length: int
) -> None:
    column_count, column_stride, total_rows, row_stride = axes[0], axes[1], axes[2], axes[3]
    copied_count = np.int64(0)  # For a plain 0, Numba would compile `_copy_strided_rows_to_contiguous` a second time.
    while copied_count < length:
        remaining_position, source_offset = first_position + copied_count, np.int64(0)
        for axis in range(rank):
            source_offset += remaining_position % axes[2 * axis] * axes[2 * axis + 1]
            remaining_position //= axes[2 * axis]
        column, row = (
            (first_position + copied_count) % column_count,
            (first_position + copied_count) // column_count % total_rows,
        )
        copied_columns = min(column_count - column, length - copied_count)
        row_count = (
            min(total_rows - row, (length - copied_count) // column_count) if copied_columns == column_count else 1
        )
        _copy_strided_rows_to_contiguous(
            source, destination, source_offset, copied_count, row_count, copied_columns, row_stride, column_stride
        )
        copied_count += row_count * copied_columns


@jit_inline
def copy_strided_range_to_buffer(
    source: int, destination: int, itemsize: int, rank: int, axes: Any, first_position: int, length: int
) -> None:
    """Copy `length` elements, from `first_position` on, from address `source` to address `destination`.

    `axes` holds a size and a stride for each of at least two axes, innermost first.
    """
    if itemsize == 4:
        _copy_typed_strided_range(
            as_pointer(source, np.uint32), as_pointer(destination, np.uint32), rank, axes, first_position, length
        )
    elif itemsize == 2:
        _copy_typed_strided_range(
            as_pointer(source, np.uint16), as_pointer(destination, np.uint16), rank, axes, first_position, length
        )
    elif itemsize == 8:
        _copy_typed_strided_range(
            as_pointer(source, np.uint64), as_pointer(destination, np.uint64), rank, axes, first_position, length
        )
    else:
        _copy_typed_strided_range(
            as_pointer(source, np.uint8), as_pointer(destination, np.uint8), rank, axes, first_position, length
        )
