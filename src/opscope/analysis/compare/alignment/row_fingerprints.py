"""View a tensor as rows, and reduce each row to a few signed sums that preserve the distances between rows."""

import math
from functools import lru_cache
from typing import Literal

import numpy as np

from opscope.scan.record_format import MASK_THRESHOLD_FLOAT16

FINGERPRINT_LENGTH = 16
MIN_ROW_WIDTH = 4
_CHUNK_ELEMENTS = 1 << 22
_MASK_THRESHOLD = 1e9
"""Programs mask with numbers from -1e9 to -Inf."""

RowLayout = Literal["rows", "channels", "columns", "last", "second_last"]
"""`rows` lie along the last axis and `channels` along axis 1. `columns` hold one feature of all tokens.

The `rows` of a weight hold all but its first axis, and its `columns` lie along that axis. `last` and `second_last` lie
along those axes of a weight that has more than two, as a convolution kernel or stacked experts do.
"""
_LAYOUT_AXES = {"channels": 1, "last": -1, "second_last": -2}


@lru_cache(4096)
def get_row_width(shape: tuple[int, ...], layout: RowLayout, is_per_weight: bool) -> int:
    """Return the width of the rows that `view_as_rows` gives, or 0 if `layout` does not apply to `shape`."""
    if not (size := math.prod(shape)):
        return 0
    if size == max(shape, default=1) and (is_per_weight or len(shape) <= 1):
        # Fused and sharded biases consist of whole chunks of each other.
        width = (MIN_ROW_WIDTH if is_per_weight and not size % MIN_ROW_WIDTH else size) * (layout == "rows")
    elif layout in _LAYOUT_AXES:
        is_distinct = len(shape) > (3 if layout == "second_last" else 2) and (is_per_weight or layout == "channels")
        width = shape[_LAYOUT_AXES[layout]] * is_distinct
    elif is_per_weight:
        width = size // shape[0] if layout == "rows" else shape[0]
    else:
        width = shape[-1] if layout == "rows" else size // shape[-1]
    return width if width >= MIN_ROW_WIDTH else 0


def view_as_rows(array: np.ndarray, layout: RowLayout, width: int) -> np.ndarray:
    """Return `array` as a matrix with `width` columns."""
    if layout == "columns":
        return array.reshape(width, -1).T
    return (np.moveaxis(array, _LAYOUT_AXES[layout], -1) if layout in _LAYOUT_AXES else array).reshape(-1, width)


@lru_cache(64)
def _get_projection(width: int) -> np.ndarray:
    if width <= FINGERPRINT_LENGTH:  # An orthogonal map keeps distances exact, and mixes the key by which rows sort.
        return np.linalg.qr(np.random.default_rng(width).normal(size=(FINGERPRINT_LENGTH, width)))[0].T.astype("f4")
    return np.random.default_rng(width).standard_normal((width, FINGERPRINT_LENGTH), "f4") / np.float32(
        FINGERPRINT_LENGTH**0.5
    )


def replace_masks(rows: np.ndarray) -> np.ndarray:
    """Return `rows` in float32, with masks and non-finite elements replaced by numbers of the size of their row."""
    threshold = MASK_THRESHOLD_FLOAT16 if rows.dtype == np.float16 else _MASK_THRESHOLD
    with np.errstate(over="ignore", invalid="ignore"):
        rows = rows.astype(np.float32, copy=False)
        if -threshold < rows.min() and rows.max() < threshold:
            return rows
        is_masked = ~(np.abs(rows) < threshold * 0.99)
    unmasked = np.where(is_masked, np.float32(0), rows)
    magnitudes = np.abs(unmasked).max(axis=1, keepdims=True)
    signs = np.nan_to_num(np.sign(rows), nan=3.0)
    return np.where(is_masked, signs * np.where(magnitudes > 0, magnitudes, np.float32(1)), rows)


def compute_fingerprints(rows: np.ndarray) -> np.ndarray:
    """Return a float32 fingerprint for each of `rows`. The distance of two fingerprints estimates that of the rows."""
    projection, chunk_rows = _get_projection(rows.shape[1]), max(_CHUNK_ELEMENTS // rows.shape[1], 1)
    chunks = (rows[start : start + chunk_rows] for start in range(0, len(rows), chunk_rows))
    return np.concatenate([replace_masks(chunk) @ projection for chunk in chunks])
