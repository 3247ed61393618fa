"""Reduce a miscompiled graph to the smallest set of nodes that is still miscompiled."""

import bisect
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from opscope.adapters.pytorch.compiler.eager_comparator import EagerComparator, ResultMismatch
from opscope.adapters.pytorch.compiler.fx_subgraph_extraction import CapturedGraph, ExtractedSubgraph, copy_graph_module
from opscope.adapters.pytorch.compiler.isolated_call_runner import (
    GraphFunction,
    GraphRunResult,
    preserve_rng_grad_and_autocast_state,
)
from opscope.adapters.pytorch.compiler.node_checker import CompiledNodeChecker

_TIMEOUT_SECONDS = 900
_MAX_REQUIRED_NODES = 16

CompilerBackend = Callable[[fx.GraphModule, list[Any]], GraphFunction]


@dataclass
class FailingSubgraph:
    """A miscompiled subgraph, with its eager and compiled results."""

    nodes: list[fx.Node]
    subgraph: ExtractedSubgraph
    comparator: EagerComparator
    actual: GraphRunResult
    mismatches: list[ResultMismatch]


@dataclass
class MinimizedFailure:
    faulty_node: fx.Node
    """The first node whose result is incorrect."""
    failing_subgraph: FailingSubgraph | None
    """None if the fault reproduces only in the originally compiled graph."""
    mismatch: ResultMismatch
    is_minimal: bool
    is_located: bool = True
    input_dtype_mismatch: tuple[str, str] | None = None
    """The dtype that an input was compiled for, and its actual dtype."""


def _wrap_in_checkpoint(function: GraphFunction) -> GraphFunction:
    def run_checkpointed(*inputs: Any) -> Any:
        return checkpoint(function, *inputs, use_reentrant=False)

    # Use a new code object, because Dynamo limits the recompilations of each.
    run_checkpointed.__code__ = run_checkpointed.__code__.replace()
    return run_checkpointed


def _convert_to_forward_failure_if_any(failing_subgraph: FailingSubgraph) -> FailingSubgraph:
    """Return `failing_subgraph` as a forward-pass failure if its forward results also mismatch, or else unchanged.

    A forward error may decay within the full graph and appear only in the gradients. It is still the cause.
    """
    subgraph = replace(failing_subgraph.subgraph, snapshot=replace(failing_subgraph.subgraph.snapshot, backward=False))
    comparator = EagerComparator(subgraph.module.forward, subgraph.snapshot)
    mismatches = comparator.find_mismatches(failing_subgraph.actual)
    return (
        FailingSubgraph(failing_subgraph.nodes, subgraph, comparator, failing_subgraph.actual, mismatches)
        if mismatches
        else failing_subgraph
    )


class GraphMinimizer:
    def __init__(
        self,
        graph: CapturedGraph,
        backend: CompilerBackend,
        comparator: EagerComparator,
        mismatches: list[ResultMismatch],
    ) -> None:
        """`comparator` holds the failing call, and `mismatches` lists its incorrect results."""
        self._graph, self._backend, self._comparator, self._mismatches = graph, backend, comparator, mismatches
        self._snapshot = comparator.snapshot
        self._reproduction_cache: dict[tuple[frozenset[fx.Node], str], bool] = {}
        self._latest_failure: FailingSubgraph | None = None
        """The most recent failing subgraph. Only one is retained, because each holds copies of its tensors."""
        self._deadline = time.monotonic() + _TIMEOUT_SECONDS
        self.compile_mode = "static"
        """How subgraphs are compiled: "static", "dynamic" or "checkpoint"."""
        self.resampled_nodes: list[fx.Node] = []

    @property
    def is_dynamic(self) -> bool:
        return self.compile_mode == "dynamic"

    def _compile_subgraph(self, subgraph: ExtractedSubgraph) -> GraphFunction:
        function = copy_graph_module(subgraph.module).forward
        # Only Dynamo can create symbolic sizes and checkpoint nodes.
        if self.compile_mode == "checkpoint" and any(
            map(CapturedGraph.is_node_from_activation_checkpoint, subgraph.module.graph.nodes)
        ):
            return torch.compile(_wrap_in_checkpoint(function), backend=self._backend, dynamic=False)
        if self.is_dynamic:
            return torch.compile(function, backend=self._backend, dynamic=True, fullgraph=True)
        with preserve_rng_grad_and_autocast_state(), subgraph.snapshot.modes.override_grad_and_autocast_modes():
            return self._backend(
                copy_graph_module(subgraph.module), subgraph.snapshot.copy_inputs_with_gradient_leaves()[0]
            )

    def _compile_subgraph_and_find_mismatch(self, nodes: Collection[fx.Node]) -> FailingSubgraph | None:
        """Compile `nodes` in isolation. Return the failure, or None if the results match or the subgraph cannot run."""
        if self._latest_failure and self._latest_failure.nodes == self._graph.sort_compute_nodes(nodes):
            return self._latest_failure
        try:
            subgraph = self._graph.extract_subgraph(set(nodes), self._snapshot, self.is_dynamic)
            comparator = EagerComparator(subgraph.module.forward, subgraph.snapshot)
            actual = subgraph.snapshot.run_function_on_input_copies(self._compile_subgraph(subgraph))
        except Exception:  # The subgraph may be invalid in isolation, or the backend may reject it.
            return None
        if not (mismatches := comparator.find_mismatches(actual)):
            return None
        self._latest_failure = FailingSubgraph(
            self._graph.sort_compute_nodes(nodes), subgraph, comparator, actual, mismatches
        )
        return self._latest_failure

    def _reproduces_failure(self, nodes: Collection[fx.Node]) -> bool:
        """Return whether `nodes` are miscompiled in isolation. After the deadline, an uncached set returns False."""
        key = frozenset(nodes), self.compile_mode
        if key not in self._reproduction_cache and nodes and time.monotonic() < self._deadline:
            self._reproduction_cache[key] = self._compile_subgraph_and_find_mismatch(nodes) is not None
        return self._reproduction_cache.get(key, False)

    def _compare_compiled_intermediates(self) -> CompiledNodeChecker | None:
        """Compile the graph with every intermediate as an output and check each node. Return None if that hides the
        fault.
        """
        try:
            subgraph = self._graph.extract_subgraph(
                set(self._graph.compute_nodes), self._snapshot, self.is_dynamic, returns_intermediates=True
            )
            actual = subgraph.snapshot.run_function_on_input_copies(self._compile_subgraph(subgraph))
            node_checker = CompiledNodeChecker(
                self._graph, self._snapshot, actual.outputs[len(subgraph.output_nodes) :]
            )
            plain_subgraph = self._graph.extract_subgraph(
                set(self._graph.compute_nodes), self._snapshot, self.is_dynamic
            )
            comparator = EagerComparator(plain_subgraph.module.forward, plain_subgraph.snapshot)
        except Exception:
            return None
        mismatches = comparator.find_mismatches(actual._replace(outputs=actual.outputs[: len(subgraph.output_nodes)]))
        worst_error = min(max(mismatch.error for mismatch in self._mismatches), 1.0)
        is_reproduced = any(mismatch.error > worst_error / 4 for mismatch in mismatches)
        # A write to the wrong address, or incorrect aliasing, does not appear in any node's result.
        is_invisible_in_nodes = any(
            mismatch.slot >= len(self._comparator.expected.outputs) or mismatch.error == math.inf
            for mismatch in self._mismatches
        )
        return (
            node_checker
            if is_reproduced
            and (node_checker.first_mismatch or node_checker.resampled_nodes or not is_invisible_in_nodes)
            else None
        )

    def _find_shortest_failing_prefix(
        self, required_nodes: Sequence[fx.Node], candidates: Sequence[fx.Node]
    ) -> list[fx.Node] | None:
        """Return `required_nodes` plus the shortest prefix of `candidates` that reproduces the fault, or None.

        Short prefixes are tried first, because they compile faster.
        """
        low, high = 0, 0 if required_nodes else 1
        while not self._reproduces_failure([*required_nodes, *candidates[:high]]):
            if high >= len(candidates):
                return None
            low, high = high + 1, min(max(2 * high, 1) if high < 8 else 4 * high, len(candidates))
        counts = range(low, high)
        count = low + bisect.bisect_left(
            counts, True, key=lambda count: self._reproduces_failure([*required_nodes, *candidates[:count]])
        )
        return [*required_nodes, *candidates[:count]]

    def _find_minimal_failing_set_with_node(
        self, faulty_node: fx.Node, allowed_nodes: Collection[fx.Node]
    ) -> list[fx.Node] | None:
        """Return the smallest failing set with `faulty_node`, adding its ancestors, nearest first, then other
        `allowed_nodes`.
        """
        graph = self._graph
        connected_nodes = graph.find_reachable_nodes([faulty_node], lambda node: [*node.all_input_nodes, *node.users])
        candidates = [
            node
            for node in dict.fromkeys([*graph.find_ancestor_nodes(faulty_node), *connected_nodes, *graph.compute_nodes])
            if node in allowed_nodes
        ]
        group = self._find_shortest_failing_prefix([faulty_node], candidates[1:])
        # The node added last is required. Keep it, and search again among the nodes before it.
        required_nodes = [faulty_node]
        while group and len(group) > len(required_nodes) + 1 and len(required_nodes) < _MAX_REQUIRED_NODES:
            required_nodes.append(group[-1])
            group = self._find_shortest_failing_prefix(required_nodes, group[len(required_nodes) - 1 : -1]) or group
        return group

    def _iter_suspect_node_lists(self) -> Iterator[list[fx.Node]]:
        """Yield lists of nodes that may contain the fault, most likely first. Each list is in execution order."""
        graph = self._graph
        if self._snapshot.backward:  # An incorrect gradient propagates to all ancestors of its node.
            descendant_sets = [
                set(graph.find_reachable_nodes([graph.inputs[mismatch.slot]], lambda node: node.users))
                for mismatch in self._mismatches
            ]
            yield graph.sort_compute_nodes(set.intersection(*descendant_sets))
        else:
            yield graph.sort_compute_nodes(
                graph.find_ancestor_nodes(
                    graph.find_earliest_producer([mismatch.slot for mismatch in self._mismatches], self._snapshot)
                )
            )
        yield graph.compute_nodes

    def _find_first_faulty_node(self, failing_subgraph: FailingSubgraph | None) -> fx.Node | None:
        """Return the earliest producer of a mismatching forward result, or None.

        The last node of a group may only cause the compiler to reuse the buffer of an earlier node.
        """
        if failing_subgraph is None or self._snapshot.backward:
            return None
        producer = CapturedGraph(failing_subgraph.subgraph.module).find_earliest_producer(
            [mismatch.slot for mismatch in failing_subgraph.mismatches], failing_subgraph.subgraph.snapshot
        )
        return next((node for node in failing_subgraph.nodes if node.name == producer.name), None)

    def _bisect_graph_for_faulty_node(self) -> tuple[fx.Node, list[fx.Node]] | None:
        """Return the faulty node and a minimal failing group, found by bisecting prefixes of the graph, or None."""
        for candidates in self._iter_suspect_node_lists():
            if failing_prefix := candidates and self._find_shortest_failing_prefix([], candidates):
                group = (
                    self._find_minimal_failing_set_with_node(failing_prefix[-1], set(failing_prefix)) or failing_prefix
                )
                return self._find_first_faulty_node(self._compile_subgraph_and_find_mismatch(group)) or failing_prefix[
                    -1
                ], group
        return None

    def _build_minimized_failure(
        self, faulty_node: fx.Node, group: list[fx.Node] | None, mismatch: ResultMismatch
    ) -> MinimizedFailure:
        failing_subgraph = self._compile_subgraph_and_find_mismatch(group) if group else None
        failing_subgraph = (
            _convert_to_forward_failure_if_any(failing_subgraph)
            if failing_subgraph and self._snapshot.backward
            else failing_subgraph
        )
        mismatch = (
            max(failing_subgraph.mismatches, key=lambda candidate: candidate.error) if failing_subgraph else mismatch
        )
        return MinimizedFailure(
            faulty_node,
            failing_subgraph,
            mismatch,
            time.monotonic() < self._deadline and len(group or ()) < _MAX_REQUIRED_NODES,
        )

    def minimize_failure(self) -> MinimizedFailure | None:
        """Return the minimized failure, or None if every node is correct for its own inputs."""
        worst_mismatch = max(self._mismatches, key=lambda mismatch: mismatch.error)
        for node, input_value in zip(self._graph.inputs, self._snapshot.inputs, strict=True):
            example = node.meta.get("example_value")
            if isinstance(example, Tensor) and isinstance(input_value, Tensor) and example.dtype != input_value.dtype:
                users = (
                    self._graph.find_reachable_nodes([node], lambda producer: producer.users)
                    or self._graph.compute_nodes
                )
                return MinimizedFailure(
                    users[0], None, worst_mismatch, False, True, (str(example.dtype), str(input_value.dtype))
                )
        has_symbolic_sizes = any(
            isinstance(node.meta.get("example_value"), torch.SymInt) for node in self._graph.inputs
        )
        has_checkpoint = self._snapshot.backward and any(
            map(CapturedGraph.is_node_from_activation_checkpoint, self._graph.compute_nodes)
        )
        compile_modes = ["static", *["dynamic"] * has_symbolic_sizes, *["checkpoint"] * has_checkpoint]
        for compile_mode in compile_modes:
            self.compile_mode = compile_mode
            node_checker = None if self._snapshot.backward else self._compare_compiled_intermediates()
            if node_checker:
                self.resampled_nodes = node_checker.resampled_nodes
                if node_checker.first_mismatch is None:
                    return None
                faulty_node, mismatch = node_checker.first_mismatch
                return self._build_minimized_failure(
                    faulty_node,
                    self._find_minimal_failing_set_with_node(
                        faulty_node, set(self._graph.compute_nodes) - set(self.resampled_nodes) | {faulty_node}
                    ),
                    mismatch,
                )
            if (compile_mode == compile_modes[-1] or self._reproduces_failure(self._graph.compute_nodes)) and (
                bisection_result := self._bisect_graph_for_faulty_node()
            ):
                return self._build_minimized_failure(*bisection_result, self._mismatches[0])
        candidates = next(self._iter_suspect_node_lists()) or self._graph.compute_nodes
        nearest_node = candidates[0 if self._snapshot.backward else -1]
        return MinimizedFailure(nearest_node, None, worst_mismatch, False, False)
