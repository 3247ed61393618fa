"""Traverse a graph that Dynamo captured, and extract subgraphs that run independently."""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from opscope.adapters.pytorch.compiler.isolated_call_runner import (
    CallSnapshot,
    classify_requires_grad_tensor,
    copy_tensors,
    get_rng_states,
    preserve_rng_grad_and_autocast_state,
)
from opscope.adapters.pytorch.private_api import tree_leaves, tree_map


def has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


def _is_tuple_getitem(node: fx.Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, fx.Node) and isinstance(source.meta.get("example_value"), tuple | list)


def _copy_fx_node_into_graph(node: fx.Node, target_graph: fx.Graph, map_input: Callable[[fx.Node], Any]) -> fx.Node:
    node_copy = target_graph.node_copy(node, map_input)
    node_copy.meta.pop("grapharg", None)
    return node_copy


def copy_graph_module(module: fx.GraphModule) -> fx.GraphModule:
    """Return a copy of `module` and its nested graphs, because a backend may modify them in place."""
    graph, node_map = fx.Graph(), {}  # type: ignore[var-annotated]
    for node in module.graph.nodes:
        node_map[node] = _copy_fx_node_into_graph(node, graph, node_map.__getitem__)
    return _build_graph_module(module, graph)


def _lift_tensors_and_inline_checkpoints(module: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    """Return a copy of `module` with captured tensors lifted to inputs and checkpoints inlined, and those tensors.

    An optimizer's graph captures tensors. Run eagerly, Dynamo's checkpoint would generate different random numbers
    during recomputation.
    """
    graph, captured_tensors = fx.Graph(), {}  # type: ignore[var-annotated]

    def copy_nodes_inlining_checkpoints(owner: fx.GraphModule, prefix: str, node_map: dict[fx.Node, Any]) -> Any:
        for node in (node for node in owner.graph.nodes if node not in node_map):
            first_argument: Any = (
                node_map.get(node.args[0]) if node.args and isinstance(node.args[0], fx.Node) else None
            )
            attribute: Any = operator.attrgetter(node.target)(owner) if node.op in ("get_attr", "call_module") else None
            if node.op == "output":
                return fx.map_arg(node.args[0], node_map.get)
            if node.op == "get_attr" and isinstance(attribute, Tensor):
                last_placeholder = next(iter(graph.find_nodes(op="placeholder")[::-1]), None)
                with graph.inserting_after(last_placeholder) if last_placeholder else graph.inserting_before(None):
                    node_map[node] = graph.placeholder(f"held_{len(captured_tensors)}")
                node_map[node].meta["example_value"], captured_tensors[node_map[node]] = (
                    node.meta.get("example_value"),
                    attribute,
                )
            elif node.op == "call_module" and attribute.state_dict():
                raise ValueError("the graph calls a submodule that has parameters or buffers")
            elif getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
                body = operator.attrgetter(first_argument.target)(module)
                body_inputs = dict(
                    zip(body.graph.find_nodes(op="placeholder"), fx.map_arg(node.args[1:], node_map.get), strict=True)
                )
                node_map[node] = copy_nodes_inlining_checkpoints(body, f"{first_argument.target}.", body_inputs)
            elif node.target is operator.getitem and isinstance(first_argument, tuple | list):
                node_map[node] = first_argument[node.args[1]]
            else:
                node_map[node] = _copy_fx_node_into_graph(node, graph, node_map.__getitem__)
                node_map[node].meta["opscope_recomputed"] = bool(prefix)
                node_map[node].target = f"{prefix}{node.target}" if attribute is not None else node.target

    graph.output(copy_nodes_inlining_checkpoints(module, "", {}))
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    return _build_graph_module(module, graph), list(captured_tensors.values())


def _build_graph_module(root: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    module = fx.GraphModule(root, graph)
    for name, child in list(module.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(module, name, copy_graph_module(child))
    return module


@dataclass
class ExtractedSubgraph:
    """Nodes of a captured graph as a runnable module, with their inputs."""

    module: fx.GraphModule
    snapshot: CallSnapshot
    output_nodes: list[fx.Node]
    """The nodes of the full graph whose values the subgraph returns."""


class CapturedGraph:
    """A flattened copy of a Dynamo graph."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.captured_tensors = _lift_tensors_and_inline_checkpoints(module)
        nodes = list(self.module.graph.nodes)
        self.node_indices = {node: index for index, node in enumerate(nodes)}
        self.inputs = [node for node in nodes if node.op == "placeholder"]
        self.outputs = tree_leaves(nodes[-1].args[0])
        self._mode_switch_nodes: set[fx.Node] = set()
        """Nodes such as those that enter and exit autocast. Every subgraph includes them."""
        self.compute_nodes: list[fx.Node] = []
        for node in (node for node in nodes if node.op.startswith("call")):
            if node.meta.get("example_value") is None and self._mode_switch_nodes.issuperset(node.all_input_nodes):
                self._mode_switch_nodes.add(node)
            elif not _is_tuple_getitem(node) and has_tensor(self._get_example_value(node)):
                self.compute_nodes.append(node)

    @staticmethod
    def is_node_from_activation_checkpoint(node: fx.Node) -> bool:
        """Return whether `node` was inlined from an activation checkpoint."""
        return bool(node.meta.get("opscope_recomputed"))

    @staticmethod
    def get_node_holding_result(node: fx.Node) -> Any:
        """Return the node or nodes that hold the result of `node`. For `x[i] = y`, which returns None, that is `x`."""
        returns_none = node.meta.get("example_value") is None and node.args and isinstance(node.args[0], fx.Node | list)
        return node.args[0] if returns_none else node

    def _get_example_value(self, node: fx.Node) -> Any:
        return fx.map_arg(self.get_node_holding_result(node), lambda result_node: result_node.meta.get("example_value"))

    def sort_compute_nodes(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        """Return the compute nodes among `nodes`, in execution order."""
        return sorted(set(nodes).intersection(self.compute_nodes), key=self.node_indices.__getitem__)

    def find_reachable_nodes(
        self, start_nodes: Iterable[fx.Node], get_neighbors: Callable[[fx.Node], Iterable[fx.Node]]
    ) -> list[fx.Node]:
        """Return the compute nodes reachable from `start_nodes` through `get_neighbors`, nearest first."""
        queue = list(dict.fromkeys(start_nodes))
        visited, compute_nodes = set(queue), set(self.compute_nodes)
        for node in queue:
            unvisited = sorted(
                set(get_neighbors(node)) - visited,
                key=lambda neighbor: abs(self.node_indices[neighbor] - self.node_indices[node]),
            )
            queue += unvisited
            visited.update(unvisited)
        return [node for node in queue if node in compute_nodes]

    def find_ancestor_nodes(self, node: fx.Node) -> list[fx.Node]:
        """Return `node` and the compute nodes that it depends on, nearest first."""
        return self.find_reachable_nodes([node], lambda consumer: consumer.all_input_nodes)

    def run_graph_eagerly_with_visitor(
        self, snapshot: CallSnapshot, visit_node: Callable[[fx.Node, dict[fx.Node, Any], Callable[..., Any]], Any]
    ) -> None:
        """Run the graph eagerly on `snapshot`, calling `visit_node` to compute each node's value.

        `visit_node` receives the node, the values computed so far, and the node as a function of its input values.
        """
        interpreter = fx.Interpreter(self.module)
        values = dict(zip(self.inputs, snapshot.copy_inputs_with_gradient_leaves()[0], strict=True))
        last_user = {input_node: node for node in self.node_indices for input_node in node.all_input_nodes}

        def make_node_function(node: fx.Node) -> Callable[..., Any]:
            def run_node(*input_values: Any) -> Any:
                node_values = dict(zip(node.all_input_nodes, input_values, strict=True))
                return getattr(interpreter, node.op)(
                    node.target, *fx.map_arg((node.args, node.kwargs), node_values.get)
                )

            return run_node

        with (
            preserve_rng_grad_and_autocast_state(snapshot.rng_states),
            snapshot.modes.override_grad_and_autocast_modes(),
        ):
            for node in (node for node in self.node_indices if node.op not in ("placeholder", "output")):
                values[node] = visit_node(node, values, make_node_function(node))
                for input_node in node.all_input_nodes:
                    if last_user[input_node] is node and input_node.op != "placeholder":
                        del values[input_node]

    def _find_nodes_that_mutate_inputs(self, snapshot: CallSnapshot) -> dict[int, fx.Node]:
        """Map the index of each input that the graph overwrites to the last node that writes it."""
        writers: dict[int, fx.Node] = {}

        def run_node_and_detect_input_mutation(
            node: fx.Node, values: dict[fx.Node, Any], run_node: Callable[..., Any]
        ) -> Any:
            input_tensors = {
                index: values[graph_input]
                for index, graph_input in enumerate(self.inputs)
                if isinstance(values[graph_input], Tensor)
            }
            versions = {
                index: graph_input._version
                for index, graph_input in input_tensors.items()
                if not graph_input.is_inference()
            }
            value = run_node(*(values[graph_input] for graph_input in node.all_input_nodes))
            writers.update(
                {index: node for index, version in versions.items() if input_tensors[index]._version != version}
            )
            return value

        with torch.inference_mode(False):  # Inference tensors have no version counter.
            self.run_graph_eagerly_with_visitor(snapshot, run_node_and_detect_input_mutation)
        return writers

    def find_earliest_producer(self, slots: Sequence[int], snapshot: CallSnapshot) -> fx.Node:
        """Return the earliest node that produces a result in `slots`, which index the outputs followed by the
        inputs.
        """
        output_count = len(self.outputs)
        writers = self._find_nodes_that_mutate_inputs(snapshot) if max(slots) >= output_count else {}
        result_nodes = [
            self.outputs[slot] if slot < output_count else writers.get(slot - output_count) for slot in slots
        ]
        producers = [
            node
            for result_node in result_nodes
            if isinstance(result_node, fx.Node)
            for node in self.find_ancestor_nodes(result_node)[:1]
        ]
        return self.sort_compute_nodes(producers or self.compute_nodes[-1:])[0]

    def _capture_subgraph_inputs(
        self, members: Collection[fx.Node], snapshot: CallSnapshot
    ) -> tuple[dict[fx.Node, Any], list[Tensor]]:
        """Return the external inputs of `members`, each with its gradient role, and the RNG states at the first
        member.
        """
        external_inputs = {
            input_node for node in members for input_node in node.all_input_nodes if input_node not in members
        }
        captured_inputs: dict[fx.Node, Any] = {}
        rng_states: list[Tensor] = []

        def copy_external_inputs_and_run_node(
            node: fx.Node, values: dict[fx.Node, Any], run_node: Callable[..., Any]
        ) -> Any:
            if node in members and node not in self._mode_switch_nodes:
                rng_states[:] = rng_states or get_rng_states()
                uncaptured = [
                    input_node
                    for input_node in values
                    if input_node in external_inputs
                    and input_node not in captured_inputs
                    and input_node.op != "get_attr"
                ]
                # Copy them together, because they may share storage.
                copies = copy_tensors([values[input_node] for input_node in uncaptured])
                captured_inputs.update(
                    {
                        input_node: (value_copy, tree_map(classify_requires_grad_tensor, values[input_node]))
                        for input_node, value_copy in zip(uncaptured, copies, strict=True)
                    }
                )
            return run_node(*(values[input_node] for input_node in node.all_input_nodes))

        self.run_graph_eagerly_with_visitor(snapshot, copy_external_inputs_and_run_node)
        return captured_inputs, rng_states

    def extract_subgraph(
        self, nodes: Collection[fx.Node], snapshot: CallSnapshot, is_dynamic: bool, returns_intermediates: bool = False
    ) -> ExtractedSubgraph:
        """Return the subgraph of `nodes`, with the input values that they receive in an eager run.

        It returns only graph outputs and values without a consumer among `nodes`, so that fusions are preserved. With
        `returns_intermediates`, a copy of every node's result follows these outputs.
        """
        members = {*nodes, *self._mode_switch_nodes}
        members |= {node for node in self.node_indices if _is_tuple_getitem(node) and node.args[0] in members}
        external_inputs, rng_states = self._capture_subgraph_inputs(members, snapshot)
        graph, node_map, inputs, gradient_roles = fx.Graph(), {}, [], []

        def add_placeholder(value: Any, gradient_role: str | None) -> Any:
            if not (isinstance(value, Tensor) or (is_dynamic and type(value) is int)):
                return value
            inputs.append(value)
            gradient_roles.append(gradient_role)
            return graph.placeholder(f"given_{len(inputs) - 1}")

        for node in sorted(external_inputs, key=self.node_indices.__getitem__):
            node_map[node] = tree_map(add_placeholder, *external_inputs[node])
            if isinstance(node_map[node], fx.Node):
                node_map[node].meta["example_value"] = node.meta.get("example_value")
        intermediates = []
        for node in sorted(members, key=self.node_indices.__getitem__):
            node_map |= {
                input_node: _copy_fx_node_into_graph(input_node, graph, node_map.get)
                for input_node in node.all_input_nodes
                if input_node not in node_map
            }
            node_map[node] = _copy_fx_node_into_graph(node, graph, node_map.__getitem__)
            if returns_intermediates and node in nodes:
                intermediates.append(
                    self._add_clone_nodes(
                        graph,
                        fx.map_arg(self.get_node_holding_result(node), node_map.get),
                        self._get_example_value(node),
                    )
                )
        output_nodes = self._find_subgraph_output_nodes(members)
        graph.output(tuple(tree_leaves([[node_map[node] for node in output_nodes], intermediates])))
        subgraph_snapshot = CallSnapshot(inputs, gradient_roles, rng_states, snapshot.modes, snapshot.backward)
        return ExtractedSubgraph(_build_graph_module(self.module, graph), subgraph_snapshot, output_nodes)

    def _find_subgraph_output_nodes(self, members: Collection[fx.Node]) -> list[fx.Node]:
        tensor_nodes = (node for node in members if isinstance(node.meta.get("example_value"), Tensor))
        used_nodes = (node for node in tensor_nodes if node.users)
        output_nodes = (
            node for node in used_nodes if node in self.outputs or not any(user in members for user in node.users)
        )
        return sorted(output_nodes, key=self.node_indices.__getitem__)

    def _add_clone_nodes(self, graph: fx.Graph, value: Any, example: Any) -> list[fx.Node]:
        """Add nodes to `graph` that clone each tensor in `value`, because a later node may overwrite it."""
        if isinstance(example, Tensor):
            return [graph.call_method("clone", (graph.call_method("detach", (value,)),))]
        items: Sequence[Any] = example if isinstance(example, tuple | list) else ()
        elements = (
            (
                value[index]
                if isinstance(value, list | tuple)
                else graph.call_function(operator.getitem, (value, index)),
                item,
            )
            for index, item in enumerate(items)
            if has_tensor(item)
        )
        return [node for element in elements for node in self._add_clone_nodes(graph, *element)]
