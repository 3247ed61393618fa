"""Find pairs of values that should correspond in the two runs, although nearest-neighbor search did not match them."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from opscope.analysis.compare.alignment.nearest_neighbor import (
    MAX_NEIGHBOR_ERROR,
    find_nearest_by_sketch,
    group_scanned_values_by_size,
)
from opscope.analysis.compare.alignment.user_mapping import UserMapping
from opscope.analysis.compare.graph.step_graph import BoundaryValue, GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import estimate_value_distance, get_dtype_epsilon
from opscope.analysis.compare.profiles.dump.operator_families import (
    get_operator_family,
    have_same_producer_family,
    is_bias_in_only_one,
)
from opscope.analysis.compare.profiles.dump.value_matches_and_error_bounds import (
    StepMatchState,
    has_unrecorded_producer,
    is_distinctive,
)

_MIN_SHARED_NAME_FRACTION = 0.5
_MAX_CANDIDATES = 24
_MIN_MASK_MAGNITUDE = 1e4
_RESULT_ROLES = ("gradient", "output", "read", "peek")
_SCALING_FAMILIES = ("mul", "div", "add", "sub", "contraction")
_FIRST_WORKSPACE_SLOT = {"batch_norm": 1, "lstm": 3, "lstmv2": 3, "gruv2": 2}
_PARAMETER_NAME_ALIASES = {
    "gamma": "weight",
    "beta": "bias",
    "embedding_table": "weight",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_PARAMETER_NAME_PATTERN = re.compile(rf"(?<![^._])({'|'.join(_PARAMETER_NAME_ALIASES)})$")


class CandidatePair(NamedTuple):
    reference_value: GraphValue
    suspect_value: GraphValue
    is_certain: bool
    """If False, the values are only near each other, and the pair is discarded if the runs reconverge."""
    is_result: bool = False
    is_local_fault: bool = False
    """Whether the fault is in the producer of the value, and not in an earlier operator."""


class _NamedValueKey(NamedTuple):
    is_gradient: bool
    name: str
    is_updated: bool


def _normalize_parameter_name(name: str) -> str:
    """Normalize the dots that file names lose, MindSpore's parameter names, and the DistributedDataParallel prefix."""
    return _PARAMETER_NAME_PATTERN.sub(
        lambda match: _PARAMETER_NAME_ALIASES[match[1]], name.removeprefix("module.")
    ).replace(".", "_")


def _is_updated(side: StepMatchState, boundary: BoundaryValue) -> bool:
    """Whether `boundary` holds the value at the end of the step, as opposed to its start."""
    root = boundary.value.root
    if boundary.role == "value":
        return False
    if not side.is_leaf_or_from_earlier_step(root):
        return True
    if boundary.role == "gradient":
        return False
    # A dump may name a weight only once an operator has overwritten it.
    writer = root.initializer.root.node if root.initializer else None
    is_written = writer is not None and not writer.is_setup_only and root.role == "buffer" and len(writer.outputs) > 1
    is_last = boundary.after_operator_id >= (side.nodes[-1].id if side.nodes else 0)
    return is_written or (is_last and root not in side.consumers)


def _index_by_name(side: StepMatchState, mapping: UserMapping | None) -> dict[_NamedValueKey, GraphValue]:
    values = {}
    for boundary in side.step.boundary_values:
        if boundary.name and boundary.value.scan and boundary.role in ("parameter", "buffer", "gradient", "value"):
            name = _normalize_parameter_name(
                (mapping and mapping.map_reference_path_to_suspect(boundary.name)) or boundary.name
            )
            values[_NamedValueKey(boundary.role == "gradient", name, _is_updated(side, boundary))] = boundary.value
    return values


def _is_workspace_output(node: OperatorNode, slot: int) -> bool:
    """Kernels may leave it uninitialised: a workspace, or the nominal result of an update in place."""
    is_update = node.location.phase == "optimizer" and any(value.is_weight for value in node.outputs)
    return (is_update or slot >= _FIRST_WORKSPACE_SLOT.get(node.canonical_name, math.inf)) and not node.outputs[
        slot
    ].is_weight


def _index_outputs_by_node_name(side: StepMatchState) -> dict[Hashable, GraphValue]:
    values: dict[Hashable, GraphValue] = {}
    counts: defaultdict[Hashable, int] = defaultdict(int)
    for node in side.nodes:
        if node.location.name and not node.signature.type.startswith("aten."):
            key = node.signature.type, _normalize_parameter_name(node.location.name).replace("/", "_")
            counts[key] += 1
            for slot, value in enumerate(node.outputs):
                if value.scan and not _is_workspace_output(node, slot):
                    values[key, counts[key], slot] = value
    return values


def pair_boundary_values_by_name(
    reference: StepMatchState, suspect: StepMatchState, mapping: UserMapping
) -> Iterator[CandidatePair]:
    reference_values, suspect_values = _index_by_name(reference, mapping), _index_by_name(suspect, None)
    for key in (key for key in suspect_values if key in reference_values):
        value, other = suspect_values[key], reference_values[key]
        # The names that a graph generates for its inputs and constants are only sequence numbers.
        if value.role != "value" or value.node or (suspect.is_unmatched(value) and reference.is_unmatched(other)):
            yield CandidatePair(other, value, True)
    if all(any(node.location.phase == "optimizer" for node in side.nodes) for side in (reference, suspect)):
        for key in reference_values.keys() ^ suspect_values.keys():  # A weight that only one run updates.
            first, second = (
                side.get(key) or side.get(key._replace(is_updated=False)) for side in (reference_values, suspect_values)
            )
            if key.is_updated and first and second and first.role == second.role == "parameter":
                yield CandidatePair(first, second, True)


def pair_outputs_by_node_name(reference: StepMatchState, suspect: StepMatchState) -> Iterator[CandidatePair]:
    reference_values, suspect_values = _index_outputs_by_node_name(reference), _index_outputs_by_node_name(suspect)
    if len(reference_values.keys() & suspect_values.keys()) < _MIN_SHARED_NAME_FRACTION * min(
        len(reference_values), len(suspect_values)
    ):
        return
    # Otherwise an extra operator may have renumbered those of its type.
    is_same_graph = reference_values.keys() == suspect_values.keys()
    for key in (key for key in suspect_values if key in reference_values):
        unmatched = suspect.is_unmatched(suspect_values[key]), reference.is_unmatched(reference_values[key])
        if all(unmatched) or (any(unmatched) and is_same_graph and is_distinctive(suspect_values[key])):
            yield CandidatePair(reference_values[key], suspect_values[key], is_same_graph)


def _is_distinctive_non_mask(value: GraphValue) -> bool:
    """Whether `value` is distinctive and not a mask, which is -inf in one program and -1e9 in another."""
    scan = value.scan
    return bool(
        scan
        and is_distinctive(value)
        and (scan.non_finite_count or not scan.masked_count)
        and not -scan.min >= _MIN_MASK_MAGNITUDE > scan.max
    )


def _list_unmatched_outputs(side: StepMatchState) -> list[GraphValue]:
    nodes = (node for node in side.nodes if node.location.phase != "optimizer")
    return [
        value
        for node in nodes
        for value in node.outputs[:1]
        if side.is_unmatched(value) and _is_distinctive_non_mask(value)
    ]


def _find_counterpart_operator_inputs(suspect: StepMatchState, consumer: OperatorNode) -> list[GraphValue]:
    """Return the inputs of the reference operator with the same family and output, if they must equal those of
    `consumer`.
    """
    match = (
        suspect.agreeing_matches.get(consumer.outputs[0])
        if consumer.outputs and is_distinctive(consumer.outputs[0])
        else None
    )
    producer = match.counterpart.root.node if match and not (match.distance and match.distance.is_lower_bound) else None
    if producer is None or get_operator_family(producer) != get_operator_family(consumer):
        return []
    distinctive_inputs = list(filter(is_distinctive, StepMatchState.list_operator_input_roots(consumer)))
    # Sums of several terms may be grouped in other ways.
    is_only_unmatched = sum(map(suspect.is_unmatched, distinctive_inputs)) == 1
    is_rescaled = get_operator_family(consumer) in _SCALING_FAMILIES and not any(
        candidate in suspect.agreeing_matches for candidate in distinctive_inputs
    )
    return StepMatchState.list_operator_input_roots(producer) if is_only_unmatched and not is_rescaled else []


def pair_unmatched_outputs_by_neighbors(reference: StepMatchState, suspect: StepMatchState) -> Iterator[CandidatePair]:
    """Pair the inputs of same-family operators with equal outputs, and then mutual nearest neighbors."""
    reference_values, suspect_values = _list_unmatched_outputs(reference), _list_unmatched_outputs(suspect)
    unmatched = set(reference_values)
    for value in suspect_values:
        for consumer in suspect.consumers[value]:
            others = [
                candidate
                for candidate in _find_counterpart_operator_inputs(suspect, consumer)
                if candidate in unmatched and candidate.size == value.size
            ]
            if len(others) == 1:
                yield CandidatePair(others[0], value, True)
    yield from _pair_mutual_nearest(reference_values, suspect_values)


def _find_sole_layer_input(side: StepMatchState, weight: GraphValue) -> GraphValue | None:
    """Return the activation to which `weight` is applied, if the forward pass uses it once."""
    consumers = [node for node in side.consumers[weight] if node.location.phase == "forward"]
    inputs = [
        value for node in consumers for value in node.inputs if not value.root.is_weight and is_distinctive(value)
    ]
    return (
        inputs[0] if len(consumers) == len(inputs) == 1 and get_operator_family(consumers[0]) == "contraction" else None
    )


def pair_layer_inputs_by_weights(reference: StepMatchState, suspect: StepMatchState) -> Iterator[CandidatePair]:
    """Pair the inputs of layers with matching weights, where a filter excluded the producer of the input."""
    for weight, match in suspect.agreeing_matches.items():
        if weight.is_weight and len(weight.shape) > 1 and match.counterpart.root.is_weight and is_distinctive(weight):
            reference_value, suspect_value = (
                _find_sole_layer_input(reference, match.counterpart.root),
                _find_sole_layer_input(suspect, weight),
            )
            is_unmatched = (
                reference_value
                and suspect_value
                and reference.is_unmatched(reference_value)
                and suspect.is_unmatched(suspect_value)
            )
            if (
                reference_value
                and suspect_value
                and is_unmatched
                and reference_value.size == suspect_value.size
                and any(map(has_unrecorded_producer, (reference_value, suspect_value)))
            ):
                yield CandidatePair(reference_value, suspect_value, True)


def _pair_mutual_nearest(
    reference_values: list[GraphValue], suspect_values: list[GraphValue]
) -> Iterator[CandidatePair]:
    others = group_scanned_values_by_size(reference_values)
    for size, values in group_scanned_values_by_size(suspect_values).items():
        reverse_matches = find_nearest_by_sketch(values, others.get(size, []))
        for value, (other, distance, _) in find_nearest_by_sketch(others.get(size, []), values).items():
            is_mutual = other in reverse_matches and reverse_matches[other].counterpart is value
            if distance and distance.error < MAX_NEIGHBOR_ERROR and is_mutual and not is_bias_in_only_one(other, value):
                nodes = [candidate.root.node for candidate in (other, value) if candidate.root.node]
                has_unknown_input = any(candidate.root.possible_sources for node in nodes for candidate in node.inputs)
                yield CandidatePair(other, value, has_unknown_input and have_same_producer_family(other, value))


def _pair_nearest_values_greedily(
    reference_values: list[GraphValue], suspect_values: list[GraphValue]
) -> Iterator[CandidatePair]:
    """Pair each suspect value with the nearest remaining reference value of the same size and dtype category."""
    remaining: defaultdict[Hashable, list[GraphValue]] = defaultdict(list)
    for value in reference_values:
        remaining[value.size, get_dtype_epsilon(value.dtype) > 0].append(value)
    for value in suspect_values:
        others = remaining[value.size, get_dtype_epsilon(value.dtype) > 0]
        if others:
            other = min(
                others[:_MAX_CANDIDATES], key=lambda candidate: (estimate_value_distance(candidate, value) or (1.0,))[0]
            )
            others.remove(other)
            yield CandidatePair(other, value, True)


def _list_computed_boundary_values(side: StepMatchState, *roles: str) -> list[GraphValue]:
    values = (
        boundary.value for boundary in side.step.boundary_values if boundary.role in roles and boundary.value.scan
    )
    return list({value.root: value for value in values if not side.is_leaf_or_from_earlier_step(value.root)}.values())


def _list_unmatched_phase_results(side: StepMatchState, phase: str) -> list[GraphValue]:
    """Return the unmatched outputs of `phase` that have no consumer, or consumers only in a later phase."""
    boundary_values = {value.root: value for value in _list_computed_boundary_values(side, *_RESULT_ROLES)}
    values = []
    for node in (node for node in side.nodes if node.location.phase == phase and node.inputs):
        for slot, value in enumerate(node.outputs):
            consumers = side.consumers[value]
            is_last = all(consumer.location.phase != phase for consumer in consumers)
            has_unknown_input = any(
                candidate.root.possible_sources for consumer in consumers for candidate in consumer.inputs
            )
            if value in boundary_values or (
                (not slot and is_last) if phase == "forward" else (is_last or has_unknown_input)
            ):
                values.append(boundary_values.get(value, value))
    return [
        value
        for value in values
        if side.is_unmatched_in_phase(value) and get_dtype_epsilon(value.dtype) and not value.is_weight
    ]


def _list_unmatched_external_inputs(side: StepMatchState) -> list[GraphValue]:
    """Return the external input values that have no counterpart."""
    read = (value for value in side.values if value.root is value and value.is_leaf and side.is_unmatched(value))
    return [
        value
        for value in read
        if side.consumers[value] and value.role != "state" and value.origin != "changed"
        if value.size > 1 and value.scan and value.scan.min != value.scan.max
    ]


def _pair_phase_results(reference: StepMatchState, suspect: StepMatchState, phase: str) -> Iterator[CandidatePair]:
    """Yield pairs in which at least one value is known to be a result of `phase`."""
    sides = reference, suspect
    known = {value for side in sides for value in _list_computed_boundary_values(side, *_RESULT_ROLES)}
    known.update(
        side.last_forward_value for side in sides if side.last_forward_value and side.last_forward_value.size == 1
    )
    marked = known.union(*(_list_computed_boundary_values(side, "unfollowed") for side in sides))
    reference_values, suspect_values = (_list_unmatched_phase_results(side, phase) for side in sides)
    if marked.isdisjoint(suspect_values):
        value_pairs = [
            (pair.suspect_value, pair.reference_value)
            for pair in _pair_nearest_values_greedily(
                suspect_values, [candidate for candidate in reference_values if candidate in marked]
            )
        ]
    else:
        value_pairs = [
            pair[:2]
            for pair in _pair_nearest_values_greedily(
                reference_values, [candidate for candidate in suspect_values if candidate in marked]
            )
        ]
    for other, value in value_pairs:
        # In a filtered run, a value without consumers may have a consumer that was not recorded.
        is_tentative = (reference.has_unrecorded_operators and other not in known) or (
            suspect.has_unrecorded_operators and value not in known
        )
        if not is_tentative or (have_same_producer_family(other, value) and not is_bias_in_only_one(other, value)):
            yield CandidatePair(other, value, True, is_result=phase == "forward")


def pair_unmatched_values_by_role(reference: StepMatchState, suspect: StepMatchState) -> Iterator[CandidatePair]:
    """Pair input data, renamed weights, the loss or output, and gradients."""
    for pair in _pair_nearest_values_greedily(
        _list_unmatched_external_inputs(reference), _list_unmatched_external_inputs(suspect)
    ):
        if sorted(pair.reference_value.shape) == sorted(pair.suspect_value.shape) or is_distinctive(pair.suspect_value):
            yield pair
    updated = [
        list(filter(side.is_unmatched, _list_computed_boundary_values(side, "parameter")))
        for side in (reference, suspect)
    ]
    yield from (
        pair
        for pair in _pair_nearest_values_greedily(*updated)
        if pair.reference_value.shape == pair.suspect_value.shape
    )
    for phase in ("forward", "backward"):
        yield from _pair_phase_results(reference, suspect, phase)


def pair_values_changed_after_producer(side: StepMatchState, is_suspect: bool) -> Iterator[CandidatePair]:
    """Yield an output that differs from the input that its consumer received, or a reshape that differs from its
    input.
    """
    for node in side.nodes:
        is_reshape = node.canonical_name in ("reshape", "flatten")
        results = {value.scan.content_key for value in node.outputs if value.scan and not is_reshape}
        # What an operator has overwritten is dumped as its input.
        copies = [v for v in node.inputs if v.origin == "changed" and v.scan and v.scan.content_key not in results]
        value_pairs = [(copy, source) for copy in copies for source in copy.possible_sources]
        value_pairs += zip(node.inputs[:1], node.outputs, strict=False) if is_reshape else ()
        for expected, actual in value_pairs:
            match = side.agreeing_matches.get(expected.root)
            if (
                match
                and side.is_unmatched(actual)
                and actual.size == expected.size > 1
                and not side.is_leaf_or_from_earlier_step(actual.root)
            ):
                reference_value, suspect_value = (
                    (match.counterpart, actual) if is_suspect else (actual, match.counterpart)
                )
                yield CandidatePair(reference_value, suspect_value, is_certain=True, is_local_fault=True)
