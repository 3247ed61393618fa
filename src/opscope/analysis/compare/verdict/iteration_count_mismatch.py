"""Distinguish a loop with fewer iterations, which the user chose, from a program that does different work."""

import pyarrow as pa
import pyarrow.compute as pc

from opscope.adapters import GRAPH_RUNTIMES
from opscope.analysis.compare.graph.step_graph import StepGraph
from opscope.analysis.compare.verdict.verified_result_counts import ResultSummary
from opscope.store.run_reader import Run


def count_finished_steps(run: Run) -> int:
    """Return the number of steps that the lowest rank finished."""
    return len(run.read_table("steps", ["step"], run.ranks[0]))


def is_step_after_main_loop(step: StepGraph) -> bool:
    """Whether `step` only holds what follows the program's loop, such as a final metric."""
    is_model_work = (node.location.phase != "forward" or node.location.module is not None for node in step.nodes)
    return not step.is_finished and not any(is_model_work)


def describe_unpaired_work(reference: Run, suspect: Run, summary: ResultSummary) -> list[str]:
    """Return a sentence for each run whose last steps are more than further iterations of a loop that both have.

    Neither run may have been recorded with filters.
    """
    descriptions, iteration_counts = [], (count_finished_steps(reference), count_finished_steps(suspect))
    shared_count, has_same_length = min(iteration_counts), iteration_counts[0] == iteration_counts[1]
    tables = [run.read_table("ops", ["step", "kind", "model", "module"], run.ranks[0]) for run in (reference, suspect)]
    sides = list(zip(("reference", "suspect"), (reference, suspect), tables, iteration_counts, strict=True))
    for (side, run, ops, iteration_count), (_, other_run, other_ops, _) in zip(sides, reversed(sides), strict=True):
        later_ops = ops.filter((pc.field("step") >= shared_count) & (pc.field("kind") != "view"))
        if iteration_count > shared_count:
            if shared_count:
                shared_modules = _collect_distinct_model_modules(ops.filter(pc.field("step") < shared_count))
                is_other_work = not _collect_distinct_model_modules(later_ops) <= shared_modules
            else:  # The other run is all one step, so that it has no loop to be shorter.
                is_other_work = len(later_ops.filter(pc.field("step") > 0)) > 0
        elif has_same_length and len(later_ops) and pc.max(other_ops["step"]).as_py() < shared_count:
            # A final read in only one program is extra logging, unless the other program reads a different value
            # instead.
            last_reads = (
                _count_host_reads_in_step(run, shared_count - 1),
                _count_host_reads_in_step(other_run, shared_count - 1),
            )
            is_replaced = last_reads[0] < last_reads[1] or _is_script_using_graph_runtime(other_run)
            is_other_work = is_replaced or not _count_host_reads_in_step(run, shared_count)
        else:
            is_other_work = False
        if is_other_work:
            descriptions.append(f"From step {shared_count} on, the {side} computes results that have no counterpart.")
    if has_same_length and len(+summary.one_sided_reads) == 2:
        descriptions.append("Each program reads a value that has no counterpart in the same step of the other.")
    return descriptions


def _collect_distinct_model_modules(ops: pa.Table) -> set[tuple[str, str]]:
    rows = ops.group_by(["model", "module"]).aggregate([]).drop_null().to_pylist()
    return {(row["model"], row["module"]) for row in rows}


def _count_host_reads_in_step(run: Run, step: int) -> int:
    marks = run.read_table("marks", ["step", "role"], run.ranks[0])
    return len(marks.filter((pc.field("step") == step) & (pc.field("role") == "read")))


def _is_script_using_graph_runtime(run: Run) -> bool:
    """Whether a script got arrays from a graph runtime. What it then computes from them is not recorded."""
    return run.metadata.get("framework") in GRAPH_RUNTIMES and "target" not in run.metadata
