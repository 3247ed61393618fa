"""Name a tensor's memory layout from its strides, and compute its shape in that layout."""

from collections.abc import Sequence
from typing import Any

from opscope.store.stride_arithmetic import compute_row_major_strides

_CHANNELS_LAST_LAYOUTS = {4: "NHWC", 5: "NDHWC"}


def _is_contiguous_in_axis_order(shape: Sequence[int], strides: Sequence[int], axes: Sequence[int]) -> bool:
    """Return whether the tensor is contiguous when its axes are permuted to `axes`."""
    expected = zip(axes, compute_row_major_strides([shape[axis] for axis in axes]), strict=True)
    return 0 in shape or all(shape[axis] == 1 or strides[axis] == stride for axis, stride in expected)


def infer_device_layout(shape: Sequence[int], strides: Sequence[int], block_size: int | None) -> str:
    """Return "NC1HWC0" if `block_size` is set, and otherwise "ND", "NHWC", "NDHWC" or "strided" according to
    `strides`.
    """
    axes = list(range(len(shape)))
    if block_size:
        return "NC1HWC0"
    if _is_contiguous_in_axis_order(shape, strides, axes):
        return "ND"
    is_channels_last = len(shape) in _CHANNELS_LAST_LAYOUTS and _is_contiguous_in_axis_order(
        shape, strides, [0, *axes[2:], 1]
    )
    return _CHANNELS_LAST_LAYOUTS[len(shape)] if is_channels_last else "strided"


def to_device_shape(sizes: Sequence[Any], layout: str | None, block_size: int | None) -> list[Any]:
    """Convert the logical axis `sizes` to the sizes in memory order for `layout`. An unknown size is None."""
    if layout == "NC1HWC0" and block_size and len(sizes) == 4:
        return [sizes[0], sizes[1] and -(-sizes[1] // block_size), *sizes[2:], block_size]
    return [sizes[0], *sizes[2:], sizes[1]] if layout == _CHANNELS_LAST_LAYOUTS.get(len(sizes), "") else list(sizes)
