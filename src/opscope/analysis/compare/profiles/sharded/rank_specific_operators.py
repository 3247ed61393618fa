"""Find an operator that runs only on ranks other than the lowest, which the sharded comparison does not analyze."""

from functools import partial

import pyarrow.compute as pc

from opscope.analysis.compare.attribution.culprits import Culprit
from opscope.analysis.compare.graph.value_distance import UNRELATED_ERROR
from opscope.analysis.compare.profiles.replicas.replica_divergence_cause import format_ranks
from opscope.analysis.task_executors import TaskExecutor
from opscope.store.run_reader import Run

_CALL_SITE_COLUMNS = ["type", "file", "line", "library_file", "library_line"]


def _map_call_sites_to_operator_ids(run: Run, step: int, rank: int) -> dict[tuple[object, ...], int]:
    """Return the id of the first operator at each call site in the model's forward pass of `step`."""
    condition = (pc.field("step") == step) & (pc.field("phase") == "forward") & pc.field("module").is_valid()
    condition &= pc.field("kind").isin(["compute", "mix", "choose"])
    first_operator_ids: dict[tuple[object, ...], int] = {}
    for ops in run.iter_table_chunks("ops", ["id", "step", "phase", "module", "kind", *_CALL_SITE_COLUMNS], rank):
        for operator_id, *site in zip(
            *ops.filter(condition).select(["id", *_CALL_SITE_COLUMNS]).to_pydict().values(), strict=True
        ):
            first_operator_ids.setdefault(tuple(site), operator_id)
    return first_operator_ids


def find_rank_specific_culprit(reference: Run, suspect: Run, step: int, executor: TaskExecutor) -> Culprit | None:
    """Return an operator that neither the reference nor the lowest rank runs. Experts that one rank skips do not
    qualify.
    """
    common_sites = (
        _map_call_sites_to_operator_ids(reference, step, reference.ranks[0]).keys()
        | _map_call_sites_to_operator_ids(suspect, step, suspect.ranks[0]).keys()
    )
    others = suspect.ranks[1:]
    sites_by_rank = zip(
        others, executor.map_tasks(partial(_map_call_sites_to_operator_ids, suspect, step), others), strict=True
    )
    extra_operator_ids = {rank: [sites[site] for site in sites.keys() - common_sites] for rank, sites in sites_by_rank}
    if not (ranks := [rank for rank in others if extra_operator_ids[rank]]):
        return None
    op = suspect.op(min(extra_operator_ids[ranks[0]]), ranks[0])
    reason = (
        f"Neither the reference nor rank {suspect.ranks[0]} runs this operator. It runs only on {format_ranks(ranks)}."
    )
    tensor = next(iter(op.outputs), None)
    return Culprit(
        op,
        "extra",
        reason,
        False,
        None,
        tensor,
        None,
        UNRELATED_ERROR,
        None,
        None,
        (step, op.id or 0),
        is_measured=False,
    )
