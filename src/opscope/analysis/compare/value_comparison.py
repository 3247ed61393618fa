"""Compare two different programs by their values: match, bound, verify the results, and blame from the last
agreement.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from opscope.analysis.compare.alignment.compared_value_pair_table import PairTable
from opscope.analysis.compare.alignment.group_matcher import compute_close_error, match_group
from opscope.analysis.compare.alignment.step_alignment import StepRangePair
from opscope.analysis.compare.alignment.value_index import ValueIndex
from opscope.analysis.compare.attribution.culprits import Culprit
from opscope.analysis.compare.attribution.last_agreement.culprit_search import (
    Attribution,
    attribute_differing_results,
    attribute_rounded_state,
)
from opscope.analysis.compare.attribution.last_agreement.divergent_region import DivergentRegion, is_distinctive
from opscope.analysis.compare.attribution.last_agreement.evidence import EvidenceStrength
from opscope.analysis.compare.error_model.agreement import Agreement, MatchedGroup
from opscope.analysis.compare.graph.step_graph import GraphValue
from opscope.analysis.compare.graph.step_group import StepGroup, iterate_step_groups
from opscope.analysis.compare.graph.value_distance import UNRELATED_ERROR, ValueDistance
from opscope.analysis.compare.messages.evidence_descriptions import describe_attribution
from opscope.analysis.compare.messages.finding_descriptions import format_relative_error
from opscope.analysis.compare.position_errors import PositionErrors, find_position_errors
from opscope.analysis.compare.verdict.result_coverage import SideCoverage, verify_results
from opscope.analysis.compare.verdict.step_results import PER_WEIGHT_ROLES, StepResult
from opscope.analysis.compare.verdict.verified_result_counts import GapKind, ResultSummary, UnverifiedResult
from opscope.analysis.compare.verification.tensor_access import RankAccessor
from opscope.analysis.placeholder_operator import make_placeholder_op
from opscope.numerics.local_error import LOW_PRECISION_EPSILON

_ROLE_PRIORITY = ("output", "unused", "gradient", "parameter", "buffer", "state", "read")
"""The results of the first role that differs lead the search. A loss that is read may merely be split differently."""


@dataclass
class ValueComparison:
    """What matching the values of two runs has established."""

    results: ResultSummary = field(default_factory=ResultSummary)
    pair_table: PairTable = field(default_factory=PairTable)
    steps: set[int] = field(default_factory=set)
    compared_scan_ids: list[np.ndarray] = field(default_factory=list)
    agreeing_count: int = 0
    """How many distinctive weights and activations agree. Without any, the runs are unrelated."""
    has_surplus_rows: bool = False
    culprit: Culprit | None = None
    unconfirmed_culprit: Culprit | None = None
    """The most probable culprit, if statistics are too weak to name it."""
    strength: EvidenceStrength = EvidenceStrength.HARMLESS
    suspected: set[tuple[bool, int | str | None]] = field(default_factory=set)
    """The operators and weights that no agreement clears: whether each is in the reference, and its id or name."""
    cleared: set[tuple[bool, int | str | None]] = field(default_factory=set)
    """The same for those that differ harmlessly."""
    has_unshared_samples: bool = False
    position_errors: PositionErrors | None = None


def compare_values(reference: RankAccessor, suspect: RankAccessor, step_ranges: list[StepRangePair]) -> ValueComparison:
    """Compare the paired groups of steps in order, and stop at the first whose results differ."""
    comparison = ValueComparison()
    comparison.pair_table.ranks = suspect.rank, reference.rank
    previous: tuple[Agreement | None, ...] = None, None
    reference_groups = iterate_step_groups(reference, [pair.reference for pair in step_ranges])
    for groups in zip(
        reference_groups, iterate_step_groups(suspect, [pair.suspect for pair in step_ranges]), strict=True
    ):
        indices = ValueIndex(groups[0]), ValueIndex(groups[1])
        matched = [MatchedGroup(index, match_group(index, other)) for index, other in (indices, indices[::-1])]
        previous = sides = (
            Agreement(matched[0], matched[1], previous[0]),
            Agreement(matched[1], matched[0], previous[1]),
        )
        coverages = verify_results(*sides)
        has_difference = any(coverage.differing for coverage in coverages)
        _record_pairs(comparison, sides[1], has_difference)
        _summarize_results(comparison, sides, coverages)
        rounded_state = attribute_rounded_state(*sides)
        # Rounded state explains a difference in the weights, but not one that precedes their update.
        if any(
            result.role != "parameter" or not rounded_state for coverage in coverages for result in coverage.differing
        ):
            _attribute_differing_group(comparison, *sides, coverages)
            break
        if rounded_state:
            comparison.culprit, comparison.strength = _build_culprit(rounded_state, False), EvidenceStrength.PAIRED
            break
    return comparison


def describe_value_comparison(comparison: ValueComparison, step_ranges: list[StepRangePair]) -> list[str]:
    """Return the notes that say how the runs were aligned."""
    notes, first = (
        ["The programs differ in structure, so values were matched whatever operators computed them."],
        step_ranges[0],
    )
    if first.reference.start != first.suspect.start:
        notes.append(
            f"By content, step {first.suspect.start} of the suspect is step {first.reference.start} of the reference."
        )
    if comparison.has_surplus_rows:
        notes.append("Some output rows exist in only one run, as padding does. They were not compared.")
    return notes


def _record_pairs(comparison: ValueComparison, suspect: Agreement, has_difference: bool) -> None:
    """Add the values that agree to the pair table, and if a result differs also those that are only near."""
    pair_table, scan_ids = comparison.pair_table, []
    comparison.steps.update(step.step_index for step in suspect.group.steps)
    for node in suspect.group.nodes:
        pair_table.step, pair_table.operator_id = node.step, node.id
        for value in node.outputs:
            match, bound = suspect.matches.get(value), suspect.get_bound(value)
            if match and (bound.agrees or (has_difference and match.error < 1)):
                error = min(bound.expected, match.error) if bound.agrees else match.error
                distance = ValueDistance(error, 0.0, is_lower_bound=match.layout is not None)
                pair_table.record_compared_value_pair(match.counterpart, value, distance, bound.allowed)
    for value in suspect.group.values:
        if value.scan and suspect.agrees(value):
            scan_ids.append(value.scan.id)
            producer = suspect.group.get_producer(value)
            is_activation = producer and producer.inputs and producer.location.phase == "forward"
            is_matrix = value.role == "parameter" and len(value.shape) > 1
            comparison.agreeing_count += is_distinctive(value) and bool(is_activation or is_matrix)
    comparison.compared_scan_ids.append(np.array(scan_ids, np.int64))
    pair_table.clear_step_comparison_state()


def _summarize_results(
    comparison: ValueComparison, sides: tuple[Agreement, Agreement], coverages: tuple[SideCoverage, SideCoverage]
) -> None:
    summary, step = comparison.results, max(comparison.steps, default=0)
    if coverages[1].verified:
        summary.count_verified_results(step, len(coverages[1].verified))
        summary.verified_steps.update(step.step_index for step in sides[1].group.steps)
    for side_name, side, coverage in zip(("reference", "suspect"), sides, coverages, strict=True):
        summary.one_sided_reads[side_name] += coverage.one_sided_read_count
        for result in coverage.verified:
            bound = side.get_bound(result.value)
            summary.has_difference |= bound.expected > 0
            comparison.has_surplus_rows |= result.role == "output" and bound.agrees and bound.shared_fraction < 1
            # Each agreement widens the next bound, so in a 16-bit type the bounds can grow to admit a fault.
            is_imprecise = side.epsilon > LOW_PRECISION_EPSILON and bound.expected > compute_close_error(side.epsilon)
            if result.role == "output" and bound.agrees and is_imprecise:
                predicate = f"differs by {format_relative_error(bound.expected)}, which may be rounding or a fault"
                _add_unverified(comparison, side.group, "unbounded", result, predicate)
            if result.role not in PER_WEIGHT_ROLES and bound.agrees:
                summary.largest_error = max(summary.largest_error, bound.expected)
        if coverage.unshared_output:
            comparison.has_unshared_samples = True
            predicate = f"has samples that only the {side_name} computes"
            _add_unverified(comparison, side.group, "unpaired", coverage.unshared_output, predicate)
        for result in coverage.unverified:
            _add_unverified(comparison, side.group, "unmeasured", result, f"has no counterpart outside the {side_name}")


def _add_unverified(
    comparison: ValueComparison, group: StepGroup, kind: GapKind, result: StepResult, predicate: str
) -> None:
    step = next(
        (step.step_index for step in group.steps if any(end.value is result.value for end in step.boundary_values)),
        group.steps[-1].step_index,
    )
    comparison.results.record_unverified_result(
        UnverifiedResult(step, kind, f"In step {step}, {result.description} {predicate}.")
    )
    comparison.results.unverified_steps.update(step.step_index for step in group.steps)


def _attribute_differing_group(
    comparison: ValueComparison, reference: Agreement, suspect: Agreement, coverages: tuple[SideCoverage, SideCoverage]
) -> None:
    differing = list(map(_list_leading_results, coverages))
    attribution = attribute_differing_results(
        reference, suspect, *([result.value for result in results] for results in differing)
    )
    own_is_reference = attribution.sides.own is reference
    result = differing[not own_is_reference][0]
    comparison.strength = attribution.evidence.strength
    for side, region in zip(attribution.sides, (attribution.region, attribution.other_region), strict=True):
        comparison.cleared.update((side is reference, key) for key in _list_cleared_keys(side, region))
        comparison.suspected.update(
            (side is reference, value.name if value.is_weight or not value.node else value.node.id)
            for value in region.unexplained_values
        )
    has_tensors = reference.group.accessor.has_tensors and suspect.group.accessor.has_tensors
    if attribution.is_selection_flip:
        predicate = "differs behind a discrete selection, which rounding may have changed"
        _add_unverified(comparison, attribution.sides.own.group, "unbounded", result, predicate)
    elif reference.has_drifted and comparison.strength < EvidenceStrength.PAIRED:
        predicate = "differs after the weights have drifted apart, which may explain that"
        _add_unverified(comparison, attribution.sides.own.group, "unbounded", result, predicate)
    elif not has_tensors and comparison.strength < EvidenceStrength.PAIRED:
        comparison.unconfirmed_culprit = _build_culprit(attribution, own_is_reference)
        predicate = "differs, and statistics do not show which operator causes that"
        _add_unverified(comparison, attribution.sides.own.group, "unmeasured", result, predicate)
    else:
        comparison.culprit = _build_culprit(attribution, own_is_reference)
        comparison.position_errors = find_position_errors(reference, suspect)


def _list_leading_results(coverage: SideCoverage) -> list[StepResult]:
    role = min((result.role for result in coverage.differing), key=_ROLE_PRIORITY.index, default=None)
    return [result for result in coverage.differing if result.role == role]


def _list_cleared_keys(side: Agreement, region: DivergentRegion) -> list[int | str | None]:
    """Return the ids of the operators and the names of the weights that do not lead to a differing result."""
    unexplained = region.unexplained_values
    nodes = (
        node for node in side.group.nodes if unexplained.isdisjoint(node.outputs) and not side.agrees(node.outputs[0])
    )
    weights = (value.root for value in side.group.values if value.root.is_weight and value.root not in unexplained)
    return [*(node.id for node in nodes if is_distinctive(node.outputs[0])), *(weight.name for weight in weights)]


def _build_culprit(attribution: Attribution, own_is_reference: bool) -> Culprit:
    evidence, (own, other) = attribution.evidence, attribution.sides
    own_accessor, other_accessor = own.group.accessor, other.group.accessor
    node_accessor, counterpart_accessor = (
        (other_accessor, own_accessor) if evidence.in_other_run else (own_accessor, other_accessor)
    )
    writer = node_accessor.get_operator(evidence.node) if evidence.node else None
    if writer is None or evidence.cause == "weight":
        leaf: GraphValue = evidence.weight or evidence.value
        consumer = next((node for node in leaf.root.consumers if not node.is_setup_only), None)
        location = writer or (own_accessor.get_operator(consumer) if consumer else None)
        op = make_placeholder_op(own_accessor.get_tensor(leaf), location)
        op = replace(op, type="parameter", name=leaf.name) if evidence.weight else op
    else:
        op = writer
    tensor = own_accessor.get_tensor(evidence.value)
    other_tensor = other_accessor.get_tensor(evidence.other_value) if evidence.other_value else tensor
    names = ("reference", "suspect") if own_is_reference else ("suspect", "reference")
    first_node = attribution.region.nodes[0] if attribution.region.nodes else None
    return Culprit(
        op,
        "dropped" if evidence.cause == "extra" and own_is_reference else evidence.cause,
        describe_attribution(attribution, *names),
        own_is_reference != evidence.in_other_run,
        counterpart_accessor.get_operator(evidence.counterpart) if evidence.counterpart else None,
        *((other_tensor, tensor) if own_is_reference else (tensor, other_tensor)),
        UNRELATED_ERROR,
        None,
        None,
        (first_node.step, first_node.id) if first_node else (op.step, op.id or 0),
        evidence.arguments,
        is_measured=False,
    )
