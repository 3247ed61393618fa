"""Find the operators that lie between the last agreement and the next point at which the runs must agree."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from opscope.analysis.compare.error_model.agreement import MAX_ALLOWED_ERROR, Agreement
from opscope.analysis.compare.error_model.operator_sensitivity import is_contraction
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon
from opscope.text.plurals_and_suggestions import parse_word_set

_PHASES = ("setup", "forward", "backward", "optimizer")
_MAX_REGION_SIZE = 96
_MIN_DISTINCTIVE_SIZE = 8
_PARTIAL_READERS = parse_word_set(
    """index index_select gather embedding take where masked_fill masked_select sum mean var std var_mean amax amin
    max min linalg_vector_norm norm logsumexp topk argmax nll_loss_forward"""
)
"""Their results can agree although their inputs do not."""
_SCALE_INVARIANT_OPERATORS = parse_word_set("native_layer_norm native_group_norm native_batch_norm _fused_rms_norm")


class DivergentRegion(NamedTuple):
    nodes: list[OperatorNode]
    """In execution order. They compute activations, gradients or updates."""
    unexplained_values: set[GraphValue]
    """The root values that lead to a differing result, and on which no later agreement depends."""


def is_distinctive(value: GraphValue) -> bool:
    """Whether it is unlikely that `value` agrees by chance."""
    scan = value.scan
    return value.size >= _MIN_DISTINCTIVE_SIZE and bool(get_dtype_epsilon(value.dtype)) and bool(scan and scan.std)


def _do_outputs_agree(side: Agreement) -> bool:
    outputs = [result.value for result in side.group.results if result.role == "output"]
    return bool(outputs) and all(map(side.agrees, outputs))


def find_cleared_values(side: Agreement, cleared_inputs: Iterable[GraphValue] = ()) -> set[GraphValue]:
    """Return the root values on all of whose elements a later agreement in the same phase depends."""
    cleared: set[GraphValue] = set()
    cleared_parts: defaultdict[GraphValue, dict[int, int]] = defaultdict(dict)

    def clear_values(values: Iterable[GraphValue]) -> None:
        for value in values:
            parts = cleared_parts[value.root]
            parts[value.scan.id if value.scan else value.id] = value.size
            cleared.update([value.root] if sum(parts.values()) >= value.root.size else [])

    clear_values(cleared_inputs)
    outputs = [result.value for result in side.group.results if result.role == "output"]
    # Outputs that all agree clear the whole forward pass, whatever the backward pass then reads of it.
    before_outputs = {value.root for value in outputs} if _do_outputs_agree(side) else set()
    for node in reversed(side.group.nodes):
        output = node.outputs[0]
        if not before_outputs.isdisjoint(node.outputs):
            before_outputs.update((*node.outputs, *(value.root for value in node.inputs)))
        elif output in cleared or (
            side.agrees(output) and side.get_bound(output).expected < MAX_ALLOWED_ERROR and is_distinctive(output)
        ):
            clear_values(
                value.root
                for value in _list_fully_read_inputs(side, node)
                if (producer := side.group.get_producer(value)) is None
                or producer.location.phase in ("setup", node.location.phase)
            )
    return cleared | {value for value in before_outputs if not value.is_weight}


def _list_fully_read_inputs(side: Agreement, node: OperatorNode) -> list[GraphValue]:
    """Return the inputs of `node` that cannot be wrong if its result is right. A normalization hides a wrong scale."""
    inputs = [] if node.canonical_name in _PARTIAL_READERS else node.inputs
    is_rescaling = node.canonical_name in ("mul", "div") and len(list_activations(side, node)) == 2
    if node.canonical_name in _SCALE_INVARIANT_OPERATORS or (is_rescaling and inputs[0].size > inputs[1].size):
        inputs = inputs[1:]
    return inputs


def list_activations(side: Agreement, node: OperatorNode) -> list[GraphValue]:
    return [value for value in node.inputs if value.root in side.group.activations and get_dtype_epsilon(value.dtype)]


def get_main_weight(side: Agreement, node: OperatorNode) -> GraphValue | None:
    weights = (value for value in node.inputs if value.root in side.group.weight_values)
    return max(weights, key=lambda value: value.size, default=None)


def find_divergent_region(
    side: Agreement, results: Iterable[GraphValue], cleared_inputs: Iterable[GraphValue] = ()
) -> DivergentRegion:
    """Return the first unexplained operators that lead to `results`, up to the next product with a weight.

    A weight fixes the basis of the features, so two correct programs agree again at that product.
    """
    group, cleared_views = side.group, set(cleared_inputs)
    cleared = find_cleared_values(side, cleared_views)
    unexplained = {value.root for value in results if not side.agrees(value.root)}
    nodes = []
    for node in reversed(group.nodes):
        if not unexplained.isdisjoint(node.outputs):
            nodes.append(node)
            unexplained.update(
                value.root
                for value in node.inputs
                if not (
                    side.agrees(value) or value in cleared_views or side.agrees(value.root) or value.root in cleared
                )
            )
    nodes.reverse()
    main_nodes = [
        node
        for node in nodes
        if node.inputs and (node.outputs[0] in group.activations or node.location.phase in _PHASES[2:])
    ]
    region, beyond_region = [], set()  # type: ignore[var-annotated]
    phases = {node.location.phase for node in main_nodes}
    if "backward" in phases and _do_outputs_agree(side):  # The backward pass shows whether two losses are equivalent.
        phases -= {"setup", "forward"}
    phase = min(phases, key=_PHASES.index, default=None)
    for node in [node for node in main_nodes if node.location.phase == phase] or nodes:
        unexplained_inputs = [
            value.root for value in node.inputs if value.root in unexplained and not side.agrees(value)
        ]
        is_beyond = not beyond_region.isdisjoint(unexplained_inputs)
        region += [] if is_beyond else [node]
        is_last = (
            is_contraction(node)
            and get_main_weight(side, node)
            and not group.activations.isdisjoint(unexplained_inputs)
        )
        beyond_region.update(node.outputs if is_beyond or is_last else ())
    return DivergentRegion(region[:_MAX_REGION_SIZE], unexplained)
