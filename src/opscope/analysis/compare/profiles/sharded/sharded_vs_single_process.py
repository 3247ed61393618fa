"""Compare a multi-rank run with a single process. The lowest rank's graph represents all ranks, with merged values
added.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import numpy as np

from opscope.analysis.collective_operator_listing import iter_collectives
from opscope.analysis.compare.alignment.nearest_neighbor import (
    find_nearest_by_sketch,
    group_scanned_values_by_size,
    list_step_values,
)
from opscope.analysis.compare.attribution.culprits import Culprit
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, GraphValue, StepGraph
from opscope.analysis.compare.graph.value_distance import UNRELATED_ERROR
from opscope.analysis.compare.profiles.replicas.replica_divergence_cause import format_ranks
from opscope.analysis.compare.profiles.sharded.merged_statistics import (
    TensorShard,
    iter_values_by_program_location,
    load_rank_shards,
    merge_shard_statistics,
)
from opscope.analysis.task_executors import TaskExecutor
from opscope.errors import RunError
from opscope.store.run_reader import Run

_MIN_COSINE_SIMILARITY = 0.4
_MIN_FRACTION_OF_BEST = 0.85
_MIN_SUM_ERROR = 1e-4
_ALL_REDUCE_OPERATORS = ("allreduce", "all_reduce")


def is_sharded_version_of_run(run: Run, other: Run) -> bool:
    """Whether the ranks of `run` together compute what `other` computes in a single process."""
    return len(other.ranks) == 1 < len(run.ranks) and next(iter_collectives(run, run.ranks[0]), None) is not None


def _correlate_shards_with_error(shards: dict[int, TensorShard], expected: GraphValue) -> dict[int, float]:
    """Return each shard's cosine similarity to the error of the summed sketch, which points along the faulty shard
    only.
    """
    assert expected.scan
    distinct = {rank: shard for rank, shard in shards.items() if shard.size}
    sketches = {rank: shard.scan.sketch * np.float64(shard.scan.sketch_norm) for rank, shard in distinct.items()}
    unique_sketches = {
        shard.offset if shard.offset is not None else rank: sketches[rank] for rank, shard in reversed(distinct.items())
    }
    residual = sum(unique_sketches.values()) - expected.scan.sketch * expected.scan.sketch_norm
    lengths = {rank: float(np.linalg.norm(residual) * np.linalg.norm(item)) for rank, item in sketches.items()}
    return {
        rank: abs(float(residual @ item)) / lengths[rank] if lengths[rank] else _MIN_COSINE_SIMILARITY
        for rank, item in sketches.items()
    }


class ShardedRun:
    def __init__(self, run: Run, executor: TaskExecutor) -> None:
        if (size := run.metadata.get("world_size", 0)) > len(run.ranks):
            raise RunError(
                f"cannot merge shards: {run.path} contains {len(run.ranks):,} ranks but world_size is {size:,}; "
                f"record all ranks"
            )
        self._run, self._executor = run, executor
        self._merged_statistics = merge_shard_statistics(run, executor)
        self._keys: dict[GraphValue, Hashable] = {}
        self._steps: tuple[StepGraph, StepGraph]

    def filter_completed_steps(self, steps: list[int]) -> list[int]:
        """Return the `steps` that every rank finished."""
        incomplete_ranks = (item.rank for item in self._run.streams if item.state != "complete" and not item.is_worker)
        last_steps = [
            max(self._run.read_table("steps", ["step"], rank)["step"].to_pylist(), default=-1)
            for rank in incomplete_ranks
        ]
        if not (completed_steps := [step for step in steps if step <= min(last_steps, default=step)]):
            raise RunError(f"a rank of {self._run.path} did not finish its first step")
        return completed_steps

    def add_merged_shard_values_to_step(self, step: StepGraph, single_process_step: StepGraph) -> None:
        """Add the merged values to the lowest rank's `step`. A name moves to the merged value unless the tensor is
        replicated.
        """
        self._keys = {value: key for key, value in iter_values_by_program_location(step)}
        self._steps = step, single_process_step
        merged_values = {
            value: merged_value
            for value, key in self._keys.items()
            if (merged_value := self._merged_statistics[key].build_merged_graph_value(value))
        }
        step.merged_values += merged_values.values()
        sizes = {(boundary.name, boundary.value.size) for boundary in single_process_step.boundary_values}
        for index, boundary in enumerate(step.boundary_values):
            is_replica = (str(boundary.name).removeprefix("module."), boundary.value.size) in sizes
            if boundary.name and boundary.value in merged_values and not is_replica:
                step.boundary_values[index] = boundary._replace(value=merged_values[boundary.value])

    def _load_shards(self, keys: set[Hashable]) -> dict[Hashable, dict[int, TensorShard]]:
        shards_by_key: dict[Hashable, dict[int, TensorShard]] = {key: {} for key in keys}
        item = self._executor.map_tasks(partial(load_rank_shards, self._run, keys), self._run.ranks, use_threads=False)
        for rank, shards in zip(self._run.ranks, item, strict=True):
            for key, shard in shards.items():
                shards_by_key[key][rank] = shard
        return shards_by_key

    def _find_summed_shard_value_pair(
        self, finding: DifferenceFinding, local_value: GraphValue
    ) -> tuple[GraphValue, GraphValue] | None:
        """Return a value whose shards sum, with the expected sum: `local_value` itself, or the input of the next
        all-reduce.
        """
        if local_value in self._keys and self._merged_statistics[self._keys[local_value]].has_offsets:
            return local_value, finding.reference_value
        step, single_process_step = self._steps
        others = group_scanned_values_by_size(list_step_values(single_process_step))
        for node in step.nodes:
            if (
                node.canonical_name in _ALL_REDUCE_OPERATORS
                and node.id >= finding.position
                and node.inputs[0].root in self._keys
            ):
                result = node.outputs[0]
                other, distance, _ = (
                    find_nearest_by_sketch(others.get(result.size, []), [result]).get(result) or (None,) * 3
                )
                if other and distance and max(finding.allowed_error, _MIN_SUM_ERROR) < distance.error < UNRELATED_ERROR:
                    return node.inputs[0].root, other
        return None

    def _find_ranks_with_duplicate_shard(self, shards: dict[int, TensorShard]) -> list[int]:
        """Return the ranks whose shard equals that of a lower rank, although it should be a different shard."""
        first: dict[Hashable, TensorShard] = {}
        return [
            rank
            for rank, shard in shards.items()
            if (other := first.setdefault(self._run.tensor(shard.value_id, rank).stats, shard)) is not shard
            and (shard.offset is None or shard.offset != other.offset)
        ]

    def move_culprit_to_faulty_rank(self, finding: DifferenceFinding, culprit: Culprit) -> Culprit:
        """Move `culprit`, which was found on the lowest rank, to the rank whose shard is faulty."""
        local_value = (
            finding.suspect_value.origin == "shard" and finding.suspect_value.parent
        ) or finding.suspect_value
        output_value = (
            finding.node.outputs[0]
            if finding.node and finding.node.outputs and not finding.in_reference
            else local_value
        )
        additive_pair = self._find_summed_shard_value_pair(finding, local_value)
        keys = [
            self._keys.get(item)
            for item in (local_value, output_value, additive_pair[0] if additive_pair else local_value)
        ]
        shards, output_shards, addends = map(self._load_shards(set(keys)).__getitem__, keys)
        similarities = _correlate_shards_with_error(addends, additive_pair[1]) if additive_pair and addends else {}
        best = max(similarities.values(), default=0.0)
        ranks = [
            rank
            for rank, item in similarities.items()
            if item >= max(_MIN_FRACTION_OF_BEST * best, _MIN_COSINE_SIMILARITY)
        ]
        if finding.reference_value.scan and not finding.reference_value.scan.non_finite_count:
            ranks = [rank for rank, shard in shards.items() if shard.scan.non_finite_count] or ranks
        explanation = f"The error is in the shard of {format_ranks(ranks)}."
        is_split = culprit.cause == "weight" and local_value.size < finding.reference_value.size
        if (
            is_split
            and (copies := self._find_ranks_with_duplicate_shard(shards))
            and (not ranks or set(ranks) & set(copies) or not addends)
        ):
            ranks, explanation = (
                copies,
                f"Incorrect sharding: the shard of {format_ranks(copies)} is a copy of a lower rank's.",
            )
        if not ranks:
            return replace(
                culprit,
                reason=f"{culprit.reason} The error cannot be attributed to a single rank.",
                details={"ranks": []},
            )
        rank, op = ranks[0], culprit.op
        if not finding.in_reference:
            operator_id = output_shards[rank].producer_id if op.id is not None and rank in output_shards else None
            op = replace(op, rank=rank) if operator_id is None else self._run.op(operator_id, rank)
        tensor = self._run.tensor(shards[rank].value_id, rank) if rank in shards else culprit.tensor
        return replace(
            culprit, op=op, tensor=tensor, reason=f"{culprit.reason} {explanation}", details={"ranks": ranks}
        )
