"""The `opscope debug` command."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from opscope.cli.view import PortOption, print_viewer_url
from opscope.recording.script_runner import ScriptRunner


def run_debug_command(
    program: Annotated[list[str], typer.Argument(metavar="SCRIPT.py [ARGS]...", help="Or -m MODULE [ARGS]...")],
    watch: Annotated[list[str] | None, typer.Option(metavar="RULE", help="Stop where this rule hits.")] = None,
    out: Annotated[
        Path | None, typer.Option("-o", "--out", metavar="RUN", help="The output directory for the last steps.")
    ] = None,
    view: Annotated[
        bool, typer.Option("--view", help="Control the debugger from the viewer instead of a prompt.")
    ] = False,
    port: PortOption = 0,
) -> None:
    """Run a Python program under a debugger that steps by operator, shows tensors and stops at watchpoints."""
    from opscope.formats.exporter.post_recording_export_config import resolve_options_without_export
    from opscope.session.api import Recording

    target = ScriptRunner(program)
    if out is None:
        out = Path(tempfile.mkdtemp(prefix="opscope-"))
        atexit.register(shutil.rmtree, out, ignore_errors=True)
    options = resolve_options_without_export(
        {"out": out, "watch": watch or None, "on_hit": "pause", "tensors": True, "last": 2}
    )
    from opscope.debugger.command_prompt import DebuggerPrompt
    from opscope.debugger.session import Session

    recording = Recording(options, target.user_code_path)
    recording.records_children = False  # The terminal can control only one process.
    with recording:
        recorder = recording.start()
        if view:
            from opscope.viewer.debugger_controller import WebDebuggerController
            from opscope.viewer.run_snapshot import SnapshotSource
            from opscope.viewer.server import Viewer

            driver = WebDebuggerController()
            session = driver.session = Session(recorder, driver.run_debugger_command_loop)
            print_viewer_url(Viewer(SnapshotSource(recording.path), port=port, driver=driver).url)
        else:
            session = Session(recorder, DebuggerPrompt().run_debugger_command_loop)
        session.pause_program_in_debugger("start")
        try:
            target.run_program()
        finally:
            recorder.call_locked_with_error_handling(recorder.watchpoint_monitor.check_harmful_nan_rule, True)  # type: ignore[union-attr]
            recorder.run_deferred_actions()
            session.pause_program_in_debugger(
                "end", recorder.next_operator_id - 1 if target.has_failed and recorder.next_operator_id else None
            )
