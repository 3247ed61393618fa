"""Stream the steps of a run as graphs, retaining only the values that a later step uses."""

import gc
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.analysis.compare.graph.graph_builder import build_step_graph
from opscope.analysis.compare.graph.step_graph import GraphValue, StepGraph
from opscope.numerics.scan_result_type import ValueScan
from opscope.scan.record_format import SKETCH_BUCKETS
from opscope.store.run_reader import Run
from opscope.store.stream_reader import SegmentReader

_OPERATOR_COLUMNS = [
    *("id", "type", "overload", "kind", "arguments", "unread", "inputs", "outputs", "forward", "random_state"),
    *("phase", "model", "module", "source", "settings", "name", "fused", "iteration", "step"),
]
_STATISTIC_COLUMNS = ("sketch_norm", "min", "max", "mean", "std", "mean_abs")
_VALUE_ID_COLUMNS = {"ops": ("inputs", "random_state"), "values": ("id", "scan", "sources"), "marks": ("value",)}


def list_rank_segments(run: Run, rank: int) -> list[SegmentReader]:
    """Return the segments of `rank`, except those of DataLoader workers, which exist only for non-finite batches."""
    return [
        segment for stream in run.streams if stream.rank == rank and not stream.is_worker for segment in stream.segments
    ]


def _column_to_list(column: pa.ChunkedArray) -> list[Any]:
    """Return the same as `to_pylist`, without creating an Arrow scalar for each cell."""
    array = column.combine_chunks()
    if array.null_count == len(array):
        return [None] * len(array)
    if array.type == pa.list_(pa.int64()):
        items, offsets = array.values.to_numpy().tolist(), array.offsets.to_numpy().tolist()
        return list(map(items.__getitem__, map(slice, offsets, offsets[1:])))
    is_plain = not (array.null_count or pa.types.is_list(array.type))
    cells: list[Any] = array.to_pylist() if not is_plain else array.to_numpy(zero_copy_only=False).tolist()
    return cells


def _iterate_rows(segment: SegmentReader, table: str, columns: list[str]) -> Iterator[tuple[Any, ...]]:
    return zip(*map(_column_to_list, segment.read_table(table, columns).columns), strict=True)


def _load_scans(segment: SegmentReader) -> dict[int, ValueScan]:
    table = segment.read_table("scans")
    if not len(table):
        return {}
    ids = _column_to_list(table["id"])
    non_finite = np.sum([table[name].to_numpy() for name in ("nan", "pos_inf", "neg_inf")], axis=0)
    packed = table["sketch"].combine_chunks()
    sketches = np.frombuffer(packed.buffers()[1], "<f4", len(ids) * SKETCH_BUCKETS, packed.offset * 4 * SKETCH_BUCKETS)
    is_imported = table["hash"].is_null().to_numpy()
    statistics = [table[name].to_numpy() for name in _STATISTIC_COLUMNS]
    statistics[0] = np.where(is_imported, table["l2"].to_numpy(), statistics[0])
    columns = (
        ids,
        *(np.where(is_imported, column, np.nan_to_num(column)).tolist() for column in statistics),
        _column_to_list(table["hash"]),
        _column_to_list(table["zeros"]),
        non_finite.tolist(),
        (non_finite + table["near_limit"].to_numpy()).tolist(),
        [data is not None for data in _column_to_list(table["data"])],
        sketches.reshape(-1, SKETCH_BUCKETS).astype(np.float64),
        [mask and np.frombuffer(mask, "<f4") for mask in table["mask_sketch"].to_pylist()],
    )
    return dict(zip(ids, map(ValueScan._make, zip(*columns, strict=True)), strict=True))


def _find_last_use_steps(segments: list[SegmentReader]) -> dict[int, int]:
    """For each value that outlives its step, the last step that uses it."""
    last_use_steps: dict[int, int] = {}
    ids, steps = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for segment in segments:
        tables = {name: segment.read_table(name, ["step", *columns]) for name, columns in _VALUE_ID_COLUMNS.items()}
        step_indices, starts = np.unique(tables["values"]["step"].to_numpy(), return_index=True)
        steps.append(step_indices)
        ids.append(tables["values"]["id"].to_numpy()[starts])
        first_ids, first_steps = np.concatenate(ids), np.concatenate(steps)
        for name, columns in _VALUE_ID_COLUMNS.items():
            for column in columns if len(first_ids) else ():
                array, used_in = tables[name][column].combine_chunks(), tables[name]["step"].to_numpy()
                if pa.types.is_list(array.type):
                    array, used_in = array.values, np.repeat(used_in, np.diff(array.offsets.to_numpy()))
                used = array.to_numpy(zero_copy_only=False)  # A null becomes NaN, which sorts last.
                is_used_later = first_steps[first_ids.searchsorted(used, "right") - 1] < used_in
                for value_id, step in zip(used[is_used_later].tolist(), used_in[is_used_later].tolist(), strict=True):
                    last_use_steps[value_id] = max(step, last_use_steps.get(value_id, 0))
    return last_use_steps


def _find_initial_weight_ids(segments: list[SegmentReader]) -> set[int]:
    """Return the id of the first value of each weight. A step may create it long before a model call names it."""
    first_ids: dict[str, int] = {}
    for segment in segments:
        marks = segment.read_table("marks", ["role", "name", "value"])
        marks = marks.filter(pc.is_in(marks["role"], pa.array(["parameter", "buffer"])))
        first_ids = (
            dict(zip(_column_to_list(marks["name"])[::-1], _column_to_list(marks["value"])[::-1], strict=True))
            | first_ids
        )
    return set(first_ids.values())


class StepGraphLoader:
    """A single-use iterable of step graphs. Requesting the next step releases the edges of the previous one."""

    def __init__(self, run: Run, rank: int, retained_steps: Container[int] = ()) -> None:
        """Each of `retained_steps` is released only together with the next step that is not one of them."""
        self._retained_steps = retained_steps
        self._unreleased_steps: list[StepGraph] = []
        self._segments = list_rank_segments(run, rank)
        self._last_use_steps = _find_last_use_steps(self._segments)
        self._live_values: dict[int, GraphValue] = {}
        self._expiring_ids: dict[int, list[int]] = {}
        self._initial_weight_ids = _find_initial_weight_ids(self._segments)
        self._pending_steps: dict[int, StepGraph] = {}

    def _get_or_create_step_graph(self, step_index: int) -> StepGraph:
        return self._pending_steps.get(step_index) or self._pending_steps.setdefault(step_index, StepGraph(step_index))

    def _load_segment(self, segment: SegmentReader) -> None:
        live_values = self._live_values
        columns = ["id", "dtype", "shape", "offset", "origin", "transposed", "device", "step", "scan", "sources", "op"]
        for *fields, step, scan, sources, op in _iterate_rows(segment, "values", columns):
            value = live_values[fields[0]] = GraphValue(*fields)
            self._get_or_create_step_graph(step).values.append(value)
            if scan != value.id:
                value.scan_owner = live_values.get(scan)
            if sources:
                self._get_or_create_step_graph(step).rows["sources"].append((value, sources, op))
        for row_id, scan in _load_scans(segment).items():
            if row_id in live_values:
                live_values[row_id].scan = scan
        for row in _iterate_rows(segment, "ops", _OPERATOR_COLUMNS):
            self._get_or_create_step_graph(row[-1]).rows["ops"].append(row)
        for row in _iterate_rows(segment, "marks", ["role", "name", "value", "after", "step"]):
            self._get_or_create_step_graph(row[-1]).rows["marks"].append(row)
        for (row_id,) in _iterate_rows(segment, "steps", ["step"]):
            self._get_or_create_step_graph(row_id).is_finished = True

    def __iter__(self) -> Iterator[StepGraph]:
        for segment in self._segments:
            if segment is not self._segments[0]:
                gc.collect()  # Values form reference cycles, so only the garbage collector frees earlier steps.
            self._load_segment(segment)
            for step_index in sorted(self._pending_steps)[: None if segment is self._segments[-1] else -1]:
                step = self._pending_steps.pop(step_index)
                for value in step.values:
                    value.outlives_step = value.id in self._last_use_steps
                build_step_graph(step, self._live_values, self._initial_weight_ids)
                yield step
                self._unreleased_steps.append(step)
                while self._unreleased_steps and step_index not in self._retained_steps:
                    self._release_step_graph_memory(self._unreleased_steps.pop(0))

    def _release_step_graph_memory(self, step: StepGraph) -> None:
        for node in (*step.nodes, *step.passthrough_nodes):
            for value in node.inputs:
                value.root.consumers.clear()
            node.inputs = node.all_inputs = node.outputs = []
            node.counterpart = node.random_state = None
        for value in step.values:
            value.possible_sources = ()
            if not value.outlives_step:
                del self._live_values[value.id]
                continue
            self._expiring_ids.setdefault(self._last_use_steps[value.id], []).append(value.id)
            if value.scan:  # A row would keep the sketches of its whole segment alive.
                value.scan = value.scan._replace(sketch=value.scan.sketch.copy())
        for value_id in self._expiring_ids.pop(step.step_index, ()):
            del self._live_values[value_id], self._last_use_steps[value_id]
