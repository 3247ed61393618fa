"""Convert tensors between a device layout and logical order (NCHW, NCDHW).

A blocked layout is defined once, as an index into the device buffer. Reading through that index gives the logical
tensor without padding, and writing through it into zeros gives the device tensor.
"""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opscope.errors import DumpError

_LayoutShape = tuple[int, ...]
_FRACTAL_ROWS = 16
_FULL_SLICE = slice(None)

ROW_MAJOR_LAYOUTS = frozenset({"ND", "NCHW", "NCDHW", "DefaultFormat", "NC", "abcd"})
_PERMUTED_LAYOUTS = frozenset({"NHWC", "HWCN", "CHWN", "NDHWC", "DHWCN", "DHWNC"})
_LAYOUT_ALIASES = {"FracZ": "FRACTAL_Z", "acdb": "NHWC", "nhwc": "NHWC", "nchw": "NCHW"}
_FIXED_BLOCK_PATTERN = re.compile(r"nChw([1-9]\d?)c|aBcd([1-9]\d?)b|NC1HWC0_C0(4)")


class LayoutError(DumpError):
    """A layout is unknown, or does not fit a shape."""


class _BlockedLayout(NamedTuple):
    device_shape: _LayoutShape
    view_shape: _LayoutShape
    map_indices: Callable[[np.ndarray, np.ndarray], tuple[Any, ...]]
    """Maps the first two logical indices, given as a column and a row vector, to an index into `view_shape`."""


def _ceil_divide(size: int, block_size: int) -> int:
    return -(-size // block_size)


def _build_nc1hwc0_layout(shape: _LayoutShape, block_size: int) -> _BlockedLayout:
    device_shape = (shape[0], _ceil_divide(shape[1], block_size), *shape[2:], block_size)
    return _BlockedLayout(
        device_shape, device_shape, lambda n, c: (n, c // block_size, _FULL_SLICE, _FULL_SLICE, c % block_size)
    )


def _build_ndc1hwc0_layout(shape: _LayoutShape, block_size: int) -> _BlockedLayout:
    device_shape = (shape[0], shape[2], _ceil_divide(shape[1], block_size), *shape[3:], block_size)
    return _BlockedLayout(
        device_shape,
        device_shape,
        lambda n, c: (n, _FULL_SLICE, c // block_size, _FULL_SLICE, _FULL_SLICE, c % block_size),
    )


def _build_c1hwncoc0_layout(shape: _LayoutShape, block_size: int) -> _BlockedLayout:
    device_shape = (_ceil_divide(shape[1], block_size), *shape[2:], shape[0], block_size, block_size)
    return _BlockedLayout(
        device_shape,
        device_shape,
        lambda n, c: (c // block_size, _FULL_SLICE, _FULL_SLICE, n, c % block_size, c % block_size),
    )


def _build_fractal_blocked_layout(
    view_shape: _LayoutShape, map_indices: Callable[[np.ndarray, np.ndarray], tuple[Any, ...]]
) -> _BlockedLayout:
    return _BlockedLayout(
        (math.prod(view_shape[:-2]), view_shape[-2] // _FRACTAL_ROWS, _FRACTAL_ROWS, view_shape[-1]),
        view_shape,
        map_indices,
    )


def _build_fractal_z_layout(shape: _LayoutShape, block_size: int, groups: int = 1) -> _BlockedLayout:
    """Describe FRACTAL_Z for a grouped convolution, in which several groups share the diagonal of one block."""
    channels, filters = shape[1], shape[0] // groups
    groups_per_block = min(
        math.lcm(block_size // math.gcd(channels, block_size), _FRACTAL_ROWS // math.gcd(filters, _FRACTAL_ROWS)),
        groups,
    )

    def map_indices(n: np.ndarray, c: np.ndarray) -> tuple[Any, ...]:
        outer, inner = divmod(n // filters, groups_per_block)
        column = inner * channels + c
        return outer, column // block_size, _FULL_SLICE, _FULL_SLICE, inner * filters + n % filters, column % block_size

    padded_row_count = _ceil_divide(groups_per_block * filters, _FRACTAL_ROWS) * _FRACTAL_ROWS
    return _build_fractal_blocked_layout(
        (
            _ceil_divide(groups, groups_per_block),
            _ceil_divide(groups_per_block * channels, block_size),
            *shape[2:],
            padded_row_count,
            block_size,
        ),
        map_indices,
    )


def _build_fractal_z_3d_layout(shape: _LayoutShape, block_size: int) -> _BlockedLayout:
    view_shape = (
        shape[2],
        _ceil_divide(shape[1], block_size),
        *shape[3:],
        _ceil_divide(shape[0], _FRACTAL_ROWS) * _FRACTAL_ROWS,
        block_size,
    )
    return _build_fractal_blocked_layout(
        view_shape, lambda n, c: (_FULL_SLICE, c // block_size, _FULL_SLICE, _FULL_SLICE, n, c % block_size)
    )


def _build_fractal_nz_layout(shape: _LayoutShape, block_size: int) -> _BlockedLayout:
    column_blocks, row_blocks = _ceil_divide(shape[-1], block_size), _ceil_divide(shape[-2], _FRACTAL_ROWS)
    view_shape = (math.prod(shape[:-2]), column_blocks, row_blocks * _FRACTAL_ROWS, block_size)
    return _BlockedLayout(
        (*shape[:-2], column_blocks, row_blocks, _FRACTAL_ROWS, block_size),
        view_shape,
        lambda row, column: (_FULL_SLICE, column // block_size, row, column % block_size),
    )


_BLOCKED_LAYOUTS: dict[str, tuple[int, Callable[[_LayoutShape, int], _BlockedLayout]]] = {
    "NC1HWC0": (4, _build_nc1hwc0_layout),
    "C1HWNCoC0": (4, _build_c1hwncoc0_layout),
    "FRACTAL_Z": (4, _build_fractal_z_layout),
    "NDC1HWC0": (5, _build_ndc1hwc0_layout),
    "FRACTAL_Z_3D": (5, _build_fractal_z_3d_layout),
}
"""Maps each layout to its number of logical axes and the function that describes it."""


def _canonicalize_layout_name(layout: str) -> tuple[str, int | None]:
    """Return the canonical name of `layout`, and its block size if the name specifies one."""
    if match := _FIXED_BLOCK_PATTERN.fullmatch(layout):
        return "NC1HWC0", int(next(filter(None, match.groups())))
    name = _LAYOUT_ALIASES.get(layout, layout)
    if name not in {*ROW_MAJOR_LAYOUTS, *_PERMUTED_LAYOUTS, *_BLOCKED_LAYOUTS, "FRACTAL_NZ"}:
        raise LayoutError(f"the layout {layout} is not one that opscope can convert")
    return name, None


def _list_shapes_padded_with_unit_axes(shape: _LayoutShape, name: str) -> list[_LayoutShape]:
    """Return every way to pad `shape` with ones to the layout's rank. The default, which starts at axis C, is first."""
    axis_count = len(name) if name in _PERMUTED_LAYOUTS else _BLOCKED_LAYOUTS[name][0]
    if len(shape) > axis_count:
        raise LayoutError(f"{name} has {axis_count} logical axes, and the shape {list(shape)} has more")
    default_axes = tuple(range(1, len(shape) + 1)) if len(shape) < axis_count else tuple(range(axis_count))
    axis_assignments = (
        dict(zip(axes, shape, strict=True))
        for axes in (default_axes, *itertools.combinations(range(axis_count), len(shape)))
    )
    return list(dict.fromkeys(tuple(sizes.get(axis, 1) for axis in range(axis_count)) for sizes in axis_assignments))


def _get_axis_permutation(name: str) -> list[int]:
    return [("NCDHW" if "D" in name else "NCHW").index(letter) for letter in name]


def _build_blocked_layout_by_name(name: str, shape: _LayoutShape, block_size: int, groups: int) -> _BlockedLayout:
    if block_size < 1:
        raise LayoutError(f"a block of {name} cannot hold {block_size} elements")
    if groups == 1:
        return (_build_fractal_nz_layout if name == "FRACTAL_NZ" else _BLOCKED_LAYOUTS[name][1])(shape, block_size)
    return _build_fractal_z_layout(shape, block_size, groups)


def _build_blocked_layout_index_arrays(
    blocked_layout: _BlockedLayout, name: str, shape: _LayoutShape
) -> tuple[Any, ...]:
    first_size, second_size = shape[-2:] if name == "FRACTAL_NZ" else shape[:2]
    return blocked_layout.map_indices(np.arange(first_size)[:, None], np.arange(second_size))


def _validate_convolution_groups(name: str, shape: _LayoutShape, groups: int) -> None:
    if groups != 1 and (name != "FRACTAL_Z" or groups < 1 or len(shape) != 4 or shape[0] % groups):
        raise LayoutError(f"{name} with the shape {list(shape)} cannot be converted in {groups} groups")


def _try_convert_to_logical_layout(
    array: np.ndarray, name: str, shape: _LayoutShape, block_size: int, groups: int
) -> np.ndarray | None:
    """Return `array` in logical order, or None if its shape is not the device shape for `shape`."""
    if name in _PERMUTED_LAYOUTS:
        shape_matches = array.shape == tuple(shape[axis] for axis in _get_axis_permutation(name))
        return array.transpose(np.argsort(_get_axis_permutation(name))) if shape_matches else None
    blocked_layout = _build_blocked_layout_by_name(name, shape, block_size, groups)
    if array.shape != blocked_layout.device_shape:
        return None
    return (
        array.reshape(blocked_layout.view_shape)[_build_blocked_layout_index_arrays(blocked_layout, name, shape)]
        if array.size
        else array
    )


def to_logical(array: np.ndarray, layout: str, shape: Sequence[int], groups: int = 1) -> np.ndarray:
    """Convert `array` from `layout` to the logical `shape`, removing the padding.

    `array` must have the device shape, whose last axis is the block size.
    """
    (name, block_size), shape = _canonicalize_layout_name(layout), tuple(shape)
    _validate_convolution_groups(name, shape, groups)
    candidates: list[np.ndarray] = []
    if min(shape, default=0) < 0:
        raise LayoutError(f"the shape {list(shape)} has an axis of unknown size")
    if name in ROW_MAJOR_LAYOUTS or (name == "FRACTAL_NZ" and array.ndim < 2 and len(shape) < 2):
        candidates = [array] if array.size == math.prod(shape) else []
    elif array.ndim:
        padded_shapes = (
            [(1,) * (2 - len(shape)) + shape]
            if name == "FRACTAL_NZ"
            else _list_shapes_padded_with_unit_axes(shape, name)
        )
        for padded_shape in padded_shapes:
            if (
                converted := _try_convert_to_logical_layout(
                    array, name, padded_shape, block_size or array.shape[-1], groups
                )
            ) is not None:
                candidates.append(converted)
                if padded_shape is padded_shapes[0]:
                    break
    if not candidates:
        raise LayoutError(f"{list(array.shape)} is not the {layout} device shape for the logical shape {list(shape)}")
    if any(other.tobytes() != candidates[0].tobytes() for other in candidates[1:]):
        raise LayoutError(
            f"{list(array.shape)} in {layout} is ambiguous: the shape {list(shape)} fits several sets of axes"
        )
    return np.ascontiguousarray(candidates[0]).reshape(shape)


def to_device(array: np.ndarray, layout: str, block_size: int | None = None, groups: int = 1) -> np.ndarray:
    """Convert `array` to `layout`, padding with zeros. `block_size` defaults to Ascend's: 32 for 8-bit integers, else
    16.
    """
    name, fixed_block_size = _canonicalize_layout_name(layout)
    _validate_convolution_groups(name, array.shape, groups)
    if fixed_block_size and block_size not in (None, fixed_block_size):
        raise LayoutError(f"{layout} has blocks of {fixed_block_size}, and not {block_size}")
    if block_size is None:
        block_size = fixed_block_size or (32 if array.dtype.name in ("int8", "uint8") else 16)
    if name in ROW_MAJOR_LAYOUTS:
        return array
    if name != "FRACTAL_NZ":
        shape = _list_shapes_padded_with_unit_axes(array.shape, name)[0]
    elif array.ndim < 2 and (array.size == 1 or math.gcd(array.size, block_size) == block_size):
        return array
    else:
        shape = (1,) * (2 - array.ndim) + array.shape
    if name in _PERMUTED_LAYOUTS:
        return np.ascontiguousarray(array.reshape(shape).transpose(_get_axis_permutation(name)))
    blocked_layout = _build_blocked_layout_by_name(name, shape, block_size, groups)
    device_array = np.zeros(blocked_layout.view_shape, array.dtype)
    if array.size:
        values = array.reshape(-1, *shape[-2:]) if name == "FRACTAL_NZ" else array.reshape(shape)
        device_array[_build_blocked_layout_index_arrays(blocked_layout, name, shape)] = values
    return device_array.reshape(blocked_layout.device_shape)
