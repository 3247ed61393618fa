"""Register the commands, and convert exceptions to exit statuses."""

import sys
import traceback
from typing import Annotated

import typer

from opscope.cli import (
    check,
    compare,
    copy_run,
    debug,
    demo,
    describe,
    export,
    import_dump,
    nan,
    query,
    record,
    replay,
    show,
    view,
    watch,
)
from opscope.cli.output import EXIT_INCONCLUSIVE
from opscope.errors import OpscopeError
from opscope.session.child_process_session import close_child_session
from opscope.text.warnings_and_progress import escape_control_characters
from opscope.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for name, program_command in (("record", record.run_record_command), ("debug", debug.run_debug_command)):
    app.command(name, context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})(
        program_command
    )
for name, command in (
    ("nan", nan.run_nan_command),
    ("compare", compare.run_compare_command),
    ("check", check.run_check_command),
    ("replay", replay.run_replay_command),
    ("describe", describe.run_describe_command),
    ("watch", watch.run_watchpoint_rules_command),
    ("tensorboard", watch.run_tensorboard_export_command),
    ("view", view.run_view_command),
    ("show", show.run_show_command),
    ("query", query.run_query_command),
    ("export", export.run_export_command),
    ("copy", copy_run.run_copy_command),
    ("demo", demo.run_demo_command),
):
    app.command(name)(command)
app.command("import")(import_dump.run_import_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"opscope {__version__}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Record the output of every operator of a neural network, and identify the operator that caused a numerical fault.

    Exit status: 0 nothing found, 1 something found, 2 inconclusive or invalid input.
    """


def main() -> None:
    if sys.argv[1:2] != ["record"]:
        # If a recorded program started this command, the operators that an analysis reruns must not join its run.
        close_child_session()
    try:
        app(prog_name="opscope")
    except OpscopeError as error:
        print("opscope: error:", "\n".join(map(escape_control_characters, str(error).splitlines())), file=sys.stderr)
        sys.exit(EXIT_INCONCLUSIVE)
    except Exception:
        traceback.print_exc()
        sys.exit(EXIT_INCONCLUSIVE)  # Python's default status, 1, would mean "found".
