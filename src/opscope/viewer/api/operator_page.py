"""Routes of the operator page: its tensors, the surrounding dataflow, its NaN propagation path, and its history."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.analysis.cross_step_operator_lookup import find_operator_calls_across_steps
from opscope.analysis.nan.origin_tracer import OriginTracer
from opscope.analysis.nan.result import NanResult
from opscope.analysis.suggested_commands import format_replay_command
from opscope.analysis.table_join import join_table_rows_by_rank_and_id
from opscope.report import formatters
from opscope.store.op_and_tensor import INTERNAL_ARGUMENT_NAMES, Op, Tensor
from opscope.store.run_reader import Run
from opscope.viewer.api.query_parameters import QueryParameters
from opscope.viewer.api.serializers import (
    JsonObject,
    serialize_operator,
    serialize_operator_with_source,
    serialize_tensor,
)
from opscope.viewer.api.tensor_counterpart_lookup import find_reference_suspect_tensor_pair
from opscope.viewer.api.verdict_page import elide_middle_rows, get_cached_analysis_result, serialize_propagation_path
from opscope.viewer.run_snapshot import RunSnapshot

_MAX_TENSORS = 64
_MAX_GRAPH_WIDTH = 5
_MAX_GRAPH_DEPTH = 2
_MAX_HISTORY_STEPS = 2000
_MAX_TRAVERSED_VIEWS = 64


def _build_tensor_consumer_index(run: Run, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted ids of all input values, and for each the id of the operator that read it or a part of it."""
    ops = run.read_table("ops", ["id", "inputs"], rank)
    value_ids = pc.list_flatten(ops["inputs"]).to_numpy()
    consumers = ops["id"].to_numpy()[pc.list_parent_indices(ops["inputs"]).to_numpy()]
    order = np.argsort(value_ids, kind="stable")
    return value_ids[order], consumers[order]


class _DataflowNeighbors:
    """Find the producers and consumers of an operator. View operators are skipped, since they compute nothing."""

    def __init__(self, snapshot: RunSnapshot, run: Run, rank: int) -> None:
        self._run, self._rank = run, rank
        self._value_ids, self._consumer_ids = snapshot.get_or_compute(
            ("reads", run, rank), lambda: _build_tensor_consumer_index(run, rank)
        )

    def find_producers(self, op: Op) -> Iterator[Op | Tensor]:
        pending, remaining_visits = op.input_ids[:_MAX_TENSORS], _MAX_TENSORS + _MAX_TRAVERSED_VIEWS
        while pending and (remaining_visits := remaining_visits - 1):
            tensor = self._run.find_tensor(pending.pop(0), self._rank)
            producer = self._run.find_op(tensor.op, self._rank) if tensor and tensor.op is not None else None
            if tensor and (tensor.role in ("parameter", "buffer") or not (producer or tensor.sources)):
                yield tensor
            elif producer and not (producer.kind == "view" and tensor and tensor.sources):
                yield producer
            elif tensor:
                pending[:0] = tensor.sources[-_MAX_GRAPH_WIDTH:]

    def find_consumers(self, op: Op) -> Iterator[Op | Tensor]:
        pending, remaining_visits = op.output_ids[:_MAX_TENSORS], _MAX_TENSORS + _MAX_TRAVERSED_VIEWS
        while pending and (remaining_visits := remaining_visits - 1):
            value_id = pending.pop(0)
            start, end = self._value_ids.searchsorted([value_id, value_id + 1])
            for consumer in (
                self._run.op(int(consumer_id), self._rank)
                for consumer_id in self._consumer_ids[start:end][: 2 * _MAX_GRAPH_WIDTH]
            ):
                if consumer.kind == "view":
                    pending += consumer.output_ids[:_MAX_GRAPH_WIDTH]
                else:
                    yield consumer


def _serialize_graph_node(item: Op | Tensor, side: str | None) -> JsonObject:
    tensors = [item] if isinstance(item, Tensor) else item.outputs[:_MAX_GRAPH_WIDTH]
    node = (
        {"tensor": serialize_tensor(item, side)} if isinstance(item, Tensor) else {"op": serialize_operator(item, side)}
    )
    return node | {
        "key": f"{next(iter(node))} {item.id}",
        "flaws": next(filter(None, map(formatters.format_non_finite_counts, tensors)), ""),
    }


def _build_dataflow_graph(neighbors: _DataflowNeighbors, op: Op, side: str | None) -> JsonObject:
    center = _serialize_graph_node(op, side)
    nodes, edges, omitted_counts = {center["key"]: center | {"layer": 0}}, set(), {}
    for direction, find_neighbors in ((-1, neighbors.find_producers), (1, neighbors.find_consumers)):
        frontier = [op]
        for layer in range(direction, direction * (_MAX_GRAPH_DEPTH + 1), direction):
            layer_items: list[Op | Tensor] = []
            omitted_keys = set()
            for source, item in (
                (frontier_op, item) for frontier_op in frontier for item in find_neighbors(frontier_op)
            ):
                node = _serialize_graph_node(item, side)
                if node["key"] not in nodes and len(layer_items) >= _MAX_GRAPH_WIDTH:
                    omitted_keys.add(node["key"])
                    continue
                if node["key"] not in nodes:
                    nodes[node["key"]] = node | {"layer": layer}
                    layer_items.append(item)
                if nodes[node["key"]]["layer"] == layer:
                    edges.add((f"op {source.id}", node["key"])[::direction])
            frontier, omitted_counts[layer] = [item for item in layer_items if isinstance(item, Op)], len(omitted_keys)
    return {"nodes": list(nodes.values()), "edges": sorted(edges), "more": omitted_counts}


def _trace_operator_nan_propagation(snapshot: RunSnapshot, run: Run, op: Op, side: str | None) -> list[JsonObject]:
    """Return the verdict's path if `op` is on it, and otherwise the path traced back from its own NaN or Inf."""
    result = None if snapshot.reference else get_cached_analysis_result(snapshot)
    if isinstance(result, NanResult) and any((entry.op.id, entry.op.rank) == (op.id, op.rank) for entry in result.path):
        return serialize_propagation_path(result)
    tracer = OriginTracer(run, op.rank, {})
    path = next(
        filter(
            None,
            (
                tracer.trace_nan_or_inf_to_origin(item)
                for item in op.outputs[:_MAX_TENSORS]
                if formatters.format_non_finite_counts(item)
            ),
        ),
        None,
    )
    entries = (
        [(tracer.get_op(step.tensor.op), step.tensor) for step in path.list_entries() if step.tensor.op is not None]
        if path
        else []
    )
    return elide_middle_rows(
        [
            serialize_operator(item, side) | {"remark": formatters.format_non_finite_counts(tensor)}
            for item, tensor in entries
            if item.kind != "view"
        ]
    )


def _build_output_statistics_history(run: Run, op: Op) -> JsonObject:
    occurrences = find_operator_calls_across_steps(run, op)
    occurrences = occurrences.filter(pc.greater(pc.list_value_length(occurrences["outputs"]), 0))
    occurrences = occurrences.take(pa.array(np.arange(0, len(occurrences), len(occurrences) // _MAX_HISTORY_STEPS + 1)))
    ranks, first_output_ids = np.full(len(occurrences), op.rank), pc.list_element(occurrences["outputs"], 0).to_numpy()
    scan_ids = (
        join_table_rows_by_rank_and_id(run, "values", "id", ranks, first_output_ids, ["scan"])["scan"]
        .fill_null(-1)
        .to_numpy()
    )
    stats = join_table_rows_by_rank_and_id(
        run, "scans", "id", ranks, scan_ids, ["min", "max", "mean", "std", "nan", "pos_inf", "neg_inf"]
    )
    return dict(occurrences.select(["id", "step"]).to_pydict() | stats.to_pydict())


def get_operator_details(snapshot: RunSnapshot, query: QueryParameters) -> JsonObject:
    side = query.get_text("side")
    run = snapshot.get_run(side)
    op = run.op(query.get_required_id_parameter(), query.get_integer("rank"))
    names = op.get_input_names()

    def serialize_tensors(value_ids: list[int], titles: dict[int, str]) -> list[JsonObject]:
        tensors = ((slot, run.find_tensor(value_id, op.rank)) for slot, value_id in enumerate(value_ids[:_MAX_TENSORS]))
        paired_tensors = (
            (slot, tensor, find_reference_suspect_tensor_pair(snapshot, tensor, side))
            for slot, tensor in tensors
            if tensor
        )
        return [
            serialize_tensor(listed_tensor, side, titles.get(slot, f"{slot}")) | {"error": pair and pair.error}
            for slot, listed_tensor, pair in paired_tensors
        ]

    formatted_arguments = {
        name: formatters.format_scalar_argument(value)
        for name, value in op.arguments.items()
        if name not in INTERNAL_ARGUMENT_NAMES
    }
    ids = snapshot.get_or_compute(
        ("ids", run, op.rank), lambda: run.read_table("ops", ["id"], op.rank)["id"].to_numpy()
    )
    row_index = int(np.flatnonzero(ids == op.id)[0])
    return {
        "op": serialize_operator_with_source(op, run, side)
        | {"kernel": op.kernel, "fused": op.fused, "forward": op.forward, "overload": op.overload},
        "arguments": [[name, value] for name, value in formatted_arguments.items() if value is not None],
        "inputs": serialize_tensors(op.input_ids, names),
        "outputs": serialize_tensors(op.output_ids, {}),
        "unlisted": max(len(op.input_ids) - _MAX_TENSORS, 0) + max(len(op.output_ids) - _MAX_TENSORS, 0),
        "graph": _build_dataflow_graph(_DataflowNeighbors(snapshot, run, op.rank), op, side),
        "path": _trace_operator_nan_propagation(snapshot, run, op, side),
        "replay": format_replay_command(run, op),
        "previous": int(ids[row_index - 1]) if row_index else None,
        "next": int(ids[row_index + 1]) if row_index + 1 < len(ids) else None,
    }


def get_operator_history(snapshot: RunSnapshot, query: QueryParameters) -> JsonObject:
    """Return the statistics of the operator's first output in each step."""
    run = snapshot.get_run(query.get_text("side"))
    return _build_output_statistics_history(run, run.op(query.get_required_id_parameter(), query.get_integer("rank")))
