"""Implement `compare --ranks`: find where replicas that should be equal diverge."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from opscope.analysis.compare.alignment.compared_value_pair_table import PAIR_DTYPE
from opscope.analysis.compare.attribution.culprits import Culprit
from opscope.analysis.compare.error_model.error_budget import compute_allowed_error
from opscope.analysis.compare.graph.value_distance import UNRELATED_ERROR, get_dtype_epsilon
from opscope.analysis.compare.messages.finding_descriptions import format_relative_error
from opscope.analysis.compare.profiles.replicas.replica_divergence_cause import (
    ReplicaDivergence,
    estimate_sketch_distance,
    is_model_parallel,
)
from opscope.analysis.compare.profiles.replicas.replica_hash_index import (
    ParameterVersion,
    ReplicaHashIndex,
    build_replica_hash_index,
    load_parameter_values_by_rank,
    load_rank_parameter_hashes,
)
from opscope.analysis.compare.result import CompareResult, ComparisonCoverage
from opscope.analysis.compare.verdict.verdict_decision import decide_verdict
from opscope.analysis.coverage_gaps import CoverageGap, find_run_gaps_with_remedies
from opscope.analysis.placeholder_operator import make_placeholder_op
from opscope.analysis.suggested_commands import format_command, format_path_argument, format_replay_command
from opscope.analysis.task_executors import TaskExecutor
from opscope.errors import RunError
from opscope.store.coded_user_notes import Note
from opscope.store.run_reader import Run

_MAX_EXAMINED_PARAMETERS = 64
_MAX_PLOTTED_PAIRS = 4000


class NoReplicasError(RunError):
    """No two ranks hold a parameter that should be equal."""


def _find_manually_sharded_weights(
    run: Run, hash_index: ReplicaHashIndex, first_versions: dict[str, ParameterVersion]
) -> set[str]:
    """Return the weights taken for shards: in a model-parallel run, those that differ from the start and have
    unsynchronized gradients.
    """
    differing_names = {name for name, first in first_versions.items() if first in hash_index.differing}
    synced = {version.name for version in hash_index.shared - hash_index.differing if version.role == "gradient"}
    return (
        differing_names - synced
        if differing_names and is_model_parallel(run, min(first_versions[name].step for name in differing_names))
        else set()
    )


def _find_replica_culprits(
    run: Run,
    hash_index: ReplicaHashIndex,
    first_versions: dict[str, ParameterVersion],
    shards: set[str],
    executor: TaskExecutor,
    exact: bool,
) -> list[Culprit]:
    """Return the culprits of the first step in which a weight diverges by more than rounding."""
    divergent_versions: dict[str, ParameterVersion] = {}
    for version in sorted(hash_index.differing, key=lambda version: version[:3]):
        if version.role == "parameter" and version.name not in shards:
            divergent_versions.setdefault(version.name, version)
    last_gradients = {
        version._replace(occurrence_index=0): version
        for version in sorted(hash_index.shared, key=lambda version: version[:3])
        if version.role == "gradient"
    }
    examined = {
        version: last_gradients.get(version._replace(occurrence_index=0, role="gradient"))
        for version in list(divergent_versions.values())[:_MAX_EXAMINED_PARAMETERS]
    }
    replicas = load_parameter_values_by_rank(run, {*examined, *filter(None, examined.values())}, executor)
    culprits: list[tuple[tuple[int, int], Culprit]] = []
    for parameter_version, gradient in examined.items():
        is_first = parameter_version == first_versions[parameter_version.name]
        divergence = ReplicaDivergence(
            run, replicas[parameter_version], replicas[gradient] if gradient and not is_first else {}
        )
        # Ranks that each compute a gradient from the same inputs may round it differently.
        is_rounding = divergence.suspect_tensor.role == "gradient" and divergence.error <= compute_allowed_error(
            4 * get_dtype_epsilon(divergence.suspect_tensor.dtype)
        )
        if (exact or not is_rounding) and (not culprits or parameter_version[:2] == culprits[0][0]):
            culprits.append((parameter_version[:2], divergence.build_culprit(is_first)))
    # In a manually sharded model, a weight that starts equal and is never synchronized may be a duplicated shard.
    shard_hint = " If it should be sharded, both ranks hold the same shard." * bool(shards)
    is_early = bool(culprits) and culprits[0][0][0] == min(version.step for version in first_versions.values())
    return [
        replace(version, reason=version.reason + shard_hint * (is_early and version.cause == "sync"))
        for _, version in culprits
    ]


def _find_duplicated_shards(run: Run, hash_index: ReplicaHashIndex, executor: TaskExecutor) -> list[Culprit]:
    """Return culprits for DTensor shards that start equal. Unless they are constant, a rank has taken the wrong
    shard.
    """
    first = min((version.step for version in hash_index.hashes), default=0)
    versions_by_hash = defaultdict(list)
    for version, content_hash in hash_index.hashes.items():
        if version.offset is not None and version[:2] == (first, 0) and version.role == "parameter":
            versions_by_hash[version.name, content_hash].append(version)
    copies = [equal_versions[:2] for equal_versions in versions_by_hash.values() if len(equal_versions) > 1]
    replicas, culprits = (
        load_parameter_values_by_rank(run, {version for pair in copies for version in pair}, executor)
        if copies
        else {},
        [],
    )
    for pair in copies:
        reference_tensor, suspect_tensor = (
            run.tensor(replicas[version][min(replicas[version])].value_id, min(replicas[version])) for version in pair
        )
        if suspect_tensor.stats and suspect_tensor.stats.std:
            reason = (
                f"Incorrect sharding: rank {suspect_tensor.rank} holds the same shard of {suspect_tensor.name} as "
                f"rank {reference_tensor.rank}."
            )
            culprits.append(
                Culprit(
                    make_placeholder_op(suspect_tensor, None),
                    "weight",
                    reason,
                    False,
                    None,
                    suspect_tensor,
                    reference_tensor,
                    UNRELATED_ERROR,
                    None,
                    None,
                    (first, 0),
                    is_measured=False,
                )
            )
    return culprits


def _build_rank_pair_error_rows(run: Run, hash_index: ReplicaHashIndex, reference_rank: int, rank: int) -> np.ndarray:
    """Return the `PAIR_DTYPE` rows of two ranks, for the table and the plot."""
    reference_versions, suspect_versions = (
        load_rank_parameter_hashes(run, reference_rank),
        load_rank_parameter_hashes(run, rank),
    )
    shared = [version for version in suspect_versions if version in reference_versions]
    rows = []
    for version in shared[:: len(shared) // _MAX_PLOTTED_PAIRS + 1]:
        first, second = (
            run.tensor(reference_versions[version].value_id, reference_rank),
            run.tensor(suspect_versions[version].value_id, rank),
        )
        error = estimate_sketch_distance(run, first, second) if version in hash_index.differing else 0.0
        rows.append((rank, reference_rank, second.id, first.id, second.op or 0, version.step, 0, error, 0.0, np.inf))
    return np.array(rows, PAIR_DTYPE)


def _report_replica_drift_as_gap(
    run: Run, hash_index: ReplicaHashIndex, replicated: set[str], executor: TaskExecutor
) -> list[CoverageGap]:
    """Measure the last version of each parameter that first differed by rounding, since it may have drifted further."""
    differing = sorted(hash_index.differing, key=lambda version: version[:3])
    latest = {
        version.name: version for version in differing if version.role == "parameter" and version.name in replicated
    }
    for version, replicas in (
        load_parameter_values_by_rank(run, set(latest.values()), executor).items() if latest else ()
    ):
        first, *others = (run.tensor(replica.value_id, rank) for rank, replica in sorted(replicas.items()))
        error = max((estimate_sketch_distance(run, first, other) for other in others), default=0.0)
        if error > math.sqrt(get_dtype_epsilon(first.dtype)):
            error_clause = "" if error == UNRELATED_ERROR else f" by {format_relative_error(error)}"
            description = f"By step {version.step} the replicas of {version.name} differ{error_clause}."
            exact_command = format_command("compare", format_path_argument(run.path), "--ranks", "--exact")
            return [CoverageGap(description, f"Find the first bitwise difference: {exact_command}")]
    return []


def compare_replicas(run: Run, executor: TaskExecutor, exact: bool = False) -> CompareResult:
    if len(run.ranks) < 2:
        raise NoReplicasError(f"{run.path} has only one rank")
    hash_index = build_replica_hash_index(run, executor)
    first_versions: dict[str, ParameterVersion] = {}
    for version in sorted(hash_index.shared, key=lambda version: version[:3]):
        if version.role == "parameter":
            first_versions.setdefault(version.name, version)
    shards = _find_manually_sharded_weights(run, hash_index, first_versions)
    replicated = first_versions.keys() - shards
    culprits = _find_duplicated_shards(run, hash_index, executor)
    if not (replicated or culprits):
        raise NoReplicasError(
            f"no two ranks of {run.path} hold the same parameter or the same shard of one, so there are no replicas. "
            "Compare a sharded run with a single process: opscope compare REFERENCE RUN"
        )
    culprits = culprits or _find_replica_culprits(run, hash_index, first_versions, shards, executor, exact)
    compared = [version for version in hash_index.shared if version.name in replicated]
    differs = any(version in hash_index.differing and version.role == "parameter" for version in compared)
    coverage = ComparisonCoverage(
        sum(hash_index.counts[version] for version in compared),
        hash_index.counts.total(),
        0,
        sorted({version.step for version in compared}),
        run.ranks,
        "statistics",
        0,
    )
    notes = ["Only parameters and their gradients are compared: buffers and activations may differ by rank."]
    if len(shards) == 1:
        notes.append(f"The parameter {min(shards)} differs from the start and was treated as a shard.")
    elif shards:
        notes.append(
            f"{len(shards):,} parameters differ from the start and were treated as shards, such as {min(shards)}."
        )
    first = culprits[0] if culprits else None
    ranks = (
        (first.reference_tensor.rank, first.tensor.rank)
        if first and first.tensor and first.reference_tensor
        else run.ranks[:2]
    )
    agreement = "Their weights differ by no more than rounding." if differs else "Their weights are bit-identical."
    gaps = find_run_gaps_with_remedies(run, "compare")
    if not first:
        gaps += _report_replica_drift_as_gap(run, hash_index, replicated, executor)
    reason = first.reason if first else gaps[0].description if gaps else agreement
    return CompareResult(
        run,
        run,
        decide_verdict(bool(first), gaps, differs),
        reason,
        culprits,
        len(culprits),
        0,
        coverage,
        list(map(Note, notes)),
        None,
        False,
        _build_rank_pair_error_rows(run, hash_index, *ranks),
        format_replay_command(run, first.op if first else None),
        gaps,
    )
