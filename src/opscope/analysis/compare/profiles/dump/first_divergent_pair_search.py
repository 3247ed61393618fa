"""Find the first pair in a step that differs by more than rounding and does not reconverge."""

import math

from opscope.analysis.compare.alignment.user_mapping import UserMapping
from opscope.analysis.compare.attribution.step_context import StepContext
from opscope.analysis.compare.error_model import error_budget
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, GraphValue
from opscope.analysis.compare.graph.value_distance import UNRELATED_ERROR, ValueDistance, get_dtype_epsilon
from opscope.analysis.compare.profiles.dump import candidate_pairs
from opscope.analysis.compare.profiles.dump.candidate_pairs import CandidatePair
from opscope.analysis.compare.profiles.dump.difference_attribution import attribute_difference_to_operator
from opscope.analysis.compare.profiles.dump.upcast_detection import infer_epsilon_before_upcast
from opscope.analysis.compare.profiles.dump.value_matches_and_error_bounds import (
    StepMatchState,
    has_unrecorded_producer,
    is_distinctive,
)

_MAX_RESULT_EPSILONS = 1e4
"""The cap on the allowed error of a loss or an output, which is not a cancelling sum, whatever the predicted error."""


class DumpAnalyzer:
    def __init__(self, context: StepContext, mapping: UserMapping, error_floor: float) -> None:
        self._context, self._mapping = context, mapping
        nodes = (node for step in (context.reference, context.suspect) for node in step.nodes if not node.is_setup_only)
        source_epsilon = max(
            infer_epsilon_before_upcast(context.reference), infer_epsilon_before_upcast(context.suspect)
        )
        self._epsilon, error_floor = (
            max([source_epsilon, *map(error_budget.get_node_epsilon, nodes)]),
            max(error_floor, 0.3 * source_epsilon),
        )
        self.hidden_epsilon = max(source_epsilon, error_floor)
        """The precision of the rounding that the recorded types do not show."""
        reference, suspect = (
            StepMatchState(step, context, self._epsilon, error_floor) for step in (context.reference, context.suspect)
        )
        self._reference, self._suspect = reference, suspect
        for side, other in ((reference, suspect), (suspect, reference)):
            side.find_candidate_matches(other)
        for side, other in ((reference, suspect), (suspect, reference), (reference, suspect)):
            side.propagate_errors(other)
        self._measurements = {
            value: (match.counterpart, match.distance, suspect.compute_error_limit(value, reference, match.counterpart))
            for value, match in suspect.measured_matches
        }
        self.named_pairs: list[CandidatePair] = []
        self.agreeing_count = sum(map(is_distinctive, self._measurements))
        self.has_difference = any(
            distance and (distance.error or not (other.scan and other.scan.has_sketch))
            for other, distance, _ in self._measurements.values()
        )

    def _collect_candidate_pairs(self) -> list[CandidatePair]:
        sides = self._reference, self._suspect
        self.named_pairs = list(candidate_pairs.pair_boundary_values_by_name(*sides, self._mapping))
        primary_pairs = [*self.named_pairs, *candidate_pairs.pair_outputs_by_node_name(*sides)]
        primary_pairs[:0] = [
            *candidate_pairs.pair_values_changed_after_producer(sides[0], False),
            *candidate_pairs.pair_values_changed_after_producer(sides[1], True),
        ]
        named = {value.root for pair in primary_pairs for value in pair[:2]}
        fallback_pairs = (
            *candidate_pairs.pair_layer_inputs_by_weights(*sides),
            *candidate_pairs.pair_unmatched_outputs_by_neighbors(*sides),
            *candidate_pairs.pair_unmatched_values_by_role(*sides),
        )
        return primary_pairs + [
            pair
            for pair in fallback_pairs
            if pair.is_result or named.isdisjoint((pair.reference_value.root, pair.suspect_value.root))
        ]

    def _does_error_vanish_downstream(self, side: StepMatchState, value: GraphValue, error: float) -> bool:
        """Whether `error` drops thirtyfold on every path from `value` within its phase. A residual stream dilutes a
        fault less.
        """
        phase, pending, visited = value.root.node and value.root.node.location.phase, [value.root], set()
        while pending:
            current = pending.pop()
            consumers = [node for node in side.consumers[current] if node.outputs and node.location.phase == phase]
            if not consumers:
                return current is not value.root and not get_dtype_epsilon(current.dtype)
            for result in (node.outputs[0] for node in consumers):
                match = side.agreeing_matches.get(result)
                has_reconverged = (
                    is_distinctive(result) and match and match.distance and match.distance.error < error / 30
                )
                if not has_reconverged and result not in visited:
                    visited.add(result)
                    pending.append(result)
            if len(visited) > 64:
                return False
        return True

    def _is_divergent(self, pair: CandidatePair, distance: ValueDistance | None, allowed_error: float) -> bool:
        if allowed_error == math.inf and not self._context.tolerance:
            return False
        if distance and not self._suspect.exceeds_error_limit_or_tolerance(
            pair.suspect_value, pair.reference_value, distance, allowed_error
        ):
            return False
        error = distance.error if distance else UNRELATED_ERROR
        return pair.is_certain or not (
            self._does_error_vanish_downstream(self._suspect, pair.suspect_value, error)
            or self._does_error_vanish_downstream(self._reference, pair.reference_value, error)
        )

    def find_step_differences(self) -> list[DifferenceFinding]:
        """Return a finding for every weight and input that differs, and for the first operator that differs."""
        reference, suspect = self._reference, self._suspect
        findings: list[DifferenceFinding] = []
        for side in (reference, suspect):
            side.store_rounding_errors_on_values()
        divergent_pairs = []
        for pair in self._collect_candidate_pairs():
            distance, allowed_error = (
                self._context.measure_distance(pair.reference_value, pair.suspect_value),
                suspect.compute_error_limit(pair.suspect_value, reference, pair.reference_value),
            )
            allowed_error = (
                min(allowed_error, _MAX_RESULT_EPSILONS * self._epsilon, error_budget.SATURATION_ERROR)
                if pair.is_result
                else allowed_error
            )
            is_divergent = self._is_divergent(pair, distance, allowed_error)
            if is_divergent:
                divergent_pairs.append((pair, distance.error if distance else UNRELATED_ERROR, allowed_error))
            elif distance and pair.is_certain:
                pair.suspect_value.root.error = pair.reference_value.root.error = distance.error
            if distance and (is_divergent or pair.is_certain):
                self._measurements[pair.suspect_value] = pair.reference_value, distance, allowed_error
                self.has_difference |= distance.error > 0
        for pair, error, allowed_error in sorted(
            divergent_pairs, key=lambda entry: self._get_pair_execution_position(entry[0])
        ):
            if (
                suspect.is_leaf_or_from_earlier_step(pair.suspect_value.root)
                and reference.is_leaf_or_from_earlier_step(pair.reference_value.root)
            ) or not findings:
                findings.append(attribute_difference_to_operator(reference, suspect, pair, error, allowed_error))
            else:
                pair.suspect_value.cause = findings[0]
        self._add_measurements_to_pair_table()
        return findings

    def _get_pair_execution_position(self, pair: CandidatePair) -> float:
        is_skipped = self._suspect.is_leaf_or_from_earlier_step(
            pair.suspect_value.root
        ) and not self._reference.is_leaf_or_from_earlier_step(pair.reference_value.root)
        return (
            math.inf
            if is_skipped and not has_unrecorded_producer(pair.suspect_value)
            else self._get_value_execution_position(pair.suspect_value)
        )

    def _get_value_execution_position(self, value: GraphValue) -> float:
        root, suspect = value.root, self._suspect
        if root.node and not suspect.is_leaf_or_from_earlier_step(root):
            return root.node.id
        return next((node.id - 0.5 for node in suspect.consumers[root]), math.inf)

    def _add_measurements_to_pair_table(self) -> None:
        pair_table = self._context.pair_table
        for value in sorted(self._measurements, key=self._get_value_execution_position):
            other, distance, allowed_error = self._measurements[value]
            position = self._get_value_execution_position(value)
            pair_table.operator_id, value.is_measured = (
                pair_table.operator_id if position == math.inf else math.ceil(position),
                True,
            )
            if distance:
                pair_table.record_compared_value_pair(other, value, distance, allowed_error)
