"""Trace the backward pass node by node. Only some of its kernels are dispatched; the others are recorded from the
results of their node.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from mindspore.graph.api import _PyNativeExecutor

from opscope.adapters.mindspore.call_site_and_phase_state import (
    ForwardOperatorRef,
    MindSporeProgramState,
    RunningBackwardNode,
)
from opscope.adapters.mindspore.graph_dump import GraphDumper
from opscope.adapters.mindspore.tensor_conversion import collect_tensors, to_tensor_source
from opscope.recording.dump_item_types import DumpedOperator
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.store.schema import GraphNodeRow

_MAX_FORWARD_LINKS = 1 << 19


def _get_autograd_node_ids(nodes: Iterable[Any]) -> tuple[int, ...]:
    return tuple(node._unique_id() for node in nodes if node is not None)


def _get_next_autograd_nodes(node: Any) -> list[Any]:
    return [edge[0] for edge in node.next_functions if edge[0] is not None]


def _collect_autograd_nodes(roots: list[Any]) -> list[Any]:
    """Return the non-leaf autograd nodes that are reachable from `roots`, most recently created first."""
    nodes_by_id, pending = {}, [root for root in roots if root is not None]
    while pending:
        node = pending.pop()
        if node._unique_id() not in nodes_by_id and not node.is_leaf():
            nodes_by_id[node._unique_id()] = node
            pending += _get_next_autograd_nodes(node)
    return sorted(nodes_by_id.values(), key=lambda node: -node._sequence_nr())


class MindSporeBackwardTracer:
    """Hooks the autograd nodes of each backward pass and links them to their forward operators."""

    def __init__(
        self,
        program_state: MindSporeProgramState,
        graph_dumper: GraphDumper,
        patches: PatchStack,
        on_backward_end: Callable[[], None],
    ) -> None:
        self._program_state, self._graph_dumper, self._on_backward_end = program_state, graph_dumper, on_backward_end
        # An operator is dispatched before its autograd node exists, so a node is identified by its name and the nodes
        # of its inputs.
        self._forward_links: dict[Hashable, list[ForwardOperatorRef]] = defaultdict(list)
        self._graph_links: dict[int, ForwardOperatorRef] = {}
        self._roots: list[Any] = []
        patches.wrap_function(_PyNativeExecutor, "end_graph", self._save_autograd_roots_and_report_loss)
        patches.wrap_function(_PyNativeExecutor, "grad", self._run_backward_with_node_hooks)

    def register_forward_op_for_backward(
        self, name: str, inputs: Sequence[Any], forward_operator: ForwardOperatorRef
    ) -> None:
        if len(self._forward_links) > _MAX_FORWARD_LINKS:
            self._forward_links.clear()
        if input_node_ids := _get_autograd_node_ids(tensor._grad_node for tensor in inputs):
            self._forward_links[name, input_node_ids].append(forward_operator)
            self._forward_links[input_node_ids[0]] = [forward_operator]

    def register_forward_graph_for_backward(self, results: Sequence[Any], forward_operator: ForwardOperatorRef) -> None:
        self._graph_links.update(
            dict.fromkeys(_get_autograd_node_ids(tensor._grad_node for tensor in results), forward_operator)
        )

    def _save_autograd_roots_and_report_loss(
        self, original: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        program_state = self._program_state
        if program_state.recorder.is_recording and program_state.is_tracing:
            self._roots += (
                program_state.call_untraced_and_catch_errors(
                    lambda: [tensor._grad_node for tensor in collect_tensors(args[1])]
                )
                or []
            )
            for tensor in collect_tensors(args[1])[:1]:
                program_state.call_untraced_and_catch_errors(
                    program_state.record_tensor_read_by_program, tensor, "output", "The differentiated function"
                )
            program_state.call_untraced_and_catch_errors(program_state.check_loss_against_watchpoints, args[1])
        return original(executor, *args, **kwargs)

    def _run_backward_with_node_hooks(
        self, original: Callable[..., Any], executor: Any, function: Any, grad: Any, weights: Any, *args: Any
    ) -> Any:
        program_state = self._program_state
        if not program_state.is_tracing:
            return original(executor, function, grad, weights, *args)
        previous_state = program_state.backward_node, program_state.backward_frame
        with ExitStack() as stack:
            stack.enter_context(program_state.enter_phase("backward"))
            if program_state.recorder.is_recording:
                program_state.call_untraced_and_catch_errors(self._install_autograd_node_hooks, stack)
            if not self._graph_dumper.undumpable_keys:
                stack.enter_context(
                    self._graph_dumper.enable_tensor_dump(
                        program_state.recorder.is_recording and bool(self._graph_links)
                    )
                )
            program_state.backward_frame = sys._getframe()
            try:
                result = original(executor, function, grad, weights, *args)
            finally:
                program_state.backward_node, program_state.backward_frame = previous_state
                # Otherwise a higher-order derivative follows, which still needs the links.
                if not executor.requires_grad():
                    self._forward_links.clear()
                    self._graph_links.clear()
        if weight_tensors := collect_tensors(weights):
            program_state.call_untraced_and_catch_errors(
                program_state.label_gradients, weight_tensors, collect_tensors(result)[-len(weight_tensors) :]
            )
        self._on_backward_end()
        return result

    def _install_autograd_node_hooks(self, stack: ExitStack) -> None:
        roots, self._roots = self._roots, []
        consumer_operators: dict[int, ForwardOperatorRef] = {}
        fallback_operator = ForwardOperatorRef(self._program_state.get_current_site())
        for node in _collect_autograd_nodes(roots):
            input_node_ids, node_id = _get_autograd_node_ids(_get_next_autograd_nodes(node)), node._unique_id()
            if exact_links := self._forward_links.get((node.name(), input_node_ids)):
                forward_operator = exact_links.pop() if len(exact_links) > 1 else exact_links[0]
            elif node_id in self._graph_links:
                forward_operator = self._graph_links[node_id]
            else:  # Part of an indexing operation, or a copy that was made for the next operator.
                input_links = (
                    None
                    if node.name() == "Contiguous"
                    else self._forward_links.get(input_node_ids[0] if input_node_ids else None)
                )
                forward_operator = input_links[0] if input_links else consumer_operators.get(node_id, fallback_operator)
            consumer_operators.update(dict.fromkeys(input_node_ids, forward_operator))
            is_graph = node_id in self._graph_links
            name = "Graph" if is_graph else node.name()
            stack.callback(
                node.register_prehook(
                    partial(self._set_current_backward_node, GraphNodeRow(f"{name}Backward"), forward_operator)
                ).remove
            )
            stack.callback(node.register_hook(partial(self._record_finished_backward_node, is_graph)).remove)

    def _set_current_backward_node(self, node: GraphNodeRow, forward_operator: ForwardOperatorRef, _: Any) -> None:
        self._program_state.backward_node = RunningBackwardNode(node, forward_operator)

    def _record_finished_backward_node(self, is_graph: bool, results: Any, output_gradients: Any) -> None:
        program_state = self._program_state
        if not (
            is_graph
            and program_state.call_untraced_and_catch_errors(self._graph_dumper.record_dumped_operators, program_state)
        ):
            program_state.call_untraced_and_catch_errors(
                self._record_untracked_grads_as_opaque_op,
                collect_tensors(results),
                collect_tensors(output_gradients),
                is_graph,
            )
        program_state.run_deferred_actions()

    def _record_untracked_grads_as_opaque_op(
        self, results: list[Any], output_gradients: list[Any], is_graph: bool
    ) -> None:
        """Record the `results` that no dispatched kernel produced as the outputs of one opaque operator."""
        sink = self._program_state.sink
        assert self._program_state.backward_node is not None
        node, forward_operator = self._program_state.backward_node
        inputs = list(map(to_tensor_source, output_gradients))
        input_keys = {tensor_source.key for tensor_source in inputs}
        outputs = [
            tensor_source
            for tensor_source in map(to_tensor_source, results)
            if tensor_source.key not in input_keys and not sink.is_tracked(tensor_source)
        ]
        if outputs and is_graph:
            self._program_state.recorder.add_unobserved_work_note("The inside of a backward graph was left unrecorded.")
        if outputs:
            operator = DumpedOperator(
                f"mindspore.{node.name}", [*inputs, *forward_operator.inputs], outputs, node, forward_operator.site
            )
            operator.phase, operator.kind, operator.forward_operator_id = "backward", "opaque", forward_operator.id
            operator.time_ns = time.time_ns()
            sink.record_dumped_operator_or_tensor(operator)
