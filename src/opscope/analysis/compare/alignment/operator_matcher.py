"""Match each operator with its counterpart in the other run: by dataflow first, then by value, then by name."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from opscope.analysis.compare.alignment.user_mapping import UserMapping
from opscope.analysis.compare.alignment.value_matcher import link_counterparts, match_outputs_by_value, match_weights
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode, StepGraph
from opscope.analysis.compare.graph.value_distance import estimate_value_distance

# The limit on candidates per operator keeps the matching time linear.
_MAX_CANDIDATES = 24
_MAX_MATCH_ERROR = 0.2
_CandidateQueue = dict[OperatorNode, None]


def _get_output_shape(node: OperatorNode) -> tuple[Any, ...]:
    return node.outputs[0].shape if node.outputs else ()


def _get_operator_signature_shape_key(node: OperatorNode) -> Hashable:
    return node.signature.key, _get_output_shape(node), len(node.inputs)


def _is_unmatched_external_input(value: GraphValue, step: int) -> bool:
    """Whether `value` is unmatched and the dataflow of `step` does not determine its counterpart."""
    return value.counterpart is None and (value.is_leaf or (value.node is not None and value.node.step != step))


def _have_matching_inputs(reference_node: OperatorNode, suspect_node: OperatorNode) -> bool:
    """Whether the inputs match in any order, so that `a + b` matches `b + a`."""
    if len(reference_node.inputs) != len(suspect_node.inputs):
        return False
    remaining = [value.root for value in reference_node.inputs]
    unconstrained_sizes = []
    for value in suspect_node.inputs:
        if value.root.counterpart in remaining:
            remaining.remove(value.root.counterpart)
        elif _is_unmatched_external_input(value.root, suspect_node.step):
            unconstrained_sizes.append(value.root.size)
        else:
            return False
    return all(_is_unmatched_external_input(value, reference_node.step) for value in remaining) and sorted(
        unconstrained_sizes
    ) == sorted(v.size for v in remaining)


def match_input_values(reference_node: OperatorNode, suspect_node: OperatorNode) -> list[GraphValue | None]:
    """Return the corresponding input of `reference_node`, or None, for each input of `suspect_node`."""
    if len(reference_node.inputs) == len(suspect_node.inputs) and all(
        value.root.counterpart is other.root
        for value, other in zip(suspect_node.inputs, reference_node.inputs, strict=True)
    ):
        return list(reference_node.inputs)
    slots: list[int | None] = [None] * len(suspect_node.inputs)
    same_names = (
        reference_node.signature.type.rstrip("_") == suspect_node.signature.type.rstrip("_")
        or reference_node.signature.data_input_names == suspect_node.signature.data_input_names
    )
    same_form = reference_node.canonical_name == suspect_node.canonical_name and len(reference_node.inputs) == len(
        suspect_node.inputs
    )
    predicates: tuple[Callable[[int, int], bool], ...] = (
        lambda i, j: i == j and suspect_node.inputs[i].root.counterpart is reference_node.inputs[j].root,
        lambda i, j: suspect_node.inputs[i].root.counterpart is reference_node.inputs[j].root,
        lambda i, j: (
            same_names and suspect_node.signature.data_input_names[i] == reference_node.signature.data_input_names[j]
        ),
        lambda i, j: same_form and i == j,
        lambda i, j: same_form,
    )
    remaining_slots = list(range(len(reference_node.inputs)))
    for predicate in predicates:
        for i in (i for i, slot in enumerate(slots) if slot is None):
            nearest = sorted(remaining_slots, key=lambda j, i=i: abs(i - j))[:_MAX_CANDIDATES]  # type: ignore[misc]
            slots[i] = slot = next((j for j in nearest if predicate(i, j)), None)
            if slot is not None:
                remaining_slots.remove(slot)
    return [None if slot is None else reference_node.inputs[slot] for slot in slots]


class OperatorMatcher:
    def __init__(self, reference: StepGraph, suspect: StepGraph, mapping: UserMapping, loss_scale: float) -> None:
        self._reference, self._suspect, self._mapping, self._loss_scale = reference, suspect, mapping, loss_scale
        self._candidates_by_input: dict[tuple[GraphValue, str], _CandidateQueue] = defaultdict(dict)
        self._candidates_by_computation: dict[Hashable, _CandidateQueue] = defaultdict(dict)
        # All suspect nodes except those that the user's mapping pairs.
        self._revisable_nodes: set[OperatorNode] = set()
        for node in reference.nodes:
            self._index_operator_as_match_candidate(node)

    def match_operators(self) -> None:
        self._match_operators_by_user_mapping()
        self._revisable_nodes = set(_iterate_unmatched(self._suspect.nodes))
        match_weights(self._reference, self._suspect, self._mapping)
        self._match_common_operator_prefix(self._match_loaded_weights())
        self._match_operators_with_strategies(
            self._find_counterpart_by_matched_inputs, self._find_counterpart_by_similar_output
        )
        for key in self._make_operator_match_key_functions():
            if self._match_operators_with_equal_key(key) | self._match_backward_by_forward():
                self._rematch_operators_by_dataflow()
        self._match_operators_with_strategies(
            self._find_counterpart_by_matched_inputs, self._find_counterpart_by_partial_inputs
        )
        self._rematch_operators_by_dataflow()
        self._match_operators_with_equal_key(
            lambda node, module: (node.location.phase, _get_operator_signature_shape_key(node), node.location.source)
        )
        match_outputs_by_value(self._reference, self._suspect, self._loss_scale)

    def _link_operators_as_counterparts(self, reference_node: OperatorNode, suspect_node: OperatorNode) -> None:
        reference_node.counterpart, suspect_node.counterpart = suspect_node, reference_node
        reference_node.is_exact_match = suspect_node.is_exact_match = _get_operator_signature_shape_key(
            reference_node
        ) == _get_operator_signature_shape_key(suspect_node)
        del self._candidates_by_computation[_get_operator_signature_shape_key(reference_node)][reference_node]
        for value in reference_node.inputs:
            self._candidates_by_input[value.root, reference_node.canonical_name].pop(reference_node, None)
        for other, value in zip(reference_node.outputs, suspect_node.outputs, strict=False):
            if reference_node.canonical_name == suspect_node.canonical_name or value is suspect_node.outputs[0]:
                link_counterparts(other, value)
        if any(value.root.counterpart is None for value in suspect_node.inputs):
            for counterpart, value in zip(
                match_input_values(reference_node, suspect_node), suspect_node.inputs, strict=True
            ):
                if (
                    counterpart
                    and _is_unmatched_external_input(counterpart.root, reference_node.step)
                    and _is_unmatched_external_input(value.root, suspect_node.step)
                ):
                    link_counterparts(counterpart.root, value.root)

    def _match_loaded_weights(self) -> set[OperatorNode]:
        """Match the tensors of a checkpoint by content, because threads load them in any order."""
        reference_nodes, paired = defaultdict(list), set()
        for content_key, node in _iter_unmatched_weight_load_nodes(self._reference):
            reference_nodes[content_key].append(node)
        for content_key, node in _iter_unmatched_weight_load_nodes(self._suspect):
            if reference_nodes[content_key]:
                counterpart = reference_nodes[content_key].pop()
                self._link_operators_as_counterparts(counterpart, node)
                paired |= {counterpart, node}
        return paired

    def _match_common_operator_prefix(self, skipped: set[OperatorNode]) -> None:
        """Match in order, regardless of values, as long as both runs execute the same source lines on the same
        inputs.
        """
        sides = ((node for node in step.nodes if node not in skipped) for step in (self._reference, self._suspect))
        for reference_node, suspect_node in zip(*sides, strict=False):
            is_same = (
                _get_operator_signature_shape_key(reference_node) == _get_operator_signature_shape_key(suspect_node)
                and reference_node.location[:4] == suspect_node.location[:4]
                and _have_matching_inputs(reference_node, suspect_node)
            )
            if reference_node.counterpart or suspect_node.counterpart or not is_same:
                return
            self._link_operators_as_counterparts(reference_node, suspect_node)

    def _match_operators_with_strategies(self, *strategies: Callable[[OperatorNode], OperatorNode | None]) -> None:
        for node in self._suspect.nodes:
            for strategy in strategies if node.counterpart is None else ():
                if counterpart := strategy(node):
                    self._link_operators_as_counterparts(counterpart, node)
                    break

    def _rematch_operators_by_dataflow(self) -> None:
        """Replace matches made while the inputs had no counterparts, where dataflow now contradicts them."""
        for suspect_node in self._suspect.nodes:
            if suspect_node in self._revisable_nodes and not (
                suspect_node.counterpart and _have_matching_inputs(suspect_node.counterpart, suspect_node)
            ):
                consumer_lists = [
                    value.root.counterpart.consumers for value in suspect_node.inputs if value.root.counterpart
                ]
                for reference_node in min(consumer_lists, key=len, default=[])[:_MAX_CANDIDATES]:
                    is_final = reference_node.counterpart and (
                        reference_node.counterpart not in self._revisable_nodes
                        or _have_matching_inputs(reference_node, reference_node.counterpart)
                    )
                    if (
                        not is_final
                        and _get_operator_signature_shape_key(reference_node)
                        == _get_operator_signature_shape_key(suspect_node)
                        and _have_matching_inputs(reference_node, suspect_node)
                    ):
                        self._unlink_counterpart_operators(suspect_node)
                        self._unlink_counterpart_operators(reference_node.counterpart)
                        break
            if suspect_node.counterpart is None and (
                counterpart := self._find_counterpart_by_matched_inputs(suspect_node)
            ):
                self._link_operators_as_counterparts(counterpart, suspect_node)

    def _unlink_counterpart_operators(self, suspect_node: OperatorNode | None) -> None:
        if suspect_node and (reference_node := suspect_node.counterpart):
            reference_node.counterpart = suspect_node.counterpart = None
            reference_node.is_exact_match = suspect_node.is_exact_match = False
            for value in (*reference_node.outputs, *suspect_node.outputs):
                value.counterpart = None
            self._index_operator_as_match_candidate(reference_node)

    def _index_operator_as_match_candidate(self, reference_node: OperatorNode) -> None:
        self._candidates_by_computation[_get_operator_signature_shape_key(reference_node)][reference_node] = None
        for value in reference_node.inputs:
            self._candidates_by_input[value.root, reference_node.canonical_name][reference_node] = None

    def _match_operators_by_user_mapping(self) -> None:
        if self._mapping.operators:
            reference_nodes = defaultdict(list)
            for node in self._reference.nodes:
                reference_nodes[self._mapping.operators.get(node.id)].append(node)
            for node in self._suspect.nodes:
                if reference_nodes.get(node.id):
                    self._link_operators_as_counterparts(reference_nodes[node.id].pop(0), node)
        if self._mapping.modules:
            for key in self._make_operator_match_key_functions():
                self._match_operators_with_equal_key(key, self._mapping.has_module_mapping_for_path)

    def _estimate_output_error(self, reference_node: OperatorNode, suspect_node: OperatorNode) -> float:
        distance = (
            estimate_value_distance(reference_node.outputs[0], suspect_node.outputs[0], self._loss_scale)
            if reference_node.outputs and suspect_node.outputs
            else None
        )
        return 9.0 if distance is None or distance.is_lower_bound else distance.error

    def _select_best_matching_operator(
        self, candidates: list[OperatorNode], suspect_node: OperatorNode
    ) -> OperatorNode | None:
        if len(candidates) < 2:
            return candidates[0] if candidates else None

        def list_mismatches(reference_node: OperatorNode) -> tuple[Any, ...]:
            names_differ = [value.root.name for value in reference_node.inputs] != [
                value.root.name for value in suspect_node.inputs
            ]
            offsets_differ = [value.offset for value in reference_node.inputs] != [
                value.offset for value in suspect_node.inputs
            ]
            module_differs = (
                self._mapping.map_reference_path_to_suspect(reference_node.location.module)
                != suspect_node.location.module
            )
            value_differs = self._estimate_output_error(reference_node, suspect_node) > _MAX_MATCH_ERROR
            return (
                reference_node.location.phase != suspect_node.location.phase,
                value_differs,
                names_differ,
                module_differs,
                reference_node.location.source != suspect_node.location.source,
                offsets_differ,
            )

        perfect = next((candidate for candidate in candidates if not any(list_mismatches(candidate))), None)
        return perfect or min(candidates, key=list_mismatches)

    def _find_consumers_of_matched_inputs(self, suspect_node: OperatorNode) -> Iterator[_CandidateQueue]:
        """Return the reference operators with the same canonical name that consume the counterpart of each input."""
        keys = (
            (value.root.counterpart, suspect_node.canonical_name)
            for value in suspect_node.inputs
            if value.root.counterpart
        )
        return (self._candidates_by_input.get(key, {}) for key in keys)

    def _find_counterpart_by_matched_inputs(self, suspect_node: OperatorNode) -> OperatorNode | None:
        """Return a reference operator with the same computation key and matching inputs."""
        computation_key = _get_operator_signature_shape_key(suspect_node)
        queue = min(self._find_consumers_of_matched_inputs(suspect_node), key=len, default=None)
        candidates = itertools.islice(
            self._candidates_by_computation.get(computation_key, ()) if queue is None else queue, _MAX_CANDIDATES
        )
        matches = [
            reference_node
            for reference_node in candidates
            if _get_operator_signature_shape_key(reference_node) == computation_key
            and _have_matching_inputs(reference_node, suspect_node)
        ]
        counterpart = self._select_best_matching_operator(matches, suspect_node)
        if (
            counterpart
            and queue is None
            and counterpart.location[:4] != suspect_node.location[:4]
            and self._estimate_output_error(counterpart, suspect_node) > _MAX_MATCH_ERROR
        ):
            # Without inputs to match by, an extra `randn` would be matched with the counterpart of the next one.
            return None
        return counterpart

    def _find_counterpart_by_similar_output(self, suspect_node: OperatorNode) -> OperatorNode | None:
        """Return a reference operator with the same computation key and nearly the same output."""
        if not suspect_node.outputs or suspect_node.outputs[0].scan is None or not suspect_node.outputs[0].scan.std:
            return None
        candidates = itertools.islice(
            self._candidates_by_computation.get(_get_operator_signature_shape_key(suspect_node), ()), _MAX_CANDIDATES
        )
        errors = {
            reference_node: self._estimate_output_error(reference_node, suspect_node) for reference_node in candidates
        }
        counterpart = min(errors, key=errors.__getitem__, default=None)
        if counterpart is None or errors[counterpart] > _MAX_MATCH_ERROR:
            return None
        distances = (
            estimate_value_distance(*pair, self._loss_scale)
            for pair in zip(counterpart.inputs, suspect_node.inputs, strict=True)
        )
        if counterpart.location[:4] == suspect_node.location[:4] and any(
            distance and distance.error > 2 * _MAX_MATCH_ERROR for distance in distances
        ):
            return None  # Another iteration of the same loop, whose output hardly depends on its inputs.
        # An operator that changes its input little must not be confused with its producer or its consumer.
        for value in (
            *suspect_node.inputs,
            *(out for consumer in suspect_node.outputs[0].consumers[:4] for out in consumer.outputs[:1]),
        ):
            distance = estimate_value_distance(counterpart.outputs[0], value, self._loss_scale)
            if (
                distance
                and not distance.is_lower_bound
                and distance.error < errors[counterpart]
                and counterpart.location[:4] != suspect_node.location[:4]
            ):
                return None
        return counterpart

    def _make_operator_match_key_functions(self) -> list[Callable[[OperatorNode, str | None], Hashable]]:
        def get_producer_names(node: OperatorNode) -> Hashable:
            return tuple(
                value.root.name or (value.root.node and value.root.node.canonical_name) for value in node.inputs
            )

        def get_weight_names(node: OperatorNode) -> Hashable:
            return tuple(value.root.name for value in node.inputs if value.root.name)

        return [
            lambda node, module: (
                node.location.phase,
                module,
                _get_operator_signature_shape_key(node),
                node.location.source,
                get_producer_names(node),
            ),
            lambda node, module: (
                node.location.phase,
                module,
                _get_operator_signature_shape_key(node),
                node.location.source,
                get_weight_names(node),
            ),
            lambda node, module: (
                node.location.phase,
                module,
                node.canonical_name,
                node.location.source,
                get_producer_names(node),
            ),
            lambda node, module: (
                node.location.phase,
                module,
                _get_operator_signature_shape_key(node),
                get_producer_names(node),
            ),
            lambda node, module: (
                node.location.phase,
                module,
                node.canonical_name,
                node.location.source,
                len(node.inputs),
            ),
        ]

    def _match_operators_with_equal_key(
        self,
        key: Callable[[OperatorNode, str | None], Hashable],
        module_filter: Callable[[str | None], bool] | None = None,
    ) -> bool:
        """Match in order wherever both runs have equally many unmatched operators with one key. Return whether any
        matched.
        """
        keyed_nodes = [(key(node, node.location.module), node) for node in _iterate_unmatched(self._suspect.nodes)]
        counts = Counter(node_key for node_key, _ in keyed_nodes)
        groups = defaultdict(list)
        for node in reversed(list(_iterate_unmatched(self._reference.nodes)) if keyed_nodes else ()):
            if module_filter is None or module_filter(node.location.module):
                groups[key(node, self._mapping.map_reference_path_to_suspect(node.location.module))].append(node)
        balanced_keys = {node_key for node_key, count in counts.items() if len(groups.get(node_key, ())) == count}
        for node_key, node in keyed_nodes:
            if node_key in balanced_keys:
                self._link_operators_as_counterparts(groups[node_key].pop(), node)
        return bool(balanced_keys)

    def _match_backward_by_forward(self) -> bool:
        """Match the backward operators of matched forward operators."""
        if not any(node.forward_id is not None for node in _iterate_unmatched(self._suspect.nodes)):
            return False
        counterpart_ids = {node.id: node.counterpart.id for node in self._suspect.nodes if node.counterpart}
        keys = {
            node: counterpart_ids.get(node.forward_id or -1, node) for node in _iterate_unmatched(self._suspect.nodes)
        }
        return self._match_operators_with_equal_key(
            lambda node, _: (keys.get(node, node.forward_id), _get_operator_signature_shape_key(node))
        )

    def _find_counterpart_by_partial_inputs(self, suspect_node: OperatorNode) -> OperatorNode | None:
        """Return a reference operator with the same canonical name and some matching inputs."""

        def is_candidate(reference_node: OperatorNode) -> bool:
            if reference_node.location.phase != suspect_node.location.phase:
                return False
            is_same_module = (
                self._mapping.map_reference_path_to_suspect(reference_node.location.module)
                == suspect_node.location.module
            )
            shared = [
                v.root
                for other, v in zip(reference_node.inputs, suspect_node.inputs, strict=False)
                if v.root.counterpart is other.root
            ]
            is_anchored = any(is_same_module or value.is_weight for value in shared)
            return _have_matching_inputs(reference_node, suspect_node) or (
                _get_operator_signature_shape_key(reference_node) == _get_operator_signature_shape_key(suspect_node)
                and is_anchored
            )

        queues = (
            itertools.islice(queue, _MAX_CANDIDATES) for queue in self._find_consumers_of_matched_inputs(suspect_node)
        )
        return self._select_best_matching_operator(
            [
                reference_node
                for reference_node in dict.fromkeys(itertools.chain(*queues))
                if is_candidate(reference_node)
            ],
            suspect_node,
        )

    def match_upstream_operators(self, boundary_pairs: Iterable[tuple[GraphValue, GraphValue]]) -> None:
        """Match the producers of matched values, since one run may use a different operator for the same value."""
        for other, value in boundary_pairs:
            self._match_producer_operators(other, value)
        for node in reversed(self._suspect.nodes):
            if node.counterpart and any(
                value.root.node and value.root.node.counterpart is None for value in node.inputs
            ):
                for counterpart, value in zip(match_input_values(node.counterpart, node), node.inputs, strict=True):
                    if counterpart:
                        self._match_producer_operators(counterpart, value)
            elif node.counterpart is None and node.outputs and node.outputs[0].counterpart:
                self._match_producer_operators(node.outputs[0].counterpart, node.outputs[0])

    def _match_producer_operators(self, other: GraphValue, value: GraphValue) -> None:
        reference_node, suspect_node = other.root.node, value.root.node
        if (
            not reference_node
            or not suspect_node
            or reference_node.counterpart
            or suspect_node.counterpart
            or reference_node
            not in self._candidates_by_computation.get(_get_operator_signature_shape_key(reference_node), ())
        ):
            return
        if (
            suspect_node.step != self._suspect.step_index
            or not suspect_node.outputs
            or value.root.counterpart not in (None, other.root)
        ):
            return
        is_substitute = (
            suspect_node.inputs
            and value.root is suspect_node.outputs[0]
            and _have_matching_inputs(reference_node, suspect_node)
        )
        if is_substitute or (
            reference_node.canonical_name == suspect_node.canonical_name
            and len(reference_node.inputs) == len(suspect_node.inputs)
        ):
            self._link_operators_as_counterparts(reference_node, suspect_node)


def _iter_unmatched_weight_load_nodes(step: StepGraph) -> Iterator[tuple[Hashable, OperatorNode]]:
    for node in _iterate_unmatched(step.nodes):
        if node.is_setup_only and node.kind == "load" and node.outputs and (scan := node.outputs[0].scan):
            yield (_get_operator_signature_shape_key(node), scan.content_key), node


def _iterate_unmatched(nodes: Iterable[OperatorNode]) -> Iterator[OperatorNode]:
    return (node for node in nodes if node.counterpart is None)
