"""Find the opaque operators and unreadable tensors in which a harmful NaN could go undetected."""

from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from opscope.analysis.coverage_gaps import CoverageGap, format_record_command, format_type_counts
from opscope.analysis.nan.row_lookup_by_column import select_row_ids_by_condition
from opscope.analysis.task_executors import LOCAL_EXECUTOR, TaskExecutor
from opscope.dtypes import DTYPES
from opscope.operators.canonical_names import UNOBSERVED_OUTPUT_TYPE
from opscope.store.run_reader import Run
from opscope.store.tensor_note_codes import TensorNoteCode
from opscope.text.plurals_and_suggestions import format_count

_INTEGER_PREFIXES = ("int", "uint", "qint", "quint", "bits", "bool")


class UnscannedWork(NamedTuple):
    """Counts of what one or more ranks recorded only in part."""

    regions: Counter[str]
    """Opaque forward operators, by type."""
    concealing_regions: Counter[str]
    """The regions whose outputs would not show a harmful NaN: they are integers, or finite although an input is not."""
    unreadable_tensors: Counter[str]
    """Tensors that may hold a NaN and were not scanned, by the note that says why."""


def _find_value_ids_by_scan_condition(run: Run, rank: int, scan_condition: pc.Expression) -> set[int]:
    scan_ids = select_row_ids_by_condition(run, rank, "scans", ["nan", "pos_inf"], scan_condition)
    return set(select_row_ids_by_condition(run, rank, "values", ["scan"], pc.field("scan").isin(scan_ids)).to_pylist())


def _count_opaque_regions(run: Run, rank: int) -> tuple[Counter[str], Counter[str]]:
    """Count by type all opaque forward operators of `rank`, and those whose outputs would not show a NaN."""
    chunks = run.iter_table_chunks("ops", ["type", "kind", "phase", "inputs", "outputs"], rank)
    # A backward region returns gradients, which are floating and have its forward region's coverage.
    is_region = (
        (pc.field("kind") == "opaque")
        & (pc.field("phase") != "backward")
        & (pc.field("type") != UNOBSERVED_OUTPUT_TYPE)
    )
    regions = [region for chunk in chunks for region in chunk.filter(is_region).to_pylist()]
    if not regions:
        return Counter(), Counter()
    integer_dtypes = [name for name, dtype in DTYPES.items() if not dtype.is_float]
    integer_values: dict[int, dict[str, Any]] = {}
    for chunk in run.iter_table_chunks("values", ["id", "dtype", "shape", "storage", "origin"], rank):
        rows = chunk.filter(pc.field("dtype").isin(integer_dtypes) & (pc.field("origin") != "view")).to_pylist()
        integer_values |= {row["id"]: row for row in rows}

    def has_integer_output(inputs: list[int], outputs: list[int]) -> bool:
        # A scalar that is updated in place is a counter, such as batch norm's `num_batches_tracked`.
        input_storages = {integer_values[value_id]["storage"] for value_id in inputs if value_id in integer_values}
        results = (integer_values[value_id] for value_id in outputs if value_id in integer_values)
        return any(0 not in row["shape"] and (row["shape"] or row["storage"] not in input_storages) for row in results)

    # -Inf is left out, since attention regions take masks of it.
    suspicious_ids = _find_value_ids_by_scan_condition(run, rank, (pc.field("nan") > 0) | (pc.field("pos_inf") > 0))

    def has_non_finite_input_finite_output(inputs: list[int], outputs: list[int]) -> bool:
        return suspicious_ids.isdisjoint(outputs) and not suspicious_ids.isdisjoint(inputs)

    concealing_types = (
        region["type"]
        for region in regions
        if has_integer_output(region["inputs"], region["outputs"])
        or (region["phase"] != "optimizer" and has_non_finite_input_finite_output(region["inputs"], region["outputs"]))
    )
    return Counter(region["type"] for region in regions), Counter(concealing_types)


def _count_unreadable_tensors(run: Run, rank: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    for chunk in run.iter_table_chunks("values", ["note", "dtype", "device"], rank):
        unreadable: pa.Table = chunk.filter(pc.starts_with(chunk["note"], TensorNoteCode.NOT_READ))
        counts.update(
            row["note"]
            for row in unreadable.to_pylist()
            if row["device"] != "meta" and not row["dtype"].startswith(_INTEGER_PREFIXES)
        )
    return counts


def _count_rank_unscanned_work(run: Run, rank: int) -> UnscannedWork:
    return UnscannedWork(*_count_opaque_regions(run, rank), _count_unreadable_tensors(run, rank))


def count_unscanned_work(run: Run, executor: TaskExecutor = LOCAL_EXECUTOR) -> UnscannedWork:
    totals = UnscannedWork(Counter(), Counter(), Counter())
    for rank_counts in executor.map_tasks(partial(_count_rank_unscanned_work, run), run.ranks):
        for total, counts in zip(totals, rank_counts, strict=True):
            total.update(counts)
    return totals


def describe_unscanned_work(run: Run, unscanned_work: UnscannedWork) -> list[CoverageGap]:
    gaps = []
    if regions := unscanned_work.concealing_regions:
        description = (
            f"The internals of {format_count(regions.total(), 'opaque operator')} whose results would not show a NaN, "
            f"since they are integers, or finite although an input is not: {format_type_counts(regions)}."
        )
        if all(type_name.startswith("compiled.") for type_name in regions):
            remedy = f"Record it uncompiled: TORCHDYNAMO_DISABLE=1 {format_record_command(run)}"
        else:
            remedy = f"Record an implementation in the framework's own operators: {format_record_command(run)}"
        gaps.append(CoverageGap(description, remedy))
    for note, count in unscanned_work.unreadable_tensors.items():
        remedy = f"Record the program with plain tensors that can be read: {format_record_command(run)}"
        gaps.append(CoverageGap(f"{format_count(count, 'tensor was', 'tensors were')} {note.rstrip('.')}.", remedy))
    return gaps
