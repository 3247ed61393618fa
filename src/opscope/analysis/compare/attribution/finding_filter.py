"""Filter the findings of a step, keeping those that persist."""

import bisect
from typing import NamedTuple

from opscope.analysis.compare.attribution import view_and_subgraph_attribution
from opscope.analysis.compare.attribution.reconvergence import BoundaryErrors, ReconvergenceAnalysis
from opscope.analysis.compare.attribution.step_context import StepContext
from opscope.analysis.compare.graph.step_graph import STRUCTURAL_CAUSES, DifferenceFinding, GraphValue
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon

_OBVIOUS_ERROR_FACTOR = 20
_MAX_EQUAL_GRADIENT_ERROR = 1e-4
_MIN_MASKING_ERROR = 0.01
_TYPICAL_FLOAT32_ERROR = 100 * get_dtype_epsilon("float32")


class FilteredFindings(NamedTuple):
    persistent: list[DifferenceFinding]
    """In execution order."""
    harmless: set[DifferenceFinding]
    has_difference: bool
    """Whether any bit differs, other than where a harmless difference explains it."""
    unverifiable_value_count: int
    """The number of values in which a harmless difference is large enough to hide a fault."""


def _is_exact_input_size_mismatch(finding: DifferenceFinding) -> bool:
    """Whether an exact input differs in size, as when a decoder with a cache takes only the last token."""
    return not finding.allowed_error and finding.reference_value.size != finding.suspect_value.size


def _is_expected_difference(context: StepContext, finding: DifferenceFinding) -> bool:
    node = finding.consumer or finding.node
    if node is not None and node.is_setup_only:
        return True
    numbers = [item for pair in finding.arguments.values() for item in pair]
    if finding.faulty_side or (numbers and all(isinstance(item, float) for item in numbers)):
        return False
    if _is_exact_input_size_mismatch(
        finding
    ):  # Rounding cannot have caused it, so a branch at its consumer is irrelevant.
        return context.host_reads.is_in_divergent_branch(finding.node)
    return any(map(context.host_reads.is_in_divergent_branch, (finding.node, finding.consumer)))


def _has_persistent_backward_difference(finding: DifferenceFinding, persistent: list[DifferenceFinding]) -> bool:
    """Whether the backward operator of `finding.node` differs persistently, which confirms the forward difference."""
    regions = (item.reference_subgraph if finding.in_reference else item.suspect_subgraph for item in persistent)
    return finding.node is not None and any(node.forward_id == finding.node.id for nodes in regions for node in nodes)


def _do_gradients_agree(context: StepContext, boundary_errors: BoundaryErrors) -> bool:
    """Whether over 90% of the gradients agree. Micro-batches then equal the full batch, although no intermediate value
    matches.
    """
    errors = [
        boundary_errors.get(boundary.value.root, [(1.0, False)])[0][0]
        for boundary in context.suspect.boundary_values
        if boundary.role == "gradient"
    ]
    return sum(error < _MAX_EQUAL_GRADIENT_ERROR for error in errors) > 0.9 * len(errors)


def _is_value_consumed_or_result(value: GraphValue) -> bool:
    producer = value.node
    is_result = producer is not None and producer.outputs[:1] == [value] and not value.is_overwritten
    return not (producer and producer.is_setup_only) and bool(value.consumers or value.is_live_out or is_result)


def _reattribute_to_detach(context: StepContext, finding: DifferenceFinding) -> DifferenceFinding:
    if finding.cause not in STRUCTURAL_CAUSES:
        return finding
    dropped_forward_ids = {node.forward_id for node in finding.reference_subgraph if node.location.phase == "backward"}
    extra_forward_ids = {node.forward_id for node in finding.suspect_subgraph if node.location.phase == "backward"}
    if dropped_forward_ids and (
        detach_node := view_and_subgraph_attribution.find_unmatched_detach(
            context.reference, context.suspect, dropped_forward_ids
        )
    ):
        finding.cause, finding.node, finding.in_reference, finding.position = (
            "extra",
            detach_node,
            False,
            detach_node.id,
        )
    elif extra_forward_ids and (
        detach_node := view_and_subgraph_attribution.find_unmatched_detach(
            context.suspect, context.reference, extra_forward_ids
        )
    ):
        finding.cause, finding.node, finding.in_reference = "dropped", detach_node, True
    return finding


def _reattribute_to_forward(context: StepContext, finding: DifferenceFinding) -> DifferenceFinding:
    """Move `finding` to an unmatched forward operator. A changed loss first shows in the backward pass, its only
    consumer.
    """
    if finding.cause in ("extra", "dropped") and finding.node and finding.node.forward_id is not None:
        nodes = (context.reference if finding.in_reference else context.suspect).nodes
        forward = nodes[
            min(bisect.bisect_left(nodes, finding.node.forward_id, key=lambda node: node.id), len(nodes) - 1)
        ]
        if (
            forward.id == finding.node.forward_id
            and forward.counterpart is None
            and forward.location[2:4] == finding.node.location[2:4]
        ):
            finding.node = forward
    return finding


def _get_finding_error_threshold(context: StepContext, finding: DifferenceFinding) -> float:
    """Return the allowed error of `finding`. For integers, which allow none, return that of the floats computed from
    them.
    """
    return finding.allowed_error or max(
        _TYPICAL_FLOAT32_ERROR, context.max_epsilon if _is_exact_input_size_mismatch(finding) else 0.0
    )


def _analyze_reconvergence(
    context: StepContext, finding: DifferenceFinding, boundary_errors: BoundaryErrors
) -> ReconvergenceAnalysis:
    """Test for reconvergence, and retry with a fixed error floor for an obvious structural difference.

    The predicted rounding error grows with depth, and can overtake a difference that later vanishes, as with padding.
    """
    analysis, error_floor = (
        ReconvergenceAnalysis(finding, boundary_errors),
        _get_finding_error_threshold(context, finding),
    )
    is_obvious = finding.cause in STRUCTURAL_CAUSES and finding.error > _OBVIOUS_ERROR_FACTOR * error_floor
    # In training, gradient clipping would look like reconvergence of a wrongly scaled gradient.
    if (
        analysis.is_persistent
        and is_obvious
        and not any(node.location.phase == "backward" for node in context.suspect.nodes)
    ):
        return ReconvergenceAnalysis(finding, boundary_errors, error_floor)
    return analysis


def get_finding_sort_key(finding: DifferenceFinding) -> tuple[bool, float]:
    """Sort by position, with counters last: a differing counter, such as a batch norm's, is only a symptom."""
    is_counter = (
        finding.suspect_value.size == 1
        and finding.suspect_value.role == "buffer"
        and not get_dtype_epsilon(finding.suspect_value.dtype)
    )
    return is_counter, finding.position


def split_persistent_and_harmless(
    context: StepContext, boundary_errors: BoundaryErrors, output_errors: list[tuple[DifferenceFinding, float]]
) -> FilteredFindings:
    """Split the findings into persistent and harmless. `output_errors` has the error of each output that a finding
    reached.
    """
    persistent, harmless = [], []
    explained_values: set[GraphValue] = set()
    has_boundary_difference = any(error for errors in boundary_errors.values() for error, _ in errors)
    in_outputs = {
        finding
        for finding, error in output_errors
        if error > _OBVIOUS_ERROR_FACTOR * _get_finding_error_threshold(context, finding)
    }
    is_split = any(
        finding.reference_value.size != finding.suspect_value.size for finding in context.findings
    ) and _do_gradients_agree(context, boundary_errors)
    for finding in dict.fromkeys(context.findings):
        if _is_expected_difference(context, finding):
            continue
        if (
            finding.is_certain
            or context.tolerance
            or finding in in_outputs
            or (finding.cause == "cast" and has_boundary_difference)
        ):
            persistent.append(finding)
        elif finding.is_tentative or is_split:
            harmless.append(finding)
        elif finding.cause != "cast":
            analysis = _analyze_reconvergence(context, finding, boundary_errors)
            # A weight may differ only as part of another way to compute, as when a batch norm is folded into it.
            if analysis.is_persistent or (
                finding.cause == "weight" and not (analysis.has_reconverged and analysis.has_structural_difference)
            ):
                persistent.append(finding)
            else:
                harmless.append(finding)
                explained_values.update(analysis.affected_values)
    confirmed_by_backward = [
        finding for finding in harmless if _has_persistent_backward_difference(finding, persistent)
    ]
    persistent = [
        _reattribute_to_forward(context, _reattribute_to_detach(context, finding))
        for finding in persistent + confirmed_by_backward
    ]
    unexplained_values = (
        value for value in context.suspect.values if value.error and value.is_measured and value not in explained_values
    )
    differs = has_boundary_difference or any(map(_is_value_consumed_or_result, unexplained_values))
    checked_values = (
        value for value in explained_values if value.is_measured and value.node and value.node.is_exact_match
    )
    unverifiable_value_count = sum(
        value.error > max(_MIN_MASKING_ERROR, _OBVIOUS_ERROR_FACTOR * context.max_epsilon) for value in checked_values
    )
    return FilteredFindings(
        sorted(persistent, key=get_finding_sort_key),
        {*harmless} - {*confirmed_by_backward},
        differs,
        unverifiable_value_count,
    )
