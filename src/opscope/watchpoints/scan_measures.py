"""The rule measures that need only a tensor's scan, defined once for one tensor and for columns of many."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

SCAN_MEASURE_NAMES = frozenset(("min", "max", "mean", "abs_mean", "abs_max", "span", "l2", "nan", "inf", "overflow"))


class ScanMeasures(ABC):
    """Each property in `SCAN_MEASURE_NAMES` is a scalar or an array, like the statistics that it is computed from."""

    @abstractmethod
    def _get_statistic(self, name: str) -> Any:
        """Return the column `name` of the table `scans`, with NaN for a missing value."""

    @abstractmethod
    def _compute_elementwise_maximum(self, first: Any, second: Any) -> Any: ...

    @abstractmethod
    def _count_originating_non_finite(self, non_finite_count: Any) -> Any:
        """Return `non_finite_count` if those elements originate in the tensor's operator, and 0 otherwise."""

    min = property(lambda self: self._get_statistic("min"))
    max = property(lambda self: self._get_statistic("max"))
    mean = property(lambda self: self._get_statistic("mean"))
    abs_mean = property(lambda self: self._get_statistic("mean_abs"))
    abs_max = property(lambda self: self._compute_elementwise_maximum(abs(self.min), abs(self.max)))
    span = property(lambda self: self.max - self.min)
    l2 = property(lambda self: self._get_statistic("l2"))
    nan = property(lambda self: self._get_statistic("nan"))
    inf = property(lambda self: self._get_statistic("pos_inf") + self._get_statistic("neg_inf"))
    overflow = property(lambda self: self._count_originating_non_finite(self.nan + self.inf))


class ColumnMeasures(ScanMeasures):
    """The measures of many rows of `scans`. NaN marks a row that only the rule engine can measure."""

    COLUMN_NAMES = ("min", "max", "mean", "mean_abs", "l2", "nan", "pos_inf", "neg_inf")

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self._columns = columns

    def _get_statistic(self, name: str) -> np.ndarray:
        return self._columns[name]

    def _compute_elementwise_maximum(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.maximum(first, second)

    def _count_originating_non_finite(self, non_finite_count: np.ndarray) -> np.ndarray:
        return np.where(non_finite_count, np.nan, 0)  # The origin depends on the operator's inputs.
