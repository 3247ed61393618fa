"""Execute a graph in segments of a few nodes, so that every value can be observed and few are in memory at once."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from opscope.adapters.onnx.dequantization import add_dequantized_output
from opscope.adapters.onnx.model_loading_and_subgraphs import (
    OnnxModel,
    get_control_flow_subgraphs,
    get_input_and_outer_scope_names,
    get_subgraph_inputs,
    infer_type_proto,
)
from opscope.adapters.onnx.runtime_protocols import KernelTrace
from opscope.adapters.onnx.trace_types import (
    GraphKernel,
    LazyConstantValue,
    RuntimeValue,
    format_unrecorded_body_message,
)
from opscope.backend.runtime_target import NamedValues
from opscope.errors import TargetError

_TARGET_SEGMENT_BYTES = 24 << 20
_INITIAL_SEGMENT_NODES, _MAX_SEGMENT_NODES = 4, 256
_MAX_AXES = 64

ValueScope = MutableMapping[str, RuntimeValue]


class SegmentExecutor:
    """Executes a model segment by segment and yields its kernels.

    `plan_kernels` returns the kernels of a graph. `decode_outputs` converts a kernel's outputs to logical order, and
    may append further outputs.
    """

    def __init__(
        self,
        model: OnnxModel,
        plan_kernels: Callable[[onnx.GraphProto], list[GraphKernel]],
        compile_model: Callable[[OnnxModel], Callable[[NamedValues], NamedValues]],
        *additional_models: OnnxModel,
    ) -> None:
        self._model, self._plan_kernels, self._compile_model = model, plan_kernels, compile_model
        self.decode_outputs: Callable[[GraphKernel, ValueScope], None] = self._dequantize_output
        self.declared_types: dict[str, onnx.TypeProto] = {
            graph_input.name: graph_input.type for graph_input in model.proto.graph.input
        }
        """The types of values from which no type can be inferred, such as empty sequences."""
        self.caches_segments = False
        self.max_segment_nodes = _MAX_SEGMENT_NODES
        self._constants: ValueScope = {
            name: LazyConstantValue(partial(source_model.load_initializer, name))
            for source_model in (*additional_models, model)
            for name in source_model.initializers
        }
        self._overridden_names: set[str] = set()
        self._kernels_by_graph: dict[str | None, list[GraphKernel]] = {}
        self._segment_cache: dict[tuple[Any, ...], tuple[int, list[str], Callable[[NamedValues], NamedValues]]] = {}

    def _dequantize_output(self, kernel: GraphKernel, scope: ValueScope) -> None:
        if producer := self._model.producers.get(next(iter(kernel.outputs), "")):
            add_dequantized_output(kernel, producer, scope)

    def trace_kernels(
        self, feeds: ValueScope, outputs: ValueScope, precomputed_values: NamedValues | None = None
    ) -> KernelTrace:
        """Yield each kernel with its scope, then fill `outputs`. With `precomputed_values` for the top-level graph,
        only control-flow bodies are executed.
        """
        scope, graph = ChainMap(dict(feeds), self._constants), self._model.proto.graph
        if (overridden_names := feeds.keys() & self._model.initializers.keys()) != self._overridden_names:
            self._overridden_names = overridden_names
            self._segment_cache.clear()  # A compiled segment contains the initializers that were not fed as constants.
        yield from self._run_graph_segments_and_yield_kernels(graph, scope, None, None, precomputed_values)
        outputs.update(
            {graph_output.name: scope[graph_output.name] for graph_output in graph.output if graph_output.name in scope}
        )

    def _run_graph_segments_and_yield_kernels(
        self, graph: onnx.GraphProto, scope: ChainMap[str, RuntimeValue], graph_path: str | None, iteration: int | None,
        precomputed_values: NamedValues | None = None,
    ) -> KernelTrace:  # fmt: skip
        if graph_path not in self._kernels_by_graph:
            self._kernels_by_graph[graph_path] = self._plan_kernels(graph)
        kernels, local_values = self._kernels_by_graph[graph_path], scope.maps[0]
        local_values.update({entry.name: self._constants[entry.name] for entry in graph.initializer if graph_path})
        last_use_indices = {
            name: index
            for index, entry in enumerate(kernels)
            for name in (*entry.outputs, *entry.inputs, *entry.sources)
        }
        last_use_indices |= dict.fromkeys((entry.name for entry in graph.output), len(kernels))
        segment_end, node_count, values = (
            0 if precomputed_values is None else len(kernels),
            _INITIAL_SEGMENT_NODES,
            precomputed_values or {},
        )
        for index, kernel in enumerate(kernels):
            if index == segment_end:
                nodes = [entry.node for entry in kernels[index : index + min(node_count, self.max_segment_nodes)]]
                executed_count, values = self._compile_and_run_node_segment(nodes, scope, (graph_path, index))
                segment_bytes = sum(getattr(value, "nbytes", 0) for value in values.values())
                segment_end, node_count = (
                    index + executed_count,
                    max(1, min(4 * node_count, executed_count * _TARGET_SEGMENT_BYTES // (segment_bytes or 1))),
                )
            body_outputs = yield from self._rerun_and_trace_control_flow_body(kernel, scope, graph_path, iteration)
            local_values.update({name: RuntimeValue(values.pop(name)) for name in kernel.outputs if name in values})
            reported_kernel = replace(
                kernel, graph=graph_path, iteration=iteration, sources=[*kernel.sources, *body_outputs]
            )
            if get_control_flow_subgraphs(kernel.node) and not _can_rerun_control_flow_body(kernel.node, scope):
                reported_kernel.unobserved_work = format_unrecorded_body_message(kernel.name)
            self.decode_outputs(reported_kernel, scope)
            yield reported_kernel, scope.new_child(body_outputs)
            for name in {*reported_kernel.outputs, *kernel.inputs, *kernel.sources}:
                if last_use_indices.get(name, index) == index:
                    local_values.pop(name, None)

    def _compile_and_run_node_segment(
        self, nodes: list[onnx.NodeProto], scope: ValueScope, cache_key: tuple[Any, ...]
    ) -> tuple[int, NamedValues]:
        """Run `nodes`, or the segment that is cached under `cache_key`. Return the number of nodes that ran and their
        outputs.
        """
        in_body = cache_key[0] is not None
        if cache_key in self._segment_cache:
            node_count, input_names, run_inference = self._segment_cache[cache_key]
            return node_count, run_inference({name: scope[name].raw for name in input_names})
        available_names = (name for name in get_subgraph_inputs(nodes) if name in scope)
        feeds = {
            name: scope[name].raw
            for name in available_names
            if not (name in self._model.initializers and scope[name].is_constant)
        }
        if not (in_body or self.caches_segments):
            return len(nodes), self._compile_segment(nodes, feeds, exact_shape=True)(feeds)
        try:
            run_inference = self._compile_segment(nodes, feeds, exact_shape=False)
        except TargetError:
            return len(nodes), self._run_with_integer_inputs_as_constants(nodes, feeds)
        self._segment_cache[cache_key] = len(nodes), list(feeds), run_inference
        return len(nodes), run_inference(feeds)

    def _run_with_integer_inputs_as_constants(self, nodes: list[onnx.NodeProto], feeds: NamedValues) -> NamedValues:
        """Run `nodes` with the small integer inputs, which could be axes or shapes, as constants. OpenVINO must know
        every rank at compile time.
        """
        constant_nodes = {
            name: onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(value))
            for name, value in feeds.items()
            if isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.size <= _MAX_AXES
        }
        remaining_feeds = {name: value for name, value in feeds.items() if name not in constant_nodes}
        return self._compile_segment([*constant_nodes.values(), *nodes], remaining_feeds, exact_shape=True)(
            remaining_feeds
        )

    def _compile_segment(
        self, nodes: list[onnx.NodeProto], feeds: NamedValues, exact_shape: bool
    ) -> Callable[[NamedValues], NamedValues]:
        input_types = {
            name: self._get_declared_or_inferred_onnx_type(name, value, exact_shape) for name, value in feeds.items()
        }
        run_inference = self._compile_model(
            self._model.extract_subgraph(nodes, input_types, (name for node in nodes for name in node.output if name))
        )
        self.declared_types |= getattr(run_inference, "output_types", {})
        return run_inference

    def _get_declared_or_inferred_onnx_type(self, name: str, value: Any, exact_shape: bool) -> onnx.TypeProto | None:
        declared_type = self.declared_types.get(name)
        return (
            declared_type
            if declared_type and not declared_type.HasField("tensor_type")
            else infer_type_proto(value, exact_shape) or declared_type
        )

    def _recompute_folded_values(
        self, node: onnx.NodeProto, scope: ValueScope, graph_path: str
    ) -> dict[str, RuntimeValue]:
        """Recompute the outer-scope values that the bodies of `node` read but the runtime does not expose: OpenVINO
        moves constants into the body.
        """
        missing_names = [name for name in get_input_and_outer_scope_names(node) if name not in scope]
        if not (producers := self._model.find_ancestor_nodes(missing_names, scope)):
            return {}
        _, values = self._compile_and_run_node_segment(producers, scope, (graph_path, "outer"))
        return {name: RuntimeValue(values[name]) for name in missing_names if name in values}

    def _rerun_and_trace_control_flow_body(
        self, kernel: GraphKernel, scope: ChainMap[str, RuntimeValue], graph_path: str | None, iteration: int | None
    ) -> Any:
        """Execute the control-flow body of `kernel` again to trace it, and return the outputs of its last iteration.

        The outputs of the node itself remain those that the runtime computed.
        """
        node, graphs = kernel.node, get_control_flow_subgraphs(kernel.node)
        results: dict[str, RuntimeValue] = {}
        if not graphs or not _can_rerun_control_flow_body(node, scope):
            return results
        body_path = "/".join(filter(None, (graph_path, kernel.name)))
        scope = scope.new_child(self._recompute_folded_values(node, scope, body_path))
        inputs = [scope[name] if name else None for name in node.input]
        attribute_name = (
            "body" if node.op_type != "If" else "then_branch" if inputs[0] and inputs[0].raw.all() else "else_branch"
        )
        body, body_path = graphs[attribute_name], f"{body_path}/{attribute_name}"
        outputs: list[RuntimeValue] = []
        self.declared_types |= {
            value_info.name: value_info.type for value_info in body.input if value_info.type.WhichOneof("value")
        }
        iterations = {
            "If": _yield_empty_if_branch_arguments,
            "Loop": _iter_loop_body_arguments,
            "Scan": _iter_onnx_scan_body_arguments,
        }[node.op_type](kernel, inputs, outputs)
        for iteration_index, arguments in enumerate(iterations):
            body_scope = scope.new_child(
                {
                    value_info.name: runtime_value
                    for value_info, runtime_value in zip(body.input, arguments, strict=True)
                }
            )
            yield from self._run_graph_segments_and_yield_kernels(
                body, body_scope, body_path, iteration if node.op_type == "If" else iteration_index
            )
            outputs[:] = [body_scope[value_info.name] for value_info in body.output]
            # A scan output concatenates all iterations, so a NaN or Inf in any of them must be linked to the node.
            non_finite_outputs = {
                f"{body_path}:{iteration_index}:{slot}": runtime_value
                for slot, runtime_value in enumerate(outputs)
                if _has_non_finite(runtime_value)
            }
            results = {
                result_name: result_value
                for result_name, result_value in results.items()
                if _has_non_finite(result_value)
            } or non_finite_outputs
            results |= {f"{body_path}:{slot}": runtime_value for slot, runtime_value in enumerate(outputs)}
        return results


def _can_rerun_control_flow_body(node: onnx.NodeProto, scope: ValueScope) -> bool:
    if node.op_type == "Scan" and len(node.input) != len(get_control_flow_subgraphs(node)["body"].input):
        return False  # The batched Scan of opset 8.
    return node.op_type in ("If", "Loop", "Scan") and all(name in scope for name in node.input if name)


def _has_non_finite(runtime_value: RuntimeValue) -> bool:
    return any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in runtime_value.get_arrays())


def _yield_empty_if_branch_arguments(
    kernel: GraphKernel, inputs: list[Any], outputs: list[RuntimeValue]
) -> Iterator[list[RuntimeValue]]:
    """Yield the empty argument list of the one branch that an If executes."""
    yield []


def _iter_loop_body_arguments(
    kernel: GraphKernel, inputs: list[Any], outputs: list[RuntimeValue]
) -> Iterator[list[RuntimeValue]]:
    """Yield the body arguments for each iteration of a Loop. The caller updates `outputs` after each iteration."""
    max_trip_count, condition, carried_values = inputs[0], inputs[1] if len(inputs) > 1 else None, inputs[2:]
    condition = condition or RuntimeValue(np.array(True))
    for iteration_index in range(int(max_trip_count.raw.item())) if max_trip_count else itertools.count():
        if not condition.raw.all():
            return
        yield [RuntimeValue(np.array(iteration_index, np.int64)), condition, *carried_values]
        condition, *carried_values = outputs[: 1 + len(carried_values)]


def _iter_onnx_scan_body_arguments(
    kernel: GraphKernel, inputs: list[Any], outputs: list[RuntimeValue]
) -> Iterator[list[RuntimeValue]]:
    """Yield the body arguments for each iteration of a Scan. The caller updates `outputs` after each iteration."""
    scan_input_count = kernel.attributes["num_scan_inputs"]
    state = inputs[:-scan_input_count]
    axes, directions = (
        kernel.attributes.get(name, [0] * scan_input_count) for name in ("scan_input_axes", "scan_input_directions")
    )
    scan_inputs = zip(inputs[-scan_input_count:], axes, directions, strict=True)
    for slices in zip(
        *(
            np.moveaxis(runtime_value.raw, axis, 0)[:: -1 if is_reversed else 1]
            for runtime_value, axis, is_reversed in scan_inputs
        ),
        strict=True,
    ):
        yield [*state, *(RuntimeValue(np.array(input_slice, order="C")) for input_slice in slices)]
        state = outputs[: len(state)]
