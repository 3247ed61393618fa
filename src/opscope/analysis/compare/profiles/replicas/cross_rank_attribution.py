"""Replace the culprit of a rank-by-rank comparison with a cause that is visible only across ranks."""

from dataclasses import replace

from opscope.analysis.compare.attribution.culprits import Culprit
from opscope.analysis.compare.profiles.replicas.replica_comparison import NoReplicasError, compare_replicas
from opscope.analysis.compare.profiles.sharded.rank_specific_operators import find_rank_specific_culprit
from opscope.analysis.compare.result import CompareResult
from opscope.analysis.suggested_commands import format_replay_command
from opscope.analysis.task_executors import TaskExecutor
from opscope.store.run_reader import Run


def _find_replica_culprit(run: Run, executor: TaskExecutor) -> Culprit | None:
    try:
        return next(iter(compare_replicas(run, executor).culprits), None)
    except NoReplicasError:
        return None


def _replace_result_culprit(result: CompareResult, culprit: Culprit) -> CompareResult:
    first = replace(culprit, reference_tensor=None, counterpart=None)
    replay = format_replay_command(result.suspect, first.op)
    return replace(result, verdict="diverged", reason=first.reason, culprits=[first], culprit_count=1, replay=replay)


def reassign_culprit_to_other_rank(result: CompareResult, executor: TaskExecutor) -> CompareResult:
    """Report another rank as the cause if it diverged no later than the first culprit, which reflects only the lowest
    rank.
    """
    first_culprit, replica_culprit = next(iter(result.culprits), None), _find_replica_culprit(result.suspect, executor)
    # Within one step, weights and inputs precede the values computed from them.
    position = (first_culprit.position[0], first_culprit.cause not in ("weight", "input")) if first_culprit else None
    if replica_culprit and not (
        position and position < (replica_culprit.position[0], replica_culprit.cause != "weight")
    ):
        return _replace_result_culprit(result, replica_culprit)
    if first_culprit and first_culprit.cause in ("kernel", "different"):
        rank_specific_culprit = find_rank_specific_culprit(
            result.reference, result.suspect, first_culprit.position[0], executor
        )
        return _replace_result_culprit(result, rank_specific_culprit) if rank_specific_culprit else result
    return result


def reassign_culprit_to_missed_sync(result: CompareResult, executor: TaskExecutor) -> CompareResult:
    """Report a gradient that skipped its collective. Against the same rank of the reference, it looks like a wiring
    fault.
    """
    first_culprit = next(iter(result.culprits), None)
    if (
        first_culprit is None
        or first_culprit.op.phase == "forward"
        or first_culprit.cause not in ("wiring", "dropped", "different", "extra")
    ):
        return result
    replica_culprit = _find_replica_culprit(result.suspect, executor)
    if replica_culprit and (replica_culprit.cause, replica_culprit.position[0]) == ("sync", first_culprit.position[0]):
        return (
            result
            if _find_replica_culprit(result.reference, executor)
            else _replace_result_culprit(result, replica_culprit)
        )
    return result
