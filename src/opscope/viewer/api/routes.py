"""The table of API routes, by their name in the URL."""

from collections.abc import Callable

from opscope.store.run_reader import Run
from opscope.viewer.api import operator_page, operator_table, summaries_and_hits, tensor_inspector, verdict_page
from opscope.viewer.api.query_parameters import QueryParameters
from opscope.viewer.api.serializers import JsonObject
from opscope.viewer.run_snapshot import RunSnapshot


def _get_run_display_name(run: Run) -> str:
    """Return the directory name of `run`, or its target if `compare --on` named the directory "reference" or
    "suspect".
    """
    directory_name = run.path.absolute().name
    return (directory_name in ("reference", "suspect") and run.ranks and run.metadata.get("target")) or directory_name


def get_run_state(snapshot: RunSnapshot, _: QueryParameters) -> JsonObject:
    """Return the names and states of the runs. It reads no table, because the page polls it every second."""
    runs = {"run": snapshot.run, "reference": snapshot.reference}
    descriptions = {
        name: run and {"name": _get_run_display_name(run), "state": run.state} for name, run in runs.items()
    }
    return descriptions | {"version": snapshot.version, "ranks": snapshot.run.ranks}


ROUTES: dict[str, Callable[[RunSnapshot, QueryParameters], JsonObject]] = {
    "state": get_run_state,
    "answer": verdict_page.get_verdict,
    "profile": verdict_page.build_error_or_magnitude_plot,
    "operators": operator_table.list_operators,
    "modules": operator_table.build_module_tree_with_counts,
    "operator": operator_page.get_operator_details,
    "history": operator_page.get_operator_history,
    "summaries": summaries_and_hits.list_summaries,
    "summary": summaries_and_hits.get_summary,
    "hits": summaries_and_hits.list_hits,
    "tensor": tensor_inspector.get_tensor_details,
    "plane": tensor_inspector.compute_tensor_heat_map,
    "pick": tensor_inspector.find_heat_map_cell_peak_index,
    "values": tensor_inspector.format_elements_around_index,
    "histogram": tensor_inspector.get_magnitude_histogram,
    "find": tensor_inspector.find_extreme_or_non_finite_element,
}
