"""Choose the operator of a divergent region whose difference from the other run best explains the divergence."""

from collections.abc import Iterator
from dataclasses import replace

from opscope.analysis.compare.attribution.last_agreement.attention_roles import (
    find_misused_values,
    get_attention_values,
)
from opscope.analysis.compare.attribution.last_agreement.constants import ConstantComparison
from opscope.analysis.compare.attribution.last_agreement.counterparts import (
    find_counterpart,
    find_semantic_differences,
)
from opscope.analysis.compare.attribution.last_agreement.divergent_region import (
    DivergentRegion,
    get_main_weight,
    is_distinctive,
    list_activations,
)
from opscope.analysis.compare.attribution.last_agreement.evidence import Evidence, EvidenceStrength
from opscope.analysis.compare.attribution.last_agreement.fused_intermediates import is_attention
from opscope.analysis.compare.attribution.last_agreement.input_tracing import (
    blame_leaf,
    find_position_source,
    iterate_ancestors,
    list_static_ancestors,
    trace_paired_input,
    trace_unmatched_input,
)
from opscope.analysis.compare.attribution.last_agreement.paired_values import ComparedSides
from opscope.analysis.compare.attribution.last_agreement.region_refinement import Refinement
from opscope.analysis.compare.attribution.last_agreement.row_order import (
    find_misarrangement,
    find_row_mover,
    is_reordered,
    trace_reordering,
)
from opscope.analysis.compare.error_model.agreement import Agreement
from opscope.analysis.compare.error_model.operator_sensitivity import is_contraction
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import estimate_value_distance, get_dtype_epsilon
from opscope.text.plurals_and_suggestions import parse_word_set

_GATHERING_OPERATORS = parse_word_set(
    "cat stack index index_select gather embedding constant_pad_nd im2col scatter assemble repeat_interleave unfold"
)
"""Programs use them to change a layout, so their results need no counterpart."""
_RESHAPES = ("view", "_unsafe_view", "reshape", "flatten")
_UNEXPLAINED_PENALTY = 2
"""Evidence behind an operator whose result is already unexplained counts this much less."""


class RegionAnalysis:
    """Walks `region` from the last agreement, past the operators that are harmless, and weighs the evidence."""

    def __init__(
        self, sides: ComparedSides, region: DivergentRegion, other_region: DivergentRegion, refinement: Refinement
    ) -> None:
        self._sides, self._side, self._refinement = sides, sides.own, refinement
        self._region, self._other_region = region, other_region
        own_nodes, other_nodes = (
            [*list_static_ancestors(side, side_region.nodes), *side_region.nodes]
            for side, side_region in zip(sides, (region, other_region), strict=True)
        )
        self._other_has_tables = len(other_nodes) > len(other_region.nodes)
        self._constants = ConstantComparison(own_nodes, other_nodes, sides.other.group.nodes)
        self._harmless: dict[GraphValue, OperatorNode] = {}
        """The unmatched values that are probably correct, each with its producer."""

    def find_strongest_evidence(self) -> Evidence:
        """Return the strongest evidence. Of several equally strong ones, the earliest is the cause of the others."""
        candidates: list[tuple[int, Evidence]] = []
        for node in self._region.nodes:
            output = next(
                (value for value in node.outputs if value in self._region.unexplained_values), node.outputs[0]
            )
            is_first = all(
                self._is_explained(value) or value.root in self._harmless for value in self._list_dynamic_inputs(node)
            )
            counterpart = find_counterpart(self._sides, node, self._other_region)
            evidence = list(self._collect_evidence(node, output, counterpart))
            if is_first and not evidence and self._is_harmless(node):
                self._harmless.update(dict.fromkeys(node.outputs, node))
                candidates.append((0, Evidence(EvidenceStrength.HARMLESS, "result", node, output)))
            elif is_first and not evidence:
                evidence = [self._explain_without_evidence(node, output, counterpart)]
            candidates += [(item.strength - _UNEXPLAINED_PENALTY * (not is_first), item) for item in evidence]
        candidates += [(item.strength, item) for item in self._find_misarrangements()]
        first = self._region.nodes[0]
        candidates.append((0, Evidence(EvidenceStrength.POSITION, "result", first, first.outputs[0])))
        return max(candidates, key=lambda candidate: candidate[0])[1]

    def _list_dynamic_inputs(self, node: OperatorNode) -> list[GraphValue]:
        """Return the inputs of `node` that are not tables, masks or weights."""
        group = self._side.group
        return [
            value
            for value in node.inputs
            if value.root in group.activations or group.get_producer(value) in self._region.nodes
        ]

    def _is_explained(self, value: GraphValue) -> bool:
        is_unknown = value.root.scan is None and self._side.group.get_producer(value) is None
        return (
            is_unknown
            or value.root not in self._region.unexplained_values
            or self._side.agrees(value)
            or value in self._refinement.cleared
        )

    def _is_harmless(self, node: OperatorNode) -> bool:
        """Whether `node` does what the other run does too, although its result has no counterpart."""
        output = node.outputs[0]
        if not any(consumer in self._region.nodes for value in node.outputs for consumer in value.consumers):
            return False
        if node.canonical_name in _GATHERING_OPERATORS or not any(
            get_dtype_epsilon(value.dtype) for value in node.inputs
        ):
            return True
        if node.canonical_name == "topk":
            return not any(
                is_reordered(self._sides, value) and self._side.matches[value].layout == "columns"
                for value in node.inputs
            )
        if output.size == 1 and output.scan:  # A step in the normalization of a loss.
            return self._constants.is_known(output.scan.max)
        if node.canonical_name in ("mul", "div") and len(node.inputs) == 1:
            # Optimizers apply the same factors in any order.
            return node.inputs[0].root in self._harmless or node.location.phase == "optimizer"
        if self._has_surplus_rows(node):
            return True
        if is_contraction(node) and self._has_agreeing_part(output):
            return True
        # Scores have no counterpart if one run has more keys than the other.
        computed_inputs = list(filter(self._side.group.get_producer, list_activations(self._side, node)))
        return is_contraction(node) and len(computed_inputs) == 2 and not get_attention_values(self._side, node)

    def _has_surplus_rows(self, node: OperatorNode) -> bool:
        """Whether `node` transforms more rows than the other run needs, as a dense mixture of experts does."""
        match, activations = self._side.matches.get(node.outputs[0]), list_activations(self._side, node)
        sources = [self._harmless.get(value.root) for value in activations]
        if not (match and match.rows and sources) or any(
            source is None or source.canonical_name in _GATHERING_OPERATORS for source in sources
        ):
            return False
        is_shared = match.rows.row_errors <= self._side.get_bound(node.outputs[0]).allowed
        is_larger = node.outputs[0].size > match.counterpart.size
        return is_larger and bool((is_shared & (match.rows.squared_norms > 0)).any())

    def _has_agreeing_part(self, output: GraphValue) -> bool:
        """Whether a part of the result of a fused projection agrees."""
        parts = (value for consumer in output.consumers for value in consumer.inputs if value.root is output)
        return any(part.size < output.size and self._side.agrees(part) for part in parts)

    def _find_misarrangements(self) -> Iterator[Evidence]:
        own, other = self._sides
        values, other_values = (
            dict.fromkeys(
                value
                for node in region.nodes
                for value in node.inputs
                if is_distinctive(value) and not side.index.is_per_weight(value)
            )
            for side, region in ((own, self._region), (other, self._other_region))
        )
        other_values = [value for value in other_values if other.agrees(value)]  # type: ignore[assignment]
        for value in {value.root: value for value in values if own.agrees(value.root)}.values():
            if evidence := find_misarrangement(self._sides, value, list(other_values)):
                yield evidence

    def _collect_evidence(
        self, node: OperatorNode, output: GraphValue, counterpart: OperatorNode | None
    ) -> Iterator[Evidence]:
        side, dynamic_inputs = self._side, self._list_dynamic_inputs(node)
        if counterpart:
            yield from self._compare_with_counterpart(node, counterpart, output)
        if evidence := self._constants.blame_constants(node):
            yield evidence
        has_unknown_constant = evidence and evidence.strength > EvidenceStrength.POSITION
        if not has_unknown_constant and (evidence := find_misused_values(self._sides, node, self._other_region)):
            yield evidence
        for value in node.inputs:
            if self._is_explained(value) or value.root in self._harmless or self._has_agreeing_part(output):
                continue
            if value not in dynamic_inputs:
                evidence = trace_unmatched_input(side, value, self._constants)
                is_mask = (
                    not get_dtype_epsilon(value.dtype)
                    or not is_distinctive(value)
                    or bool(value.scan and value.scan.masked_count)
                )
                if evidence.cause == "weight" or evidence.strength > EvidenceStrength.INDIRECT:
                    yield evidence
                elif self._other_has_tables and not (is_mask or self._find_varying_position(node)):
                    yield replace(evidence, strength=EvidenceStrength.POSITION)
            elif (producer := side.group.get_producer(value)) is None:
                yield Evidence(EvidenceStrength.DIRECT, "input", None, value.root)
            elif producer.random_state is not None and not producer.inputs:
                yield Evidence(EvidenceStrength.DIRECT, "random", producer, value.root)

    def _explain_without_evidence(
        self, node: OperatorNode, output: GraphValue, counterpart: OperatorNode | None
    ) -> Evidence:
        """Return what makes `node` the first to go wrong, although its arguments and inputs seem right."""
        side, activations = self._side, list_activations(self._side, node)
        weight = get_main_weight(side, node) if is_contraction(node) else None
        for value in activations if weight else ():
            if view := self._find_scrambling_reshape(value):
                return Evidence(EvidenceStrength.POSITION, "wiring", view, value)
        for value in activations if weight or node.canonical_name == "topk" else ():
            if is_reordered(self._sides, value) and side.matches[value].layout == "columns":
                return trace_reordering(self._sides, value)
        if weight and (gathered := next((value.root for value in activations if value.root in self._harmless), None)):
            first = self._harmless[gathered]
            while (source := side.group.get_producer(first.inputs[0])) and (
                source.outputs[0] in self._harmless or "pad" in source.canonical_name
            ):
                first = source
            return Evidence(EvidenceStrength.POSITION, "wiring", first, first.outputs[0])
        is_shard = any(value.shape[-1:] < value.root.shape[-1:] for value in activations)
        if weight and not (is_shard and side.agrees(weight)) and not self._is_used_unchanged(weight, counterpart):
            return blame_leaf(side, EvidenceStrength.POSITION, weight)
        if source := self._find_varying_position(node):
            return Evidence(EvidenceStrength.POSITION, "constant", source, source.outputs[0])
        for value, other_value in zip(node.inputs, counterpart.inputs, strict=False) if counterpart else ():
            if mover := find_row_mover(self._sides, value, other_value):
                return Evidence(EvidenceStrength.POSITION, "wiring", mover, value, other_value=other_value)
        if source := _find_embedded_positions(side, node):
            return Evidence(EvidenceStrength.POSITION, "wiring", source, source.outputs[0])
        for value in activations if not (weight or is_attention(node)) else ():
            if (
                value.root in self._refinement.reordered
                and is_reordered(self._sides, value)
                and side.matches[value].layout != "rows"
            ):
                return trace_reordering(self._sides, value)
        return Evidence(
            EvidenceStrength.POSITION,
            "result",
            node,
            output,
            counterpart,
            counterpart.outputs[0] if counterpart else None,
        )

    def _is_used_unchanged(self, weight: GraphValue, counterpart: OperatorNode | None) -> bool:
        """Whether the other run multiplies by the same elements in the same order."""
        other_weight = get_main_weight(self._sides.other, counterpart) if counterpart else None
        distance = estimate_value_distance(other_weight, weight) if other_weight else None
        return (
            distance is not None
            and not distance.is_lower_bound
            and distance.error <= self._side.get_bound(weight).allowed
        )

    def _find_scrambling_reshape(self, value: GraphValue) -> OperatorNode | None:
        """Return the first reshape on the way to `value` that merges axes into rows which the other run lacks."""
        pool, bound = self._refinement.pool, self._side.get_bound(value)
        for view in value.get_view_chain() if pool and self._side.group.get_producer(value) else ():
            source, result = view.all_inputs[0], view.outputs[0]
            if view.canonical_name in _RESHAPES and source.shape and result.shape[-1:] > source.shape[-1:]:
                array = self._side.group.load_view(result)
                if pool and array is not None and not pool.contains_rows(array, bound):
                    return view
        return None

    def _find_varying_position(self, node: OperatorNode) -> OperatorNode | None:
        """Return the source of the positions in a table that `node` reads, if an earlier model call was correct."""
        group = self._side.group
        tables = [
            value
            for value in node.inputs
            if get_dtype_epsilon(value.dtype) and value.root not in group.activations | group.weight_values
            if not (value.scan and value.scan.masked_count)
        ]
        has_earlier_call = any(
            earlier.step < node.step and earlier.location.module == node.location.module for earlier in group.nodes
        )
        return find_position_source(self._side, tables[0]) if tables and has_earlier_call else None

    def _compare_with_counterpart(
        self, node: OperatorNode, counterpart: OperatorNode, output: GraphValue
    ) -> Iterator[Evidence]:
        own, other = self._sides
        activations, other_activations = list_activations(own, node), list_activations(other, counterpart)
        arguments = find_semantic_differences(node, counterpart)
        is_rearranged_update = node.location.phase == "optimizer" and not _has_same_consumers(node, counterpart)
        is_scaled = not self._refinement.scaled.isdisjoint(value.root for value in activations)
        if arguments and not (is_scaled or is_rearranged_update):
            yield Evidence(
                EvidenceStrength.PAIRED,
                "argument",
                node,
                output,
                counterpart,
                counterpart.outputs[0],
                arguments=arguments,
            )
        if len(activations) != len(other_activations) or not activations or node.canonical_name == "topk":
            return
        pairs = list(zip(activations, other_activations, strict=True))
        if len(pairs) == 2 and not any(self._sides.share_rows(*pair) for pair in pairs):
            pairs = list(zip(activations, reversed(other_activations), strict=True))
        differing = [pair for pair in pairs if not self._sides.share_rows(*pair, ("rows", "columns", "channels"))]
        if not differing:
            yield from self._compare_static_inputs(node, counterpart, pairs[0])
        for value, other_value in differing[:1]:
            match = own.matches.get(value)
            if not (
                match
                and match.error <= own.get_bound(value).allowed
                and match.counterpart.shape[-1:] == value.shape[-1:]
            ):
                continue
            if other.agrees(other_value):
                if mover := find_row_mover(self._sides, value, other_value):
                    yield Evidence(EvidenceStrength.DIRECT, "wiring", mover, value, other_value=other_value)
                elif value.shape == other_value.shape and value.root not in self._refinement.reordered:
                    yield Evidence(EvidenceStrength.DIRECT, "wiring", node, value, counterpart, other_value)
            elif (first := _find_first_unmatched_ancestor(self._sides, self._other_region, other_value)) and any(
                self._sides.share_rows(value, source) for source in first.inputs
            ):
                yield Evidence(EvidenceStrength.DIRECT, "dropped", first, value, node, other_value, in_other_run=True)

    def _compare_static_inputs(
        self, node: OperatorNode, counterpart: OperatorNode, activations: tuple[GraphValue, GraphValue]
    ) -> Iterator[Evidence]:
        """Yield the origin of a weight, table or mask that differs at the indices where the activations correspond."""
        own, other = self._sides
        values, other_values = (
            [value for value in operator.inputs if value not in list_activations(side, operator)]
            for side, operator in ((own, node), (other, counterpart))
        )
        if len(values) != len(other_values):
            return
        axis_maps = self._sides.find_axis_maps(*activations)
        for value, other_value in zip(values, other_values, strict=True):
            error = self._sides.measure_error(value, other_value, axis_maps)
            if error is not None and error > own.get_bound(value).allowed:
                yield trace_paired_input(self._sides, value, other_value, axis_maps, self._constants)


def _has_same_consumers(node: OperatorNode, counterpart: OperatorNode) -> bool:
    names, other_names = ({item.canonical_name for item in each.outputs[0].consumers} for each in (node, counterpart))
    return names == other_names


def _find_embedded_positions(side: Agreement, node: OperatorNode) -> OperatorNode | None:
    """Return the source of the positions whose embeddings `node` adds to the wrong tokens."""
    producers = map(side.group.get_producer, node.inputs) if node.canonical_name == "add" else ()
    for embedding in (producer for producer in producers if producer and producer.canonical_name == "embedding"):
        writers = list(iterate_ancestors(side, embedding.inputs[-1]))
        if any(writer.canonical_name in ("arange", "cumsum") for writer in writers):
            return writers[0]
    return None


def _find_first_unmatched_ancestor(
    sides: ComparedSides, other_region: DivergentRegion, value: GraphValue
) -> OperatorNode | None:
    ancestors, first = {value.root}, None
    for node in reversed(other_region.nodes):
        if not ancestors.isdisjoint(node.outputs):
            first = node
            ancestors.update(source.root for source in node.inputs if not sides.other.agrees(source))
    return first
