"""Divide two runs into groups of steps that do the same work, whatever their step indices."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from opscope.analysis.compare.verification.tensor_access import RankAccessor
from opscope.recording.options import IntegerRanges

_WEIGHT_UPDATE_ENDINGS = ("optimizer", "scaled", "skipped")


class StepRangePair(NamedTuple):
    reference: range
    suspect: range


def _split_at_weight_updates(accessor: RankAccessor) -> list[range]:
    """Return a range of steps for each weight update, and one for the steps after the last update."""
    run, rank = accessor.run, accessor.rank
    operators = run.read_table("ops", ["step", "phase"], rank)
    steps = run.read_table("steps", ["step", "ended_by"], rank)
    updates = {row["step"] for row in steps.to_pylist() if row["ended_by"] in _WEIGHT_UPDATE_ENDINGS}
    updates.update(operators.filter(pc.field("phase") == "optimizer")["step"].unique().to_pylist())
    recorded_steps = sorted(operators["step"].unique().to_pylist())
    starts = recorded_steps[:1] + [step for previous, step in pairwise(recorded_steps) if previous in updates]
    ends = [step for step in recorded_steps[:-1] if step in updates] + recorded_steps[-1:]
    return [range(start, end + 1) for start, end in zip(starts, ends, strict=True)]


def _read_hashes_by_step(accessor: RankAccessor) -> tuple[np.ndarray, np.ndarray]:
    """Return the step and the hash of each scanned value that the forward pass computes or reads."""
    run, rank = accessor.run, accessor.rank
    operators = run.read_table("ops", ["step", "phase", "inputs"], rank).filter(pc.field("phase") == "forward")
    inputs = operators["inputs"].combine_chunks()
    values, scans = run.read_table("values", ["id", "scan"], rank), run.read_table("scans", ["id", "hash"], rank)
    scan_ids = values["scan"].take(pc.index_in(inputs.flatten(), values["id"].combine_chunks()))
    hashes = scans["hash"].take(pc.index_in(scan_ids, scans["id"].combine_chunks()))
    steps = operators["step"].to_numpy()[pc.list_parent_indices(inputs).to_numpy()]
    return steps[hashes.is_valid().to_numpy()], hashes.drop_null().to_numpy()


def _find_group_offset(whole: RankAccessor, groups: list[range], resumed: RankAccessor, first_group: range) -> int:
    """Return the index of the group of `whole` that shares the most tensors with `first_group` of `resumed`."""
    steps, hashes = _read_hashes_by_step(resumed)
    first_hashes = hashes[steps < first_group.stop]
    steps, hashes = _read_hashes_by_step(whole)
    is_shared = np.isin(hashes, first_hashes)
    group_indices = np.searchsorted([group.stop for group in groups], steps[is_shared], "right")
    distinct_pairs = np.unique(np.stack([group_indices.astype(hashes.dtype), hashes[is_shared]]), axis=1)
    return int(np.bincount(distinct_pairs[0].astype(np.int64), minlength=1).argmax())


def align_step_groups(
    reference: RankAccessor, suspect: RankAccessor, selected_steps: IntegerRanges | None = None
) -> list[StepRangePair]:
    """Pair the groups of steps between weight updates. A resumed run starts at the group with its weights and data."""
    reference_groups, suspect_groups = _split_at_weight_updates(reference), _split_at_weight_updates(suspect)
    if len(reference_groups) > 1 and suspect_groups:
        reference_groups = reference_groups[
            _find_group_offset(reference, reference_groups, suspect, suspect_groups[0]) :
        ]
    if len(suspect_groups) > 1 and reference_groups:
        suspect_groups = suspect_groups[_find_group_offset(suspect, suspect_groups, reference, reference_groups[0]) :]
    pairs = list(map(StepRangePair, reference_groups, suspect_groups))
    if selected_steps is None:
        return pairs
    # Earlier steps are compared too, since the selected ones inherit their errors.
    stop = max(part.stop for part in selected_steps.ranges)
    return [
        StepRangePair(*(range(steps.start, min(steps.stop, stop - pair.suspect.start + steps.start)) for steps in pair))
        for pair in pairs
        if pair.suspect.start < stop
    ]
