"""Routes for summaries and watchpoint hits."""

import base64
from collections import defaultdict

import numpy as np

from opscope.errors import UsageError
from opscope.recording.tensorboard_writer import encode_png
from opscope.store.hit_and_summary_events import Summary
from opscope.viewer.api.chunked_tensor import convert_to_real_float_array
from opscope.viewer.api.query_parameters import QueryParameters
from opscope.viewer.api.serializers import JsonObject
from opscope.viewer.run_snapshot import RunSnapshot

_MAX_CURVE_POINTS = 4000
_MAX_IMAGES = 16
_MAX_HITS = 2000
_MAX_CELLS_PER_AXIS = 64


def _group_summaries_into_series(snapshot: RunSnapshot, side: str | None) -> dict[tuple[str, str, int], list[Summary]]:
    """Return the summaries of `side`, grouped by tag, kind and rank."""

    def group_summaries() -> dict[tuple[str, str, int], list[Summary]]:
        series = defaultdict(list)
        for entry in snapshot.get_run(side).summaries:
            series[entry.tag, entry.kind, entry.rank].append(entry)
        return series

    return snapshot.get_or_compute(("summaries", side), group_summaries)


def list_summaries(snapshot: RunSnapshot, _: QueryParameters) -> JsonObject:
    return {
        "series": [
            {"tag": tag, "kind": kind, "rank": rank} for tag, kind, rank in _group_summaries_into_series(snapshot, None)
        ]
    }


def _downsample_scalar_series(series: list[Summary]) -> JsonObject:
    """Return the points of `series`. A long curve is reduced to each bucket's minimum and maximum, or its non-finite
    value.
    """
    steps = np.array([entry.step + index / len(entry.values) for entry in series for index in range(len(entry.values))])
    values = np.array([float(value) for entry in series for value in entry.values])
    bucket_size = -(-2 * len(values) // _MAX_CURVE_POINTS) or 1
    buckets = np.append(values, np.full(-len(values) % bucket_size, values[-1])).reshape(-1, bucket_size)
    starts = np.arange(0, len(values), bucket_size)
    selected_indices = np.unique(np.minimum([buckets.argmin(1) + starts, buckets.argmax(1) + starts], len(values) - 1))
    return {"steps": steps[selected_indices].tolist(), "values": values[selected_indices].tolist()}


def _serialize_summary_value(kind: str, values: np.ndarray) -> JsonObject:
    if kind == "image":
        images = [
            f"data:image/png;base64,{base64.b64encode(encode_png(image)).decode()}" for image in values[:_MAX_IMAGES]
        ]
        return {
            "images": images,
            "nan": int(np.isnan(convert_to_real_float_array(values)).sum()),
            "inf": int(np.isinf(convert_to_real_float_array(values)).sum()),
        }
    if kind == "histogram":
        return {"bins": values.tolist()}
    plane = np.atleast_2d(values[(0,) * (values.ndim - 2)] if values.size else values.reshape(0))
    return {
        "dtype": values.dtype.name,
        "shape": values.shape,
        "cells": convert_to_real_float_array(plane[:_MAX_CELLS_PER_AXIS, :_MAX_CELLS_PER_AXIS]).tolist(),
    }


def get_summary(snapshot: RunSnapshot, query: QueryParameters) -> JsonObject:
    """Return the whole curve of a scalar. For other kinds, return the value nearest to `step`, by default the last."""
    key = query.get_text("tag") or "", query.get_text("kind") or "", query.get_integer("rank") or 0
    series = _group_summaries_into_series(snapshot, None).get(key)
    if not series:
        raise UsageError(f"the run has no {key[1]} summary {key[0]!r}")
    if key[1] == "scalar":
        reference_series = _group_summaries_into_series(snapshot, "reference").get(key) if snapshot.reference else None
        return {
            "curve": _downsample_scalar_series(series),
            "reference": reference_series and _downsample_scalar_series(reference_series),
        }
    step = query.get_integer("step")
    selected = series[-1] if step is None else min(series, key=lambda entry: abs(entry.step - step))
    return {"steps": [entry.step for entry in series], "step": selected.step} | _serialize_summary_value(
        key[1], selected.values[-1]
    )


def list_hits(snapshot: RunSnapshot, _: QueryParameters) -> JsonObject:
    all_hits = snapshot.run.hits
    return {"hits": [hit.as_json() | {"subject": hit.subject} for hit in all_hits[:_MAX_HITS]], "total": len(all_hits)}
