"""Compare one rank of two runs, step by step."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from opscope.analysis.compare.alignment.compared_value_pair_table import PairTable
from opscope.analysis.compare.alignment.identical_rank_fast_path import build_value_pairs_for_identical_rank
from opscope.analysis.compare.alignment.identical_step_fast_path import (
    is_step_identical,
    pair_identical_step_by_position,
)
from opscope.analysis.compare.alignment.operator_matcher import OperatorMatcher
from opscope.analysis.compare.alignment.run_similarity_check import RunOverlap
from opscope.analysis.compare.alignment.step_output_matcher import BoundaryMatcher
from opscope.analysis.compare.attribution.culprits import CulpritCollector
from opscope.analysis.compare.attribution.finding_filter import get_finding_sort_key
from opscope.analysis.compare.attribution.step_analyzer import StepAnalyzer
from opscope.analysis.compare.attribution.step_context import StepContext
from opscope.analysis.compare.compared_value_counts import count_compared_values
from opscope.analysis.compare.comparison_config import ComparisonConfig
from opscope.analysis.compare.error_model.host_read_tracker import HostReadTracker
from opscope.analysis.compare.graph.graph_builder import UNSCALE_OPERATOR
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, GraphValue, StepGraph
from opscope.analysis.compare.graph.step_loader import StepGraphLoader
from opscope.analysis.compare.profiles.cross_runtime.quantized_layer_error_ranking import (
    is_quantized,
    rank_layers_by_local_error,
)
from opscope.analysis.compare.profiles.cross_runtime.step_analyzer import CrossRuntimeAnalyzer
from opscope.analysis.compare.profiles.dump.first_divergent_pair_search import DumpAnalyzer
from opscope.analysis.compare.verdict.first_difference import find_first_bit_difference, find_first_difference
from opscope.analysis.compare.verdict.iteration_count_mismatch import is_step_after_main_loop
from opscope.analysis.compare.verdict.result_matcher import pair_model_and_export_first_output
from opscope.analysis.compare.verdict.result_verifier import ResultVerifier
from opscope.analysis.compare.verdict.step_results import collect_step_results, count_marked_results_per_step
from opscope.analysis.compare.verdict.verified_result_counts import ResultSummary
from opscope.analysis.compare.verification.kernel_verifier import find_masked_kernel_faults_by_rerun
from opscope.analysis.compare.verification.tensor_access import RankAccessor, TensorAccess
from opscope.analysis.operator_rerunner import OperatorRerunner

_SELECTION_OPERATORS = ("argmax", "argmin", "topk", "multinomial")


def _find_loss_scale(step: StepGraph) -> float:
    """Return the scale of a GradScaler, from the inverse that its unscale operator receives, or 1."""
    for node in step.passthrough_nodes:
        if node.canonical_name == UNSCALE_OPERATOR and (scan := node.inputs[-1].scan) and scan.max:
            return 1 / scan.max
    return 1.0


@dataclass
class RankResult:
    """The comparison result of one rank, or the merged result of several."""

    culprits: list[CulpritCollector]
    overlap: RunOverlap
    reruns: OperatorRerunner
    pairs: bytearray = field(default_factory=bytearray)
    """Packed rows of `PAIR_DTYPE`."""
    counts: Counter[str] = field(default_factory=Counter)
    steps: set[int] = field(default_factory=set)
    first_branch_location: str = ""
    results: ResultSummary = field(default_factory=ResultSummary)

    def merge_results(self, other: "RankResult") -> None:
        self.culprits += other.culprits
        self.overlap.merge_results(other.overlap)
        self.reruns.rerun_count += other.reruns.rerun_count
        self.reruns.unavailable_types |= other.reruns.unavailable_types
        self.pairs += other.pairs
        self.counts.update(other.counts)
        self.steps |= other.steps
        self.first_branch_location = self.first_branch_location or other.first_branch_location
        self.results.merge_results(other.results)


def compare_rank(config: ComparisonConfig, task: tuple[int, int, bool]) -> RankResult:
    """`task` is the reference's rank, the suspect's, and whether they are known to be identical."""
    reference_rank, rank, is_identical = task
    if not is_identical:
        return _RankComparator(config).compare_steps(reference_rank, rank)
    rank_result = RankResult([], RunOverlap(), OperatorRerunner(config.reference))
    pairs, rank_result.steps, operator_count = build_value_pairs_for_identical_rank(
        config.suspect, reference_rank, rank, config.reported_steps
    )
    rank_result.pairs += pairs.data
    rank_result.overlap.add_identical_operator_count(operator_count)
    for step, result_count in count_marked_results_per_step(config.suspect, rank, rank_result.steps).items():
        rank_result.results.count_verified_results(step, result_count)
    rank_result.counts = count_compared_values(config.suspect, rank, [pairs["value"]], pairs)
    return rank_result


@dataclass
class _RankAccumulator:
    """The results accumulated over steps. A step outside `selected_steps` gets a separate one, which is discarded."""

    culprits: CulpritCollector
    pair_table: PairTable = field(default_factory=PairTable)
    counts: Counter[str] = field(default_factory=Counter)
    steps: set[int] = field(default_factory=set)
    results: ResultSummary = field(default_factory=ResultSummary)
    first_branch_location: str = ""


class _RankComparator:
    def __init__(self, config: ComparisonConfig) -> None:
        self._config, self._runs = config, (config.reference, config.suspect)
        self._mapping, self._tolerance, self._rerun = config.mapping, config.tolerance, config.rerun
        self._is_cross_runtime, self._is_dump_comparison = config.is_cross_runtime, config.is_dump_comparison
        self._sharded_run = config.sharded_run
        self._reruns = OperatorRerunner(config.reference, enabled=config.rerun is not False)
        self._overlap = RunOverlap()
        self._reported = self._state = _RankAccumulator(CulpritCollector(config.mapping))
        self._has_differed = bool(config.mapping.modules or config.mapping.operators)
        self._verifier = ResultVerifier(config.mapping, config.required_roles)

    def compare_steps(self, reference_rank: int, rank: int) -> RankResult:
        (reference, suspect), steps, reported = self._runs, self._config.steps, self._reported
        tensor_access = TensorAccess(
            RankAccessor(reference, reference_rank),
            RankAccessor(suspect, rank),
            self._reruns,
            is_exhaustive=bool(self._rerun),
        )
        boundary_matcher, host_reads, reported_steps = (
            BoundaryMatcher(self._mapping),
            HostReadTracker(),
            set(self._config.reported_steps),
        )
        suspect_steps, compared, unverified = iter(StepGraphLoader(suspect, rank)), [], []
        suspect_step, last_step = next(suspect_steps, None), max(steps)
        for reference_step in StepGraphLoader(reference, reference_rank):
            while suspect_step and suspect_step.step_index < steps.get(reference_step.step_index, -1):
                suspect_step = next(suspect_steps, None)
            if suspect_step and suspect_step.step_index == steps.get(reference_step.step_index):
                state = self._state = (
                    reported
                    if suspect_step.step_index in reported_steps
                    else _RankAccumulator(CulpritCollector(self._mapping))
                )
                pair_table = state.pair_table
                pair_table.ranks, pair_table.step = (rank, reference_rank), suspect_step.step_index
                if self._is_cross_runtime or self._is_dump_comparison:
                    context = StepContext(
                        reference_step, suspect_step, tensor_access, pair_table, host_reads, self._tolerance, 1.0
                    )
                    self._compare_dump_step(context) if self._is_dump_comparison else self._compare_cross_runtime_step(
                        context
                    )
                elif not self._has_differed and is_step_identical(reference_step, suspect_step):
                    pair_identical_step_by_position(reference_step, suspect_step, pair_table)
                    boundary_matcher.pair_step_outputs_and_weights(reference_step, suspect_step)
                    self._overlap.count_step_operator_overlap(reference_step, suspect_step)
                    state.results.count_verified_results(
                        suspect_step.step_index, len(collect_step_results(suspect_step))
                    )
                else:
                    self._has_differed = True
                    self._compare_aligned_step(
                        reference_step, suspect_step, tensor_access, boundary_matcher, host_reads
                    )
                pair_table.mark_bit_identical_scans_verified(reference_step, suspect_step)
                state.steps.add(suspect_step.step_index)
                compared.append(np.fromiter(pair_table.verified_scan_ids, np.int64))
                unverified.append(np.fromiter(pair_table.unverified_scan_ids - pair_table.verified_scan_ids, np.int64))
                pair_table.clear_step_comparison_state()
            if reference_step.step_index >= last_step:
                break
        pairs = reported.pair_table.pairs
        reported.counts.update(count_compared_values(suspect, rank, compared, pairs, unverified))
        return RankResult(
            [reported.culprits], self._overlap, self._reruns, bytearray(pairs.data), reported.counts, reported.steps,
            reported.first_branch_location, reported.results,
        )  # fmt: skip

    def _verify_step_results(
        self,
        context: StepContext,
        findings: list[DifferenceFinding],
        declared_pairs: list[tuple[GraphValue, GraphValue]],
        has_difference: bool,
        min_epsilon: float = 0.0,
    ) -> list[DifferenceFinding]:
        """Verify the step's results. Return `findings`, or the first difference where they lack it."""
        state, measurements = self._state, context.pair_table.measurements
        is_decided = bool(state.culprits) or not all(map(state.culprits.is_ignored, findings))
        # Rerunning a model's nodes may yet clear its culprits, and the results then decide.
        if (self._is_cross_runtime or not is_decided) and not self._is_epilogue_in_only_one_run(context):
            failures = self._verifier.verify_step_results_within_bounds(
                context, declared_pairs, state.results, min_epsilon
            )
            if failures and not is_decided:
                first_difference = find_first_difference(failures, measurements, self._verifier.model, context.suspect)
                findings = [*findings, first_difference]
        if self._config.exact and not state.culprits and (has_difference or state.results.has_difference or findings):
            first = find_first_bit_difference(measurements)
            if first and all(first.position < finding.position for finding in findings):
                return [first, *findings]
        return findings

    def _is_epilogue_in_only_one_run(self, context: StepContext) -> bool:
        """Whether one run has left its loop and only reports, while the other runs a further iteration."""
        if self._config.has_same_length or context.suspect.step_index == min(self._config.steps.values()):
            return False
        return is_step_after_main_loop(context.reference) != is_step_after_main_loop(context.suspect)

    def _compare_aligned_step(
        self,
        reference_step: StepGraph,
        suspect_step: StepGraph,
        tensor_access: TensorAccess,
        boundary_matcher: BoundaryMatcher,
        host_reads: HostReadTracker,
    ) -> None:
        loss_scale = _find_loss_scale(suspect_step) / _find_loss_scale(reference_step)
        matcher = OperatorMatcher(reference_step, suspect_step, self._mapping, loss_scale)
        matcher.match_operators()
        pairs = boundary_matcher.pair_step_outputs_and_weights(reference_step, suspect_step)
        matcher.match_upstream_operators((pair.reference_value, pair.suspect_value) for pair in pairs)
        context = StepContext(
            reference_step, suspect_step, tensor_access, self._state.pair_table, host_reads, self._tolerance, loss_scale
        )
        filtered = StepAnalyzer(context, pairs).find_step_differences(
            boundary_matcher.find_unmatched_gradients(reference_step, suspect_step)
        )
        reportable = (finding for finding in filtered.persistent if not self._state.culprits.is_ignored(finding))
        first = -math.inf if self._state.culprits else next((finding.position for finding in reportable), math.inf)
        masked_faults = find_masked_kernel_faults_by_rerun(tensor_access, context.rerun_candidates, first)
        findings = sorted(filtered.persistent + masked_faults, key=get_finding_sort_key)
        declared_pairs = [(pair.reference_value, pair.suspect_value) for pair in pairs]
        for finding in self._verify_step_results(context, findings, declared_pairs, filtered.has_difference):
            self._state.culprits.add_finding(finding, tensor_access, suspect_step.step_index)
        self._overlap.count_step_operator_overlap(reference_step, suspect_step)
        flips = (
            node
            for node in suspect_step.nodes
            if node.canonical_name in _SELECTION_OPERATORS and any(v.error == 1 and v.is_measured for v in node.outputs)
        )
        if not self._state.first_branch_location and (flip := next(flips, None)):
            self._state.first_branch_location = (
                f"in {flip.signature.type} (operator {flip.id}, step {suspect_step.step_index})"
            )
        self._state.counts.update(
            differs=filtered.has_difference,
            harmless=bool(filtered.harmless),
            unverifiable=filtered.unverifiable_value_count,
            inherited=sum(
                value.cause is not None and value.cause not in filtered.harmless for value in suspect_step.values
            ),
        )

    def _compare_cross_runtime_step(self, context: StepContext) -> None:
        reference_step, suspect_step = context.reference, context.suspect
        analyzer = CrossRuntimeAnalyzer(context, self._mapping)
        findings = analyzer.find_step_differences()
        if is_quantized(suspect_step) and not is_quantized(reference_step) and not self._tolerance:
            inputs = [finding for finding in findings if finding.cause == "input"]
            findings = inputs or rank_layers_by_local_error(analyzer, suspect_step, reference_step) or findings
        for finding in self._verify_step_results(
            context, findings, pair_model_and_export_first_output(reference_step, suspect_step), analyzer.has_difference
        ):
            self._state.culprits.add_finding(finding, context.tensor_access, suspect_step.step_index)
        self._overlap.add_value_match_counts(
            analyzer.agreeing_count,
            sum(value.is_measured and value.error != 1 for value in suspect_step.values),
            len(suspect_step.nodes),
        )
        self._state.counts.update(
            differs=analyzer.has_difference, inherited=sum(value.cause is not None for value in suspect_step.values)
        )

    def _compare_dump_step(self, context: StepContext) -> None:
        suspect_step, digits = context.suspect, min(run.metadata.get("digits") or 99 for run in self._runs)
        sharded_run, assign_rank = self._sharded_run, None
        if sharded_run and len(self._runs[1].ranks) > 1:
            sharded_run.add_merged_shard_values_to_step(suspect_step, context.reference)
            assign_rank = sharded_run.move_culprit_to_faulty_rank
        elif sharded_run:
            sharded_run.add_merged_shard_values_to_step(context.reference, suspect_step)
        analyzer = DumpAnalyzer(context, self._mapping, 10.0**-digits)
        findings = analyzer.find_step_differences()
        declared_pairs = [(pair.reference_value, pair.suspect_value) for pair in analyzer.named_pairs]
        findings = self._verify_step_results(
            context, findings, declared_pairs, analyzer.has_difference, analyzer.hidden_epsilon
        )
        # After a training step with a fault, every later step differs.
        for finding in findings if not (self._state.culprits and self._state.counts["trained"]) else ():
            self._state.culprits.add_finding(finding, context.tensor_access, suspect_step.step_index, assign_rank)
        self._overlap.record_phases_and_list_operators(context.reference, suspect_step)
        self._overlap.add_value_match_counts(
            analyzer.agreeing_count, sum(value.is_measured for value in suspect_step.values), len(suspect_step.nodes)
        )
        self._state.counts.update(
            differs=analyzer.has_difference,
            inherited=sum(value.cause is not None for value in suspect_step.values),
            trained=any(node.location.phase != "forward" for node in suspect_step.nodes),
        )
