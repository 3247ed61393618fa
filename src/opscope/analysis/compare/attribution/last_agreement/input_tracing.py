"""Trace a weight, table, mask or feature order that differs back to the operator that caused it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opscope.analysis.compare.attribution.last_agreement.constants import ConstantComparison
from opscope.analysis.compare.attribution.last_agreement.evidence import Evidence, EvidenceStrength
from opscope.analysis.compare.attribution.last_agreement.paired_values import AxisMaps, ComparedSides
from opscope.analysis.compare.error_model.agreement import Agreement
from opscope.analysis.compare.graph.operator_signature import find_differing_arguments
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon

_MAX_TRACED_OPERATORS = 200
_REORDERING_VIEWS = (
    "transpose",
    "permute",
    "t",
    "slice",
    "select",
    "split",
    "split_with_sizes",
    "unbind",
    "as_strided",
    "unfold",
)
_EXTENT_ARGUMENTS = ("size", "start", "end")


def _resolve_initializer(value: GraphValue) -> GraphValue:
    return value.root.initializer or value


def _get_writer(value: GraphValue) -> OperatorNode | None:
    """Return the operator that computed `value`, or its initial content if it is a weight."""
    writer = _resolve_initializer(value).root.node
    return writer if writer and writer.outputs else None


def iterate_ancestors(side: Agreement, value: GraphValue) -> Iterator[OperatorNode]:
    """Yield the operators that compute the table, mask or weight `value`, nearest first."""
    pending = [value]
    visited: set[OperatorNode] = set()
    while pending and len(visited) < _MAX_TRACED_OPERATORS:
        writer = _get_writer(pending.pop(0))
        if writer and writer not in visited:
            visited.add(writer)
            yield writer
            pending += [source for source in writer.inputs if source.root not in side.group.activations]


def find_reordering_view(value: GraphValue) -> OperatorNode | None:
    """Return the last view on the way to `value` that selects or reorders elements, or else its last reshape."""
    views = [
        node
        for node in value.get_view_chain()
        if node.kind == "view" and node.canonical_name not in ("detach", "alias", "expand")
    ]
    return next(
        (node for node in reversed(views) if node.canonical_name in _REORDERING_VIEWS), views[-1] if views else None
    )


def _make_leaf_evidence(strength: EvidenceStrength, value: GraphValue, node: OperatorNode | None) -> Evidence:
    weight = value.root if value.root.is_weight else find_optimizer_state(value.root)
    return Evidence(strength, "weight" if weight else "constant" if node else "input", node, value.root, weight=weight)


def find_optimizer_state(value: GraphValue) -> GraphValue | None:
    """Return the optimizer state of which `value` is a version. A new state is named only once it has been updated."""
    while value.role != "state":
        updates = (
            node
            for node in value.root.consumers
            if node.location.phase == "optimizer" and node.inputs[0].root is value.root
        )
        if (update := next((node for node in updates if node.signature.type.endswith("_")), None)) is None:
            return None
        value = update.outputs[0]
    return value


def trace_paired_input(
    sides: ComparedSides, value: GraphValue, other_value: GraphValue, axis_maps: AxisMaps, constants: ConstantComparison
) -> Evidence:
    """Follow two differing values upstream for as long as both runs apply the same operators."""
    for _ in range(_MAX_TRACED_OPERATORS):
        writer, other_writer = sides.own.group.get_producer(value), sides.other.group.get_producer(other_value)
        root_error = sides.measure_error(value.root, other_value.root, axis_maps)
        is_root_equal = root_error is not None and root_error <= sides.own.get_bound(value.root).allowed
        if is_root_equal and (view := find_reordering_view(value)):
            return Evidence(EvidenceStrength.DIRECT, "wiring", view, value, other_value=other_value)
        if (
            not (writer and other_writer)
            or writer.canonical_name != other_writer.canonical_name
            or len(writer.inputs) != len(other_writer.inputs)
        ):
            break
        arguments = find_differing_arguments(other_writer.signature, writer.signature, len(value.root.shape), 2e-7)
        if value.root.shape != other_value.root.shape:
            arguments = {name: pair for name, pair in arguments.items() if name not in _EXTENT_ARGUMENTS}
        differing_inputs = [
            pair
            for pair in zip(writer.inputs, other_writer.inputs, strict=True)
            if (sides.measure_error(*pair, axis_maps) or 0) > sides.own.get_bound(pair[0]).allowed
        ]
        if arguments and not differing_inputs:
            return Evidence(
                EvidenceStrength.DIRECT,
                "argument",
                writer,
                value.root,
                other_writer,
                other_value.root,
                arguments=arguments,
            )
        if not differing_inputs:
            break
        value, other_value = differing_inputs[0]
    evidence = trace_unmatched_input(sides.own, value, constants)
    evidence.strength = EvidenceStrength.DIRECT
    if evidence.value is value.root and evidence.other_value is None:
        difference = sides.compute_difference(value.root, other_value.root, axis_maps)
        evidence.other_value = other_value.root
        evidence.elements = difference.worst_values if difference and difference.differing else None
    return evidence


def trace_unmatched_input(side: Agreement, value: GraphValue, constants: ConstantComparison) -> Evidence:
    """Return the most suspicious operator among those that compute the table, mask or weight `value`."""
    unmatched_writers = _list_unmatched_writers(side, value)
    sources = (value.root, *(source.root for writer in unmatched_writers for source in writer.inputs))
    weight = next(
        (source for source in sources if source.role in ("parameter", "state") and not side.agrees(source)), None
    )
    constant_evidence = [
        evidence for writer in reversed(unmatched_writers) if (evidence := constants.blame_constants(writer))
    ]
    strongest = max(constant_evidence, key=lambda evidence: evidence.strength, default=None)
    if strongest and strongest.strength == EvidenceStrength.PAIRED:
        return replace(strongest, weight=weight)
    for writer in unmatched_writers:
        source, output = next(iter(writer.inputs), None), writer.outputs[0]
        if (
            writer.canonical_name in ("add", "sub")
            and source
            and side.agrees(source)
            and source.size == output.size
            and not get_dtype_epsilon(output.dtype)
        ):
            return Evidence(EvidenceStrength.INDIRECT, "constant", writer, output)  # It shifts indices or positions.
    if strongest and strongest.strength > EvidenceStrength.POSITION and not weight:
        return strongest
    for writer in unmatched_writers:
        for source in writer.inputs:
            if side.agrees(source) and (evidence := find_precision_loss(side, source)):
                return evidence
    if weight or value.root.is_weight:
        return blame_leaf(side, EvidenceStrength.INDIRECT, weight or value)
    is_table = get_dtype_epsilon(value.dtype) and value.scan and not value.scan.masked_count
    computing_writers = (
        writer for writer in unmatched_writers if writer.inputs and get_dtype_epsilon(writer.outputs[0].dtype)
    )
    first_writer = next(computing_writers, None) if is_table else None
    return _make_leaf_evidence(EvidenceStrength.INDIRECT, value, first_writer or _get_writer(value))


def blame_leaf(side: Agreement, strength: EvidenceStrength, value: GraphValue) -> Evidence:
    """Return evidence against the weight or input `value`, located at the operator that converted it."""
    return _make_leaf_evidence(strength, value, find_conversion(side, value.root))


def _list_unmatched_writers(side: Agreement, value: GraphValue) -> list[OperatorNode]:
    """Return the operators behind `value` since the last value that agrees, in execution order."""
    pending = [value]
    writers: set[OperatorNode] = set()
    while pending and len(writers) < _MAX_TRACED_OPERATORS:
        writer = _get_writer(pending.pop())
        if writer and writer not in writers and writer.random_state is None:
            writers.add(writer)
            pending += [
                source
                for source in writer.inputs
                if not (side.agrees(source.root) or source.root in side.group.activations)
            ]
    return sorted(writers, key=lambda node: node.id)


def find_precision_loss(side: Agreement, value: GraphValue) -> Evidence | None:
    """Return the weight behind the table `value` that has a lower precision than both `value` and its counterpart."""
    writers = iterate_ancestors(side, value)
    for source in (value.root, *(source.root for writer in writers for source in writer.inputs)):
        match = side.matches.get(source)
        is_inexact_buffer = source.role == "buffer" and match and match.error and side.agrees(source)
        if (
            match
            and is_inexact_buffer
            and get_dtype_epsilon(source.dtype)
            > max(map(get_dtype_epsilon, (match.counterpart.root.dtype, value.dtype)))
        ):
            cast = next(reversed(_resolve_initializer(source).get_view_chain()), None)
            return Evidence(
                EvidenceStrength.DIRECT, "cast", cast, source, other_value=match.counterpart.root, weight=source
            )
    return None


def find_conversion(side: Agreement, weight: GraphValue) -> OperatorNode | None:
    """Return the operator that rearranged or changed `weight` when it was made from other weights."""
    value = _resolve_initializer(weight)
    for _ in range(_MAX_TRACED_OPERATORS):
        writer = value.root.node
        if view := find_reordering_view(value):
            return view
        if not writer or not writer.inputs or writer.random_state is not None:
            return None
        rearranged = (source for source in writer.inputs if find_reordering_view(source))
        if writer.kind != "move" or (source := next(rearranged, None)) is None:
            return writer
        value = source
    return None


def find_position_source(side: Agreement, table: GraphValue) -> OperatorNode | None:
    """Return the last operator that computes the integers from which `table` is derived."""
    writers = iterate_ancestors(side, table)
    return next((writer for writer in writers if writer.outputs[0].dtype in ("int32", "int64")), None)


def list_static_ancestors(side: Agreement, nodes: Sequence[OperatorNode]) -> list[OperatorNode]:
    """Return the operators that compute the tables, masks and weights that `nodes` read, in execution order."""
    inputs = {value.root for node in nodes for value in node.inputs if value.root not in side.group.activations}
    return sorted(
        {ancestor for value in inputs for ancestor in iterate_ancestors(side, value)}, key=lambda node: node.id
    )
