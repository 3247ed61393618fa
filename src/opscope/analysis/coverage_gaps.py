"""Coverage gaps and the verdict of a single-run analysis: without a finding, any gap makes it inconclusive."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from opscope.analysis.recording_completeness import describe_incomplete_recording
from opscope.analysis.suggested_commands import format_command, format_path_argument
from opscope.store.run_reader import Run
from opscope.text.plurals_and_suggestions import format_count

RunVerdict = Literal["found", "clean", "inconclusive"]

_MAX_LISTED_TYPES = 3


@dataclass(frozen=True)
class CoverageGap:
    """A part of the program that was not examined, although no filter excluded it."""

    description: str
    remedy: str
    """The action that would close the gap, with its command line."""


def decide_verdict(has_finding: bool, gaps: list[CoverageGap]) -> RunVerdict:
    return "found" if has_finding else "inconclusive" if gaps else "clean"


def serialize_verdict(verdict: RunVerdict, gaps: list[CoverageGap]) -> dict[str, Any]:
    return {"verdict": verdict, "gaps": [asdict(gap) for gap in gaps]}


def get_script_name(run: Run) -> str:
    """Return the recorded script's file name, or a placeholder if the run did not come from a script."""
    program = str(run.metadata.get("program"))
    return format_path_argument(program) if program.endswith(".py") and program != "__main__.py" else "SCRIPT"


def format_record_command(run: Run, *options: str) -> str:
    return format_command("record", "-o", "NEW_RUN", *options, get_script_name(run))


def format_type_counts(operator_counts: dict[str, int]) -> str:
    """List the first types of `operator_counts`, each with its count."""
    entries = [f"{type_name} ({count:,})" for type_name, count in operator_counts.items()]
    omitted_count = len(entries) - _MAX_LISTED_TYPES
    suffix = f" and {format_count(omitted_count, 'more type')}" if omitted_count > 0 else ""
    return ", ".join(entries[:_MAX_LISTED_TYPES]) + suffix


def find_run_gaps_with_remedies(
    run: Run, command_name: str, *record_options: str, ignores_early_end: bool = False
) -> list[CoverageGap]:
    """Return the gaps of the recording itself. `record_options` are those that `command_name` needs."""
    descriptions = describe_incomplete_recording(run, ignores_early_end)
    remedy = _suggest_coverage_gap_remedy(run, command_name, record_options) if descriptions else ""
    return [CoverageGap(description, remedy) for description in descriptions]


def _suggest_coverage_gap_remedy(run: Run, command_name: str, record_options: tuple[str, ...]) -> str:
    if run.state == "live":
        return f"Repeat `opscope {command_name}` when the recording has ended."
    if "dump" in run.metadata:
        return "Import a complete dump: opscope import"
    record_command = format_record_command(run, *record_options)
    if run.state == "incomplete":
        return f"Record with more space or a larger --max-size, or select fewer steps with --steps: {record_command}"
    if run.state == "killed" or any(stream.metadata.get("failed") for stream in run.process_streams):
        return f"Record an execution that reaches its end: {record_command}"
    return f"Record the program from its start: {record_command}"
