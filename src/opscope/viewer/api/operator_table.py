"""Routes for the operator table and the module tree of a rank."""

from collections import defaultdict
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.analysis.compare.result import CompareResult
from opscope.errors import UsageError
from opscope.report import formatters
from opscope.store.run_reader import Run
from opscope.viewer.api.output_statistics import find_row_indices, get_cached_output_statistics
from opscope.viewer.api.query_parameters import QueryParameters
from opscope.viewer.api.serializers import JsonObject
from opscope.viewer.api.verdict_page import get_cached_analysis_result
from opscope.viewer.run_snapshot import RunSnapshot

PAGE_SIZE = 100
_SEARCHED_COLUMNS = ("type", "name", "module", "file", "source", "caller_file", "caller_source")
_MAX_MODULES = 20_000


def _read_operators(run: Run, rank: int) -> pa.Table:
    """Return the operators of `rank`, with the innermost source line in `file`, `line` and `source`."""
    names = ["id", "step", "phase", "kind", "type", "name", "module", "outputs"]
    location_names = ["file", "line", "source"]
    ops = run.read_table("ops", [*names, *location_names, *(f"library_{name}" for name in location_names)], rank)
    has_caller = pc.not_equal(ops["library_file"], ops["file"]).fill_null(False)
    return pa.table(
        {name: ops[name] for name in names}
        | {name: pc.if_else(has_caller, ops[f"library_{name}"], ops[name]) for name in location_names}
        | {f"caller_{name}": ops[name] for name in ("file", "source")}
    )


def _build_operator_table(snapshot: RunSnapshot, rank: int) -> pa.Table:
    run = snapshot.run
    table = _read_operators(run, rank)
    statistics = get_cached_output_statistics(snapshot, run, rank)
    errors = np.full(len(table), -1.0)
    if snapshot.reference and isinstance(result := get_cached_analysis_result(snapshot), CompareResult):
        pairs, values = result.pairs[result.pairs["rank"] == rank], run.read_table("values", ["id", "op"], rank)
        producer_ids = np.append(values["op"].fill_null(-1).to_numpy(), -1)[
            find_row_indices(values["id"].to_numpy(), pairs["value"])
        ]
        rows = find_row_indices(statistics.ids, producer_ids)
        np.maximum.at(errors, rows[rows >= 0], pairs["error"][rows >= 0])
    measures = {
        "largest": pa.array(statistics.max_magnitudes, from_pandas=True),
        "nan": statistics.nan_counts,
        "inf": statistics.inf_counts,
    }
    non_finite_counts = pa.array(statistics.nan_counts + statistics.inf_counts, mask=~statistics.is_scanned)
    columns = dict(zip(table.column_names, table.columns, strict=True)) | measures
    return pa.table(columns | {"error": pa.array(errors, mask=errors < 0), "flaws": non_finite_counts})


def _compute_search_term_row_mask(table: pa.Table, term: str) -> pa.ChunkedArray:
    """Return a mask of the rows of `table` that contain `term`. Each distinct string is searched once."""
    masks = [pc.equal(table["id"], int(term))] if term.isascii() and term.isdecimal() and len(term) < 19 else []
    for name in _SEARCHED_COLUMNS:
        distinct = table[name].unique()
        masks.append(pc.is_in(table[name], distinct.filter(pc.match_substring(distinct, term, ignore_case=True))))
    return reduce(pc.or_, masks)


def _filter_operator_table_by_query(snapshot: RunSnapshot, query: QueryParameters) -> pa.Table:
    rank = snapshot.run.resolve_rank(query.get_integer("rank"))
    table = snapshot.get_or_compute(("operators", rank), lambda: _build_operator_table(snapshot, rank))
    conditions = [
        pc.field(name) == value
        for name, value in (("step", query.get_integer("step")), ("phase", query.get_text("phase")))
        if value is not None
    ]
    if query.get_text("flawed"):
        conditions.append(pc.field("flaws") > 0)
    if not query.get_text("views"):
        conditions.append(pc.field("kind") != "view")
    table = table.filter(reduce(pc.Expression.__and__, conditions)) if conditions else table
    for term in (query.get_text("q") or "").split()[:8]:
        table = table.filter(_compute_search_term_row_mask(table, term))
    return table


def list_operators(snapshot: RunSnapshot, query: QueryParameters) -> JsonObject:
    table, run = _filter_operator_table_by_query(snapshot, query), snapshot.run
    if module := query.get_text("module"):
        table = table.filter(pc.or_(pc.equal(table["module"], module), pc.starts_with(table["module"], f"{module}.")))
    sort_key, start = query.get_text("sort") or "id", query.get_integer("from") or 0
    if sort_key not in table.column_names or sort_key == "outputs":
        raise UsageError(f"the operators cannot be sorted by {sort_key[:40]!r}")
    order = "descending" if query.get_text("descending") else "ascending"
    is_sorted = (sort_key, order) == ("id", "ascending")
    page = (
        table[start : start + PAGE_SIZE]
        if is_sorted
        else table.take(pc.sort_indices(table, [(sort_key, order)])[start : start + PAGE_SIZE])
    )
    rank, rows = run.resolve_rank(query.get_integer("rank")), page.to_pylist()
    for row in rows:
        first_output = next((run.find_tensor(value_id, rank) for value_id in row.pop("outputs")), None)
        row |= {"rank": rank, "file": row["file"] and formatters.shorten_path(row["file"])}
        row |= {"dtype": first_output and first_output.dtype, "shape": first_output and first_output.shape}
    return {"rows": rows, "total": len(table), "from": start, "page": PAGE_SIZE}


def build_module_tree_with_counts(snapshot: RunSnapshot, query: QueryParameters) -> JsonObject:
    """Return the modules in order of first execution. The counts of each include its submodules."""
    aggregations = [("id", "count"), ("id", "min"), ("nan", "sum"), ("inf", "sum"), ("error", "max")]
    rows = (
        _filter_operator_table_by_query(snapshot, query)
        .group_by("module")
        .aggregate(aggregations)
        .sort_by("id_min")[:_MAX_MODULES]
    )
    tree: defaultdict[str, JsonObject] = defaultdict(lambda: {"count": 0, "nan": 0, "inf": 0, "error": None})
    for row in rows.to_pylist():
        names = (row["module"] or "").split(".")[:64]
        for path in dict.fromkeys(["", *(".".join(names[: depth + 1]) for depth in range(len(names)))]):
            node = tree[path]
            node |= {
                "count": node["count"] + row["id_count"],
                "nan": node["nan"] + row["nan_sum"],
                "inf": node["inf"] + row["inf_sum"],
            }
            node["error"] = max(
                (error for error in (node["error"], row["error_max"]) if error is not None), default=None
            )
    return {"modules": [node | {"path": path} for path, node in tree.items()]}
