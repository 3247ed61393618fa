"""Detect a dropped or extra cast. It is a fault only if both runs otherwise use the same dtypes."""

import json

from opscope.analysis.compare.graph.step_graph import DifferenceFinding, GraphValue, OperatorNode, StepGraph
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon


def _list_float_casts(value: GraphValue) -> list[GraphValue]:
    """Return the outputs of the floating-point casts on the path from the root to `value`."""
    casts = []
    while value.parent is not None:
        if (
            value.dtype != value.parent.dtype
            and get_dtype_epsilon(value.dtype)
            and get_dtype_epsilon(value.parent.dtype)
        ):
            casts.append(value)
        value = value.parent
    return casts[::-1]


def get_cast_epsilon(value: GraphValue) -> float:
    """Return the epsilon of the lowest precision to which the root of `value` was cast, or 0."""
    return (
        max((get_dtype_epsilon(cast.dtype, cast) for cast in _list_float_casts(value)), default=0.0)
        if value.parent
        else 0.0
    )


def _collect_autocast_settings(step: StepGraph) -> set[str | None]:
    settings = {node.location.settings for node in step.nodes if node.location.phase == "forward"}
    return {json.loads(text or "{}").get("autocast") for text in settings} - {None}


def _is_downcast(value: GraphValue) -> bool:
    return get_dtype_epsilon(value.dtype) > get_dtype_epsilon(value.root.dtype)


def have_same_dtypes(reference: StepGraph, suspect: StepGraph) -> bool:
    """Whether the weights, or without weights the data, enter both runs' operators at the same types."""
    if _collect_autocast_settings(reference) != _collect_autocast_settings(suspect):
        return False
    has_weights = any(value.root.is_weight for node in suspect.nodes for value in node.inputs)
    for node in suspect.nodes:
        for reference_value, suspect_value in (
            zip(node.counterpart.inputs, node.inputs, strict=False) if node.counterpart else ()
        ):
            root = suspect_value.root
            is_source = root.is_weight if has_weights else root.node is None or root.node.random_state is not None
            is_dtype_explicit = (
                root.dtype != reference_value.root.dtype or _is_downcast(reference_value) or _is_downcast(suspect_value)
            )
            if (
                is_source
                and is_dtype_explicit
                and reference_value.dtype != suspect_value.dtype
                and root.counterpart is reference_value.root
            ):
                return False
    return True


def find_modules_with_unmatched_ops(reference: StepGraph, suspect: StepGraph) -> set[str | None]:
    """Return the modules in which the two programs differ in more than casts."""
    nodes = (node for step in (reference, suspect) for node in step.nodes if node.location.phase == "forward")
    return {node.location.module for node in nodes if not node.is_exact_match and node.inputs}


def find_dropped_or_extra_cast(
    reference_value: GraphValue, suspect_value: GraphValue, consumer: OperatorNode | None
) -> DifferenceFinding | None:
    """Return a finding for a cast that the suspect dropped, or a cast to lower precision that it added."""
    if reference_value.root.dtype != suspect_value.root.dtype:
        return None
    reference_casts, suspect_casts = _list_float_casts(reference_value), _list_float_casts(suspect_value)
    if [cast.dtype for cast in reference_casts] == [cast.dtype for cast in suspect_casts]:
        return None
    max_epsilon = max(get_dtype_epsilon(value.dtype) for value in (reference_value.root, *reference_casts))
    finding = DifferenceFinding("cast", reference_value, suspect_value, 0.0, 0.0, consumer=consumer)
    finding.node = next((cast.node for cast in suspect_casts if get_dtype_epsilon(cast.dtype) > max_epsilon), None)
    round_trip = reference_value.dtype == suspect_value.dtype and max_epsilon == get_dtype_epsilon(
        reference_value.root.dtype
    )
    if finding.node is None and len(reference_casts) > len(suspect_casts) and not round_trip:
        suspect_dtypes = {cast.dtype for cast in suspect_casts}
        finding.node = next(
            (cast for cast in reference_casts if cast.dtype not in suspect_dtypes), reference_casts[0]
        ).node
        finding.in_reference = True
    return finding if finding.node else None
