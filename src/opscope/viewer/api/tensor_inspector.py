"""Routes of the tensor inspector: heat map, exact values, histogram and element search."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from opscope.dtypes import DTYPES, LOW_PRECISION_DTYPES
from opscope.errors import RunError, UsageError
from opscope.numerics.tensor_difference import compute_tensor_difference_metrics
from opscope.viewer.api.chunked_tensor import (
    MAX_CHUNK_ELEMENTS,
    ChunkedTensorReader,
    ChunkIndex,
    convert_chunk_index_to_tensor_index,
    convert_to_real_float_array,
    iterate_tensor_chunk_slices,
)
from opscope.viewer.api.query_parameters import QueryParameters
from opscope.viewer.api.serializers import JsonObject, serialize_operator, serialize_tensor
from opscope.viewer.api.tensor_counterpart_lookup import find_reference_suspect_tensor_pair
from opscope.viewer.run_snapshot import RunSnapshot

_MAX_CELLS_PER_AXIS = 128
_DISPLAYED_ROW_COUNT, _DISPLAYED_COLUMN_COUNT, _PAIRED_COLUMN_COUNT = 7, 7, 3
_MIN_EXPONENT = -1074


class _InspectedTensor:
    """The requested tensor and, in a comparison, its counterpart reshaped to the same shape."""

    def __init__(self, snapshot: RunSnapshot, query: QueryParameters) -> None:
        self.side = query.get_text("side")
        self.run = snapshot.get_run(self.side)
        self.tensor = self.run.tensor(query.get_required_id_parameter(), query.get_integer("rank"))
        self.pair = find_reference_suspect_tensor_pair(snapshot, self.tensor, self.side)
        self.shape = self.tensor.shape or (1,)
        self.unavailable_reason: str | None = None if self.tensor.size else "It has no elements."
        self.readers: dict[str, ChunkedTensorReader] = {}
        layer_name = self.side or ("suspect" if snapshot.reference else "values")
        tensors = {layer_name: self.tensor}
        if self.pair and not self.pair.is_lower_bound and self.pair.reference.size == self.pair.suspect.size:
            tensors = {"reference": self.pair.reference, "suspect": self.pair.suspect}
        for name, tensor in tensors.items() if self.tensor.size else ():
            try:
                self.readers[name] = ChunkedTensorReader(tensor, self.shape)
            except RunError as error:
                reason = str(error)
                self.unavailable_reason = (
                    f"Of the {name}, {reason}" if snapshot.reference else reason[:1].upper() + reason[1:]
                )
        self.requested_reader = self.readers.get(layer_name)

    def get_layer_readers_or_raise(self) -> dict[str, ChunkedTensorReader]:
        """Return the readers by layer name. Raise RunError if no elements are stored."""
        if not self.readers:
            raise RunError(self.unavailable_reason)
        return self.readers

    def read_layer_chunks_with_difference(self, chunk_index: ChunkIndex) -> dict[str, np.ndarray]:
        """Return the chunk at `chunk_index` of each layer, and for a pair their difference."""
        chunks = {
            name: convert_to_real_float_array(reader[chunk_index])
            for name, reader in self.get_layer_readers_or_raise().items()
        }
        if len(chunks) == 2:
            reference_values, suspect_values = chunks.values()
            with np.errstate(all="ignore"):  # Equal infinities, or NaN on both sides, count as a difference of 0.
                is_same = (reference_values == suspect_values) | (np.isnan(reference_values) & np.isnan(suspect_values))
                chunks["difference"] = np.where(is_same, 0, suspect_values - reference_values)
        return chunks


def get_tensor_details(snapshot: RunSnapshot, query: QueryParameters) -> JsonObject:
    inspected = _InspectedTensor(snapshot, query)
    requested_tensor, tensor_pair = inspected.tensor, inspected.pair
    producer = (
        None if requested_tensor.op is None else inspected.run.find_op(requested_tensor.op, requested_tensor.rank)
    )
    pair = tensor_pair and [
        serialize_tensor(tensor_pair.reference, "reference", "reference"),
        serialize_tensor(tensor_pair.suspect, None, "suspect"),
    ]
    return {
        "tensor": serialize_tensor(requested_tensor, inspected.side),
        "op": producer and serialize_operator(producer, inspected.side),
        "pair": pair,
        "error": tensor_pair and tensor_pair.error,
        "is_weak": bool(tensor_pair and tensor_pair.is_lower_bound),
        "layers": list(inspected.readers),
        "missing": inspected.unavailable_reason,
        "is_verified": all(reader.is_verified for reader in inspected.readers.values()),
    }


def _iterate_heat_map_tile_slices(edges: np.ndarray, max_elements: int) -> Iterator[tuple[slice, slice]]:
    """Group the cells of one axis into tiles of about `max_elements`. Yield each tile's cell slice and element
    slice.
    """
    cells_per_tile = max(max_elements // int(edges[1] - edges[0]), 1)
    for start in range(0, len(edges) - 1, cells_per_tile):
        end = min(start + cells_per_tile, len(edges) - 1)
        yield slice(start, end), slice(int(edges[start]), int(edges[end]))


def _max_pool_by_magnitude(values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Reduce each cell to NaN if it contains one, and otherwise to its element of the largest magnitude."""
    maxima, minima = (ufunc.reduceat(ufunc.reduceat(values, columns, 1), rows, 0) for ufunc in (np.maximum, np.minimum))
    return np.where(-minima > maxima, minima, maxima)


def _format_shortest_round_trip_number(value: object) -> str:
    """Format `value` with the fewest digits that identify it among the numbers of its dtype."""
    is_low_precision = isinstance(value, np.generic) and type(value).__module__ != "numpy"
    return str(np.float32(value)) if is_low_precision else str(value)  # type: ignore[arg-type]


class _PlaneSelection:
    """The one or two displayed axes of a tensor, the window on them, and the index of the selected element."""

    def __init__(self, shape: tuple[int, ...], query: QueryParameters) -> None:
        self.element_index = query.parse_integer_list_parameter("at") or [0] * len(shape)
        non_unit_axes = [axis for axis, size in enumerate(shape) if size > 1] or [len(shape) - 1]
        self.axes = query.parse_integer_list_parameter("axes") or non_unit_axes[-2:]
        if len(self.element_index) != len(shape) or any(
            index >= size for index, size in zip(self.element_index, shape, strict=True)
        ):
            raise UsageError(f"there is no element {self.element_index} in the shape {list(shape)}")
        if len(set(self.axes)) != len(self.axes) or len(self.axes) > 2 or max(self.axes) >= len(shape):
            raise UsageError(f"{self.axes} are not one or two axes of the shape {list(shape)}")
        self.sizes = [1, *(shape[axis] for axis in self.axes)][-2:]
        self.focus = [0, *(self.element_index[axis] for axis in self.axes)][-2:]
        self.window = query.parse_integer_list_parameter("window") or [0, self.sizes[0], 0, self.sizes[1]]
        spans = zip(self.window[::2], self.window[1::2], self.sizes, strict=False)
        if len(self.window) != 4 or not all(start < end <= size for start, end, size in spans):
            raise UsageError(f"{self.window} is not a window within a plane of {self.sizes[0]} by {self.sizes[1]}")

    def convert_window_to_tensor_slices(self, rows: slice, columns: slice) -> ChunkIndex:
        slices_by_axis = dict(zip(self.axes[::-1], (columns, rows), strict=False))
        return tuple(slices_by_axis.get(axis, slice(index, index + 1)) for axis, index in enumerate(self.element_index))

    def reshape_displayed_axes_to_matrix(self, values: np.ndarray) -> np.ndarray:
        moved = np.moveaxis(values, self.axes, range(-len(self.axes), 0))
        return moved.reshape(-1, moved.shape[-1])


def compute_tensor_heat_map(snapshot: RunSnapshot, query: QueryParameters) -> JsonObject:
    inspected = _InspectedTensor(snapshot, query)
    selection = _PlaneSelection(inspected.shape, query)
    spans = (selection.window[:2], selection.window[2:])
    rows, columns = (
        np.append(np.arange(start, end, -(-(end - start) // _MAX_CELLS_PER_AXIS)), end) for start, end in spans
    )
    cells: dict[str, np.ndarray] = {}
    tile_width = max(MAX_CHUNK_ELEMENTS // int(rows[1] - rows[0]), 1)
    tile_height = max(MAX_CHUNK_ELEMENTS // int(columns[-1] - columns[0]), 1)
    for (cell_rows, element_rows), (cell_columns, element_columns) in itertools.product(
        _iterate_heat_map_tile_slices(rows, tile_height), _iterate_heat_map_tile_slices(columns, tile_width)
    ):
        for name, values in inspected.read_layer_chunks_with_difference(
            selection.convert_window_to_tensor_slices(element_rows, element_columns)
        ).items():
            pooled = _max_pool_by_magnitude(
                selection.reshape_displayed_axes_to_matrix(values),
                rows[cell_rows] - element_rows.start,
                columns[cell_columns] - element_columns.start,
            )
            cells.setdefault(name, np.empty((len(rows) - 1, len(columns) - 1)))[cell_rows, cell_columns] = pooled
    return {
        "axes": selection.axes,
        "sizes": selection.sizes,
        "rows": rows.tolist(),
        "columns": columns.tolist(),
        "cells": {name: values.tolist() for name, values in cells.items()},
    }


def find_heat_map_cell_peak_index(snapshot: RunSnapshot, query: QueryParameters) -> JsonObject:
    """Return the index of the element that a heat map cell displays. The `window` parameter is the cell."""
    inspected = _InspectedTensor(snapshot, query)
    selection = _PlaneSelection(inspected.shape, query)
    chunk_index = selection.convert_window_to_tensor_slices(slice(*selection.window[:2]), slice(*selection.window[2:]))
    if math.prod(axis_slice.stop - axis_slice.start for axis_slice in chunk_index) > 16 * MAX_CHUNK_ELEMENTS:
        return {"at": [axis_slice.start for axis_slice in chunk_index]}  # The cell is too large to read interactively.
    chunk = inspected.read_layer_chunks_with_difference(chunk_index).get(query.get_text("layer") or "")
    if chunk is None:
        raise UsageError("the tensor has no such layer")
    # `argmax` returns the first NaN, if there is one.
    peak_index = np.unravel_index(np.abs(chunk).argmax(), chunk.shape)
    return {"at": convert_chunk_index_to_tensor_index(chunk_index, list(map(int, peak_index)))}


def format_elements_around_index(snapshot: RunSnapshot, query: QueryParameters) -> JsonObject:
    """Return the formatted elements around the index in the `at` parameter."""
    inspected = _InspectedTensor(snapshot, query)
    selection = _PlaneSelection(inspected.shape, query)
    column_count = _DISPLAYED_COLUMN_COUNT if len(inspected.readers) < 2 else _PAIRED_COLUMN_COUNT
    # A complex value needs twice the width.
    column_count = column_count // 2 + 1 if inspected.tensor.dtype.startswith("complex") else column_count
    extents = zip(selection.focus, selection.sizes, (_DISPLAYED_ROW_COUNT, column_count), strict=True)
    starts = [(max(min(index - count // 2, size - count), 0), count, size) for index, size, count in extents]
    rows, columns = (slice(start, min(start + count, size)) for start, count, size in starts)
    chunk_index = selection.convert_window_to_tensor_slices(rows, columns)
    tables = {name: layer[chunk_index] for name, layer in inspected.get_layer_readers_or_raise().items()}
    if len(tables) == 2:
        is_integer = all(layer.dtype.kind in "iu" for layer in tables.values())
        reference_values, suspect_values = (layer.astype(object) for layer in tables.values())
        tables["difference"] = (
            suspect_values - reference_values
            if is_integer
            else inspected.read_layer_chunks_with_difference(chunk_index)["difference"]
        )
    return {
        "at": selection.element_index,
        "axes": selection.axes,
        "first": [rows.start, columns.start],
        "tables": {
            name: [
                list(map(_format_shortest_round_trip_number, row))
                for row in selection.reshape_displayed_axes_to_matrix(layer)
            ]
            for name, layer in tables.items()
        },
    }


def _count_elements_by_binary_exponent(reader: ChunkedTensorReader) -> JsonObject:
    counts = np.zeros(1025 - _MIN_EXPONENT, np.int64)
    for chunk_index in iterate_tensor_chunk_slices(reader.shape):
        chunk = convert_to_real_float_array(reader[chunk_index])
        fractions, exponents = np.frexp(chunk)
        finite_exponents = exponents[(fractions != 0) & np.isfinite(fractions)]
        counts += np.bincount(finite_exponents - 1 - _MIN_EXPONENT, minlength=len(counts))
    nonzero_bins = np.flatnonzero(counts)
    return {"exponents": (nonzero_bins + _MIN_EXPONENT).tolist(), "counts": counts[nonzero_bins].tolist()}


def get_magnitude_histogram(snapshot: RunSnapshot, query: QueryParameters) -> JsonObject:
    """Return the element count for each binary exponent, and the range limits of the low-precision dtypes."""
    inspected = _InspectedTensor(snapshot, query)
    key = "histogram", inspected.side, inspected.tensor.rank, inspected.tensor.id
    limits = [
        {
            "dtype": name,
            "largest": dtype.max_value,
            "normal": dtype.smallest_normal,
            "least": dtype.smallest_normal * dtype.epsilon,
        }
        for name, dtype in zip(LOW_PRECISION_DTYPES, map(DTYPES.__getitem__, LOW_PRECISION_DTYPES), strict=True)
    ]
    layers = snapshot.get_or_compute(
        key,
        lambda: {
            name: _count_elements_by_binary_exponent(reader)
            for name, reader in inspected.get_layer_readers_or_raise().items()
        },
    )
    return {"layers": layers, "limits": limits}


def _find_top_scoring_element_in_chunk(
    inspected: _InspectedTensor, criterion: str | None, chunk_index: ChunkIndex
) -> tuple[float, tuple[int, ...]]:
    """Return the score and the local index of the chunk's element that best matches `criterion`."""
    if criterion == "worst":
        chunk_difference = compute_tensor_difference_metrics(
            inspected.readers["reference"][chunk_index], inspected.readers["suspect"][chunk_index]
        )
        return math.inf if chunk_difference.unmatched else chunk_difference.max_abs, chunk_difference.worst
    chunk = convert_to_real_float_array(
        (inspected.requested_reader or next(iter(inspected.readers.values())))[chunk_index]
    )
    scores = ~np.isfinite(chunk) if criterion == "flaw" else np.where(np.isfinite(chunk), np.abs(chunk), 0)
    index = np.unravel_index(scores.argmax(), scores.shape)
    return math.inf if criterion == "flaw" and scores[index] else float(scores[index]), tuple(map(int, index))


def find_extreme_or_non_finite_element(snapshot: RunSnapshot, query: QueryParameters) -> JsonObject:
    """Return the index of the element that differs most (`worst`), the first NaN or Inf (`flaw`), or the `largest`."""
    inspected, criterion = _InspectedTensor(snapshot, query), query.get_text("what")
    if criterion not in ("worst", "flaw", "largest") or (
        criterion == "worst" and len(inspected.get_layer_readers_or_raise()) < 2
    ):
        raise UsageError("`what` must be `largest`, `flaw` or, for a pair of tensors, `worst`")
    inspected.get_layer_readers_or_raise()
    best_score, best_index = 0.0, None
    for chunk_index in iterate_tensor_chunk_slices(inspected.shape):
        score, local_index = _find_top_scoring_element_in_chunk(inspected, criterion, chunk_index)
        if score > best_score:
            best_score, best_index = score, convert_chunk_index_to_tensor_index(chunk_index, local_index)
        if best_score == math.inf:
            break
    return {"at": best_index}
