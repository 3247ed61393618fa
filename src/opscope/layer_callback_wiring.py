"""Give lower layers the functions that they need from higher layers.

`import opscope` installs these callbacks, so they exist in every process, including recorded child processes. Each
imports its implementation when it is first called.
"""

from typing import TYPE_CHECKING

from opscope.recording.watchpoint_injected_dependencies import WatchpointCallbacks
from opscope.text.notebook_display import NotebookDisplayMixin

if TYPE_CHECKING:
    from pathlib import Path

    from opscope.recording.recorder import Recorder
    from opscope.store.hit_and_summary_events import Hit


def _find_harmful_nan_hit(run_directory: "Path", rank: int) -> "Hit | None":
    from opscope.analysis.stored_run_watchpoints import find_harmful_nan_hit

    return find_harmful_nan_hit(run_directory, rank)


def _pause_at_hit(recorder: "Recorder", hit: "Hit") -> None:
    from opscope.debugger.command_prompt import pause_at_hit

    pause_at_hit(recorder, hit)


def _create_mime_bundle(subject: object) -> dict[str, str]:
    from opscope.report.notebook_html import create_mime_bundle

    return create_mime_bundle(subject)


def _format_plain_report(subject: object) -> str:
    from opscope.report.notebook_html import format_plain_report

    return format_plain_report(subject)


def install_cross_layer_callbacks() -> None:
    WatchpointCallbacks.find_harmful_nan_hit = _find_harmful_nan_hit
    WatchpointCallbacks.pause_at_hit = _pause_at_hit
    NotebookDisplayMixin._create_mime_bundle = _create_mime_bundle
    NotebookDisplayMixin._format_plain_report = _format_plain_report
