"""Match the values that leave the two step graphs. A dropped final operator is detectable only here."""

from collections import defaultdict
from typing import NamedTuple

from opscope.analysis.compare.alignment.user_mapping import UserMapping
from opscope.analysis.compare.graph.step_graph import BoundaryValue, GraphValue, StepGraph
from opscope.store.schema import WEIGHT_ROLES


class BoundaryPair(NamedTuple):
    role: str
    reference_value: GraphValue
    suspect_value: GraphValue
    after_operator_id: int


class BoundaryMatcher:
    def __init__(self, mapping: UserMapping) -> None:
        self._mapping = mapping
        self._reference_weights: dict[tuple[str, str], GraphValue] = {}
        self._suspect_weights: dict[tuple[str, str], GraphValue] = {}
        self._suspect_names: dict[str, str] = {}
        self._matched_names: set[str] = set()

    def _translate_weight_name(self, name: str) -> str:
        weight, colon, key = name.partition(":")
        fallback = "" if weight in self._matched_names else self._mapping.map_reference_path_to_suspect(weight) or ""
        return self._suspect_names.get(weight, fallback) + colon + key

    def _index_by_name(
        self, step: StepGraph, roles: tuple[str, ...], is_reference: bool
    ) -> dict[tuple[str, str], BoundaryValue]:
        boundaries = (boundary for boundary in step.boundary_values if boundary.role in roles and boundary.name)
        return {
            (
                boundary.role,
                self._translate_weight_name(boundary.name or "") if is_reference else boundary.name or "",
            ): boundary
            for boundary in boundaries
        }

    def pair_step_outputs_and_weights(self, reference: StepGraph, suspect: StepGraph) -> list[BoundaryPair]:
        pairs = []
        for boundary in suspect.boundary_values:
            counterpart = boundary.value.counterpart
            if (
                boundary.role in WEIGHT_ROLES
                and boundary.value.is_leaf
                and counterpart
                and counterpart.name
                and boundary.name
            ):
                self._suspect_names[counterpart.name] = boundary.name
                self._matched_names.add(boundary.name)
                pairs.append(BoundaryPair(boundary.role, counterpart, boundary.value, boundary.after_operator_id))
        last_operator_id = suspect.boundary_values[-1].after_operator_id if suspect.boundary_values else -1
        reference_values, suspect_values = (
            self._index_by_name(reference, WEIGHT_ROLES, True),
            self._index_by_name(suspect, WEIGHT_ROLES, False),
        )
        self._reference_weights |= {key: boundary.value for key, boundary in reference_values.items()}
        self._suspect_weights |= {key: boundary.value for key, boundary in suspect_values.items()}
        # A step that was interrupted, or that only completes the previous one, has not named its weights.
        for key in suspect_values | reference_values if reference.is_finished == suspect.is_finished else ():
            if key in self._reference_weights and key in self._suspect_weights:
                pairs.append(
                    BoundaryPair(key[0], self._reference_weights[key], self._suspect_weights[key], last_operator_id)
                )
        reference_values, suspect_values = (
            self._index_by_name(reference, ("gradient",), True),
            self._index_by_name(suspect, ("gradient",), False),
        )
        pairs += [
            BoundaryPair("gradient", reference_values[key].value, boundary.value, last_operator_id)
            for key, boundary in suspect_values.items()
            if key in reference_values
        ]
        return (
            _pair_outputs_and_reads_by_order(reference, suspect) + _pair_unconsumed_outputs(reference, suspect) + pairs
        )

    def find_unmatched_gradients(
        self, reference: StepGraph, suspect: StepGraph
    ) -> tuple[list[GraphValue], list[GraphValue]]:
        """Return the gradients that only the reference, and only the suspect, computed for weights that both have."""
        reference_values, suspect_values = (
            self._index_by_name(reference, ("gradient",), True),
            self._index_by_name(suspect, ("gradient",), False),
        )
        if not (reference_values and suspect_values):
            return [], []
        unmatched = [
            [
                boundary.value
                for key, boundary in gradients.items()
                if key not in other_gradients and ("parameter", key[1]) in weights
            ]
            for gradients, other_gradients, weights in (
                (reference_values, suspect_values, self._suspect_weights),
                (suspect_values, reference_values, self._reference_weights),
            )
        ]
        return unmatched[0], unmatched[1]


def _pair_outputs_and_reads_by_order(reference: StepGraph, suspect: StepGraph) -> list[BoundaryPair]:
    """Match model outputs and host reads by order, where both runs have equally many."""
    groups: dict[tuple[object, ...], tuple[list[BoundaryValue], list[BoundaryValue]]] = defaultdict(lambda: ([], []))
    for side, step in enumerate((reference, suspect)):
        for boundary in step.boundary_values:
            if boundary.role in ("output", "read"):
                groups[(boundary.role,) if boundary.role == "output" else (boundary.name, boundary.value.size)][
                    side
                ].append(boundary)
    return [
        BoundaryPair(boundary.role, other.value, boundary.value, boundary.after_operator_id)
        for reference_values, suspect_values in groups.values()
        if len(reference_values) == len(suspect_values)
        for other, boundary in zip(reference_values, suspect_values, strict=True)
    ]


def find_unconsumed_operator_outputs(step: StepGraph) -> list[GraphValue]:
    """Return the main outputs of operators whose results nothing reads, names or keeps for a later step."""
    parents = {value.parent for value in step.values}
    marked = {boundary.value.root for boundary in step.boundary_values}
    used = {
        value.root for value in step.values if value.outlives_step or value.is_overwritten or value.consumers
    } | marked
    unused_values = []
    for value in step.values:
        producer = value.root.node
        is_first = producer and not producer.is_setup_only and producer.outputs[:1] == [value.root]
        if is_first and producer and value not in parents and used.isdisjoint(producer.outputs):
            unused_values.append(value)
    return unused_values


def _pair_unconsumed_outputs(reference: StepGraph, suspect: StepGraph) -> list[BoundaryPair]:
    """Match the unused values, which are the only results of a program without model outputs or gradients."""
    if any(
        boundary.role in ("output", "gradient") for step in (reference, suspect) for boundary in step.boundary_values
    ):
        return []
    reference_values, suspect_values = (
        find_unconsumed_operator_outputs(reference),
        find_unconsumed_operator_outputs(suspect),
    )
    by_root: dict[GraphValue | None, list[GraphValue]] = defaultdict(list)
    for value in reversed(reference_values):
        by_root[value.root].append(value)
    pairs = {
        value: by_root[value.root.counterpart].pop() for value in suspect_values if by_root.get(value.root.counterpart)
    }
    reference_values = sorted((value for values in by_root.values() for value in values), key=lambda value: value.id)
    suspect_values = [value for value in suspect_values if value not in pairs]
    if len(reference_values) == len(suspect_values):
        pairs |= {
            v: other
            for other, v in zip(reference_values, suspect_values, strict=True)
            if len(suspect_values) == 1 or other.size == v.size
        }
    last = suspect.nodes[-1].id if suspect.nodes else -1
    return [BoundaryPair("result", other, value, last) for value, other in pairs.items()]
