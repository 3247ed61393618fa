"""Count the operators, tensors, steps and ranks that a run contains. Every verdict reports these counts."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute as pc

from opscope.analysis.task_executors import LOCAL_EXECUTOR, TaskExecutor
from opscope.errors import RunError
from opscope.store.run_reader import Run
from opscope.store.tensor_note_codes import TensorNoteCode

_FILTER_OPTION_NAMES = (
    "steps",
    "every",
    "last",
    "type",
    "name",
    "module",
    "ids",
    "phase",
    "ranks",
    "io",
    "only_watched",
)


@dataclass(frozen=True)
class Coverage:
    """The extent of a run, and the filters with which it was recorded. The field names are JSON keys."""

    operators: int
    tensors: int
    """The number of scanned tensors. Views that share a scan count once."""
    unreadable: int
    steps: list[int]
    ranks: list[int]
    filters: dict[str, Any]
    state: str
    notes: list[str]


def get_filter_options(run: Run) -> dict[str, Any]:
    """Return the recording options of `run` that restrict what was recorded."""
    return {name: value for name, value in run.metadata["options"].items() if name in _FILTER_OPTION_NAMES}


def _count_rank_ops_scans_and_steps(run: Run, rank: int) -> tuple[int, int, int, set[int]]:
    """Return the numbers of operators, scans and unreadable tensors of `rank`, and its step indices."""
    operator_count = unreadable_count = 0
    steps: set[int] = set()
    for chunk in run.iter_table_chunks("ops", ["step"], rank):
        operator_count += len(chunk)
        steps.update(np.unique(chunk["step"].to_numpy()).tolist())
    for chunk in run.iter_table_chunks("values", ["note"], rank):
        unreadable_count += pc.sum(pc.starts_with(chunk["note"], TensorNoteCode.NOT_READ)).as_py() or 0
    return operator_count, sum(map(len, run.iter_table_chunks("scans", ["id"], rank))), unreadable_count, steps


def count_recorded_ops_and_tensors(run: Run, executor: TaskExecutor = LOCAL_EXECUTOR) -> Coverage:
    totals = np.zeros(3, np.int64)
    steps: set[int] = set()
    for *counts, rank_steps in executor.map_tasks(partial(_count_rank_ops_scans_and_steps, run), run.ranks):
        totals += counts
        steps |= rank_steps
    operator_count, tensor_count, unreadable_count = totals.tolist()
    return Coverage(
        operator_count,
        tensor_count,
        unreadable_count,
        sorted(steps),
        run.ranks,
        get_filter_options(run),
        run.state,
        run.notes,
    )


def require_non_empty_run(run: Run, executor: TaskExecutor = LOCAL_EXECUTOR) -> Coverage:
    """Return the coverage of `run`. Raise RunError if it has no operator or no scanned tensor."""
    coverage = count_recorded_ops_and_tensors(run, executor)
    if not coverage.operators or not coverage.tensors:
        reason = "no tensor could be read" if coverage.operators else "no operator was recorded"
        raise RunError(" ".join([f"{run.path} contains nothing to examine: {reason}.", *coverage.notes]))
    return coverage
