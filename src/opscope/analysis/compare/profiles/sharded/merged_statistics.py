"""Merge the statistics of each tensor's shards. All ranks run one program, so a program location identifies the
tensor.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from opscope.analysis.compare.graph.step_graph import GraphValue, StepGraph
from opscope.analysis.compare.graph.step_loader import StepGraphLoader
from opscope.analysis.task_executors import TaskExecutor
from opscope.dtypes import DTYPES
from opscope.numerics.scan_result_type import ValueScan
from opscope.scan.record_format import MASK_BUCKETS, SKETCH_BUCKETS
from opscope.store.run_reader import Run


class TensorShard(NamedTuple):
    value_id: int
    producer_id: int | None
    size: int
    scan: ValueScan
    offset: int | None
    """The offset in the full tensor, if known. The sketch and the hash then use indices in the full tensor."""


def iter_values_by_program_location(step: StepGraph) -> Iterator[tuple[Hashable, GraphValue]]:
    """Yield operator inputs, outputs and named values, keyed by step, program location and occurrence index."""
    occurrence_counts: Counter[Hashable] = Counter()
    visited: set[GraphValue] = set()
    located_values: list[tuple[Hashable, GraphValue]] = [
        ((boundary.role, boundary.name), boundary.value) for boundary in step.boundary_values if boundary.name
    ]
    for node in step.nodes:
        call_site = (
            node.signature.type,
            node.location.phase,
            node.location.module,
            node.location.source,
            node.location.name,
        )
        located_values += [((call_site, slot), value) for slot, value in enumerate(node.outputs)]
        located_values += [
            ((call_site, -1 - slot), value.root) for slot, value in enumerate(node.inputs) if value.root.is_leaf
        ]
    for location, value in located_values:
        occurrence_counts[location] += 1
        if value.scan and value not in visited:
            visited.add(value)
            yield (step.step_index, location, occurrence_counts[location]), value


def load_rank_shards(run: Run, requested: set[Hashable] | None, rank: int) -> dict[Hashable, TensorShard]:
    shards_by_key = {}
    for step in StepGraphLoader(run, rank):
        shards = {
            source: value for value in step.values if value.origin == "shard" for source in value.possible_sources
        }
        by_scan = {source.scan.id: shard for source, shard in shards.items() if source.scan and not source.transposed}
        for key, value in iter_values_by_program_location(step):
            assert value.scan
            if requested is None or key in requested:
                shard = shards.get(value) or (None if value.transposed else by_scan.get(value.scan.id))
                scan = (shard and shard.scan) or value.scan
                compact_scan = scan._replace(sketch=scan.sketch.astype(np.float32))
                producer_id, offset = value.node.id if value.node else None, shard.offset if shard else None
                shards_by_key[key] = TensorShard(value.id, producer_id, value.size, compact_scan, offset)
    return shards_by_key


@dataclass
class MergedStatistics:
    """The merged statistics of distinct shards. The sketch is valid only if the shards have known offsets."""

    has_offsets: bool
    shard_keys: set[int | None] = field(default_factory=set)
    size: int = 0
    minimum: float = math.inf
    maximum: float = -math.inf
    sums: np.ndarray = field(default_factory=lambda: np.zeros(7))
    """Of the finite elements' count, values, magnitudes and squares; and of zeros, non-finite ones and masks."""
    sketch: np.ndarray = field(default_factory=lambda: np.zeros(SKETCH_BUCKETS + MASK_BUCKETS))
    hash: int = 0

    def accumulate_shard_statistics(self, shard: TensorShard) -> None:
        scan, identity = shard.scan, shard.offset if self.has_offsets else shard.scan.hash
        if identity in self.shard_keys or not shard.size:
            return
        self.shard_keys.add(identity)
        finite = shard.size - scan.non_finite_count
        self.size += shard.size
        self.minimum, self.maximum = (
            (min(self.minimum, scan.min), max(self.maximum, scan.max)) if finite else (self.minimum, self.maximum)
        )
        self.sums += (
            finite,
            finite * scan.mean,
            finite * scan.mean_abs,
            scan.sketch_norm**2,
            scan.zero_count,
            scan.non_finite_count,
            scan.masked_count,
        )
        self.sketch[:SKETCH_BUCKETS] += scan.sketch * np.float64(scan.sketch_norm)
        self.sketch[SKETCH_BUCKETS:] += 0 if scan.mask_sketch is None else scan.mask_sketch
        self.hash = (self.hash + (scan.hash or 0)) % (1 << 64)

    def build_merged_graph_value(self, local_value: GraphValue) -> GraphValue | None:
        """Return the merged tensor as a view of `local_value`, or None if there is one shard. Scalars such as a loss
        are averaged.
        """
        if len(self.shard_keys) < 2 or local_value.scan is None or local_value.dtype not in DTYPES:
            return None
        finite, total, magnitude, squares, *counts = self.sums.tolist()
        zeros, non_finite, masked = map(int, counts)
        mean, norm = total / (finite or 1), math.sqrt(squares)
        if local_value.size == 1 and not self.has_offsets:
            size, statistics = 1, (abs(mean), mean, mean, mean, 0.0, abs(mean))
        else:
            std = math.sqrt(max(squares / (finite or 1) - mean * mean, 0.0))
            size, statistics = (
                self.size,
                (norm, *((self.minimum, self.maximum) if finite else (0.0, 0.0)), mean, std, magnitude / (finite or 1)),
            )
        merged_value = GraphValue(local_value.id, local_value.dtype, (size,), 0, "shard", False, local_value.device)
        sketch, masks = (
            self.sketch[:SKETCH_BUCKETS] / (norm or 1.0),
            self.sketch[SKETCH_BUCKETS:].astype(np.float32) if masked else None,
        )
        # The negative id distinguishes it from the scan of the local shard.
        merged_value.scan = ValueScan(
            -1 - local_value.id,
            *statistics,
            self.hash if self.has_offsets else None,
            zeros,
            non_finite,
            masked,
            False,
            sketch,
            masks,
        )
        merged_value.parent, merged_value.root, merged_value.role, merged_value.name = (
            local_value,
            local_value.root,
            local_value.role,
            local_value.name,
        )
        return merged_value


def merge_shard_statistics(run: Run, executor: TaskExecutor) -> dict[Hashable, MergedStatistics]:
    merged: dict[Hashable, MergedStatistics] = {}
    for shards in executor.map_tasks(partial(load_rank_shards, run, None), run.ranks, use_threads=False):
        for key, shard in shards.items():
            if key not in merged:
                merged[key] = MergedStatistics(shard.offset is not None)
            merged[key].accumulate_shard_statistics(shard)
    return merged
