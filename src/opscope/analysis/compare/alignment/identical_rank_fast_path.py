"""Fast path for a rank on which both runs are bit-identical. It compares table columns and builds no graph."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.analysis.compare.alignment.compared_value_pair_table import PAIR_DTYPE
from opscope.analysis.compare.graph.step_loader import list_rank_segments
from opscope.store.run_reader import Run
from opscope.store.schema import TABLE_SCHEMAS

# These cover all that `is_step_identical` and the graph builder use. Those most likely to differ come first.
_COMPARED_COLUMNS = {
    "scans": ["id", "hash", "min", "max", "zeros"],
    "values": ["id", "step", "op", "origin", "sources", "dtype", "shape", "offset", "scan", "transposed"],
    "ops": ["id", "step", "phase", "type", "overload", "kind", "arguments", "inputs", "outputs", "unread"],
    "marks": ["value", "step", "role", "name"],
    "steps": ["step"],
}


def _iter_table_chunks_for_steps(
    run: Run, rank: int, name: str, columns: list[str], steps: list[int]
) -> Iterator[pa.Table]:
    """Yield the rows of `steps` in non-empty chunks. All scans are included, because they have no step column."""
    requested_steps = pa.array(steps, pa.int64())
    for segment in list_rank_segments(run, rank):
        table = segment.read_table(name, columns)
        if "step" in columns and not pc.all(is_selected := pc.is_in(table["step"], requested_steps)).as_py():
            table = table.filter(is_selected)
        if len(table):
            yield table


def _have_equal_rows(reference_chunks: Iterator[pa.Table], suspect_chunks: Iterator[pa.Table]) -> bool:
    """Whether both iterators yield the same rows. Their segment boundaries may differ."""
    a, b = next(reference_chunks, None), next(suspect_chunks, None)
    while a is not None and b is not None:
        length = min(len(a), len(b))
        if not a.slice(0, length).equals(b.slice(0, length)):
            return False
        a = a.slice(length) if length < len(a) else next(reference_chunks, None)
        b = b.slice(length) if length < len(b) else next(suspect_chunks, None)
    return a is None and b is None


def is_rank_identical(reference: Run, suspect: Run, steps: list[int], ranks: tuple[int, int]) -> bool:
    return all(
        _have_equal_rows(
            _iter_table_chunks_for_steps(reference, ranks[0], name, columns, steps),
            _iter_table_chunks_for_steps(suspect, ranks[1], name, columns, steps),
        )
        for name, columns in _COMPARED_COLUMNS.items()
    )


def build_value_pairs_for_identical_rank(
    suspect: Run, reference_rank: int, rank: int, steps: list[int]
) -> tuple[np.ndarray, set[int], int]:
    """Return each scanned value paired with the same id, the steps of `rank`, and its count of non-view operators."""
    scans = [chunk["id"].to_numpy() for chunk in _iter_table_chunks_for_steps(suspect, rank, "scans", ["id"], steps)]
    columns = ["id", "step", "op"]
    empty_table = TABLE_SCHEMAS["values"].empty_table().select(columns)
    table = pa.concat_tables([empty_table, *_iter_table_chunks_for_steps(suspect, rank, "values", columns, steps)])
    table = table.filter(np.isin(table["id"].to_numpy(), np.concatenate([np.empty(0, np.int64), *scans])))
    pairs = np.zeros(len(table), PAIR_DTYPE)
    pairs["rank"], pairs["reference_rank"], pairs["step"] = rank, reference_rank, table["step"].to_numpy()
    pairs["value"] = pairs["reference_value"] = table["id"].to_numpy()
    pairs["op"] = pc.fill_null_forward(table["op"]).fill_null(0).to_numpy()
    recorded_steps: set[int] = set()
    operator_count = 0
    for ops in _iter_table_chunks_for_steps(suspect, rank, "ops", ["step", "kind"], steps):
        recorded_steps.update(ops["step"].unique().to_pylist())
        operator_count += pc.sum(pc.not_equal(ops["kind"], "view")).as_py()
    return pairs, recorded_steps, operator_count
