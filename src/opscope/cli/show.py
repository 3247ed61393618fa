"""The `opscope show` command."""

from dataclasses import asdict

from opscope.cli import output


def run_show_command(
    run: output.RunPathArgument,
    op: output.OperatorIdArgument = None,
    rank: output.RankOption = None,
    ray: output.RayOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Show an overview of a run, or one operator with its tensors."""
    from opscope.analysis.run_overview import compute_run_overview
    from opscope.analysis.task_executors import create_executor
    from opscope.formats.importer.api import open_run
    from opscope.report.run_operator_query_reports import render_operator_details, render_run_overview

    opened_run = open_run(run)
    if op is None:
        with output.show_spinner("Reading the run"):
            overview = compute_run_overview(opened_run, create_executor(ray))
        output.print_json(asdict(overview)) if as_json else output.print_report(render_run_overview(overview))
        return
    operator = opened_run.op(op, rank)
    if as_json:
        tensors = {side: [tensor.as_json() for tensor in getattr(operator, side)] for side in ("inputs", "outputs")}
        output.print_json(operator.as_json() | tensors)
    else:
        output.print_report(
            render_operator_details(operator, any(map(opened_run.has_stored_elements, operator.outputs[:1])))
        )
