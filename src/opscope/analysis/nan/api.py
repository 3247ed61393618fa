"""`find_nan`: find the first harmful NaN or Inf in a run, and trace it back to its origin."""

import itertools
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from opscope.analysis.coverage_gaps import find_run_gaps_with_remedies
from opscope.analysis.nan.cause_messages import explain_non_finite_cause
from opscope.analysis.nan.cross_rank_origin import (
    explain_unrecorded_sender,
    find_collective_at_path_origin,
    trace_nan_to_sending_rank,
)
from opscope.analysis.nan.harm_detection import HarmDetector, HarmfulEffect
from opscope.analysis.nan.normalization_overflows import find_normalization_overflow
from opscope.analysis.nan.opaque_and_unreadable_gaps import count_unscanned_work, describe_unscanned_work
from opscope.analysis.nan.origin_tracer import PropagationPath
from opscope.analysis.nan.result import NanResult, PathEntry
from opscope.analysis.placeholder_operator import make_placeholder_op
from opscope.analysis.recorded_content_counts import require_non_empty_run
from opscope.analysis.suggested_commands import format_replay_command
from opscope.analysis.task_executors import LOCAL_EXECUTOR, TaskExecutor, create_executor
from opscope.formats.importer.api import open_run
from opscope.operators.canonical_names import is_collective
from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.run_reader import Run

_HARM_MESSAGES = {
    "parameter": "It reached the parameter {name}",
    "buffer": "It reached the buffer {name}",
    "state": "It reached the optimizer state {name}",
    "read": "The program read it ({name})",
    "raised": "It reached an operator that raised ({name})",
    "checked": "The program tested for it ({name})",
    "chosen": "{name} cast it to undefined integer values",
    "loss": "It reached the loss whose backward pass starts",
    "output": "{name} returned it",
    "alive": "It was in a result that the program still held when the recording ended",
    "unfollowed": "It counts as harmful, since the dump does not record its consumers",
    "skipped": "It kept reaching the gradient of {name}, so that the GradScaler skipped every step",
    "absorbed": "It became finite again, with an error that can exceed rounding, in {name}",
}
_GROWTH_SAMPLE_COUNT = 3
_OPERATOR_FILTERS = {"only_watched", "type", "name", "module", "ids", "phase"}


def find_nan(run: Run | str | os.PathLike[str], *, ray: str | None = None) -> NanResult:
    """Find the origin of the first harmful NaN or Inf in `run`. `ray` is the address of a Ray cluster to run on."""
    run, executor = open_run(run), create_executor(ray)
    coverage = require_non_empty_run(run, executor)
    non_finite_counts = list(executor.map_tasks(partial(_count_non_finite_scans, run), run.ranks))
    unscanned_work = count_unscanned_work(run, executor)
    gaps = find_run_gaps_with_remedies(run, "nan") + describe_unscanned_work(run, unscanned_work)
    result = NanResult(
        run, coverage, sum(non_finite_counts), gaps=gaps, opaque_operators=unscanned_work.regions.total()
    )
    has_overflow = executor.map_tasks(partial(_has_normalization_overflow, run), run.ranks)
    candidate_ranks = list(itertools.compress(run.ranks, map(any, zip(non_finite_counts, has_overflow, strict=True))))
    earliest_harm = _find_earliest_harmful_nan(run, candidate_ranks, executor)
    return _add_nan_origin_to_result(result, *earliest_harm, executor) if earliest_harm else result


def find_first_harmful_nan_on_rank(run: Run, rank: int) -> tuple[HarmfulEffect, HarmDetector] | None:
    """Return the first harm on `rank` and the detector that found it, or None."""
    detector = HarmDetector(run, rank)
    return (harm, detector) if (harm := detector.find_first_harmful_nan_effect()) else None


def _count_non_finite_scans(run: Run, rank: int) -> int:
    return len(run.find_non_finite_scan_ids(rank))


def _has_normalization_overflow(run: Run, rank: int) -> bool:
    return find_normalization_overflow(run, rank) is not None


def _compute_harm_sort_key(run: Run, rank_harm: tuple[HarmfulEffect, HarmDetector]) -> tuple[bool, int, bool, int]:
    """Return a key that is lowest for the rank that most likely contains the origin."""
    propagation_path = rank_harm[0].propagation_path
    return (
        propagation_path.origin_kind != "computed",
        propagation_path.origin_tensor.step,
        bool(find_collective_at_path_origin(run, propagation_path)),
        propagation_path.tensor.rank,
    )


def _compute_rank_nan_origin_sort_key(run: Run, rank: int) -> tuple[bool, int, bool, int] | None:
    rank_harm = find_first_harmful_nan_on_rank(run, rank)
    return rank_harm and _compute_harm_sort_key(run, rank_harm)


def _find_earliest_harmful_nan(
    run: Run, candidate_ranks: list[int], executor: TaskExecutor
) -> tuple[HarmfulEffect, HarmDetector] | None:
    """Return the earliest harm on `candidate_ranks`. Only the best detector is kept, since all would not fit in
    memory.
    """
    # Workers return only sort keys, so the search is repeated locally for the best rank.
    if executor is not LOCAL_EXECUTOR and len(candidate_ranks) > 1:
        best_key = min(
            filter(
                None,
                executor.map_tasks(partial(_compute_rank_nan_origin_sort_key, run), candidate_ranks, use_threads=False),
            ),
            default=None,
        )
        candidate_ranks = [best_key[-1]] if best_key else []
    return min(
        filter(None, map(partial(find_first_harmful_nan_on_rank, run), candidate_ranks)),
        key=partial(_compute_harm_sort_key, run),
        default=None,
    )


def _add_nan_origin_to_result(
    result: NanResult, harm: HarmfulEffect, detector: HarmDetector, executor: TaskExecutor
) -> NanResult:
    """Return `result` with the origin, cause, path and notes of `harm`, following collectives across ranks."""
    run, coverage = result.run, result.coverage
    propagation_path, path_entries = (
        harm.propagation_path,
        _list_nan_path_ops_and_tensors(detector, harm.propagation_path),
    )
    while (collective := find_collective_at_path_origin(run, propagation_path)) and (
        sender_path := trace_nan_to_sending_rank(run, collective, executor)
    ):
        if any(entry.tensor == sender_path.origin_tensor for entry in path_entries):
            break
        propagation_path, detector = sender_path, HarmDetector(run, sender_path.origin_tensor.rank)
        path_entries = _list_nan_path_ops_and_tensors(detector, propagation_path) + path_entries
    rank_suffix = f" on rank {harm.propagation_path.tensor.rank}" * (len(run.ranks) > 1)
    result = replace(
        result,
        harm=f"{_describe_harmful_nan_effect(harm)}{rank_suffix}.",
        path=path_entries,
        tensor=propagation_path.origin_tensor,
    )
    if collective and (unrecorded_reason := explain_unrecorded_sender(run, collective)):
        return replace(
            result,
            hidden=True,
            cause=f"It was returned by {collective.type} on rank {collective.rank}, and {unrecorded_reason}.",
        )

    if propagation_path.origin_kind == "hidden":
        earlier_path = (
            _find_nan_origin_before_filtered_ops(detector, run, propagation_path.origin_tensor)
            if _OPERATOR_FILTERS & set(coverage.filters)
            else None
        )
        if earlier_path is None:
            return replace(
                result, hidden=True, cause=_explain_unrecorded_origin(propagation_path.origin_tensor, result)
            )
        propagation_path = replace(earlier_path, crosses_gap=True)
        result = replace(
            result,
            path=_list_nan_path_ops_and_tensors(detector, propagation_path) + path_entries,
            tensor=propagation_path.origin_tensor,
        )

    origin = _get_nan_origin_operator(detector, propagation_path)
    forward_op = None if origin.forward is None else run.find_op(origin.forward, origin.rank)
    # The tensor was loaded lazily, so the first scanned tensor on the path represents it.
    if propagation_path.origin_tensor.stats is None:
        result = replace(
            result, tensor=next(entry.tensor for entry in propagation_path.list_entries() if entry.tensor.stats)
        )
    return replace(
        result,
        origin=origin,
        cause=explain_non_finite_cause(origin, propagation_path, forward_op),
        notes=_collect_nan_origin_notes(run, detector, propagation_path, origin),
        replay=format_replay_command(run, origin),
    )


def _format_location_suffix(file: str | None, line: int | None) -> str:
    return f" at {Path(file).name}:{line}" if file else ""


def _describe_harmful_nan_effect(harm: HarmfulEffect) -> str:
    return (
        f"{_HARM_MESSAGES[harm.role].format(name=harm.name)}{_format_location_suffix(harm.file, harm.line)} in "
        f"step {harm.step}"
    )


def _list_nan_path_ops_and_tensors(detector: HarmDetector, propagation_path: PropagationPath) -> list[PathEntry]:
    produced_tensors = [entry.tensor for entry in propagation_path.list_entries() if entry.tensor.op is not None]
    return [PathEntry(detector.tracer.get_op(tensor.op), tensor) for tensor in produced_tensors]


def _get_nan_origin_operator(detector: HarmDetector, propagation_path: PropagationPath) -> Op:
    """Return the producer of the first non-finite tensor, or a placeholder at its first consumer if it has no
    producer.
    """
    tensor = propagation_path.origin_tensor
    if tensor.op is not None:
        return detector.tracer.get_op(tensor.op)
    consumers = [entry.op for entry in _list_nan_path_ops_and_tensors(detector, propagation_path)]
    return make_placeholder_op(tensor, consumers[0] if consumers else detector.find_first_consumer(tensor))


def _find_nan_origin_before_filtered_ops(
    detector: HarmDetector, run: Run, first_recorded_tensor: Tensor
) -> PropagationPath | None:
    """Return the path of a recorded NaN or Inf that entered filtered-out operators shortly before
    `first_recorded_tensor`.
    """
    values = detector.non_finite_values
    is_recent = pc.and_(
        pc.less(values["id"], first_recorded_tensor.id),
        pc.greater_equal(values["step"], first_recorded_tensor.step - 1),
    )
    for value_id in values["id"].filter(pc.and_(is_recent, pc.is_valid(values["op"]))).to_pylist():
        tensor = run.tensor(value_id, first_recorded_tensor.rank)
        propagation_path = detector.tracer.trace_nan_or_inf_to_origin(tensor)
        if propagation_path and propagation_path.origin_kind == "computed" and detector.is_never_consumed(tensor):
            return propagation_path
    return None


def _explain_unrecorded_origin(first_recorded_tensor: Tensor, result: NanResult) -> str:
    filters = ", ".join(f"{name}={value}" for name, value in result.coverage.filters.items())
    tensor_description = (
        f"the {first_recorded_tensor.role} {first_recorded_tensor.name}"
        if first_recorded_tensor.name
        else f"tensor {first_recorded_tensor.id}"
    )
    reason = f"A filter ({filters}) excluded the origin" if filters else "The origin was not recorded"
    advice = " Record again without the filter, or with one that includes earlier operators." if filters else ""
    return (
        f"{reason}: {tensor_description} was already non-finite when it was first recorded, in step "
        f"{first_recorded_tensor.step}.{advice}"
    )


def _find_growing_magnitudes(detector: HarmDetector, run: Run, origin: Op) -> list[float]:
    """Return the maximum output magnitudes of the previous calls of `origin` if each more than doubles, else []."""
    chunks = run.iter_table_chunks("ops", ["id", "type", "phase", "module", "line"], origin.rank)
    earlier_ops = (
        ops.filter(pc.and_(pc.equal(ops["type"], origin.type), pc.less(ops["id"], origin.id))) for ops in chunks
    )
    magnitudes: list[float] = []
    call_site = (origin.phase, origin.module, origin.line)
    for row in reversed(pa.concat_tables(earlier_ops)[-2000:].to_pylist()):
        if (row["phase"], row["module"], row["line"]) == call_site and len(magnitudes) < _GROWTH_SAMPLE_COUNT:
            outputs = detector.tracer.get_op(row["id"]).outputs
            if outputs and outputs[0].shape == origin.outputs[0].shape and outputs[0].stats:
                magnitudes.insert(0, outputs[0].stats.max_magnitude)
    is_growing = len(magnitudes) == _GROWTH_SAMPLE_COUNT and all(
        0 < 2 * previous < current for previous, current in itertools.pairwise(magnitudes)
    )
    return magnitudes if is_growing else []


def _collect_nan_origin_notes(
    run: Run, detector: HarmDetector, propagation_path: PropagationPath, origin: Op
) -> list[str]:
    notes = []
    if mask := propagation_path.list_entries()[0].mask_path:
        mask_producer = _get_nan_origin_operator(detector, mask)
        notes.append(
            f"The Inf comes from "
            f"{mask_producer.name or mask_producer.type}"
            f"{_format_location_suffix(mask_producer.file, mask_producer.line)}."
        )
    if propagation_path.origin_kind == "computed" and (magnitudes := _find_growing_magnitudes(detector, run, origin)):
        magnitudes_text = ", ".join(f"{magnitude:.3g}" for magnitude in magnitudes)
        notes.append(
            f"Its last results grew ({magnitudes_text}), so the values are diverging: check the learning rate."
        )
    if is_collective(origin.type):
        notes.append(
            "No rank sent a NaN or an Inf to this collective, so it originated in the reduction of their values."
        )
    if propagation_path.crosses_gap:
        notes.append(
            "The path crosses operators that were not recorded, so another origin among them cannot be ruled out."
        )
    unscanned_slots = [
        slot
        for slot in origin.get_dependency_slots(propagation_path.origin_tensor.slot or 0)
        if origin.inputs[slot].stats is None
    ]
    if unscanned_slots:
        notes.append(
            f"Inputs {unscanned_slots} of this operator were not scanned, so they may already have contained the "
            f"NaN or Inf."
        )
    return notes
