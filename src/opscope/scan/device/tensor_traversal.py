"""The order in which a device reads a tensor: by row-major position, in whole blocks, mapping each position to an
element.

A shard is traversed by its positions in the full tensor, and has no element at some of them.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from opscope.dtypes import DTYPES, DType
from opscope.scan.record_format import BLOCK_LENGTH


class TraversalAxis(NamedTuple):
    size: int
    position_stride: int
    """The distance between consecutive indices, in row-major positions."""
    memory_stride: int
    """The distance between consecutive indices, in scalars of memory."""


class TensorTraversal(NamedTuple):
    component_dtype: DType
    first_position: int
    position_span: int
    """The number of positions from the first to the last, inclusive."""
    scalar_count: int
    """The number of those positions that have a scalar."""
    memory_span: int
    """The number of scalars in memory from the first to the last, inclusive."""
    axes: tuple[TraversalAxis, ...]
    """Outermost first. Empty if both the positions and the memory are contiguous."""

    @property
    def block_indices(self) -> range:
        return range(
            self.first_position // BLOCK_LENGTH, -(-(self.first_position + self.position_span) // BLOCK_LENGTH)
        )


@lru_cache(1 << 14)
def plan_strided_tensor_traversal(
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    first_position: int = 0,
    position_strides: tuple[int, ...] | None = None,
) -> TensorTraversal | None:
    """Return the traversal of a tensor, or None if its axes interleave.

    An element's position is `first_position + sum(index * position_strides)`. The default strides are row-major.
    """
    component_count, component_dtype = DTYPES[dtype].component_count, DTYPES[DTYPES[dtype].component_name]
    if 0 in shape:
        return TensorTraversal(component_dtype, 0, 0, 0, 0, ())
    position_strides = position_strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    tensor_axes = [
        TraversalAxis(size, step * component_count, stride * component_count)
        for size, step, stride in zip(shape, position_strides, strides, strict=True)
    ]
    axes: list[TraversalAxis] = []
    position_span = memory_span = 1
    for axis in sorted(
        (axis for axis in (TraversalAxis(component_count, 1, 1), *tensor_axes) if axis.size > 1),
        key=lambda axis: axis.position_stride,
    ):
        if axis.position_stride < position_span:
            return None
        position_span += (axis.size - 1) * axis.position_stride
        memory_span += (axis.size - 1) * axis.memory_stride
        if axes and axis[1:] == (axes[0].size * axes[0].position_stride, axes[0].size * axes[0].memory_stride):
            axes[0] = axes[0]._replace(size=axes[0].size * axis.size)
        else:
            axes.insert(0, axis)
    is_contiguous = all(axis.position_stride == axis.memory_stride == 1 for axis in axes)
    return TensorTraversal(
        component_dtype,
        first_position * component_count,
        position_span,
        math.prod(shape) * component_count,
        memory_span,
        () if is_contiguous else tuple(axes),
    )
