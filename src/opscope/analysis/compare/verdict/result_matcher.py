"""Pair the results of the reference with values of the suspect, and the other way round."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from opscope.analysis.compare.alignment.compared_value_pair_table import PairMeasurement
from opscope.analysis.compare.graph.step_graph import GraphValue, StepGraph
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon
from opscope.analysis.compare.verdict.step_results import StepResult
from opscope.operators.canonical_names import is_graph_runtime_operator_type


class ResultPair(NamedTuple):
    result: StepResult
    """The suspect's, unless only the reference's value is a result."""
    reference_value: GraphValue
    suspect_value: GraphValue
    is_certain: bool
    """Both values have the same meaning to the program, so that a difference between them is a divergence."""
    is_tentative: bool = False
    """Only the alignment paired them. If they differ, `result` has no counterpart."""


class ResultPairing(NamedTuple):
    pairs: list[ResultPair]
    unpaired_reference: list[StepResult]
    unpaired_suspect: list[StepResult]


def pair_results(
    reference_results: list[StepResult],
    suspect_results: list[StepResult],
    declared_pairs: Iterable[tuple[GraphValue, GraphValue]],
    measurements: list[PairMeasurement],
) -> ResultPairing:
    """Pair by `declared_pairs` (names and call order), then by the alignment's `measurements`, then by position."""
    reference_by_value = {result.value: result for result in reversed(reference_results)}
    suspect_by_value = {result.value: result for result in reversed(suspect_results)}
    pairs = {
        (reference_value, suspect_value): ResultPair(result, reference_value, suspect_value, is_certain=True)
        for reference_value, suspect_value in declared_pairs
        if (result := suspect_by_value.get(suspect_value) or reference_by_value.get(reference_value))
        and reference_value.size == suspect_value.size
        and result.role != "unused"
    }

    def find_unpaired_results(results: dict[GraphValue, StepResult], side: int) -> list[StepResult]:
        paired_values = {pair[side] for pair in pairs}
        return [result for value, result in reversed(results.items()) if value not in paired_values]

    signature_counts = [Counter(map(get_result_signature, side)) for side in (reference_results, suspect_results)]
    for side, results in ((1, suspect_by_value), (0, reference_by_value)):
        other_results = reference_by_value if side else suspect_by_value
        for result, other_value in _iter_aligned_result_counterparts(
            find_unpaired_results(results, side), other_results, measurements, side
        ):
            values = (other_value, result.value) if side else (result.value, other_value)
            other = other_results.get(other_value)
            roles = {result.role, other and other.role}
            # Where one program has more results of a kind, as with micro-batches, they do not mean the same.
            is_one_to_one = (
                signature_counts[0][get_result_signature(result)] == signature_counts[1][get_result_signature(result)]
            )
            is_certain = is_one_to_one and roles in ({"output"}, {"read"})
            has_compatible_role = len(roles) == 1 or roles <= {"output", "read", "unused"}
            is_tentative = not has_compatible_role or (not is_one_to_one and roles == {"output"})
            pairs[values] = ResultPair(result, *values, is_certain, is_tentative)
    unpaired = find_unpaired_results(reference_by_value, 0), find_unpaired_results(suspect_by_value, 1)
    for reference_result, suspect_result in _zip_results_with_same_signature(*unpaired):
        values = reference_result.value, suspect_result.value
        pairs[values] = ResultPair(suspect_result, *values, is_certain=suspect_result.role == "output")
    return ResultPairing(
        list(pairs.values()), find_unpaired_results(reference_by_value, 0), find_unpaired_results(suspect_by_value, 1)
    )


def pair_model_and_export_first_output(reference: StepGraph, suspect: StepGraph) -> list[tuple[GraphValue, GraphValue]]:
    """Pair the output of a PyTorch model with the first output of its export, which keeps their order."""
    outputs = [
        [boundary.value for boundary in step.boundary_values if boundary.role == "output"]
        for step in (reference, suspect)
    ]
    is_graph = [
        any(is_graph_runtime_operator_type(node.signature.type) for node in step.nodes) for step in (reference, suspect)
    ]
    if is_graph[0] == is_graph[1] or not all(outputs) or len(outputs[is_graph[0]]) != 1:
        return []
    first_outputs = outputs[0][0], outputs[1][0]
    signatures = {get_result_signature(StepResult("output", None, value)) for value in first_outputs}
    return [first_outputs] if len(signatures) == 1 else []


def get_result_signature(result: StepResult) -> Hashable:
    """Results with one signature could be each other's counterparts."""
    return result.role, result.value.size, get_dtype_epsilon(result.value.dtype) > 0


def _get_content_key(value: GraphValue) -> Hashable:
    """Equal for values with the same elements in the same order."""
    scan = value.scan
    return (scan.content_key, value.size, value.transposed) if scan and scan.has_sketch else value


def _iter_aligned_result_counterparts(
    results: list[StepResult],
    other_results: dict[GraphValue, StepResult],
    measurements: list[PairMeasurement],
    side: int,
) -> Iterator[tuple[StepResult, GraphValue]]:
    """Yield each result with the other run's value that the alignment measured it against, or that has its bits."""
    if not results:
        return
    other_by_content = {_get_content_key(value): value for value in other_results}
    other_by_root = {value.root: value for value in other_results}
    aligned: defaultdict[Hashable, list[PairMeasurement]] = defaultdict(list)
    for measurement in measurements:
        value = measurement.suspect_value if side else measurement.reference_value
        aligned[_get_content_key(value)].append(measurement)
    for result in results:
        value = result.value
        if same_bits := other_by_content.get(_get_content_key(value)):
            yield result, same_bits
            continue
        candidates = aligned.get(_get_content_key(value))
        is_of_root = not candidates
        if candidates := candidates or aligned.get(_get_content_key(value.root)):
            best = min(
                candidates, key=lambda measurement: (measurement.distance.is_lower_bound, measurement.distance.error)
            )
            other_value = best.reference_value if side else best.suspect_value
            other_result_value = other_by_root.get(other_value.root)
            if other_result_value and other_result_value.size == value.size:
                yield result, other_result_value
            elif not is_of_root or value.size == value.root.size:
                yield result, other_value


def _zip_results_with_same_signature(
    reference_results: list[StepResult], suspect_results: list[StepResult]
) -> Iterator[tuple[StepResult, ...]]:
    groups = [_group_results_by_key(results, get_result_signature) for results in (reference_results, suspect_results)]
    for signature, results in groups[0].items():
        if len(groups[1].get(signature, ())) == len(results):
            yield from zip(results, groups[1][signature], strict=True)


def _group_results_by_key(
    results: list[StepResult], get_key: Callable[[StepResult], Hashable]
) -> dict[Hashable, list[StepResult]]:
    groups = defaultdict(list)
    for result in results:
        groups[get_key(result)].append(result)
    return groups
