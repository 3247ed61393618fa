"""A tensor's scan, in the form from which distances are estimated."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class ValueScan(NamedTuple):
    """The statistics, hash and sketch of one tensor."""

    id: int
    sketch_norm: float
    min: float
    max: float
    mean: float
    std: float
    mean_abs: float
    hash: int | None
    zero_count: int
    non_finite_count: int
    masked_count: int
    """The number of elements that are non-finite or near the limit of the dtype."""
    has_stored_elements: bool
    sketch: np.ndarray
    """Divided by `sketch_norm`."""
    mask_sketch: np.ndarray | None

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "ValueScan":
        """Convert a row of the table `scans`. A recorded tensor without finite elements has statistics of 0."""
        is_imported = row["hash"] is None
        names = ("l2" if is_imported else "sketch_norm", "min", "max", "mean", "std", "mean_abs")
        statistics = np.array([math.nan if row[name] is None else row[name] for name in names])
        non_finite_count = row["nan"] + row["pos_inf"] + row["neg_inf"]
        return cls._make(
            (
                row["id"],
                *(statistics if is_imported else np.nan_to_num(statistics)).tolist(),
                row["hash"],
                row["zeros"],
                non_finite_count,
                non_finite_count + row["near_limit"],
                row["data"] is not None,
                np.frombuffer(row["sketch"], "<f4").astype(np.float64),
                row["mask_sketch"] and np.frombuffer(row["mask_sketch"], "<f4"),
            )
        )

    @property
    def has_sketch(self) -> bool:
        """False for statistics imported from another tool, which also have NaN for each missing statistic."""
        return self.hash is not None

    @property
    def content_key(self) -> tuple[float | None, ...]:
        """A key that is equal for equal elements. It omits the sums, whose rounding depends on SIMD summation order."""
        return self.hash, self.min, self.max, self.zero_count
