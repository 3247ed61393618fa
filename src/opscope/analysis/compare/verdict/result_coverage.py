"""Verify that each run of a group computes the other's results, wherever in its tensors they lie."""

from typing import NamedTuple

import numpy as np

from opscope.analysis.compare.alignment.group_matcher import MAX_ROW_ERROR
from opscope.analysis.compare.error_model.agreement import Agreement
from opscope.analysis.compare.graph.step_graph import GraphValue
from opscope.analysis.compare.graph.value_distance import estimate_value_distance, get_dtype_epsilon
from opscope.analysis.compare.verdict.result_matcher import get_result_signature
from opscope.analysis.compare.verdict.step_results import PER_WEIGHT_ROLES, StepResult


class SideCoverage(NamedTuple):
    """The results of one run, by what is known about them."""

    verified: list[StepResult]
    differing: list[StepResult]
    """The other run has a result of the same meaning, and it is not this one."""
    unverified: list[StepResult]
    one_sided_read_count: int
    unshared_output: StepResult | None
    """An output with rows that are neither padding nor computed from inputs that the other run has too."""


def verify_results(reference: Agreement, suspect: Agreement) -> tuple[SideCoverage, SideCoverage]:
    """Return the coverage of the reference's results and of the suspect's."""
    sides = reference, suspect
    missing = [_list_missing_results(side, other) for side, other in (sides, sides[::-1])]
    first, second = (
        _classify_results(sides[index], sides[1 - index], missing[index], missing[1 - index]) for index in (0, 1)
    )
    return first, second


def _list_missing_results(side: Agreement, other: Agreement) -> list[StepResult]:
    """Return the results of `side` that the other run does not compute."""
    outputs, other_outputs = (
        [result.value for result in agreement.group.results if result.role == "output"] for agreement in (side, other)
    )
    has_same_outputs = [value.shape for value in outputs] == [value.shape for value in other_outputs]
    counterparts = dict(zip(outputs, other_outputs, strict=True)) if has_same_outputs else {}
    verified_ancestors = _find_verified_ancestors(side)
    missing = []
    for result in side.group.results:
        value = result.value
        if result.role == "output" and value in counterparts and _has_reordered_rows(side, value, counterparts[value]):
            missing.append(result)
        elif not (side.agrees(value) or _differs_only_in_padding(side, result)):
            is_intermediate = result.role == "output" and value not in counterparts and value.root in verified_ancestors
            missing += [] if is_intermediate or not value.size else [result]
    return missing


def _has_reordered_rows(side: Agreement, value: GraphValue, counterpart: GraphValue) -> bool:
    """Whether two outputs of one shape hold the same rows at different indices, and not because of padding."""
    bound, distance = side.get_bound(value), estimate_value_distance(counterpart, value)
    return (
        bound.agrees
        and bound.shared_fraction == 1
        and distance is not None
        and distance.error > 0.1 + 2 * bound.allowed
    )


def _find_verified_ancestors(side: Agreement) -> set[GraphValue]:
    """Return the values from which a verified output or gradient is computed, such as the partial sums of a shard."""
    results = (result for result in side.group.results if result.role in ("output", "gradient"))
    ancestors = {result.value.root for result in results if result.value.size > 1 and side.agrees(result.value)}
    for node in reversed(side.group.nodes):
        if not ancestors.isdisjoint(node.outputs):
            ancestors.update(value.root for value in node.inputs)
    return ancestors


def _differs_only_in_padding(side: Agreement, result: StepResult) -> bool:
    """Whether the unmatched rows of the output `result` are all equal, or are excluded by a padding mask."""
    match = side.matches.get(result.value)
    if result.role != "output" or match is None or match.rows is None or match.layout != "rows":
        return False
    is_unmatched = match.rows.row_errors > 2.5 * side.get_bound(result.value).allowed
    fingerprints = side.index.get_fingerprints(result.value, "rows")
    is_mostly_shared = 1 < is_unmatched.sum() < 0.9 * len(is_unmatched)
    if fingerprints is not None and is_mostly_shared and len(np.unique(fingerprints[is_unmatched], axis=0)) == 1:
        return True
    for value in side.group.values:
        scan = value.scan
        is_mask = scan and (scan.min, scan.max) == (0, 1) and not get_dtype_epsilon(value.dtype)
        mask = side.group.load_array(value) if is_mask and value.shape == result.value.shape[:-1] else None
        if mask is not None and not np.any(mask.reshape(-1).astype(bool) & is_unmatched):
            return True
    return False


def _classify_results(
    side: Agreement, other: Agreement, missing: list[StepResult], other_missing: list[StepResult]
) -> SideCoverage:
    missing_values = {result.value for result in missing}
    verified = [result for result in side.group.results if result.value not in missing_values]
    has_gradients = any(result.role == "gradient" for result in verified)
    has_named_results = any(result.role in ("output", "read", "gradient") for result in side.group.results)
    other_roles, other_signatures = (
        {result.role for result in other_missing},
        set(map(get_result_signature, other_missing)),
    )
    other_outputs = (result.value for result in other.group.results if result.role == "output")
    partly_shared_shapes = {
        value.shape for value in other_outputs if other.agrees(value) and other.get_bound(value).shared_fraction < 1
    }
    differing: list[StepResult] = []
    unverified: list[StepResult] = []
    one_sided_read_count = 0
    for result in missing:
        has_counterpart = get_result_signature(result) in other_signatures
        if result.role in PER_WEIGHT_ROLES:
            if result.role in ("gradient", "parameter") or result.role in other_roles:
                (differing if _has_shared_weight(side, result) else unverified).append(result)
        elif result.value.shape in partly_shared_shapes:  # The rows that seemed to be padding differ.
            differing.append(result)
        elif result.role == "output" or (result.role == "unused" and not has_named_results):
            has_elements = side.group.accessor.has_tensors and other.group.accessor.has_tensors
            is_different = has_counterpart or (
                has_elements
                and (
                    result.role in other_roles
                    or _is_near_miss(side, result)
                    or _is_postprocessed(side, other, result, (result.role,))
                )
            )
            (differing if is_different else unverified).append(result)
        elif (
            result.role == "read"
            and has_counterpart
            and _count_like_results(side, result) == _count_like_results(other, result)
        ):
            (unverified if has_gradients else differing).append(result)
        elif result.value.size > 1 and _is_postprocessed(side, other, result, ("output", "read")):
            unverified.append(result)
        else:
            one_sided_read_count += result.role == "read"
    return SideCoverage(verified, differing, unverified, one_sided_read_count, _find_unshared_output(side, verified))


def _find_unshared_output(side: Agreement, verified: list[StepResult]) -> StepResult | None:
    """Return an output that agrees in only some rows, if the model's input for the others is not padding."""
    outputs = (result for result in verified if result.role == "output")
    output = next((result for result in outputs if side.get_bound(result.value).shared_fraction < 1), None)
    if output is None or _differs_only_in_padding(side, output):
        return None
    nodes = (node for node in side.group.nodes if node.location.module is not None)
    values = (
        value for node in nodes for value in (*node.inputs, *node.outputs) if value.root in side.group.activations
    )
    first_input = next(values, None)
    match = side.matches.get(first_input) if first_input else None
    if first_input is None or match is None or match.rows is None or match.layout is None:
        return None
    fingerprints = side.index.get_fingerprints(first_input, match.layout)
    is_unmatched = match.rows.row_errors > 2.5 * side.get_bound(first_input).allowed
    is_padding = fingerprints is None or len(np.unique(fingerprints[is_unmatched], axis=0)) <= 1
    return None if is_padding else output


def _is_near_miss(side: Agreement, result: StepResult) -> bool:
    """Whether the rows of `result` are recognizably those of the other run, although they do not agree."""
    match = side.matches.get(result.value)
    return match is not None and match.error < MAX_ROW_ERROR


def _count_like_results(side: Agreement, result: StepResult) -> int:
    return sum(get_result_signature(other) == get_result_signature(result) for other in side.group.results)


def _has_shared_weight(side: Agreement, result: StepResult) -> bool:
    """Whether the other run started with the weight to which the gradient or update `result` belongs."""
    versions = (value for value in side.group.values if value.name == result.name and value.is_weight)
    return any(map(side.agrees, versions)) or not result.name


def _is_postprocessed(side: Agreement, other: Agreement, result: StepResult, roles: tuple[str, ...]) -> bool:
    """Whether `result` is computed from a result of the other run with one of the `roles`, and has its size."""
    returned = {candidate.value.root for candidate in other.group.results if candidate.role in roles}
    pending, visited = [result.value], set()
    while pending:
        value = pending.pop()
        if side.agrees(value):
            match = side.matches.get(value)
            if match and match.counterpart.root in returned and value.size == result.value.size:
                return True
        elif (producer := side.group.get_producer(value)) and producer not in visited:
            visited.add(producer)
            pending += producer.inputs
    return False
