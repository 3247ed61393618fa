"""Build a step graph from table rows, resolving views, copies, casts and recomputed operators to their root values."""

import json
import math
from functools import lru_cache
from typing import Any

from opscope.analysis.compare.graph.operator_signature import OperatorSignature, parse_operator_signature
from opscope.analysis.compare.graph.step_graph import BoundaryValue, GraphValue, NodeLocation, OperatorNode, StepGraph
from opscope.analysis.compare.graph.value_distance import estimate_value_distance, get_dtype_epsilon
from opscope.operators.operator_table import CPU_ATTENTION_TYPE
from opscope.store.schema import NAME_ROLES

COPY_OPERATORS = frozenset(("clone", "_to_copy", "copy", "contiguous", "to", "lift_fresh_copy", "type_as"))
UNSCALE_OPERATOR = "_amp_foreach_non_finite_check_and_unscale"
ASSEMBLE_OPERATOR = "assemble"
"""A synthetic operator for the writes to slices of a tensor that is later read in full."""


def build_step_graph(step: StepGraph, live_values: dict[int, GraphValue], initial_weight_ids: set[int]) -> None:
    for value in step.values:
        if value.scan_owner:
            value.scan = value.scan_owner.scan
    _apply_marks_to_graph_values(step, live_values)
    builder = _StepGraphBuilder(step, live_values, {value for value in step.values if value.id in initial_weight_ids})
    for row in step.rows["ops"]:
        builder.add_graph_nodes_from_operator_row(row)
    builder.link_derived_values_to_sources(1 << 63)
    for index, node in enumerate(step.nodes):
        node.index = index
        for value in node.inputs:
            value.root.consumers.append(node)
    # Later steps need only their statistics.
    scan_owners = {value.scan_owner for value in step.values if value.initializer}
    for value in step.values:
        value.root.is_live_out |= value.outlives_step and value not in scan_owners
    step.boundary_values = [end for end in step.boundary_values if not _is_storage_probe_byte(end.value)]
    _mark_setup_only_nodes(step)
    step.rows.clear()


def _is_storage_probe_byte(value: GraphValue) -> bool:
    """Whether `value` is the byte that safetensors reads of each weight, on threads that run in any order."""
    return (
        value.dtype == "uint8"
        and not value.shape
        and any(node.canonical_name == "set" for node in value.get_view_chain())
    )


def _apply_marks_to_graph_values(step: StepGraph, live_values: dict[int, GraphValue]) -> None:
    """Create boundary values, and set value names and roles, from the rows of the `marks` table."""
    for role, name, value_id, after, _ in step.rows["marks"]:
        value = live_values.get(value_id)
        if value is not None and role in (*NAME_ROLES, "output", "read", "unfollowed"):
            value.scan = value.scan or (value.scan_owner.scan if value.scan_owner else None)
            step.boundary_values.append(BoundaryValue(role, name, value, -1 if after is None else after))
            if role in NAME_ROLES and value.role is None:
                value.role, value.name = role, name


class _StepGraphBuilder:
    def __init__(self, step: StepGraph, live_values: dict[int, GraphValue], new_weights: set[GraphValue]) -> None:
        self._step, self._live_values, self._new_weights = step, live_values, new_weights
        self._sources = {value.id: sources for value, sources, _ in step.rows["sources"]}
        self._pending_derived_values = [value for value, _, op in reversed(step.rows["sources"]) if op is None]
        self._forward_nodes: dict[tuple[Any, ...], OperatorNode] = {}

    def link_derived_values_to_sources(self, max_value_id: int) -> None:
        """Link the values up to `max_value_id` that have no producer. Such a value is created when it is first read."""
        while self._pending_derived_values and self._pending_derived_values[-1].id <= max_value_id:
            value = self._pending_derived_values.pop()
            sources = [self._live_values[source] for source in self._sources[value.id] if source in self._live_values]
            if value.origin not in ("assembled", "carried", "view") or not sources:
                value.possible_sources = sources
                continue
            writers = [source.node for source in sources if source.node]
            if len(sources) == 1:
                _set_value_parent_and_root(value, sources[0])
            elif writers:
                writes = json.dumps({"writes": [{"tensor": slot} for slot in range(len(sources))]})
                signature = parse_operator_signature(ASSEMBLE_OPERATOR, None, "move", writes, ())
                value.node = OperatorNode(
                    writers[-1].id, self._step.step_index, signature, writers[-1].location, sources, [value]
                )
                self._step.nodes.append(value.node)
            if value in self._new_weights:
                _split_weight_from_its_initializer(value)

    def add_graph_nodes_from_operator_row(self, row: tuple[Any, ...]) -> None:
        (
            operator_id,
            type_name,
            overload,
            kind,
            arguments,
            metadata_only_inputs,
            input_ids,
            output_ids,
            forward,
            random_state,
        ) = row[:10]
        live_values, location = self._live_values, NodeLocation._make(row[10:18])
        if self._pending_derived_values and input_ids:
            self.link_derived_values_to_sources(max(input_ids))
        signature = parse_operator_signature(type_name, overload, kind, arguments, tuple(metadata_only_inputs))
        inputs, outputs = [live_values[i] for i in input_ids], [live_values[i] for i in output_ids]
        if "scale" in signature.attributes and signature.canonical_form.type.startswith(CPU_ATTENTION_TYPE):
            signature = _drop_default_attention_scale(
                signature, inputs[signature.arguments["query"]["tensor"]].shape[-1]
            )
        for value in inputs:
            if value.scan is None and value.scan_owner:
                value.scan = value.scan_owner.scan
        if not signature.foreach_elements:
            node = self._add_node(operator_id, signature, location, inputs, outputs)
            node.forward_id, node.random_state = forward, live_values.get(random_state)
        for element_index, (element_signature, slots) in enumerate(signature.foreach_elements):
            self._add_node(
                operator_id,
                element_signature,
                location,
                [inputs[slot] for slot in slots],
                outputs[element_index :: len(signature.foreach_elements)],
            )
        if self._new_weights and location.phase != "optimizer":
            for value in self._new_weights.intersection(outputs):
                _split_weight_from_its_initializer(value)

    def _add_node(
        self,
        operator_id: int,
        signature: OperatorSignature,
        location: NodeLocation,
        inputs: list[GraphValue],
        outputs: list[GraphValue],
    ) -> OperatorNode:
        node = OperatorNode(operator_id, self._step.step_index, signature, location, inputs, outputs)
        for value in outputs:
            value.node = node
        if private := signature.canonical_form.kernel_specific_outputs:
            node.outputs = [value for slot, value in enumerate(outputs) if slot not in private]
        if signature.kind == "view":
            for value in outputs:
                base = self._live_values.get(self._sources[value.id][0]) if value.id in self._sources else None
                _set_value_parent_and_root(value, base or inputs[0])
            self._step.passthrough_nodes.append(node)
            return node
        for slot in signature.metadata_only_inputs:
            inputs[slot].root.is_overwritten |= node.signature.type.endswith("_")
        if (
            signature.canonical_name in COPY_OPERATORS
            and len(outputs) == len(node.inputs) == 1
            and _is_value_preserving_copy(outputs[0], node.inputs[0])
        ):
            _set_value_parent_and_root(outputs[0], node.inputs[0])
            self._step.passthrough_nodes.append(node)
        elif signature.canonical_name == UNSCALE_OPERATOR and outputs:
            _set_value_parent_and_root(outputs[0], inputs[0])  # Gradients are compared up to the loss scale.
            self._step.passthrough_nodes.append(node)
        elif signature.kind == "read":
            self._step.boundary_values += [BoundaryValue("peek", None, value, operator_id) for value in inputs]
        elif signature.kind != "allocate" and not self._alias_checkpoint_recomputation(node):
            self._step.nodes.append(node)
        return node

    def _alias_checkpoint_recomputation(self, node: OperatorNode) -> bool:
        """Alias the outputs of a checkpoint recomputation to the equal forward results, and return whether `node` is
        one.
        """
        scan = node.outputs[0].scan if node.outputs else None
        if scan is None or node.location.phase not in ("forward", "backward"):
            return False
        key = (node.signature, node.location.module, scan.hash, *(value.root for value in node.inputs))
        if node.location.phase == "forward":
            self._forward_nodes[key] = node
        elif key in self._forward_nodes:
            for value, first in zip(node.outputs, self._forward_nodes[key].outputs, strict=False):
                value.node = None
                _set_value_parent_and_root(value, first)
            return True
        return False


@lru_cache(256)
def _drop_default_attention_scale(signature: OperatorSignature, head_size: int) -> OperatorSignature:
    """Return the attention `signature` without its `scale` if that equals the default, 1 / sqrt(`head_size`)."""
    if (
        not math.isclose(signature.get_numeric_argument("scale") ** 2 * head_size, 1.0, rel_tol=1e-6)
        or signature.get_numeric_argument("scale") < 0
    ):
        return signature
    return parse_operator_signature(
        signature.type,
        signature.overload,
        signature.kind,
        json.dumps(signature.arguments | {"scale": None}),
        signature.metadata_only_inputs,
    )


def _set_value_parent_and_root(value: GraphValue, parent: GraphValue) -> None:
    value.parent, value.root = parent, parent.root


def _is_value_preserving_copy(output: GraphValue, source: GraphValue) -> bool:
    """Whether a copy or cast preserved the elements, up to the precision of the output dtype."""
    if output.size != source.size or (get_dtype_epsilon(source.dtype) > 0 and not get_dtype_epsilon(output.dtype)):
        return False
    if output.scan is None or source.scan is None or output.scan.hash == source.scan.hash:
        return True
    distance = estimate_value_distance(source, output)
    return distance is None or distance.error <= get_dtype_epsilon(output.dtype, output) + 1e-6


def _split_weight_from_its_initializer(weight: GraphValue) -> None:
    """Make `weight` a leaf, so that it is compared by name regardless of how the setup computed it."""
    initializer = GraphValue(
        weight.id, weight.dtype, weight.shape, weight.offset, weight.origin, weight.transposed, weight.device
    )
    initializer.scan, initializer.node, initializer.parent = weight.scan, weight.node, weight.parent
    initializer.root = weight.root if weight.parent else initializer
    if weight.node:
        weight.node.outputs = [initializer if value is weight else value for value in weight.node.outputs]
    weight.initializer, weight.node, weight.parent, weight.root = initializer, None, None, weight


def _mark_setup_only_nodes(step: StepGraph) -> None:
    initial = {value.initializer.root for value in step.values if value.initializer}
    if not initial:
        return
    needed = {end.value.root for end in step.boundary_values} | {value for value in step.values if value.is_live_out}
    for node in reversed(step.nodes):
        if node.location.phase == "setup" or any(value in initial or value.consumers for value in node.outputs):
            node.is_setup_only = all(
                v not in needed and all(consumer.is_setup_only for consumer in v.consumers) for v in node.outputs
            )
