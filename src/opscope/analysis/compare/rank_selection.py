"""Choose the ranks to compare in a run that also holds launchers, helper processes or restarts."""

from collections.abc import Callable

import pyarrow.compute as pc

from opscope.analysis.collective_operator_listing import iter_collectives
from opscope.analysis.compare.profiles.replicas.replica_comparison import NoReplicasError
from opscope.analysis.compare.result import CompareResult
from opscope.errors import RunError
from opscope.store.run_reader import Run


def _has_rank_computed_results(run: Run, rank: int) -> bool:
    """A process that only built tensors for others has none."""
    phases, roles = run.read_table("ops", ["phase"], rank)["phase"], run.read_table("marks", ["role"], rank)["role"]
    return bool(pc.any(pc.not_equal(phases, "setup")).as_py() or pc.any(pc.equal(roles, "read")).as_py())


def exclude_setup_only_ranks(run: Run, other: Run) -> Run:
    """Against a single process, leave out the processes of `run` that only set up the work of the others."""
    if len(other.ranks) != 1 or len(run.ranks) < 2:
        return run
    grouped_ranks = {rank for group in run.process_groups for rank in group}
    ranks = [rank for rank in run.ranks if rank in grouped_ranks or _has_rank_computed_results(run, rank)] or run.ranks
    peer_ranks = run.get_peer_ranks(ranks[0])
    if len(peer_ranks) < len(ranks) and next(iter_collectives(run, ranks[0]), None):
        others = [rank for rank in ranks if rank not in peer_ranks]
        raise RunError(
            f"cannot merge the ranks of {run.path}: ranks {others} computed results outside the job of ranks "
            f"{peer_ranks}. Compare it with a run that has the same processes, or record only the job."
        )
    return run.select_ranks(ranks)


def compare_replicas_per_process_group(run: Run, compare_group: Callable[[Run], CompareResult]) -> CompareResult:
    """Compare the replicas of each job in `run`, and return the first result that is not an agreement."""
    results, errors = [], []
    for ranks in run.process_groups or [run.ranks]:
        try:
            results.append(compare_group(run.select_ranks(ranks)))
        except NoReplicasError as error:
            errors.append(error)
    if not results:
        raise errors[0]
    return min(results, key=lambda result: (result.verdict != "diverged", result.verdict in ("identical", "rounding")))
