"""The measures of a tensor that watchpoint rules can test."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opscope.dtypes import DTYPES
from opscope.errors import RunError
from opscope.numerics.relative_error import iterate_chunks
from opscope.store.op_and_tensor import Statistics
from opscope.watchpoints.scan_measures import ScanMeasures

_HISTORY_WINDOW, _MIN_OBSERVATIONS = 128, 5
_RATIO_EPSILON = 1e-9  # The value that MindSpore uses, so that the ratios agree.


class OperatorLocation(NamedTuple):
    """An operator's location in the program, which is the same in every step. The field names match those of `Hit`."""

    type: str | None = None
    kind: str | None = None
    node: str | None = None
    fused: tuple[str, ...] | None = None
    module: str | None = None
    phase: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None


class TensorObservation(NamedTuple):
    """A tensor's id, dtype, shape and statistics, and a function that loads its elements."""

    id: int | None
    dtype: str
    shape: tuple[int, ...]
    stats: Statistics
    load_elements: Callable[[], np.ndarray | None]


@dataclass
class TensorHistory:
    """The state that is kept for a tensor from earlier steps."""

    observation_count: int = 0
    peak_rms: float = 0.0
    previous_peak_rms: float = 0.0
    """The largest `rms` in the current window of `_HISTORY_WINDOW` observations, and in the previous window."""
    stats: Statistics | None = None
    elements: np.ndarray | None = None
    shape: tuple[int, ...] = ()


class ElementsUnavailableError(RunError):
    """A measure needs a tensor's elements, but only its statistics are available."""


def _iterate_finite_chunks(*tensors: np.ndarray) -> Iterator[list[np.ndarray]]:
    for chunks in iterate_chunks(*tensors):
        is_finite = np.logical_and.reduce([np.isfinite(chunk) for chunk in chunks])
        yield list(chunks) if is_finite.all() else [chunk[is_finite] for chunk in chunks]


class MeasuredTensor(ScanMeasures):
    """The argument of a rule's predicate. Measures cover the finite elements, and are NaN if there is none.

    The measure names are public: they are the keywords of the rule language.
    """

    def __init__(
        self,
        observation: TensorObservation,
        role: str,
        name: str | None,
        where: OperatorLocation,
        step: int,
        op: int | None,
        history: TensorHistory,
        is_non_finite_origin: Callable[[], bool] = bool,
    ) -> None:
        self.id, self.dtype, self.shape, self.stats, self._load_elements = observation
        self.role, self.name, self.where, self.step, self.op = role, name, where, step, op
        self.type, self.module, self.phase = where.type, where.module, where.phase
        self.size = math.prod(self.shape) * DTYPES[self.dtype].component_count
        self._history, self._is_non_finite_origin = history, is_non_finite_origin
        self._finite_count = self.size - self.stats.nan - self.stats.inf

    def _get_statistic(self, name: str) -> float:
        value: float | None = getattr(self.stats, name)
        return math.nan if value is None else value

    def _compute_elementwise_maximum(self, first: float, second: float) -> float:
        return max(first, second)

    def _count_originating_non_finite(self, non_finite_count: int) -> int:
        return non_finite_count if non_finite_count and self._is_non_finite_origin() else 0

    rms = property(lambda self: self.l2 / math.sqrt(self._finite_count) if self._finite_count else math.nan)
    zeros = property(lambda self: 100 * self._get_statistic("zeros") / self.size if self.size else math.nan)

    @property
    def std(self) -> float:
        """The sample standard deviation (divisor n - 1), as in PyTorch and MindSpore."""
        return self._get_statistic("std") * math.sqrt(
            self._finite_count / (self._finite_count - 1) if self._finite_count > 1 else 0
        )

    @property
    def has_magnitude(self) -> bool:
        return DTYPES[self.dtype].is_float and self._finite_count > 0 and not self.stats.near_limit

    @property
    def growth(self) -> float:
        """The ratio of `rms` to its recent peak, or NaN before `_MIN_OBSERVATIONS` observations."""
        peak = max(self._history.peak_rms, self._history.previous_peak_rms)
        return (
            self.rms / peak
            if self.has_magnitude and self._history.observation_count >= _MIN_OBSERVATIONS and peak
            else math.nan
        )

    @cached_property
    def _elements(self) -> np.ndarray | None:
        return self._load_elements()

    def numpy(self) -> np.ndarray:
        if self._elements is None:
            raise ElementsUnavailableError("the run stores only the statistics of this tensor")
        return self._elements

    def share(self, low: float, high: float) -> float:
        """Return the percentage of elements from `low` to `high`, inclusive."""
        if not self._finite_count or self.min > high or self.max < low:
            return 0.0 if self.size else math.nan
        if low <= self.min and self.max <= high:
            return 100 * self._finite_count / self.size
        return (
            100
            * sum(int(np.count_nonzero((low <= chunk) & (chunk <= high))) for (chunk,) in iterate_chunks(self.numpy()))
            / self.size
        )

    def _load_current_and_previous_elements(self) -> tuple[np.ndarray, np.ndarray] | bool:
        """Return the current and previous elements. Return False if there is no comparable previous value, and True if
        it is bit-identical.
        """
        history = self._history
        if history.stats is None or history.shape != self.shape or not self.size:
            return False
        if history.stats.hash is not None and history.stats.hash == self.stats.hash:
            return True
        if history.elements is None:
            raise ElementsUnavailableError("the run stores only the statistics of this tensor's previous value")
        return self.numpy(), history.elements

    @property
    def change(self) -> float:
        """The mean absolute change since the previous value, relative to that value's mean magnitude."""
        if isinstance(pair := self._load_current_and_previous_elements(), bool):
            return 0.0 if pair else math.nan
        sums = [
            (np.abs(current - previous).sum(), np.abs(previous).sum(), len(current))
            for current, previous in _iterate_finite_chunks(*pair)
        ]
        change_sum, previous_abs_sum, count = (float(sum(column)) for column in zip(*sums, strict=True))
        return change_sum / count / (previous_abs_sum / count + _RATIO_EPSILON) if count else math.nan

    def moved(self, rtol: float, atol: float) -> float:
        """Return the number of elements that differ from the previous value by more than `rtol` and `atol` allow."""
        if isinstance(pair := self._load_current_and_previous_elements(), bool):
            return 0.0 if pair else math.nan
        return float(
            sum(
                np.count_nonzero(~np.isclose(current, previous, rtol, atol))
                for current, previous in iterate_chunks(*pair)
            )
        )

    def update_tensor_rms_history(self, keep_elements: bool) -> None:
        history = self._history
        if self.has_magnitude:
            if history.observation_count % _HISTORY_WINDOW == 0:
                history.peak_rms, history.previous_peak_rms = 0.0, history.peak_rms
            history.observation_count, history.peak_rms = history.observation_count + 1, max(history.peak_rms, self.rms)
        if not (history.stats and history.stats.hash is not None and history.stats.hash == self.stats.hash):
            history.elements = None
        if keep_elements and history.elements is None:
            history.elements = self._elements
        history.stats, history.shape = self.stats, self.shape
