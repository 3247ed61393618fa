"""Measure how much two runs have in common. Too little overlap raises an error instead of passing the comparison."""

from collections import Counter

from opscope.analysis.compare.graph.step_graph import OperatorNode, StepGraph
from opscope.analysis.recorded_content_counts import Coverage
from opscope.errors import RunError
from opscope.store.run_reader import Run
from opscope.text.plurals_and_suggestions import format_count

_MIN_STRUCTURAL_MATCH_FRACTION = 0.5
_MIN_VALUE_MATCH_FRACTION = 0.1
_MAX_AGREEING_ERROR = 0.1


class UnrelatedRunsError(RunError):
    """The runs seem to be of different models."""


def pair_step_or_rank_indices(
    reference_indices: list[int], suspect_indices: list[int], noun: str, notes: list[str]
) -> dict[int, int]:
    """Match steps or ranks by index, or in order if the runs share no index."""
    shared = sorted(set(reference_indices) & set(suspect_indices))
    pairs = dict(zip(shared, shared, strict=True)) or dict(zip(reference_indices, suspect_indices, strict=False))
    if not shared:
        notes.append(
            f"The runs share no {noun}, so the reference's {noun} {reference_indices[0]} is compared with {noun} "
            f"{suspect_indices[0]}."
        )
    for side, unmatched in (
        ("reference", set(reference_indices) - pairs.keys()),
        ("suspect", set(suspect_indices) - set(pairs.values())),
    ):
        if unmatched:
            span = (
                f"{noun} {min(unmatched)}"
                if len(unmatched) == 1
                else f"{len(unmatched):,} {noun}s from {min(unmatched)} to {max(unmatched)}"
            )
            notes.append(f"Only the {side} has {span}.")
    return pairs


def _has_structural_match(node: OperatorNode) -> bool:
    counterpart = node.counterpart
    if counterpart is None or counterpart.canonical_name != node.canonical_name:
        return False
    return (
        node.is_exact_match
        or (counterpart.location.model, counterpart.location.module)
        == (node.location.model, node.location.module)
        != (None, None)
        or counterpart.location.source == node.location.source
    )


class RunOverlap:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self._counts: Counter[str] = Counter()
        self._phases: tuple[set[str], set[str]] = (set(), set())

    def record_phases_and_list_operators(self, *steps: StepGraph) -> list[list[OperatorNode]]:
        """Record the phases of both `steps`, and return the operators of each that count toward the overlap."""
        counted_nodes = [[node for node in step.nodes if node.inputs and not node.is_setup_only] for step in steps]
        for phases, nodes in zip(self._phases, counted_nodes, strict=True):
            phases.update(node.location.phase for node in nodes)
        return counted_nodes

    def count_step_operator_overlap(self, reference: StepGraph, suspect: StepGraph) -> None:
        reference_nodes, suspect_nodes = self.record_phases_and_list_operators(reference, suspect)
        # Optimizer operators are similar in unrelated models, so they are excluded.
        reference_nodes, suspect_nodes = (
            [node for node in nodes if node.location.phase != "optimizer"] or nodes
            for nodes in (reference_nodes, suspect_nodes)
        )
        outputs = [node.outputs[0] for node in suspect_nodes if node.outputs]
        self._counts.update(
            reference=len(reference_nodes),
            suspect=len(suspect_nodes),
            alike=sum(map(_has_structural_match, suspect_nodes)),
            agreeing=sum(
                value.is_measured and value.error < _MAX_AGREEING_ERROR and bool(value.scan and value.scan.std)
                for value in outputs
            ),
        )

    def add_value_match_counts(self, agreeing_count: int, paired_count: int, operator_count: int) -> None:
        """Add a step whose operators are not comparable. Equal weights show a relation even if the first operator is
        wrong.
        """
        self._counts.update(across=operator_count, agreeing=agreeing_count, paired=paired_count)

    def add_identical_operator_count(self, operator_count: int) -> None:
        self._counts.update(reference=operator_count, suspect=operator_count, alike=operator_count)

    def merge_results(self, other: "RunOverlap") -> None:
        """Add the counts and phases of another rank."""
        self._counts.update(other._counts)
        for phases, other_phases in zip(self._phases, other._phases, strict=True):
            phases |= other_phases

    def require_related_runs(self, reference: Run, suspect: Run, compared_count: int) -> None:
        counts = self._counts
        if counts["across"]:
            if counts["agreeing"] > 1 or counts["paired"] >= _MIN_STRUCTURAL_MATCH_FRACTION * counts["across"]:
                return
            raise UnrelatedRunsError(
                f"{reference.path} and {suspect.path} have too little in common to compare: no weight and no computed "
                "value of the suspect is in the reference. They seem to be runs of different models."
            )
        smaller_count = min(counts["reference"], counts["suspect"])
        matches_structurally = counts["alike"] >= _MIN_STRUCTURAL_MATCH_FRACTION * smaller_count and (
            counts["alike"] or not smaller_count
        )
        if (
            counts["suspect"]
            and counts["reference"]
            and (matches_structurally or counts["agreeing"] >= max(_MIN_VALUE_MATCH_FRACTION * smaller_count, 1))
        ):
            return
        if compared_count and (max(counts["reference"], counts["suspect"]) <= 2 or not smaller_count):
            return  # One operator against another, on the same inputs.
        raise UnrelatedRunsError(
            f"{reference.path} and {suspect.path} have too little in common to compare. "
            f"Of {format_count(counts['suspect'], 'operator')} in the suspect, "
            f"{format_count(counts['alike'], 'matches', 'match')} "
            f"one of the {counts['reference']:,} in the reference, and "
            f"{format_count(counts['agreeing'], 'gives', 'give')} "
            "nearly the same values. They seem to be runs of different models, or of different parts of one."
        )

    def describe_comparison_coverage_limits(self, reference: Coverage, suspect: Coverage) -> list[str]:
        """Return notes on the phases, filtered operators and unreadable tensors that the verdict does not cover."""
        notes = []
        for side, coverage, phases, other_phases in zip(
            ("reference", "suspect"), (reference, suspect), self._phases, self._phases[::-1], strict=True
        ):
            notes += [
                f"Only the {side} has the {phase} phase."
                for phase in ("backward", "optimizer")
                if phase in phases - other_phases
            ]
            notes += (
                [f"The {side} was recorded with filters: {', '.join(coverage.filters)}."] if coverage.filters else []
            )
            if coverage.unreadable:
                notes.append(f"{format_count(coverage.unreadable, 'tensor')} of the {side} could not be read.")
        return notes
