"""Trace a NaN that a collective operator returned, but did not receive on this rank, to the rank that sent it."""

from functools import partial

from opscope.analysis.collective_operator_listing import iter_collectives
from opscope.analysis.nan.origin_tracer import OriginTracer, PropagationPath
from opscope.analysis.task_executors import TaskExecutor
from opscope.operators.canonical_names import is_collective
from opscope.store.op_and_tensor import Op
from opscope.store.run_reader import Run
from opscope.text.plurals_and_suggestions import pluralize_noun


def _get_collective_key(op: Op) -> tuple[str, str]:
    """Return the type and the process group of the collective `op`."""
    return op.type, str(op.arguments.get("process_group") or op.arguments.get("group_name"))


def _trace_nan_sent_by_rank(run: Run, collective: Op, rank: int, occurrence_index: int) -> PropagationPath | None:
    """Return the propagation path of the NaN or Inf that `rank` contributed to `collective`, if any.

    A point-to-point message is matched by hash, since the step indices of two ranks can differ.
    """
    if "recv" in collective.canonical_name:
        received_hashes = {tensor.stats.hash for tensor in collective.outputs if tensor.stats}
        send_ops = [op for op in iter_collectives(run, rank) if "send" in op.canonical_name]
        sent_tensors = [
            tensor for op in send_ops for tensor in op.inputs if tensor.stats and tensor.stats.hash in received_hashes
        ]
    else:
        counterparts = [
            op
            for op in iter_collectives(run, rank, collective.step)
            if _get_collective_key(op) == _get_collective_key(collective)
        ][occurrence_index:][:1]
        sent_tensors = [op.inputs[slot] for op in counterparts for slot in op.get_dependency_slots(0)]
    tracer = OriginTracer(run, rank, {})
    return min(
        filter(None, map(tracer.trace_nan_or_inf_to_origin, sent_tensors)), key=lambda path: path.sort_key, default=None
    )


def find_collective_at_path_origin(run: Run, path: PropagationPath) -> Op | None:
    """Return the collective operator in which `path` starts, or None if it starts elsewhere."""
    origin_tensor = path.origin_tensor
    op = None if origin_tensor.op is None else run.find_op(origin_tensor.op, origin_tensor.rank)
    return op if op and is_collective(op.type) else None


def explain_unrecorded_sender(run: Run, collective: Op) -> str | None:
    """Return why `run` may lack the rank that sent the NaN or Inf, or None if `collective` can be the origin.

    A collective that only copies data cannot produce a non-finite value.
    """
    world_size, peer_count = (
        run.get_rank_streams(collective.rank)[0].metadata.get("world_size"),
        len(run.get_peer_ranks(collective.rank)),
    )
    if isinstance(world_size, int) and world_size > peer_count:
        return f"only {peer_count:,} of the {world_size:,} ranks {pluralize_noun(peer_count, 'was', 'were')} recorded"
    return None if "reduce" in collective.canonical_name else "the sending rank did not record the send"


def _compute_sender_sort_key(
    run: Run, collective: Op, occurrence_index: int, rank: int
) -> tuple[bool, bool, int, int] | None:
    """Return a key that is lowest for the most likely sender, or None if `rank` sent only finite values."""
    path = _trace_nan_sent_by_rank(run, collective, rank, occurrence_index)
    if path is None:
        return None
    return (
        bool(find_collective_at_path_origin(run, path)),
        path.origin_kind != "computed",
        path.origin_tensor.step,
        rank,
    )


def trace_nan_to_sending_rank(run: Run, collective: Op, executor: TaskExecutor) -> PropagationPath | None:
    """Return the propagation path on the rank that sent a NaN or Inf to `collective`.

    Return None if no recorded rank sent one, as when the sum of finite values overflowed.
    """
    matching_ids = [
        op.id
        for op in iter_collectives(run, collective.rank, collective.step)
        if _get_collective_key(op) == _get_collective_key(collective)
    ]
    occurrence_index, other_ranks = (
        matching_ids.index(collective.id),
        (rank for rank in run.get_peer_ranks(collective.rank) if rank != collective.rank),
    )
    best_key = min(
        filter(
            None,
            executor.map_tasks(
                partial(_compute_sender_sort_key, run, collective, occurrence_index), other_ranks, use_threads=False
            ),
        ),
        default=None,
    )
    return best_key and _trace_nan_sent_by_rank(run, collective, best_key[-1], occurrence_index)
