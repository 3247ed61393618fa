"""Find the first node whose compiled result is incorrect for its compiled inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from opscope.adapters.pytorch.compiler.eager_comparator import EagerComparator, ResultMismatch, compute_relative_error
from opscope.adapters.pytorch.compiler.fx_subgraph_extraction import CapturedGraph
from opscope.adapters.pytorch.compiler.isolated_call_runner import CallSnapshot
from opscope.adapters.pytorch.private_api import tree_flatten, tree_leaves, tree_unflatten
from opscope.store.stride_arithmetic import is_dense


def _list_tensor_leaves(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def is_different_random_sample(expected: Tensor, actual: Tensor, resampled: Tensor) -> bool:
    """Return whether `actual` resembles `resampled`, the result of another seed, in norm and in distance from
    `expected`.
    """
    actual_distance, resampled_distance = (
        compute_relative_error(expected, actual),
        compute_relative_error(expected, resampled),
    )
    norms = [float(tensor.detach().double().norm()) for tensor in (expected, actual, resampled)]
    norm_tolerance = 4 * abs(norms[2] - norms[0]) + 8 * norms[0] / expected.numel() ** 0.5
    return (
        resampled_distance / 2 < actual_distance < 2 * resampled_distance and abs(norms[1] - norms[0]) <= norm_tolerance
    )


class CompiledNodeChecker:
    """An eager run in which each node's result is checked against the compiled one, and then replaced by it."""

    def __init__(self, graph: CapturedGraph, snapshot: CallSnapshot, compiled_intermediates: Sequence[Tensor]) -> None:
        self._graph, self._compiled_intermediates = graph, iter(compiled_intermediates)
        self._compute_nodes = set(graph.compute_nodes)
        self.first_mismatch: tuple[fx.Node, ResultMismatch] | None = None
        self.resampled_nodes: list[fx.Node] = []
        graph.run_graph_eagerly_with_visitor(snapshot, self._compare_operator_with_reference)

    def _compare_operator_with_reference(
        self, node: fx.Node, values: dict[fx.Node, Any], run_node: Callable[..., Any]
    ) -> Any:
        input_values = [values[input_node] for input_node in node.all_input_nodes]
        if self.first_mismatch or node not in self._compute_nodes:
            return run_node(*input_values)
        leaves, structure = tree_flatten(input_values)

        def evaluate_node(*inputs: Any) -> tuple[Any, list[Tensor]]:
            node_values = dict(zip(node.all_input_nodes, tree_unflatten(inputs, structure), strict=True))
            node_values[node] = run_node(*node_values.values())
            return node_values[node], _list_tensor_leaves(
                fx.map_arg(self._graph.get_node_holding_result(node), node_values.get)
            )

        def compute_result_tensors(*inputs: Any) -> list[Tensor]:
            return evaluate_node(*inputs)[1]

        comparator = EagerComparator(compute_result_tensors, CallSnapshot.from_inputs(leaves))
        value, eager_tensors = evaluate_node(*leaves)
        compiled_tensors = [next(self._compiled_intermediates) for _ in eager_tensors]
        mismatches = comparator.find_mismatches(comparator.expected._replace(outputs=compiled_tensors))
        if mismatches and comparator.expected.has_used_rng:
            # The generator has advanced since the first run.
            resampled = (
                CallSnapshot.from_inputs(comparator.snapshot.inputs)
                .run_function_on_input_copies(compute_result_tensors)
                .outputs
            )
            self.resampled_nodes.append(node)
            mismatches = [
                mismatch
                for mismatch in mismatches
                if not is_different_random_sample(
                    eager_tensors[mismatch.slot], compiled_tensors[mismatch.slot], resampled[mismatch.slot]
                )
            ]
        if mismatches:
            self.first_mismatch = node, max(mismatches, key=lambda mismatch: mismatch.error)
            return value
        with torch.no_grad():
            for eager_tensor, compiled_tensor in zip(eager_tensors, compiled_tensors, strict=True):
                if eager_tensor.layout == torch.strided and is_dense(eager_tensor.shape, eager_tensor.stride()):
                    eager_tensor.data.copy_(compiled_tensor)
        return value
