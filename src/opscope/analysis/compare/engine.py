"""Compare two runs rank by rank, and merge the results into one `CompareResult`."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from opscope.analysis.compare.alignment.compared_value_pair_table import PAIR_DTYPE
from opscope.analysis.compare.alignment.identical_rank_fast_path import is_rank_identical
from opscope.analysis.compare.alignment.run_similarity_check import (
    RunOverlap,
    UnrelatedRunsError,
    pair_step_or_rank_indices,
)
from opscope.analysis.compare.alignment.step_alignment import StepRangePair, align_step_groups
from opscope.analysis.compare.alignment.user_mapping import UserMapping
from opscope.analysis.compare.attribution.culprits import Culprit, CulpritCollector
from opscope.analysis.compare.compared_value_counts import count_compared_values, uses_dump_profile
from opscope.analysis.compare.comparison_config import ComparisonConfig
from opscope.analysis.compare.messages.finding_descriptions import format_relative_error
from opscope.analysis.compare.method_selection import (
    adjust_relation,
    classify_programs,
    is_pairing_conclusive,
    prefers_values,
)
from opscope.analysis.compare.profiles.replicas.cross_rank_attribution import (
    reassign_culprit_to_missed_sync,
    reassign_culprit_to_other_rank,
)
from opscope.analysis.compare.profiles.sharded.sharded_vs_single_process import ShardedRun, is_sharded_version_of_run
from opscope.analysis.compare.result import CompareResult, ComparisonCoverage
from opscope.analysis.compare.single_rank_comparison import RankResult, compare_rank
from opscope.analysis.compare.value_comparison import ValueComparison, compare_values, describe_value_comparison
from opscope.analysis.compare.verdict.iteration_count_mismatch import count_finished_steps
from opscope.analysis.compare.verdict.verdict_decision import (
    Verdict,
    decide_verdict,
    find_recording_gaps,
    report_missing_selected_steps,
    report_rank_count_mismatch,
    report_unpaired_steps_as_gaps,
    report_unverified_results_as_gaps,
)
from opscope.analysis.compare.verification.tensor_access import RankAccessor
from opscope.analysis.coverage_gaps import CoverageGap
from opscope.analysis.operator_rerunner import OperatorRerunner
from opscope.analysis.recorded_content_counts import require_non_empty_run
from opscope.analysis.suggested_commands import format_replay_command
from opscope.analysis.task_executors import LOCAL_EXECUTOR, TaskExecutor
from opscope.errors import UsageError
from opscope.numerics.tensor_difference import Tolerance
from opscope.recording.options import IntegerRanges
from opscope.store.coded_user_notes import Note, NoteCode
from opscope.store.run_reader import Run
from opscope.text.plurals_and_suggestions import format_count

_STEP_FILTER_OPTIONS = {"steps", "every", "last", "ranks"}
_MIN_RELATED_VALUE_COUNT = 2


def _collect_module_op_and_tensor_names(run: Run) -> set[str]:
    columns = (*run.read_table("ops", ["module", "type", "name"]).columns, run.read_table("marks", ["name"])["name"])
    return {name for column in columns for name in column.unique().to_pylist() if name}


class RunComparison:
    def __init__(
        self,
        reference: Run,
        suspect: Run,
        mapping: UserMapping,
        tolerance: Tolerance | None,
        rerun: bool | None,
        executor: TaskExecutor = LOCAL_EXECUTOR,
        *,
        selected_steps: IntegerRanges | None = None,
        exact: bool = False,
    ) -> None:
        self._selected_steps, self._exact = selected_steps, exact
        self._runs, self._executor = (reference, suspect), executor
        self._coverages = require_non_empty_run(reference, executor), require_non_empty_run(suspect, executor)
        if rerun not in (None, True, False):
            raise UsageError(f"rerun must be True or False, got {rerun!r}")
        for run in self._runs if rerun else ():
            if not run.has_tensors:
                raise UsageError(
                    f"a rerun needs tensors, and {run.path} contains only statistics. Record with --tensors."
                )
        if mapping.modules or mapping.ignore:
            mapping.validate_mapping_paths_exist(
                _collect_module_op_and_tensor_names(reference), _collect_module_op_and_tensor_names(suspect)
            )
        for run, ids in zip(self._runs, (mapping.operators, mapping.operators.values()), strict=True):
            for operator_id in ids:
                run.op(operator_id)
        self._mapping, self._tolerance, self._rerun = mapping, tolerance, rerun
        self._merged_result = RankResult([], RunOverlap(), OperatorRerunner(reference))
        self._culprits = CulpritCollector(mapping)
        self._pairing_gaps: list[CoverageGap] = []

    def compare_runs(self) -> CompareResult:
        """Pair the operators of the runs. Where their programs differ, match their values instead."""
        if not self._can_match_values():
            return self._compare_operators()
        try:
            result = self._compare_operators()
        except UnrelatedRunsError:
            comparison = compare_values(*self._accessors, self._step_ranges)
            if comparison.agreeing_count < _MIN_RELATED_VALUE_COUNT:
                raise
            return self._build_value_result(comparison)
        if result.verdict in ("identical", "rounding"):
            return result
        relation = adjust_relation(result, classify_programs(*self._accessors, self._step_ranges))
        if is_pairing_conclusive(result, relation):
            return result
        comparison = compare_values(*self._accessors, self._step_ranges)
        return self._build_value_result(comparison) if prefers_values(result, comparison, relation) else result

    def _can_match_values(self) -> bool:
        """Whether both runs are whole PyTorch programs, and the user has not defined what counts as a difference."""
        has_filters = any(coverage.filters.keys() - _STEP_FILTER_OPTIONS for coverage in self._coverages)
        is_redefined = self._tolerance or self._exact or self._mapping.ignore or self._mapping.operators
        return not (has_filters or is_redefined) and all(
            run.metadata.get("framework") == "pytorch" and not uses_dump_profile(run) and len(run.ranks) == 1
            for run in self._runs
        )

    @cached_property
    def _accessors(self) -> tuple[RankAccessor, RankAccessor]:
        reference, suspect = (RankAccessor(run, run.ranks[0]) for run in self._runs)
        return reference, suspect

    @cached_property
    def _step_ranges(self) -> list[StepRangePair]:
        return align_step_groups(*self._accessors, self._selected_steps)

    def _build_value_result(self, comparison: ValueComparison) -> CompareResult:
        suspect, pairs = self._accessors[1], comparison.pair_table.pairs
        counts = count_compared_values(suspect.run, suspect.rank, comparison.compared_scan_ids, pairs)
        overlap = RunOverlap()
        overlap.notes += describe_value_comparison(comparison, self._step_ranges)
        counts["weak"] = (
            0  # Rows are matched by position within them, although `pairs` cannot list them as whole tensors.
        )
        self._merged_result = RankResult(
            [],
            overlap,
            OperatorRerunner(suspect.run),
            bytearray(pairs.data),
            counts,
            comparison.steps,
            "",
            comparison.results,
        )
        self._culprits, self._pairing_gaps = CulpritCollector(self._mapping), []
        if comparison.culprit:
            self._culprits.add_culprit(comparison.culprit)
        return replace(self._build_result([suspect.rank]), positions=comparison.position_errors)

    def _compare_operators(self) -> CompareResult:
        (reference, suspect), merged_result = self._runs, self._merged_result
        if is_sharded_version_of_run(suspect, reference) or is_sharded_version_of_run(reference, suspect):
            return self._compare_sharded_run()
        ranks = pair_step_or_rank_indices(reference.ranks, suspect.ranks, "rank", merged_result.overlap.notes)
        config = self._build_comparison_config(*(coverage.steps for coverage in self._coverages))
        tasks = zip(ranks, ranks.values(), self._find_identical_ranks(config, ranks), strict=True)
        self._merge_rank_comparison_results(
            self._executor.map_tasks(partial(compare_rank, config), tasks, use_threads=False)
        )
        self._pairing_gaps += report_rank_count_mismatch(reference, suspect)
        if not (
            self._selected_steps or config.is_dump_comparison or any(coverage.filters for coverage in self._coverages)
        ):
            self._pairing_gaps += report_unpaired_steps_as_gaps(reference, suspect, merged_result.results)
        for rank in set(suspect.ranks) - set(ranks.values()):
            merged_result.counts.update(count_compared_values(suspect, rank, [], np.empty(0, PAIR_DTYPE)))
        return reassign_culprit_to_missed_sync(self._build_result(list(ranks.values())), self._executor)

    def _build_comparison_config(self, reference_steps: list[int], suspect_steps: list[int]) -> ComparisonConfig:
        selection = self._selected_steps
        steps = pair_step_or_rank_indices(
            reference_steps, suspect_steps, "step", [] if selection else self._merged_result.overlap.notes
        )
        if selection:
            selected = [step for step in steps.values() if step in selection]
            if not selected:
                raise UsageError(
                    f"steps={selection} selects no step that both runs contain: "
                    f"they share the steps from {min(steps.values())} to {max(steps.values())}"
                )
            steps = {reference_step: step for reference_step, step in steps.items() if step <= selected[-1]}
            self._pairing_gaps += report_missing_selected_steps(selection, reference_steps, suspect_steps)
            self._merged_result.overlap.notes.append(f"Only the selected steps were compared: {selection}.")
        return ComparisonConfig(
            *self._runs,
            self._mapping,
            self._tolerance,
            self._rerun,
            steps,
            selected_steps=selection,
            exact=self._exact,
            has_filters=any(coverage.filters.keys() - _STEP_FILTER_OPTIONS for coverage in self._coverages),
            has_same_length=count_finished_steps(self._runs[0]) == count_finished_steps(self._runs[1]),
        )

    def _compare_sharded_run(self) -> CompareResult:
        (reference, suspect), merged_result = self._runs, self._merged_result
        multi_rank_run = max(self._runs, key=lambda run: len(run.ranks))
        sharded_run = ShardedRun(multi_rank_run, self._executor)
        step_lists = [
            sharded_run.filter_completed_steps(run_coverage.steps) if run is multi_rank_run else run_coverage.steps
            for run, run_coverage in zip(self._runs, self._coverages, strict=True)
        ]
        config = replace(self._build_comparison_config(*step_lists), rerun=False, sharded_run=sharded_run)
        self._merge_rank_comparison_results([compare_rank(config, (reference.ranks[0], suspect.ranks[0], False))])
        merged_result.overlap.notes.append(
            f"The shards of {len(multi_rank_run.ranks):,} ranks were merged. Each merged tensor counts once."
        )
        result = self._build_result(suspect.ranks)
        return reassign_culprit_to_other_rank(result, self._executor) if multi_rank_run is suspect else result

    def _merge_rank_comparison_results(self, rank_results: Iterable[RankResult]) -> None:
        """Merge the results of ranks. Raise RunError if they show that the runs are unrelated."""
        for rank_result in rank_results:
            self._merged_result.merge_results(rank_result)
        self._culprits.merge_results(self._merged_result.culprits)
        self._merged_result.overlap.require_related_runs(
            *self._runs, self._merged_result.counts["compared"] + self._merged_result.counts["unverified"]
        )

    def _find_identical_ranks(self, config: ComparisonConfig, ranks: dict[int, int]) -> list[bool]:
        is_renamed = (
            config.mapping.modules or config.mapping.operators or list(config.steps) != list(config.steps.values())
        )
        if is_renamed or config.is_cross_runtime or config.is_dump_comparison:
            return [False] * len(ranks)
        return list(
            self._executor.map_tasks(partial(is_rank_identical, *self._runs, list(config.steps)), ranks.items())
        )

    def _build_notes(self, has_tensors: bool) -> list[Note]:
        notes = self._merged_result.overlap.notes + self._merged_result.overlap.describe_comparison_coverage_limits(
            *self._coverages
        )
        for side, run in zip(("reference", "suspect"), self._runs, strict=True):
            notes += [
                f"In the {side}: {note.text}" for note in run.coded_notes if note.code is NoteCode.OBSERVATION_ERROR
            ]
        if one_sided_count := self._merged_result.results.one_sided_reads.total():
            notes.append(f"{format_count(one_sided_count, 'value is', 'values are')} read by only one of the programs.")
        if self._merged_result.counts["harmless"]:
            notes.append("Where the programs use different operators, their values reconverge.")
        if (unverifiable_value_count := self._merged_result.counts["unverifiable"]) and not (
            has_tensors or self._culprits
        ):
            notes.append(
                f"Before that they differ widely, and statistics cannot detect a fault in "
                f"{format_count(unverifiable_value_count, 'value')}. "
                "Record with --tensors to check those."
            )
        if self._merged_result.first_branch_location and not self._culprits:
            notes.append(
                f"Rounding changed a discrete selection {self._merged_result.first_branch_location}. "
                "Statistics cannot detect a fault downstream of it."
            )
        if self._culprits.ignored_count:
            notes.append(f"The mapping had {format_count(self._culprits.ignored_count, 'difference')} ignored.")
        coded_notes, reruns = list(map(Note, notes)), self._merged_result.reruns
        if has_tensors and reruns.unavailable_types:
            explanation = ", ".join(sorted(reruns.unavailable_types)[:4]) + " cannot be rerun"
            explanation = (
                "reruns are off"
                if self._rerun is False
                else explanation
                if reruns.is_installed
                else f"{reruns.package} is not installed"
            )
            coded_notes.append(Note(f"Judged by error budgets where {explanation}.", NoteCode.RERUN_UNAVAILABLE))
        return coded_notes

    def _build_replay_command(self, culprit: Culprit) -> str | None:
        culprit_run, other_run = self._runs if culprit.in_reference else self._runs[::-1]
        target = other_run.metadata.get("target")
        is_cross_runtime = target and target != culprit_run.metadata.get("target")
        is_kernel = culprit.cause == "kernel" and culprit.op.type.startswith("aten.")
        options = ("--on", str(target)) if is_cross_runtime else ("--precision", "float64") if is_kernel else ()
        return format_replay_command(culprit_run, culprit.op, *options)

    def _build_result(self, ranks: list[int]) -> CompareResult:
        counts = (
            self._merged_result.counts["compared"],
            self._merged_result.counts["total"],
            self._merged_result.counts["weak"],
        )
        culprits, pairs = (
            self._culprits.list_culprits_by_priority(),
            np.frombuffer(self._merged_result.pairs, PAIR_DTYPE),
        )
        has_tensors = all(run.has_tensors for run in self._runs)
        method: Any = "tensors" if has_tensors else "statistics"
        merged_result, summary = self._merged_result, self._merged_result.results
        coverage = ComparisonCoverage(
            *counts,
            sorted(merged_result.steps),
            ranks,
            method,
            merged_result.reruns.rerun_count,
            merged_result.counts["unverified"],
        )
        last_step = max(part[-1] for part in self._selected_steps.ranges) if self._selected_steps else None
        result_gaps = (
            report_unverified_results_as_gaps(summary, *self._runs) if summary.examples or not culprits else []
        )
        gaps = [*find_recording_gaps(*self._runs, last_step), *result_gaps, *self._pairing_gaps]
        verdict = decide_verdict(bool(culprits), gaps, bool(merged_result.counts["differs"]) or summary.has_difference)
        return CompareResult(
            *self._runs,
            verdict,
            culprits[0].reason if culprits else self._describe_verdict(verdict, gaps),
            culprits,
            len(self._culprits),
            merged_result.counts["inherited"] if culprits else 0,
            coverage,
            self._build_notes(has_tensors),
            self._tolerance,
            bool(self._tolerance or self._culprits.ignored_count),
            pairs,
            self._build_replay_command(culprits[0]) if culprits else None,
            gaps,
            summary,
        )

    def _describe_verdict(self, verdict: Verdict, gaps: list[CoverageGap]) -> str:
        if verdict == "inconclusive":
            return gaps[0].description
        if verdict == "identical":
            subject = "results" if self._merged_result.counts["harmless"] else "values that were compared"
            return f"The {subject} are bit-identical."
        reason = "No operator adds more error than rounding explains."
        reason = "Every difference is within the given tolerance." if self._tolerance else reason
        largest_error = self._merged_result.results.largest_error
        return reason + (
            f" The outputs differ by up to {format_relative_error(largest_error)}." if largest_error > 1e-17 else ""
        )
