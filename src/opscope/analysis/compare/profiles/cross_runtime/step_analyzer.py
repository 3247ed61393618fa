"""Find the first value that diverges without reconverging, and attribute it to an operator."""

import math
from collections.abc import Callable
from typing import NamedTuple

from opscope.analysis.compare.alignment.nearest_neighbor import (
    ValueMatch,
    list_step_values,
    match_by_order_free_statistics,
    match_tensors_by_name_or_sketch,
)
from opscope.analysis.compare.alignment.user_mapping import UserMapping
from opscope.analysis.compare.attribution.step_context import StepContext
from opscope.analysis.compare.error_model import error_budget, operator_sensitivity
from opscope.analysis.compare.graph.operator_signature import find_differing_arguments
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, GraphValue, OperatorNode, StepGraph
from opscope.analysis.compare.graph.value_distance import SKETCH_RESOLUTION, UNRELATED_ERROR, get_dtype_epsilon
from opscope.numerics.local_error import LOW_PRECISION_EPSILON
from opscope.operators.canonical_names import UNOBSERVED_OUTPUT_TYPE

_MIN_WEIGHT_SIZE = 8
_PERMUTATION_TOLERANCE = 1e-6
_BASELINE_MARGIN, _RECONVERGENCE_DROP_FACTOR = 6, 3000


class _UpstreamDivergence(NamedTuple):
    error: float
    baseline_error: float
    """The largest error of an agreeing value before the divergence."""


class CrossRuntimeAnalyzer:
    def __init__(self, context: StepContext, mapping: UserMapping) -> None:
        self._context, self._suspect, self._reference = context, context.suspect, context.reference
        self.matches = match_tensors_by_name_or_sketch(context.reference, context.suspect, mapping)
        nodes = (node for step in (context.reference, context.suspect) for node in step.nodes if not node.is_setup_only)
        self.epsilon = max(map(error_budget.get_node_epsilon, nodes), default=0.0)
        self._agreeing_values: set[GraphValue] = set()
        # Each value whose distance to its counterpart exceeds the allowed error, with that allowed error.
        self._divergent_values: dict[GraphValue, float] = {}
        # For the divergent values and their descendants, until the runs reconverge.
        self._upstream_divergences: dict[GraphValue, _UpstreamDivergence] = {}
        self._baseline_error = 4 * SKETCH_RESOLUTION
        self._rounding_errors: dict[GraphValue, float] = {}
        self.outputs = [boundary.value for boundary in context.suspect.boundary_values if boundary.role == "output"]

    @property
    def agreeing_count(self) -> int:
        return sum(bool(value.scan and value.scan.std) and value in self.matches for value in self._agreeing_values)

    def predict_output_error(
        self, node: OperatorNode, output: GraphValue, get_error: Callable[[GraphValue], float]
    ) -> float:
        """Return the expected error of `output`. One kernel may replace several operators of the other run, each of
        which rounds.
        """
        errors = [get_error(value.root) for value in node.inputs]
        predicted_error = error_budget.predict_output_rounding_error(node, errors, output, self.epsilon)
        if not get_dtype_epsilon(output.dtype):
            return (
                predicted_error
                if operator_sensitivity.can_error_change_discrete_result(max(errors, default=0.0), output)
                else 0.0
            )
        inherited = max(predicted_error, *errors, 0.0)
        if self.epsilon > LOW_PRECISION_EPSILON:
            return min(math.hypot(inherited, self.epsilon / 2), UNRELATED_ERROR)
        return min(
            math.hypot(inherited * (2 if node.location.fused else 1), 8 * max(self.epsilon, SKETCH_RESOLUTION)),
            UNRELATED_ERROR,
        )

    def _mark_value_agreeing_or_divergent(self, value: GraphValue, expected_error: float, allowed_error: float) -> None:
        match, context = self.matches.get(value), self._context
        value.error = self._rounding_errors[value] = expected_error
        if match is None:
            return
        distance = match.distance
        if distance:
            context.pair_table.record_compared_value_pair(match.counterpart, value, distance, allowed_error)
            value.norm = distance.norm
        if distance and distance.is_lower_bound:
            value.error = max(distance.error, expected_error)
            return
        value.is_measured = True
        value.error = (
            distance.error if distance and (get_dtype_epsilon(value.dtype) or not distance.error) else UNRELATED_ERROR
        )
        if (
            context.exceeds_error_limit_or_tolerance(match.counterpart, value, distance, allowed_error)
            if distance
            else allowed_error < math.inf
        ):
            self._divergent_values[value] = allowed_error
        else:
            self._rounding_errors[value] = value.error
            self._agreeing_values.update((value, match.counterpart, match.counterpart.root))

    def _classify_step_values_by_agreement(self) -> None:
        for value in list_step_values(self._suspect):
            if value.root is value and value.is_leaf:
                match = self.matches.get(value)
                rounding = max(get_dtype_epsilon(item.dtype) for item in (value, match.counterpart if match else value))
                self._mark_value_agreeing_or_divergent(value, 0.3 * rounding, max(rounding, 1e-6) if rounding else 0.0)
                if match and match.distance and match.distance.is_lower_bound:
                    self._agreeing_values.update((value, match.counterpart))
        for node in self._suspect.nodes:
            self._context.pair_table.operator_id = node.id
            for value in node.outputs if node.kind != "load" and not node.is_setup_only else ():
                source = self.matches.get(node.inputs[0].root) if node.inputs else None
                if value not in self.matches and node.signature.type == UNOBSERVED_OUTPUT_TYPE and source:
                    self.matches[value] = ValueMatch(
                        source.counterpart, self._context.measure_distance(source.counterpart, value)
                    )
                if value not in self.matches and node.signature.spec.is_layout_only and source:
                    permuted_match = match_by_order_free_statistics(
                        source.counterpart, value, 2 * node.inputs[0].root.error + 1e-6
                    )
                    self.matches.update({value: permuted_match} if permuted_match else {})
                self._check_output(node, value)

    def _check_output(self, node: OperatorNode, value: GraphValue) -> None:
        expected_error = self.predict_output_error(node, value, lambda item: self._rounding_errors.get(item, 0.0))
        allowed_error = error_budget.compute_allowed_error(expected_error)
        upstream_divergence = max(
            (self._upstream_divergences[item.root] for item in node.inputs if item.root in self._upstream_divergences),
            default=None,
        )
        if upstream_divergence:
            # Rounding error propagated past a divergent value must not grow until it hides the next fault.
            expected_error = min(expected_error, 4 * self.epsilon + 1e-5)
        if upstream_divergence and self.epsilon < LOW_PRECISION_EPSILON and get_dtype_epsilon(value.dtype):
            # A residual stream dilutes a fault to within any margin, but not to the baseline error before the fault.
            allowed_error = min(
                allowed_error,
                max(
                    _BASELINE_MARGIN * upstream_divergence.baseline_error,
                    upstream_divergence.error / _RECONVERGENCE_DROP_FACTOR,
                ),
            )
        self._mark_value_agreeing_or_divergent(value, expected_error, allowed_error)
        if value in self._agreeing_values:
            self._baseline_error = max(self._baseline_error, value.error if get_dtype_epsilon(value.dtype) else 0.0)
        elif upstream_divergence or value in self._divergent_values:
            self._upstream_divergences[value] = upstream_divergence or _UpstreamDivergence(
                value.error, self._baseline_error
            )

    def _find_reconverged_values(self) -> set[GraphValue]:
        """Return the divergent or unmatched values after which the runs agree on every path. A nearest neighbor may be
        a false match.
        """
        reconverged: set[GraphValue] = set()
        outputs = {value.root for value in self.outputs}

        def has_reconverged(value: GraphValue, after: GraphValue) -> bool:
            has_dropped = after not in self._divergent_values or 3 * value.error < after.error
            return value in reconverged or (value in self._agreeing_values and has_dropped)

        for value in reversed(list_step_values(self._suspect)):
            match = self.matches.get(value)
            is_certain = (
                match
                and match.is_name_match
                and not value.is_leaf
                and not (value.node and value.node.signature.is_guessed)
            )
            results = [item for consumer in value.consumers for item in consumer.outputs[:1]]
            if (
                value not in outputs
                and not (is_certain and value in self._divergent_values)
                and all(has_reconverged(item, value) for item in results)
            ):
                reconverged.add(value)
        return reconverged

    def _find_ancestors_of_agreeing_values(self, step: StepGraph) -> set[OperatorNode]:
        """Return the ancestors of the values on which the runs agree."""
        verified_nodes: set[OperatorNode] = set()
        for node in reversed(step.nodes):
            if any(
                (v in self._agreeing_values and v.size > 1) or not verified_nodes.isdisjoint(v.consumers)
                for v in node.outputs
                if v not in self._divergent_values
            ):
                verified_nodes.add(node)
        return verified_nodes

    def _find_divergent_subgraph(self, value: GraphValue, step: StepGraph) -> list[OperatorNode]:
        verified_nodes, pending = self._find_ancestors_of_agreeing_values(step), [value.root]
        visited: set[OperatorNode] = set()
        while pending:
            node = pending.pop().node
            if (
                node
                and node not in visited
                and node.step == step.step_index
                and (node not in verified_nodes or not visited)
            ):
                visited.add(node)
                pending += [item.root for item in node.inputs if item.root not in self._agreeing_values]
        nodes = sorted(visited, key=lambda node: node.index)

        def processes_activations_or_weights(node: OperatorNode) -> bool:
            """Whether `node` processes activations or weights, as opposed to computing a mask or a shape."""
            roots = (
                item.root for item in node.inputs if get_dtype_epsilon(item.dtype) and item.size > _MIN_WEIGHT_SIZE
            )
            return any(
                (root in self._agreeing_values and not root.is_weight)
                or (root.is_weight and not node.signature.spec.is_layout_only)
                for root in roots
            )

        return nodes[next((index for index, node in enumerate(nodes) if processes_activations_or_weights(node)), 0) :]

    def _find_unmatched_weights(self, nodes: list[OperatorNode]) -> list[GraphValue]:
        roots = (value.root for node in nodes for value in node.inputs)
        return [
            root
            for root in roots
            if root.is_weight and root.size > _MIN_WEIGHT_SIZE and root not in self._agreeing_values
        ]

    def _attribute_divergence_to_cause(
        self, value: GraphValue, match: ValueMatch, allowed_error: float
    ) -> DifferenceFinding:
        finding = DifferenceFinding("different", match.counterpart, value, value.error, allowed_error)
        suspect_nodes, reference_nodes = (
            self._find_divergent_subgraph(value, self._suspect),
            self._find_divergent_subgraph(match.counterpart, self._reference),
        )
        if not suspect_nodes:
            finding.cause = "weight" if value.is_weight else "input"
            finding.counterpart_node = next(iter(match.counterpart.root.consumers), None)
            return finding
        if (
            finding.is_overflow
            and value.node
            and not any(item.scan and item.scan.non_finite_count for item in value.node.inputs)
        ):
            finding.cause, finding.node, finding.counterpart_node = "overflow", value.node, match.counterpart.root.node
            finding.position = value.node.id
            return finding
        other = finding.counterpart_node = next(iter(reference_nodes), None)
        node = finding.node = _find_node_outside_decomposition(suspect_nodes, other)
        finding.position = node.id
        # Look for an unmatched suspect input where the reference has an unmatched input of the same size.
        for item in node.inputs:
            unmatched_inputs = (
                [v for v in other.inputs if v.root not in self._agreeing_values and v.size == item.size]
                if other
                else []
            )
            is_unmatched = item.root.is_leaf and not item.root.is_weight and item.root not in self._agreeing_values
            reference_input = next((value.root if value.root.scan else value for value in unmatched_inputs), None)
            if (
                is_unmatched
                and reference_input
                and (
                    reference_input.shape == item.shape
                    or not match_by_order_free_statistics(reference_input, item, _PERMUTATION_TOLERANCE)
                )
            ):
                return DifferenceFinding(
                    "input", reference_input, item.root, UNRELATED_ERROR, 0.0, counterpart_node=other, position=node.id
                )
        if other and node is suspect_nodes[0] and not _is_batch_norm_folded(other):
            weights_by_size = {weight.size: weight for weight in self._find_unmatched_weights([other])}
            for weight in self._find_unmatched_weights(suspect_nodes[:2]):
                if weight.size in weights_by_size and not match_by_order_free_statistics(
                    weights_by_size[weight.size], weight, _PERMUTATION_TOLERANCE
                ):
                    return DifferenceFinding(
                        "weight",
                        weights_by_size[weight.size],
                        weight,
                        value.error,
                        0.0,
                        counterpart_node=other,
                        position=node.id,
                    )
        if match.is_name_match and other:
            self._refine_finding_by_node_names(finding, suspect_nodes, reference_nodes)
        elif other and not (
            operator_sensitivity.has_sensitivity_rule(other) or other.signature.spec.export_decomposition
        ):
            # One reference operator may correspond to any number of suspect nodes.
            finding.suspect_subgraph = suspect_nodes
        return finding

    def _refine_finding_by_node_names(
        self, finding: DifferenceFinding, suspect_nodes: list[OperatorNode], reference_nodes: list[OperatorNode]
    ) -> None:
        """Refine `finding` for two graphs that use the same node names."""
        suspect_names, reference_names = (
            {name for node in step.nodes for name in node.location.node_names}
            for step in (self._suspect, self._reference)
        )
        node, other = suspect_nodes[-1], reference_nodes[-1]
        extra = [item for item in suspect_nodes if not reference_names.issuperset(item.location.node_names)]
        dropped = [item for item in reference_nodes if not suspect_names.issuperset(item.location.node_names)]
        if bool(extra) != bool(dropped):
            finding.cause, finding.in_reference = ("extra", False) if extra else ("dropped", True)
            finding.node, finding.counterpart_node = (extra or dropped)[0], None
            finding.node_name = next(
                name
                for name in finding.node.location.node_names
                if name not in (reference_names if extra else suspect_names)
            )
        elif not extra:
            node = next((item for item in reversed(suspect_nodes) if item.location.node_names), node)
            finding.node, finding.counterpart_node = node, other
            if node.signature.type == other.signature.type and node.location.node_names == other.location.node_names:
                finding.arguments = find_differing_arguments(
                    other.signature, node.signature, len(node.inputs[0].shape) if node.inputs else 1, 1e-6
                )
                counterparts = [(match := self.matches.get(value)) and match.counterpart for value in node.inputs]
                is_rewired = any(
                    counterpart and counterpart is not value
                    for counterpart, value in zip(counterparts, other.inputs, strict=False)
                )
                is_edited = node.signature.original_model != other.signature.original_model
                finding.cause = (
                    "argument"
                    if finding.arguments
                    else "wiring"
                    if is_rewired
                    else "different"
                    if is_edited
                    else "kernel"
                )
                node.input_errors = [value.root.error for value in node.inputs]

    def _pair_and_compare_unmatched_outputs(self) -> None:
        """Pair and check the outputs that have no counterpart because they are far from every reference value."""
        reference_outputs = [
            boundary.value for boundary in self._reference.boundary_values if boundary.role == "output"
        ]
        # Only the main output of a PyTorch model is annotated. The others are among the values without consumers.
        reference_outputs += [
            value
            for node in self._reference.nodes
            if not node.is_setup_only
            for value in node.outputs
            if not value.consumers
        ]
        none_agrees = not any(value.root in self._agreeing_values for value in self.outputs)
        for value in self.outputs:
            is_float = bool(get_dtype_epsilon(value.dtype))
            compatible = [
                item
                for item in reference_outputs
                if item.size == value.size and bool(get_dtype_epsilon(item.dtype)) == is_float
            ]
            others = [
                item
                for item in compatible or (reference_outputs[:1] if none_agrees else [])
                if item.root not in self._agreeing_values
            ]
            match = self.matches.get(value.root)
            is_unmatched = match is None or (match.distance is not None and match.distance.is_lower_bound)
            if (
                is_unmatched
                and others
                and value.scan
                and error_budget.compute_allowed_error(self._rounding_errors.get(value.root, 0.0)) < math.inf
            ):
                other = others[0]
                self.matches[value.root] = ValueMatch(other, self._context.measure_distance(other, value))
                self._mark_value_agreeing_or_divergent(
                    value.root,
                    self._rounding_errors[value.root],
                    error_budget.compute_allowed_error(self._rounding_errors[value.root]),
                )

    def _is_derived_from_divergent_weight(self, weight: GraphValue) -> bool:
        """Whether the runtime computed `weight` from a model weight that also differs."""
        for consumer in weight.consumers:
            named = zip(consumer.signature.data_input_names, consumer.inputs, strict=True)
            sources = [value for name, value in named if name.startswith("sources") and value.is_weight]
            if weight not in sources and any(value in self._divergent_values for value in sources):
                return True
        return False

    def find_step_differences(self) -> list[DifferenceFinding]:
        self._classify_step_values_by_agreement()
        self._pair_and_compare_unmatched_outputs()
        reconverged, findings = self._find_reconverged_values(), []
        affected_values: set[GraphValue] = set()
        for value in list_step_values(self._suspect):
            node, match = value.node, self.matches.get(value)
            inherits = node is not None and any(item.root in affected_values for item in node.inputs)
            is_divergent = value in self._divergent_values and value not in reconverged
            if (
                match
                and is_divergent
                and value.is_weight
                and (
                    any(map(_is_batch_norm_folded, match.counterpart.root.consumers))
                    or self._is_derived_from_divergent_weight(value)
                )
            ):
                continue
            if node and match and is_divergent and inherits and match.is_name_match and not self._context.tolerance:
                expected_error = self.predict_output_error(node, value, lambda item: item.error)
                inherits = value.error <= self._context.compute_error_limit(expected_error, has_faulty_input=True)
            if match and is_divergent and not inherits:
                findings.append(self._attribute_divergence_to_cause(value, match, self._divergent_values[value]))
                findings[-1].position = findings[-1].position or next((item.id - 0.5 for item in value.consumers), 0)
            if is_divergent or (inherits and value not in self._agreeing_values):
                affected_values.add(value)
                value.cause = findings[-1] if findings and inherits else None
        findings.sort(key=lambda finding: finding.position)
        # After a fault, nearest-neighbor matches are unreliable, so only name matches are reported.
        return findings[:1] + [
            item
            for item in findings[1:]
            if item.suspect_value in self.matches and self.matches[item.suspect_value].is_name_match
        ]

    @property
    def has_difference(self) -> bool:
        return any(value.error for value in self._agreeing_values if value in self.matches and not value.is_weight)


def _find_node_outside_decomposition(nodes: list[OperatorNode], source_operator: OperatorNode | None) -> OperatorNode:
    """Return the first of `nodes` that is not part of the expected decomposition of `source_operator`."""
    expected_names = (
        list(source_operator.signature.spec.export_decomposition)
        if source_operator and source_operator.signature.attributes.get("approximate") != "tanh"
        else []
    )
    if nodes[0].canonical_name not in expected_names:
        return nodes[0]
    for node in (
        node for node in nodes if not node.signature.spec.is_layout_only and node.canonical_name != "constant"
    ):
        if not expected_names or node.location.fused:
            return nodes[0] if not expected_names else node
        if node.canonical_name not in expected_names:
            return node
        expected_names.remove(node.canonical_name)
    return nodes[0]


def _is_batch_norm_folded(node: OperatorNode) -> bool:
    """Whether `node` is or feeds a batch norm, which exporters fold into the weights of the preceding operator."""
    consumers = (consumer for value in node.outputs[:1] for consumer in value.consumers)
    return "batch_norm" in node.canonical_name or any("batch_norm" in consumer.canonical_name for consumer in consumers)
