"""Match the values of two divergent regions in ways that are too costly or too weak for a whole run."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from opscope.analysis.compare.attribution.last_agreement.array_pool import ArrayPool
from opscope.analysis.compare.attribution.last_agreement.constants import iterate_constants
from opscope.analysis.compare.attribution.last_agreement.divergent_region import (
    DivergentRegion,
    get_main_weight,
    list_activations,
)
from opscope.analysis.compare.attribution.last_agreement.fused_intermediates import (
    Intermediate,
    compute_intermediates,
    is_attention,
)
from opscope.analysis.compare.attribution.last_agreement.input_tracing import list_static_ancestors
from opscope.analysis.compare.error_model.agreement import Agreement
from opscope.analysis.compare.error_model.operator_sensitivity import is_contraction
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon
from opscope.numerics.sketch_distance_estimation import compute_error_bound_from_statistics

_MIN_SCALE, _MAX_SCALE_COUNT = 1e-3, 3
_MAX_SHARD_DISTANCE = 16
"""How many operators may lie between the products of two shards of one weight."""


@dataclass
class Refinement:
    """What the comparison of two regions has established about one of them."""

    cleared: set[GraphValue] = field(default_factory=set)
    """The inputs of fused operators that an agreeing intermediate clears."""
    scaled: set[GraphValue] = field(default_factory=set)
    """The root values that agree only up to a factor, which the other run applies earlier or later."""
    pool: ArrayPool | None = None
    """The values of the other region, and the intermediates of its fused operators."""
    reordered: set[GraphValue] = field(default_factory=set)
    """The root values whose features a permuted weight may have reordered."""


def _list_values(side: Agreement, region: DivergentRegion) -> list[GraphValue]:
    """Return the floating-point activations and tables that `region` reads or writes."""
    nodes = (*list_static_ancestors(side, region.nodes), *region.nodes)
    values = dict.fromkeys(value for node in nodes for value in (*node.inputs, *node.outputs[:1]))
    return [
        value
        for value in values
        if value.size and get_dtype_epsilon(value.dtype) and not value.dtype.startswith("complex")
        if not (side.index.is_per_weight(value) and len(value.root.shape) > 1)
    ]


def _list_arrays(side: Agreement, region: DivergentRegion) -> list[Intermediate]:
    arrays = ((side.group.get_producer(value), side.group.load_array(value)) for value in _list_values(side, region))
    stored = [
        Intermediate(array, (), producer is not None and producer.canonical_name == "_softmax")
        for producer, array in arrays
        if array is not None
    ]
    return stored + [
        item for node in region.nodes for item in compute_intermediates(side.group, node) if item.array.size
    ]


def _list_scales(region: DivergentRegion) -> list[float]:
    """Return the factors that `region` applies, and that an equivalent program may apply earlier or later."""
    nodes = (node for node in region.nodes if is_attention(node) or node.canonical_name in ("mul", "div"))
    scales = dict.fromkeys(value for node in nodes for _, value in iterate_constants(node) if abs(value) > _MIN_SCALE)
    return [factor for scale in list(scales)[:_MAX_SCALE_COUNT] for factor in (scale, 1 / scale)]


def refine_agreement(
    side: Agreement, region: DivergentRegion, other: Agreement, other_region: DivergentRegion, refinement: Refinement
) -> None:
    """Add the values of `region` that equal an intermediate of a fused operator, or a value up to scale or order."""
    unmatched = [value for value in _list_values(side, region) if not side.agrees(value)]
    if not (side.group.accessor.has_tensors and other.group.accessor.has_tensors):
        _refine_by_statistics(side, unmatched, _list_values(other, other_region))
        return
    items = _list_arrays(other, other_region)
    pool = refinement.pool = _build_pool(items, other_region, side.epsilon)
    biased_pool = _build_pool([item for item in items if not item.lacks_bias], other_region, side.epsilon)
    probability_pool = ArrayPool([item.array for item in items if item.is_probability], side.epsilon)
    scales = _list_scales(other_region)
    for value in unmatched:
        if (array := side.group.load_array(value)) is not None:
            pools = pool if _receives_bias(side, value) else biased_pool, probability_pool
            _match_value(side, value, array, pools, scales, refinement)
    for node in region.nodes:
        bound = side.get_bound(node.outputs[0])
        for item in compute_intermediates(side.group, node):
            item_pool, form = (probability_pool, "largest") if item.is_probability else (pool, "plain")
            if item.inputs and item.array.size and item_pool.contains_rows(item.array, bound, form):  # type: ignore[arg-type]
                refinement.cleared.update(item.inputs)
        for gradient in _find_partial_gradients(side, node, other_region):
            side.add_agreement(gradient)
        for partial_sums in _find_partial_sums(side, node):
            terms = [array for value in partial_sums if (array := side.group.load_array(value)) is not None]
            if terms and terms[0].size and pool.contains_rows(np.sum(terms, axis=0, dtype=np.float32), bound):
                for value in partial_sums:
                    side.add_agreement(value)


def _build_pool(items: list[Intermediate], region: DivergentRegion, epsilon: float) -> ArrayPool:
    arrays = [item.array for item in items]
    if any("conv" in node.canonical_name for node in region.nodes):
        arrays += [np.moveaxis(array, 1, -1) for array in arrays if array.ndim > 2]
    return ArrayPool(arrays, epsilon)


def _receives_bias(side: Agreement, value: GraphValue) -> bool:
    """Whether an operator adds a weight to `value`. Otherwise a product without its bias is not yet correct."""
    additions = (node for node in value.root.consumers if node.canonical_name == "add")
    return any(get_main_weight(side, node) for node in additions)


def _match_value(
    side: Agreement,
    value: GraphValue,
    array: np.ndarray,
    pools: tuple[ArrayPool, ArrayPool],
    scales: list[float],
    refinement: Refinement,
) -> None:
    (pool, probability_pool), bound, producer = pools, side.get_bound(value), side.group.get_producer(value)
    # Only a permuted weight reorders features harmlessly, since a second one can undo that.
    if producer and (
        (is_contraction(producer) and get_main_weight(side, producer))
        or any(source.root in refinement.reordered or _matches_by_columns(side, source) for source in producer.inputs)
    ):
        refinement.reordered.add(value.root)
    is_activation = value.root in side.group.activations
    for scale in (1.0, *scales) if is_activation else (1.0,):
        scaled = array if scale == 1 else array.astype(np.float64) * scale
        is_found = pool.contains_rows(scaled, bound) or (
            value.root in refinement.reordered and pool.contains_rows(scaled, bound, "sorted")
        )
        if is_found or (
            scale == 1 and _is_probability(value, array) and probability_pool.contains_rows(array, bound, "largest")
        ):
            side.add_agreement(value)
            side.add_agreement(value.root if value.size >= value.root.size else value)
            refinement.scaled.update([value.root] if scale != 1 else [])
            return


def _matches_by_columns(side: Agreement, value: GraphValue) -> bool:
    return value in side.matches and side.matches[value].layout == "columns"


def _is_probability(value: GraphValue, array: np.ndarray) -> bool:
    is_in_range = value.scan is not None and 0 <= value.scan.min < value.scan.max <= 1 and array.ndim > 1
    return is_in_range and bool(np.allclose(array.sum(-1, dtype=np.float32), 1, atol=0.02))


def _find_partial_gradients(side: Agreement, node: OperatorNode, other_region: DivergentRegion) -> set[GraphValue]:
    """Return the outputs of `node` that sum a weight's gradient over a micro-batch, and not over the whole batch."""
    inputs = list_activations(side, node)
    if node.location.phase != "backward" or not inputs or not all(map(side.agrees, inputs)):
        return set()
    counterparts = (
        other
        for other in other_region.nodes
        if other.signature.type == node.signature.type and other.inputs[0].size > node.inputs[0].size
    )
    shapes = {output.shape for other in counterparts for output in other.outputs}
    results = {result.value.root for result in side.group.results}
    return {output for output in node.outputs if output.shape in shapes} - results


def _find_partial_sums(side: Agreement, node: OperatorNode) -> Iterator[list[GraphValue]]:
    """Yield the results of `node` and its neighbors, if they multiply different shards of one of the other's
    weights.
    """

    def get_whole_weight(product: OperatorNode) -> GraphValue | None:
        weight = get_main_weight(side, product) if is_contraction(product) else None
        match = side.matches.get(weight) or side.matches.get(weight.root) if weight else None
        return match.counterpart.root if weight and match and weight.size < match.counterpart.root.size else None

    if whole_weight := get_whole_weight(node):
        shards, index = {}, side.group.node_indices[node]  # type: ignore[var-annotated]
        for product in side.group.nodes[index : index + _MAX_SHARD_DISTANCE * 8]:
            if get_whole_weight(product) is whole_weight and product.outputs[0].shape == node.outputs[0].shape:
                shards.setdefault(get_main_weight(side, product).scan.id, product.outputs[0])  # type: ignore[union-attr]
        if len(shards) > 1:
            yield list(shards.values())


def _refine_by_statistics(side: Agreement, values: list[GraphValue], other_values: list[GraphValue]) -> None:
    """Add the `values` whose order-independent statistics equal those of one of `other_values`, in high precision."""
    for value in values:
        scan, allowed_error = value.scan, min(side.get_bound(value).allowed, 1e-5)
        if scan and scan.std and not scan.masked_count:
            scans = (other.scan for other in other_values if other.size == value.size)
            counterparts = (other for other in scans if other and not other.masked_count)
            if any(
                compute_error_bound_from_statistics(other, scan, value.size) <= allowed_error for other in counterparts
            ):
                side.add_agreement(value)
