"""Index the hashes of each rank's parameters and gradients by step, to find where replicas first differ."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from opscope.analysis.table_join import join_table_rows_by_rank_and_id
from opscope.analysis.task_executors import TaskExecutor
from opscope.store.run_reader import Run


class ParameterVersion(NamedTuple):
    """Identifies one value of a parameter or its gradient. Replicas have the same versions."""

    step: int
    occurrence_index: int
    """The index among its values in this step."""
    name: str
    role: str
    offset: int | None
    """For a DTensor: the offset of the shard in the full tensor."""


class ReplicaValue(NamedTuple):
    value_id: int
    hash: int


def load_rank_parameter_hashes(run: Run, rank: int) -> dict[ParameterVersion, ReplicaValue]:
    marks = run.read_table("marks", ["step", "role", "name", "value"], rank)
    marks = marks.filter(pc.field("role").isin(["parameter", "gradient"]))
    values = run.read_table("values", ["id", "scan", "origin", "sources", "offset"], rank)
    shards = values.filter(pc.field("origin") == "shard")
    offsets = dict(zip(pc.list_flatten(shards["sources"]).to_pylist(), shards["offset"].to_pylist(), strict=True))
    ranks, ids = np.full(len(marks), rank), marks["value"].to_numpy()
    scans = join_table_rows_by_rank_and_id(run, "values", "id", ranks, ids, ["scan"])["scan"].fill_null(-1).to_numpy()
    hashes = join_table_rows_by_rank_and_id(run, "scans", "id", ranks, scans, ["hash"])["hash"].to_pylist()
    replicas, occurrence_counts, offsets_by_name = {}, Counter[tuple[int, str, str]](), {}
    for (step, role, name, value), content_hash in zip(
        zip(*marks.to_pydict().values(), strict=True), hashes, strict=True
    ):
        if role == "parameter":
            offsets_by_name[name] = offsets.get(value)
        if content_hash is not None:
            replicas[
                ParameterVersion(step, occurrence_counts[step, name, role], name, role, offsets_by_name.get(name))
            ] = ReplicaValue(value, content_hash)
        occurrence_counts[step, name, role] += 1
    return replicas


@dataclass
class ReplicaHashIndex:
    hashes: dict[ParameterVersion, int] = field(default_factory=dict)
    """The hash of each version on the first rank that has it."""
    shared: set[ParameterVersion] = field(default_factory=set)
    differing: set[ParameterVersion] = field(default_factory=set)
    counts: Counter[ParameterVersion] = field(default_factory=Counter)


def build_replica_hash_index(run: Run, executor: TaskExecutor) -> ReplicaHashIndex:
    hash_index = ReplicaHashIndex()
    for replica in executor.map_tasks(partial(load_rank_parameter_hashes, run), run.ranks):
        hash_index.counts.update(replica.keys())
        for version, (_, content_hash) in replica.items():
            if version in hash_index.hashes:
                hash_index.shared.add(version)
            if hash_index.hashes.setdefault(version, content_hash) != content_hash:
                hash_index.differing.add(version)
    return hash_index


def _load_requested_versions(
    run: Run, requested: set[ParameterVersion], rank: int
) -> dict[ParameterVersion, ReplicaValue]:
    return {
        version: replica for version, replica in load_rank_parameter_hashes(run, rank).items() if version in requested
    }


def load_parameter_values_by_rank(
    run: Run, requested: set[ParameterVersion], executor: TaskExecutor
) -> dict[ParameterVersion, dict[int, ReplicaValue]]:
    """Return the value on each rank of each `requested` version."""
    replicas: dict[ParameterVersion, dict[int, ReplicaValue]] = {version: {} for version in requested}
    for rank, selected in zip(
        run.ranks, executor.map_tasks(partial(_load_requested_versions, run, requested), run.ranks), strict=True
    ):
        for version, replica in selected.items():
            replicas[version][rank] = replica
    return replicas
