"""Combine the culprits, the verified results and the completeness of both runs into one verdict."""

from collections.abc import Sequence
from typing import Literal

from opscope.analysis.compare.verdict.iteration_count_mismatch import describe_unpaired_work
from opscope.analysis.compare.verdict.verified_result_counts import GapKind, ResultSummary
from opscope.analysis.coverage_gaps import CoverageGap, find_run_gaps_with_remedies
from opscope.analysis.suggested_commands import format_command, format_path_argument
from opscope.recording.options import IntegerRanges
from opscope.store.run_reader import Run
from opscope.text.plurals_and_suggestions import format_count

Verdict = Literal["identical", "rounding", "diverged", "inconclusive"]

_PAIRING_REMEDY = (
    "Have both programs produce the same complete results in the same step. If they call their models "
    "differently, record both with: opscope record --manual-steps"
)


def decide_verdict(has_culprit: bool, gaps: Sequence[CoverageGap], has_difference: bool) -> Verdict:
    return "diverged" if has_culprit else "inconclusive" if gaps else "rounding" if has_difference else "identical"


def find_recording_gaps(reference: Run, suspect: Run, last_step: int | None = None) -> list[CoverageGap]:
    """Return what either run lacks of its program. An end after `last_step` is no gap."""
    gaps = []
    for side, run in (("reference", reference), ("suspect", suspect)):
        ignores_early_end = last_step is not None and all(
            last_step <= max(run.read_table("steps", ["step"], rank)["step"].to_pylist(), default=-1)
            for rank in run.ranks
        )
        gaps += [
            CoverageGap(f"In the {side}: {gap.description}", gap.remedy)
            for gap in find_run_gaps_with_remedies(run, "compare", ignores_early_end=ignores_early_end)
        ]
    return gaps


def report_unpaired_steps_as_gaps(reference: Run, suspect: Run, summary: ResultSummary) -> list[CoverageGap]:
    """Return the work in steps that only one run has, unless it is further iterations of their loop."""
    descriptions = describe_unpaired_work(reference, suspect, summary)
    return [CoverageGap(description, _PAIRING_REMEDY) for description in descriptions]


def report_missing_selected_steps(
    selection: IntegerRanges, reference_steps: list[int], suspect_steps: list[int]
) -> list[CoverageGap]:
    """Return a gap if `selection` names a step that only one run holds. An open range names only its start."""
    if set(reference_steps).isdisjoint(suspect_steps):
        return []
    named = selection.reduce_open_ranges_to_start()
    if missing := sorted(step for step in set(reference_steps) ^ set(suspect_steps) if step in named):
        side = "reference" if missing[0] in reference_steps else "suspect"
        remedy = "Select only steps that both runs contain: opscope compare --steps LIST"
        return [CoverageGap(f"Only the {side} contains the selected step {missing[0]}.", remedy)]
    return []


def report_rank_count_mismatch(reference: Run, suspect: Run) -> list[CoverageGap]:
    if len(reference.ranks) == len(suspect.ranks) or any(
        "ranks" in run.metadata["options"] for run in (reference, suspect)
    ):
        return []
    counts = f"The reference has {format_count(len(reference.ranks), 'rank')}, and the suspect {len(suspect.ranks):,}"
    remedy = "Record the same ranks of both programs: opscope record --ranks LIST"
    return [CoverageGap(f"{counts}. The results of the other ranks have no counterpart.", remedy)]


def report_unverified_results_as_gaps(summary: ResultSummary, reference: Run, suspect: Run) -> list[CoverageGap]:
    """Return one gap for each kind of unverified result, the earliest first."""
    runs = format_path_argument(reference.path), format_path_argument(suspect.path)
    verified_steps = summary.steps_before_first_unverified
    examples = sorted(summary.examples.values(), key=lambda example: example.step)
    can_store_elements = len(reference.ranks) == len(suspect.ranks) and not (
        reference.has_tensors and suspect.has_tensors
    )
    gaps = [
        CoverageGap(example.description, _suggest_coverage_gap_remedy(example.kind, runs, can_store_elements))
        for example in examples
    ]
    if verified_steps and gaps:
        selection = f"{verified_steps[0]}-{verified_steps[-1]}" if len(verified_steps) > 1 else verified_steps[0]
        remedy = f"Limit the comparison to the verified steps: {format_command('compare', *runs, '--steps', selection)}"
        gaps = [CoverageGap(gap.description, remedy) for gap in gaps]
    if not (gaps or summary.verified_steps or summary.ignored_count):
        gaps.append(CoverageGap("No result of the suspect could be paired with one of the reference.", _PAIRING_REMEDY))
    return gaps


def _suggest_coverage_gap_remedy(kind: GapKind, runs: tuple[str, str], can_store_elements: bool) -> str:
    if kind == "unbounded":
        return (
            "Record both runs in a higher precision, or state the error that you accept: "
            f"{format_command('compare', *runs, '--rtol', 'X')}"
        )
    if not can_store_elements:
        return _PAIRING_REMEDY
    return "Store the elements in both runs: opscope record --tensors"
