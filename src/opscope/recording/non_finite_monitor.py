"""Track NaN and Inf in a live run, and decide when to run the analysis that determines whether one is harmful."""

import math
import tempfile
from collections.abc import Callable, Hashable
from pathlib import Path

from opscope.errors import RunError
from opscope.recording.normalization_overflow_constants import INVERSE_DEVIATION_SLOTS, MAX_SQUARABLE_MAGNITUDE
from opscope.recording.operator_snapshot import OperatorExecution, OperatorSnapshotCache
from opscope.recording.tensor_scan_and_save import has_non_finite, unpack_scan_record_statistics
from opscope.recording.tensor_storage_and_view_types import TensorValue
from opscope.store.hit_and_summary_events import Hit
from opscope.store.schema import AnnotationRow
from opscope.store.stream_writer import StreamWriter
from opscope.watchpoints.tensor_measures import OperatorLocation

HarmfulNanFinder = Callable[[Path, int], Hit | None]
"""Takes a run directory and a rank, and returns a hit at the origin of a harmful NaN or Inf, or None."""


def _sum_non_finite_fractions(values: list[TensorValue]) -> list[float]:
    """Return the summed fractions of their elements that are NaN, +Inf and -Inf. Broadcasting keeps a fraction."""
    fractions = [0.0, 0.0, 0.0]
    for value in values:
        if (record := (value.scan_owner or value).scan_record) and has_non_finite(record):
            stats, size = unpack_scan_record_statistics(record), math.prod(value.view.layout.row.shape) or 1
            for index, count in enumerate((stats.nan, stats.pos_inf, stats.neg_inf)):
                fractions[index] += count / size
    return fractions


def _overflows_when_squared(value: TensorValue) -> bool:
    record = (value.scan_owner or value).scan_record
    return record is not None and unpack_scan_record_statistics(record).max_magnitude > MAX_SQUARABLE_MAGNITUDE


class NonFiniteMonitor:
    """Collects the locations at which NaN and Inf occur, for the `harmful_nan` rule."""

    def __init__(self, writer: StreamWriter, find_harmful_nan: HarmfulNanFinder) -> None:
        self._writer, self._find_harmful_nan = writer, find_harmful_nan
        self.snapshots = OperatorSnapshotCache()
        self.has_harmful_nan = False
        self._unchecked_keys: set[Hashable] = set()
        self._checked_keys: set[Hashable] = set()

    def track_annotation_if_non_finite(self, label: AnnotationRow, value: TensorValue) -> None:
        if has_non_finite((value.scan_owner or value).scan_record):
            self._unchecked_keys.add(label)

    def track_operator_if_non_finite(
        self, location: OperatorLocation, operator_id: int, execution: OperatorExecution
    ) -> None:
        """Register an operator that has NaN or Inf in its tensors, and snapshot it if it may be their origin."""
        input_fractions = _sum_non_finite_fractions([*execution.input_values])
        output_fractions = _sum_non_finite_fractions([value for value, _ in execution.outputs])
        overflows = location.type in INVERSE_DEVIATION_SLOTS and any(
            map(_overflows_when_squared, execution.input_values[:1])
        )
        if not (any(input_fractions) or any(output_fractions) or overflows):
            return
        # An operator can add Inf to that of a mask, whereas a NaN in an input means that the origin is earlier.
        is_origin = (
            bool(output_fractions[0] and not input_fractions[0]),
            output_fractions[1] > input_fractions[1],
            output_fractions[2] > input_fractions[2],
        )
        key = location, tuple(map(bool, input_fractions + output_fractions)), is_origin
        self._unchecked_keys.add(key)
        if overflows or any(is_origin):
            self.snapshots.cache_operator_tensor_copies(key, operator_id, execution)

    def check_for_harmful_nan(self, force: bool) -> Hit | None:
        """Analyze the run and return the hit of the first harmful NaN or Inf, or None.

        Reading the run is slow, so this does so only if a NaN or an Inf has reached a new location, or with `force` if
        any has occurred.
        """
        is_due = not self._unchecked_keys <= self._checked_keys or (force and self._checked_keys)
        self._checked_keys |= self._unchecked_keys
        self._unchecked_keys = set()
        if self.has_harmful_nan or not is_due:
            return None
        with tempfile.TemporaryDirectory(prefix="opscope-") as temporary_directory:
            try:
                hit = self._find_harmful_nan(
                    self._writer.create_temporary_run_snapshot(Path(temporary_directory)), self._writer.rank
                )
            except RunError:  # Nothing has been recorded.
                return None
        self.has_harmful_nan = hit is not None
        return hit
