"""The `opscope watch` and `opscope tensorboard` commands."""

from pathlib import Path
from typing import Annotated

import typer

from opscope.cli import output
from opscope.text.plurals_and_suggestions import format_count
from opscope.text.warnings_and_progress import escape_control_characters
from opscope.watchpoints.rule_keywords_and_types import HARMFUL_NAN


def run_watchpoint_rules_command(
    run: output.RunPathArgument,
    rules: Annotated[
        list[str] | None, typer.Argument(metavar="[RULE]...", help="Such as 'max > 1e4 in blocks.*'.")
    ] = None,
    ray: output.RayOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Apply rules to a stored run. Without RULE, list the hits of the rules that were active during recording."""
    from opscope.watchpoints.rule_parser import parse_rules

    parsed_rules = parse_rules(rules or [])
    with output.show_spinner("Applying the rules"):
        from opscope.analysis.recorded_content_counts import get_filter_options
        from opscope.analysis.stored_run_watchpoints import watch as watch_run
        from opscope.analysis.suggested_commands import format_replay_command
        from opscope.formats.importer.api import open_run
        from opscope.report.watch import format_watch_result_lines

        opened_run = open_run(run)
        result = watch_run(opened_run, *parsed_rules, ray=ray)
    operator_hits = (hit for hit in result.hits if hit.op is not None and hit.role != "loss")
    first_hit = min(operator_hits, key=lambda hit: not hit.rule.startswith(HARMFUL_NAN), default=None)
    replay = first_hit and format_replay_command(opened_run, opened_run.find_op(first_hit.op or 0, first_hit.rank))
    if as_json:
        output.print_json(result.as_json() | {"replay": replay})
    else:
        filters = " ".join(f"--{name} {value}" for name, value in get_filter_options(opened_run).items())
        lines = [
            *format_watch_result_lines(result),
            *[f"Only what these filters selected: {filters}"] * bool(filters),
        ]
        print(*map(escape_control_characters, lines + ["", f"Replay it: {replay}"] * bool(replay)), sep="\n")
    raise typer.Exit(output.EXIT_STATUSES[result.verdict])


def run_tensorboard_export_command(
    run: output.RunPathArgument,
    output_directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="The output directory for the event files.", show_default=False)
    ],
    ops: Annotated[
        str | None, typer.Option(metavar="SCOPE", help="Also these tensors' statistics: 'in blocks.*', 'on gradients'.")
    ] = None,
) -> None:
    """Write a run's summaries, and operators' statistics over its steps, as TensorBoard events."""
    with output.show_spinner("Writing the events"):
        from opscope.analysis.stored_run_watchpoints import write_tensorboard

        value_count = write_tensorboard(run, output_directory, ops)
    print(escape_control_characters(f"Wrote {format_count(value_count, 'value')} to {output_directory}."))
