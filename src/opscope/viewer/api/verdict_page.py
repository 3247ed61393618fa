"""Routes of the start page: the verdict of the applicable analysis, and a plot along the run."""

import numpy as np
from rich.console import Console

from opscope.analysis.check.api import CheckResult, check
from opscope.analysis.compare.api import compare
from opscope.analysis.compare.result import CompareResult
from opscope.analysis.nan.api import find_nan
from opscope.analysis.nan.result import NanResult
from opscope.errors import OpscopeError
from opscope.report import check as check_report
from opscope.report import compare as compare_report
from opscope.report import formatters
from opscope.report import nan as nan_report
from opscope.store.run_reader import Run
from opscope.viewer.api.output_statistics import get_cached_output_statistics
from opscope.viewer.api.query_parameters import QueryParameters
from opscope.viewer.api.serializers import (
    JsonObject,
    serialize_operator,
    serialize_operator_with_source,
    serialize_tensor,
)
from opscope.viewer.run_snapshot import RunSnapshot

AnalysisResult = NanResult | CompareResult | CheckResult

_MAX_PLOT_POINTS = 600
_MAX_LISTED_ITEMS = 20
_MAX_DISPLAYED_TENSORS = 6
_CLIENT_RENDERED_ROWS = {"Where", "Source", "Inputs", "Output", "Values", "Path", "Other culprits", "Local error"}
"""Titles of the terminal report's rows that the front end renders itself, with links."""


def _run_compare_nan_or_check_analysis(snapshot: RunSnapshot) -> AnalysisResult | OpscopeError:
    """Compare the runs if there are two. Otherwise search for a NaN, and without one use the float64 check, if
    recorded.
    """
    try:
        if snapshot.reference:
            return compare(snapshot.reference, snapshot.run, **snapshot.options)
        nan_result = find_nan(snapshot.run)
        if nan_result.tensor or not snapshot.run.metadata["options"].get("check"):
            return nan_result
        check_result = check(snapshot.run)
        return nan_result if check_result.verdict == "clean" and nan_result.gaps else check_result
    except OpscopeError as error:
        return error


def get_cached_analysis_result(snapshot: RunSnapshot) -> AnalysisResult | OpscopeError:
    """Return the cached result for `snapshot`. An error is returned instead of raised, so that the run can still be
    browsed.
    """
    return snapshot.get_or_compute("result", lambda: _run_compare_nan_or_check_analysis(snapshot))


def _serialize_nan_result(result: NanResult) -> JsonObject:
    origin, tensor = result.origin, result.tensor
    tensors = []
    if origin and tensor:
        names, inputs = origin.get_input_names(), origin.inputs
        tensors = [
            serialize_tensor(inputs[slot], title=names.get(slot))
            for slot in origin.get_dependency_slots(tensor.slot or 0)
        ]
    tensors = tensors[:_MAX_DISPLAYED_TENSORS] + ([serialize_tensor(tensor, title="result")] if tensor else [])
    return {
        "culprit": origin and serialize_operator_with_source(origin, result.run),
        "tensors": tensors,
        "path": serialize_propagation_path(result),
    }


def serialize_propagation_path(result: NanResult) -> list[JsonObject]:
    entries = [entry for index, entry in enumerate(result.path) if entry.op.kind != "view" or not index]
    return elide_middle_rows(
        [
            serialize_operator(entry.op) | {"remark": formatters.format_non_finite_counts(entry.tensor)}
            for entry in entries
        ]
    )


def elide_middle_rows(rows: list[JsonObject]) -> list[JsonObject]:
    """Replace the middle of a long list of `rows` with one row that has the omitted count."""
    omitted_count = len(rows) - _MAX_LISTED_ITEMS
    return [*rows[: _MAX_LISTED_ITEMS - 5], {"skipped": omitted_count}, *rows[-5:]] if omitted_count > 1 else rows


def _serialize_compare_result(result: CompareResult) -> JsonObject:
    plot = {"is_empty": not len(result.pairs)}
    if not result.culprits:
        return plot
    first_culprit, sides = result.culprits[0], {True: "reference", False: None}
    side = sides[first_culprit.in_reference]
    tensors = [(first_culprit.reference_tensor, "reference"), (first_culprit.tensor, None)]
    tensors = [(first_culprit.tensor, side)] if first_culprit.tensor is first_culprit.reference_tensor else tensors
    return plot | {
        "culprit": serialize_operator_with_source(first_culprit.op, result.suspect, side),
        "counterpart": first_culprit.counterpart
        and serialize_operator(first_culprit.counterpart, sides[not first_culprit.in_reference]),
        "tensors": [serialize_tensor(tensor, side, side or "suspect") for tensor, side in tensors if tensor],
        "further": [
            serialize_operator(culprit.op, sides[culprit.in_reference]) | {"remark": culprit.reason}
            for culprit in result.culprits[1:_MAX_LISTED_ITEMS]
        ],
    }


def _serialize_check_result(result: CheckResult) -> JsonObject:
    remarks = [f"{entry.own.error:.1e} ({entry.own.allowed:.1e} allowed)" for entry in result.ranking]
    first_entry = result.ranking[0] if result.culprit else None
    return {
        "culprit": first_entry and serialize_operator_with_source(first_entry.op, result.run),
        "tensors": [serialize_tensor(first_entry.op.outputs[first_entry.slot], title="result")] if first_entry else [],
        "further": [
            serialize_operator(entry.op) | {"remark": remark}
            for entry, remark in zip(result.ranking, remarks, strict=True)
        ],
    }


def _serialize_missing_verdict(run: Run, error: OpscopeError) -> JsonObject:
    is_empty = not len(run.read_table("ops", ["id"]))
    response = {"kind": None, "is_empty": is_empty, "has_summaries": bool(run.summaries)}
    if is_empty and run.state == "live":
        return response | {"title": "No operator has run yet.", "rows": []}
    return response | {"title": "There is no verdict.", "rows": [["Reason", str(error)]]}


def get_verdict(snapshot: RunSnapshot, _: QueryParameters) -> JsonObject:
    result = get_cached_analysis_result(snapshot)
    if isinstance(result, OpscopeError):
        return _serialize_missing_verdict(snapshot.run, result)
    if isinstance(result, NanResult):
        kind, verdict, details = "nan", nan_report.render_report(result), _serialize_nan_result(result)
    elif isinstance(result, CompareResult):
        kind, verdict, details = "compare", compare_report.render_report(result), _serialize_compare_result(result)
    else:
        kind, verdict, details = "check", check_report.render_report(result), _serialize_check_result(result)
    client_rendered_rows, console = (
        _CLIENT_RENDERED_ROWS | ({"Error"} if kind == "compare" else set()),
        Console(width=1 << 14, color_system=None, force_jupyter=False),
    )
    text_rows = (row for row in verdict.rows if row[1] is not None and row[0] not in client_rendered_rows)
    rows = [
        [title, row if isinstance(row, str) else formatters.render_to_string(row or "", console)]
        for title, row in text_rows
    ]
    return {
        "kind": kind,
        "title": verdict.title,
        "is_finding": verdict.is_finding,
        "is_inconclusive": verdict.is_inconclusive,
        "rows": rows,
        "replay": verdict.replay,
        "result": result.as_json(),
    } | details


def _find_argmax_per_bucket(values: np.ndarray) -> np.ndarray:
    """Split `values` into at most `_MAX_PLOT_POINTS` buckets, and return the index of the maximum in each."""
    bucket_size = -(-len(values) // _MAX_PLOT_POINTS) or 1
    padded = np.append(np.nan_to_num(values, nan=-1.0), np.full(-len(values) % bucket_size, -2.0))
    indices: np.ndarray = padded.reshape(-1, bucket_size).argmax(1) + np.arange(0, len(padded), bucket_size)
    return indices


def _build_downsampled_plot_data(
    measure: str, operator_ids: np.ndarray, steps: np.ndarray, values: np.ndarray, is_non_finite: np.ndarray
) -> JsonObject:
    peak_indices, marker_indices = (
        _find_argmax_per_bucket(values),
        _find_argmax_per_bucket(is_non_finite.astype(np.float64)),
    )
    step_numbers, step_starts = np.unique(steps, return_index=True)
    return {
        "measure": measure,
        "ops": operator_ids[peak_indices].tolist(),
        "sizes": [value if 0 <= value < np.inf else None for value in values[peak_indices].tolist()],
        "flawed": operator_ids[marker_indices[is_non_finite[marker_indices]]].tolist(),
        "steps": list(zip(step_numbers.tolist(), operator_ids[step_starts].tolist(), strict=True))
        if len(step_numbers) <= _MAX_LISTED_ITEMS
        else [],
    }


def _find_culprit_rank_and_operator_id(result: AnalysisResult | OpscopeError) -> tuple[int, int | None] | None:
    """Return the culprit's rank and the operator id at which the plot marks it. A weight or an input is marked at its
    first use.
    """
    culprit = result.origin if isinstance(result, NanResult) else getattr(result, "culprit", None)
    operator_id = culprit.id if culprit else None
    if isinstance(result, CompareResult) and result.culprits and len(result.pairs):
        culprit_pair = result.pairs[result.culprit_at]
        return int(culprit_pair["rank"]), int(culprit_pair["op"]) if operator_id is None or result.culprits[
            0
        ].in_reference else operator_id
    if isinstance(result, NanResult) and operator_id is None and result.path:
        return result.path[0].op.rank, result.path[0].op.id
    return (culprit.rank, operator_id) if culprit else None


def build_error_or_magnitude_plot(snapshot: RunSnapshot, query: QueryParameters) -> JsonObject:
    """Return the plot for the `rank` parameter, by default the culprit's rank."""
    result, run = get_cached_analysis_result(snapshot), snapshot.run
    culprit_rank, culprit_id = _find_culprit_rank_and_operator_id(result) or (min(run.ranks, default=0), None)
    rank = run.resolve_rank(query.get_integer("rank")) if query.get_text("rank") else culprit_rank
    location = {"rank": rank, "culprit": culprit_id if rank == culprit_rank else None}
    if isinstance(result, CompareResult):
        pairs = result.pairs[result.pairs["rank"] == rank]
        pairs = pairs[np.lexsort((-pairs["error"], pairs["op"]))]
        pairs = pairs[np.unique(pairs["op"], return_index=True)[1]]  # Keep the largest error of each operator.
        return (
            _build_downsampled_plot_data(
                "relative L2 error", pairs["op"], pairs["step"], pairs["error"], np.isinf(pairs["error"])
            )
            | location
        )
    if isinstance(result, CheckResult):
        table = result.table().sort_by("op")
        is_selected_rank = table["rank"].to_numpy() == rank
        ops, steps, errors = (table[name].to_numpy()[is_selected_rank] for name in ("op", "step", "error"))
        return (
            _build_downsampled_plot_data("local error against float64", ops, steps, errors, np.isinf(errors)) | location
        )
    statistics = get_cached_output_statistics(snapshot, run, rank)
    return (
        _build_downsampled_plot_data(
            "largest magnitude",
            statistics.ids,
            statistics.steps,
            statistics.max_magnitudes,
            statistics.nan_counts + statistics.inf_counts > 0,
        )
        | location
    )
