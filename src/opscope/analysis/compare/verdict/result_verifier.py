"""Check the results of each step against the bound that follows from rounding."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from opscope.analysis.compare.alignment.compared_value_pair_table import PairMeasurement
from opscope.analysis.compare.alignment.user_mapping import UserMapping
from opscope.analysis.compare.attribution.step_context import StepContext
from opscope.analysis.compare.error_model.error_budget import ERROR_MARGIN
from opscope.analysis.compare.graph.step_graph import GraphValue
from opscope.analysis.compare.graph.value_distance import (
    UNRELATED_ERROR,
    ValueDistance,
    get_dtype_epsilon,
    is_placeholder_error,
)
from opscope.analysis.compare.messages.finding_descriptions import format_relative_error
from opscope.analysis.compare.verdict.noise_gradients import find_noise_gradients_and_updates
from opscope.analysis.compare.verdict.result_distance import (
    collect_measured_errors_by_root,
    have_different_non_finite_counts,
    measure_result_pair_distance,
)
from opscope.analysis.compare.verdict.result_matcher import (
    ResultPair,
    ResultPairing,
    get_result_signature,
    pair_results,
)
from opscope.analysis.compare.verdict.rounding_error_propagation import RoundingModel, compute_baseline_error
from opscope.analysis.compare.verdict.step_results import PER_WEIGHT_ROLES, ResultRole, StepResult, collect_step_results
from opscope.analysis.compare.verdict.verified_result_counts import GapKind, ResultSummary, UnverifiedResult

# An error of d flips a share d of the ReLUs, top-k choices and update signs, which moves a result by about sqrt(d).
# Nothing beyond this multiple of sqrt(d), or beyond the fixed limit, is called rounding.
_CEILING_FACTOR, _MAX_ERROR = 3.0, 0.25
_GRADIENT_CEILING_FACTOR, _MAX_GRADIENT_ERROR = 6.0, 0.5


class AssessedResult(NamedTuple):
    pair: ResultPair
    distance: ValueDistance
    bound: float
    is_within_bound: bool
    diverges: bool
    """Rounding is ruled out. A result may be neither within its bound nor diverge."""
    carried_error: float
    """The error that later steps may inherit from it."""


class ResultVerifier:
    """One instance serves the consecutive steps of one rank."""

    def __init__(self, mapping: UserMapping, required_roles: Collection[ResultRole]) -> None:
        """Both runs hold all their results of `required_roles`. Filters, dumps and exports leave out others."""
        self.model = RoundingModel(mapping)
        self._required_roles = required_roles
        self._inherited_error = 0.0
        self._has_branched = False

    def verify_step_results_within_bounds(
        self,
        context: StepContext,
        declared_pairs: Iterable[tuple[GraphValue, GraphValue]],
        summary: ResultSummary,
        min_epsilon: float,
    ) -> list[AssessedResult]:
        """Add the step's results to `summary`, and return those that diverge.

        `min_epsilon` is the precision of rounding that the recorded types do not show.
        """
        results = collect_step_results(context.reference), collect_step_results(context.suspect)
        pairing = pair_results(*results, declared_pairs, context.pair_table.measurements)
        step, distances = context.suspect.step_index, {}
        for pair in pairing.pairs:
            if distance := measure_result_pair_distance(context, pair):
                distances[pair] = distance
            else:
                summary.record_unverified_result(
                    _describe_unverified_result(step, "unmeasured", pair.result, "has no comparable statistics")
                )
        measurements = [
            PairMeasurement(pair.reference_value, pair.suspect_value, distance) for pair, distance in distances.items()
        ]
        errors = collect_measured_errors_by_root([*context.pair_table.measurements, *measurements])
        noise, typical_rms = (
            find_noise_gradients_and_updates(distances, results, context.max_epsilon),
            _compute_rms_per_result_role(distances),
        )
        self.model.has_inexact_read |= any(
            pair.result.role == "read" and distance.error for pair, distance in distances.items()
        )
        self.model.propagate_step_rounding_errors(context.reference, context.suspect, errors, noise, min_epsilon)
        assessed = []
        for pair, distance in distances.items():
            summary.has_difference |= distance.error > 0
            if distance.error and self.model.get_rounding_error_estimate(pair.suspect_value).is_ignored:
                summary.ignored_count += 1
            else:
                is_noise = pair.suspect_value.root in noise
                assessed.append(
                    self._assess_result_against_error_bound(
                        context, pair, distance, typical_rms[pair.result.role], is_noise
                    )
                )
        has_gradients = any(result.pair.result.role == "gradient" and result.is_within_bound for result in assessed)
        for result in assessed:
            self._add_paired_result_to_summary(step, result, has_gradients, pairing, summary)
        verified_pairs = (
            result.pair for result in assessed if result.is_within_bound and not result.distance.is_lower_bound
        )
        verified = {value.root for pair in verified_pairs for value in (pair.reference_value, pair.suspect_value)}
        self._add_unpaired_results_to_summary(step, has_gradients, verified, pairing, summary)
        return [result for result in assessed if result.diverges and result.pair.is_certain]

    def _assess_result_against_error_bound(
        self, context: StepContext, pair: ResultPair, distance: ValueDistance, typical_rms: float, is_noise: bool
    ) -> AssessedResult:
        role, value, estimate = (
            pair.result.role,
            pair.suspect_value,
            self.model.get_rounding_error_estimate(pair.suspect_value),
        )
        if context.tolerance:
            is_outside = context.exceeds_tolerance(pair.reference_value, value, distance)
            return AssessedResult(pair, distance, context.tolerance.rtol, not is_outside, is_outside, 0.0)
        if have_different_non_finite_counts(pair.reference_value, value):
            # Where both have some, as after top-k filtering, a tie may have changed their count.
            is_masked_in_both = all(side.scan and side.scan.non_finite_count for side in (pair.reference_value, value))
            return AssessedResult(
                pair, distance._replace(error=UNRELATED_ERROR), 0.0, False, not is_masked_in_both, 0.0
            )
        # Scale by the other tensors of its role, since a bias that starts at zero consists only of its updates.
        rms = distance.norm / math.sqrt(value.size or 1)
        relative_scale = rms / typical_rms if role in PER_WEIGHT_ROLES and 0 < rms < typical_rms else 1.0
        baseline = (
            compute_baseline_error(max(estimate.epsilon, _get_pair_dtype_epsilon(pair)))
            if _get_pair_dtype_epsilon(pair)
            else 0.0
        )
        ceiling = self._compute_rounding_error_upper_limit(role, estimate.epsilon) / relative_scale
        bound = max(baseline, ceiling if is_noise else min(ceiling, estimate.bound))
        is_within_bound = distance.error <= bound
        diverges = not (is_within_bound or self._has_branched) and distance.error > ERROR_MARGIN * max(
            estimate.possible, baseline
        )
        is_carried = role in ("parameter", "output") and not is_noise
        return AssessedResult(
            pair, distance, bound, is_within_bound, diverges, distance.error * relative_scale * is_carried
        )

    def _compute_rounding_error_upper_limit(self, role: str, epsilon: float) -> float:
        flip_error = math.sqrt(max(epsilon, self._inherited_error))
        if role == "gradient":
            return min(_GRADIENT_CEILING_FACTOR * flip_error, _MAX_GRADIENT_ERROR)
        if role in ("parameter", "state"):  # Adam makes a full update of an element whose gradient is noise.
            return _MAX_ERROR
        return min(_CEILING_FACTOR * flip_error, _MAX_ERROR)

    def _add_paired_result_to_summary(
        self, step: int, assessed: AssessedResult, has_gradients: bool, pairing: ResultPairing, summary: ResultSummary
    ) -> None:
        pair, distance, result = assessed.pair, assessed.distance, assessed.pair.result
        if assessed.is_within_bound and not distance.is_lower_bound:
            summary.count_verified_results(step)
            self._inherited_error = max(self._inherited_error, assessed.carried_error)
            if result.role not in PER_WEIGHT_ROLES:
                summary.largest_error = max(summary.largest_error, distance.error)
            if result.role == "read":
                self.model.read_error = max(self.model.read_error, distance.error)
        elif assessed.is_within_bound:
            if not (result.role == "output" and has_gradients):
                summary.record_unverified_result(
                    _describe_unverified_result(step, "order_free", result, "agrees only by order-free statistics")
                )
        elif not pair.is_tentative:
            predicate = (
                f"differs by {format_relative_error(distance.error)}, and rounding is known to explain "
                f"only {format_relative_error(assessed.bound)}"
            )
            if have_different_non_finite_counts(pair.reference_value, pair.suspect_value):
                predicate = "has a different NaN or Inf count than in the reference"
            elif is_placeholder_error(distance.error, distance.gain):
                predicate = "has different elements, and its relative error is unmeasured"
            summary.record_unverified_result(_describe_unverified_result(step, "unbounded", result, predicate))
        else:  # The other value was only a guess of the alignment.
            is_suspect = result.value is pair.suspect_value
            (pairing.unpaired_suspect if is_suspect else pairing.unpaired_reference).append(result)
        # The program may branch on a discrete value, where no dataflow shows it.
        is_flipped_read = result.role == "read" and distance.error > 0 and not _get_pair_dtype_epsilon(pair)
        self._has_branched |= is_flipped_read and not assessed.diverges

    def _add_unpaired_results_to_summary(
        self, step: int, has_gradients: bool, verified: set[GraphValue], pairing: ResultPairing, summary: ResultSummary
    ) -> None:
        sides = {"reference": pairing.unpaired_reference, "suspect": pairing.unpaired_suspect}
        for (side, results), other_results in zip(sides.items(), reversed(sides.values()), strict=True):
            other_signatures = set(map(get_result_signature, other_results))
            other_roles = {result.role for result in other_results}
            for result in results:
                if _is_concatenated_into(result.value, verified):
                    continue
                if result.role == "output":
                    # The gradients are computed from the outputs, and verify them however the batch was split.
                    is_required = not has_gradients and ("output" in self._required_roles or "output" in other_roles)
                elif result.role in self._required_roles:
                    is_required = result.role in ("gradient", "parameter") or result.role in other_roles
                else:
                    is_required = get_result_signature(result) in other_signatures and not has_gradients
                if is_required:
                    predicate = f"has the shape {list(result.value.shape)} in the {side}, and no counterpart"
                    summary.record_unverified_result(_describe_unverified_result(step, "unpaired", result, predicate))
                else:
                    summary.one_sided_reads[side] += result.role == "read"


def _describe_unverified_result(step: int, kind: GapKind, result: StepResult, predicate: str) -> UnverifiedResult:
    return UnverifiedResult(step, kind, f"In step {step}, {result.description} {predicate}.")


def _is_concatenated_into(value: GraphValue, verified_values: set[GraphValue]) -> bool:
    """Whether all of `value` is concatenated into one of `verified_values`, as the output of a micro-batch may be."""
    return any(
        not verified_values.isdisjoint(consumer.outputs)
        and any(part.root is value.root and part.size == value.size for part in consumer.inputs)
        for consumer in value.root.consumers
        if consumer.canonical_name in ("cat", "stack")
    )


def _get_pair_dtype_epsilon(pair: ResultPair) -> float:
    return max(get_dtype_epsilon(value.dtype) for value in (pair.reference_value, pair.suspect_value))


def _compute_rms_per_result_role(distances: dict[ResultPair, ValueDistance]) -> dict[str, float]:
    """Return the root mean square of all floating-point elements of each role."""
    norms: defaultdict[str, float] = defaultdict(float)
    sizes: defaultdict[str, int] = defaultdict(int)
    for pair, distance in distances.items():
        if _get_pair_dtype_epsilon(pair):
            norms[pair.result.role] = math.hypot(norms[pair.result.role], distance.norm)
            sizes[pair.result.role] += pair.suspect_value.size
    return defaultdict(float, {role: norm / math.sqrt(sizes[role] or 1) for role, norm in norms.items()})
