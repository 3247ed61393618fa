"""Compare the inputs of an operator with the inputs of its counterpart."""

import math

from opscope.analysis.compare.attribution import cast_check, view_and_subgraph_attribution
from opscope.analysis.compare.attribution.step_context import StepContext
from opscope.analysis.compare.error_model.error_budget import ERROR_MARGIN
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import (
    SKETCH_RESOLUTION,
    UNRELATED_ERROR,
    ValueDistance,
    estimate_value_distance,
    get_dtype_epsilon,
)
from opscope.numerics.local_error import LOW_PRECISION_EPSILON

_TYPICAL_ROUNDING_EPSILONS = 0.3
_UNRECORDED_LOW_PRECISION_EPSILONS, _UNRECORDED_HIGH_PRECISION_EPSILONS = 24, 2000
"""In epsilons: what operators that were not recorded may have added."""


def _compute_allowed_leaf_error(context: StepContext, reference_value: GraphValue, suspect_value: GraphValue) -> float:
    epsilon = max(get_dtype_epsilon(value.dtype, value) for value in (reference_value, suspect_value))
    initializer = suspect_value.initializer and suspect_value.initializer.root
    if (
        initializer
        and initializer.counterpart
        and reference_value.initializer
        and initializer.counterpart is reference_value.initializer.root
        and initializer.cause is None
        and initializer.node
    ):
        return math.inf  # Both runs initialized it with the same operators, which were already checked.
    if not epsilon:
        may_follow = context.host_reads.may_feed_back or context.host_reads.may_have_reordered
        return math.inf if may_follow and not suspect_value.is_weight else 0.0
    if {reference_value.origin, suspect_value.origin} & {"unrecorded", "carried"}:
        epsilon = max(epsilon, context.max_epsilon)
        return epsilon * (
            _UNRECORDED_LOW_PRECISION_EPSILONS
            if epsilon > LOW_PRECISION_EPSILON
            else _UNRECORDED_HIGH_PRECISION_EPSILONS
        )
    rounding_error = 4 * max(
        min(epsilon, get_dtype_epsilon("float32")), context.get_min_measurable_error(suspect_value)
    )
    feedback_error = 0.0 if suspect_value.is_weight else ERROR_MARGIN * context.host_reads.max_read_error
    return max(rounding_error, feedback_error, 0.75 * epsilon if reference_value.dtype != suspect_value.dtype else 0.0)


def compare_leaf_tensor_to_reference(
    context: StepContext, reference_value: GraphValue, suspect_value: GraphValue
) -> None:
    """Compare a weight, input or constant, for which no recorded operator can explain a difference."""
    distance = context.measure_distance(reference_value, suspect_value)
    suspect_value.is_measured = True
    if distance is None and reference_value.size == suspect_value.size:
        suspect_value.error = suspect_value.baseline_error = _TYPICAL_ROUNDING_EPSILONS * max(
            map(get_dtype_epsilon, (reference_value.dtype, suspect_value.dtype))
        )
        return
    allowed_error = _compute_allowed_leaf_error(context, reference_value, suspect_value)
    if distance:
        context.pair_table.record_compared_value_pair(reference_value, suspect_value, distance, allowed_error)
    differs = (
        allowed_error < math.inf
        if distance is None
        else context.exceeds_error_limit_or_tolerance(reference_value, suspect_value, distance, allowed_error)
    )
    distance = distance or ValueDistance(UNRELATED_ERROR, 0.0)
    if (
        not differs
        and distance.error
        and suspect_value.is_weight
        and allowed_error < 0.1
        and not distance.is_lower_bound
        and not context.tolerance
    ):
        # One wrong element among millions does not change the norm.
        exact_difference = context.tensor_access.compute_exact_difference(reference_value, suspect_value)
        differs = exact_difference is not None and exact_difference.peak > 2 * allowed_error
    suspect_value.error, suspect_value.norm = (
        distance.error if get_dtype_epsilon(suspect_value.dtype) or not distance.error else UNRELATED_ERROR,
        distance.norm,
    )
    if differs:
        is_constant = suspect_value.node is not None
        cause = "weight" if suspect_value.is_weight else "constant" if is_constant else "input"
        suspect_value.cause = DifferenceFinding(
            cause,  # type: ignore[arg-type]
            reference_value,
            suspect_value,
            distance.error,
            allowed_error,
            suspect_value.node,
        )
        initializer = suspect_value.initializer and suspect_value.initializer.root.node
        suspect_value.cause.position = (
            initializer.id
            if initializer
            else suspect_value.node.id
            if suspect_value.node
            else context.pair_table.operator_id - 0.75
        )
        context.findings.append(suspect_value.cause)
    else:
        suspect_value.baseline_error = (
            min(suspect_value.error, allowed_error) if get_dtype_epsilon(suspect_value.dtype) else 0.0
        )


def compare_operator_input_to_reference(
    context: StepContext, reference_value: GraphValue | None, suspect_value: GraphValue, consumer: OperatorNode | None
) -> tuple[float, bool, DifferenceFinding | None]:
    """Return the error of `suspect_value`, whether it was measured, and a finding if the path to `consumer` is
    faulty.
    """
    root = suspect_value.root
    if not root.is_measured and root.counterpart and root.is_leaf:
        compare_leaf_tensor_to_reference(context, root.counterpart, root)
    if suspect_value is root and reference_value is root.counterpart and root.is_measured:
        return root.error, True, None
    rounding = max(
        cast_check.get_cast_epsilon(suspect_value),
        cast_check.get_cast_epsilon(reference_value) if reference_value else 0.0,
    )
    propagated_error = math.hypot(root.error, _TYPICAL_ROUNDING_EPSILONS * rounding)
    if reference_value is None or all(
        value.root.node and value.root.node.kind == "allocate" for value in (reference_value, suspect_value)
    ):
        return propagated_error, False, None
    same_root = root.counterpart is reference_value.root
    views_match = same_root and view_and_subgraph_attribution.have_same_views(reference_value, suspect_value)
    if views_match and root.is_leaf and (root.scan is None or reference_value.root.scan is None):
        view = GraphValue(
            suspect_value.id,
            suspect_value.dtype,
            suspect_value.shape,
            suspect_value.offset,
            root.origin,
            suspect_value.transposed,
            suspect_value.device,
        )
        view.scan, view.role, view.name, view.node = suspect_value.scan, root.role, root.name, root.node
        compare_leaf_tensor_to_reference(context, reference_value, view)  # Only this part of it was ever read.
        root.cause = root.cause or view.cause
        if view.cause:
            view.cause.consumer = consumer
        return view.error, True, None
    distance = context.measure_distance(reference_value, suspect_value)
    if distance is None and reference_value.size == suspect_value.size:
        return propagated_error, False, None
    error = (
        distance.error
        if distance and (get_dtype_epsilon(suspect_value.dtype) or not distance.error)
        else UNRELATED_ERROR
    )
    finding = None
    if not views_match:
        finding = _diagnose_differing_producer_paths(
            context, reference_value, suspect_value, distance, propagated_error, consumer
        )
    elif distance and suspect_value.scan is not root.scan:
        context.pair_table.record_compared_value_pair(reference_value, suspect_value, distance, math.inf)
    if (
        same_root
        and finding is None
        and (rounding or reference_value.dtype != suspect_value.dtype)
        and not context.tolerance
    ):
        finding = _check_for_dropped_or_extra_cast(context, reference_value, suspect_value, consumer)
    if (
        distance
        and distance.is_lower_bound
        and reference_value.transposed == suspect_value.transposed
        and root not in context.permuted_values
        and not views_match
    ):
        permutation_finding = DifferenceFinding(
            "shape", reference_value, suspect_value, UNRELATED_ERROR, 0.0, consumer=consumer
        )
        context.permuted_values[suspect_value] = view_and_subgraph_attribution.attribute_finding_to_view_operator(
            permutation_finding
        )
    if distance and suspect_value is not root:
        suspect_value.norm = distance.norm
    if consumer and not views_match:
        consumer.differs_structurally = True
    return (
        (max(error, propagated_error), False, finding)
        if distance and distance.is_lower_bound
        else (error, True, finding)
    )


def _check_for_dropped_or_extra_cast(
    context: StepContext, reference_value: GraphValue, suspect_value: GraphValue, consumer: OperatorNode | None
) -> DifferenceFinding | None:
    if consumer and (consumer.location.phase not in ("forward", "setup") or consumer.is_setup_only):
        return None
    finding = (
        cast_check.find_dropped_or_extra_cast(reference_value, suspect_value, consumer)
        if context.has_same_dtypes
        else None
    )
    return finding if finding and finding.node and finding.node.location.module not in context.altered_modules else None


def _diagnose_differing_producer_paths(
    context: StepContext,
    reference_value: GraphValue,
    suspect_value: GraphValue,
    distance: ValueDistance | None,
    propagated_error: float,
    consumer: OperatorNode | None,
) -> DifferenceFinding | None:
    """Return a finding if the two values come from different operators or views and differ by more than rounding."""
    root, reference_root = suspect_value.root, reference_value.root
    suspect_subgraph, reference_subgraph = (
        view_and_subgraph_attribution.find_unmatched_subgraph(suspect_value, context.suspect.step_index),
        view_and_subgraph_attribution.find_unmatched_subgraph(reference_value, context.reference.step_index),
    )
    epsilon = max(get_dtype_epsilon(value.dtype, value) for value in (reference_value, suspect_value))
    inherited = max(
        propagated_error, root.baseline_error, reference_root.counterpart.error if reference_root.counterpart else 0.0
    )
    expected_error = math.hypot(
        inherited,
        epsilon * math.sqrt(len(reference_subgraph)) / 2,
        context.get_min_measurable_error(suspect_value) if epsilon else 0.0,
    )
    if reference_subgraph and epsilon < LOW_PRECISION_EPSILON:
        expected_error += 16 * epsilon * len(reference_subgraph)
    if (
        any(value.origin in ("unrecorded", "carried") for value in (root, reference_root))
        and root.counterpart is not reference_root
    ):
        expected_error = max(expected_error, _compute_allowed_leaf_error(context, reference_root, root) / ERROR_MARGIN)
    has_faulty_input = root.cause is not None
    allowed_error = context.compute_error_limit(expected_error, has_faulty_input)
    if distance:
        context.pair_table.record_compared_value_pair(reference_value, suspect_value, distance, allowed_error)
    if distance and not distance.error:
        return None
    finding = DifferenceFinding(
        "wiring",
        reference_value,
        suspect_value,
        distance.error if distance else UNRELATED_ERROR,
        allowed_error,
        consumer=consumer,
    )
    finding.suspect_subgraph, finding.reference_subgraph = suspect_subgraph, reference_subgraph
    differs = (
        context.exceeds_error_limit_or_tolerance(
            reference_value, suspect_value, distance, allowed_error, has_faulty_input
        )
        if distance
        else allowed_error < math.inf
    )
    if root.counterpart is reference_root:
        return (
            (
                context.permuted_values.get(root)
                or view_and_subgraph_attribution.attribute_finding_to_view_operator(finding)
            )
            if differs
            else None
        )
    if bool(suspect_subgraph) != bool(reference_subgraph):
        # Measured within one run, the effect of the operators is not hidden by inherited error.
        nodes, start, end = (
            (suspect_subgraph, reference_root.counterpart, root)
            if suspect_subgraph
            else (reference_subgraph, root.counterpart, reference_root)
        )
        effect = None if context.tolerance else _measure_change_across_subgraph(context, nodes, start, end, distance)
        if not (differs or effect):
            return None
        finding.cause, finding.in_reference = ("extra", False) if suspect_subgraph else ("dropped", True)
        finding.node, finding.error = (
            view_and_subgraph_attribution.find_first_modifying_operator(nodes, start, end),
            finding.error if differs else effect or 0.0,
        )
        finding.allowed_error = min(allowed_error, ERROR_MARGIN * expected_error)
        return finding
    if not differs:
        return None
    if suspect_subgraph:
        finding.cause = "different"
        finding.node, finding.counterpart_node = (
            view_and_subgraph_attribution.find_first_unmatched_operator(suspect_subgraph, reference_subgraph),
            view_and_subgraph_attribution.find_first_unmatched_operator(reference_subgraph, suspect_subgraph),
        )
    elif root.is_leaf and (
        root.counterpart is None or (root.is_weight and reference_root.is_leaf and root.name == reference_root.name)
    ):
        finding.cause, finding.node = "weight" if root.is_weight else "constant" if root.node else "input", root.node
    else:
        view_and_subgraph_attribution.attribute_finding_to_wrong_input(finding)
    return finding


def _measure_change_across_subgraph(
    context: StepContext,
    nodes: list[OperatorNode],
    start: GraphValue | None,
    end: GraphValue,
    distance: ValueDistance | None,
) -> float | None:
    """Return the relative change from `start` to `end`, if it exceeds the rounding of `nodes` and the other run lacks
    it.
    """
    if start is None or distance is None or not (start.is_leaf or (start.node and start.node.is_exact_match)):
        return None
    change = estimate_value_distance(start, end, context.loss_scale)
    epsilon = max(get_dtype_epsilon(value.dtype, value) for node in nodes for value in node.outputs)
    rounding = math.sqrt(len(nodes)) * (
        epsilon if epsilon > LOW_PRECISION_EPSILON else 16 * max(epsilon, SKETCH_RESOLUTION)
    )
    return (
        change.error if change and not change.is_lower_bound and rounding < change.error < 2 * distance.error else None
    )
