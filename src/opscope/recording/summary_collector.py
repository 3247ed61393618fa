"""Collect the summaries of each step, store them and pass them to callbacks."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opscope.dtypes import DTYPES
from opscope.recording.recording_state import RecordingState
from opscope.store.hit_and_summary_events import Summary

_HISTOGRAM_BIN_COUNT = 64
_CHANNEL_COUNTS = (1, 3, 4)


def _compute_histogram(values: np.ndarray) -> np.ndarray:
    """Return one row per bin of the finite `values`: lower edge, upper edge and count."""
    flat_values = values.astype(np.float64).reshape(-1)
    finite = flat_values[np.isfinite(flat_values)]
    minimum, maximum = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    fractions = np.linspace(0, 1, _HISTOGRAM_BIN_COUNT + 1)
    edges = (
        np.maximum.accumulate(np.clip(minimum * (1 - fractions) + maximum * fractions, minimum, maximum))
        if minimum < maximum
        else np.array([minimum, maximum])
    )
    return np.stack([edges[:-1], edges[1:], np.histogram(finite, edges)[0]], axis=1)


def _to_image_batch(values: np.ndarray) -> np.ndarray:
    """Return `values` as [N, H, W, C]. The input is channels-first unless only its last axis has a valid channel
    count.
    """
    batch = values[None, None] if values.ndim == 2 else values[None] if values.ndim == 3 else values
    if batch.ndim != 4 or not batch.size or not {batch.shape[1], batch.shape[3]} & set(_CHANNEL_COUNTS):
        raise ValueError(
            f"an image must be HW, CHW, HWC or a batch of them, with 1, 3 or 4 channels, and not {list(values.shape)}"
        )
    return np.moveaxis(batch, 1, 3) if batch.shape[1] in _CHANNEL_COUNTS else batch


def _to_scalar(values: np.ndarray) -> np.ndarray:
    if values.size != 1:
        raise ValueError(f"a scalar must have one element, but the value has {values.size:,}")
    return values.reshape(())


_CONVERTERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "scalar": _to_scalar,
    "image": _to_image_batch,
    "histogram": _compute_histogram,
    "tensor": np.asarray,
}


class SummaryCollector:
    def __init__(self, recorder: RecordingState, begin_step: Callable[[], None]) -> None:
        self._recorder, self._begin_step = recorder, begin_step
        self._pending_summaries: dict[tuple[str, str], Summary] = {}
        self._keys_in_step: set[tuple[str, str]] = set()
        self.total_count = self.skip_count = 0
        """The number of summaries so far, and how many of the next ones to skip because their step is being rerun."""
        self.callbacks: list[Callable[[list[Summary]], Any]] = []

    def add_summary(self, kind: str, tag: Any, read_value: Callable[[], Any]) -> None:
        """Store the result of `read_value` as a summary. An invalid value is skipped with a note."""
        recorder = self._recorder
        if not recorder.writer.is_open:  # This process is a DataLoader worker.
            return
        if self.skip_count:
            self.skip_count -= 1
            return
        self.total_count += 1
        # A repeated tag means that the next iteration has begun.
        if recorder.has_step_ended and (str(tag), kind) in self._keys_in_step:
            self._begin_step()
        self._keys_in_step.update([] if recorder.has_step_ended else [(str(tag), kind)])
        try:
            array = np.array(read_value())
            if array.dtype.name not in DTYPES or (array.dtype.kind == "c" and kind != "tensor"):
                raise ValueError(f"expected real numbers, got {array.dtype}")
            values = _CONVERTERS[kind](array)
        except (ValueError, TypeError, RuntimeError) as error:
            recorder.add_note(f"The {kind} summary {str(tag)!r} was skipped: {error}.")
            return
        max_bytes = recorder.options.max_size
        if max_bytes is not None and recorder.writer.events.size_bytes + values.nbytes > max_bytes:
            recorder.add_note("Summaries were skipped, since they reached the size limit.")
            return
        summary = Summary(str(tag), kind, recorder.step, recorder.writer.rank, time.time())
        recorder.writer.events.write_summary(summary, values)
        if self.callbacks:
            self._pending_summaries.setdefault((summary.tag, kind), summary).values.append(values)

    def reassign_all_to_step_zero(self) -> None:
        for summary in self._pending_summaries.values():
            summary.step = 0

    def schedule_step_summary_callbacks(self) -> None:
        """Defer a call of each callback with the step's summaries. Call this once no more summaries can belong to the
        step.
        """
        self._keys_in_step.clear()
        summaries, self._pending_summaries = list(self._pending_summaries.values()), {}
        self._recorder.deferred_actions += [partial(callback, summaries) for callback in self.callbacks if summaries]
