"""Run and trace models on OpenVINO. Only values that already lie between two kernels become extra outputs, so that
fusions are preserved.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import openvino

from opscope.adapters.onnx.kernel_provenance import (
    attach_original_nodes,
    build_one_kernel_per_node,
    convert_onnx_node_to_kernel,
    select_primary_node_of_fused_kernel,
)
from opscope.adapters.onnx.model_inputs import ModelInputSpec, get_input_specs
from opscope.adapters.onnx.model_loading_and_subgraphs import (
    OnnxModel,
    get_control_flow_subgraphs,
    get_input_and_outer_scope_names,
)
from opscope.adapters.onnx.runtime_protocols import KernelTrace
from opscope.adapters.onnx.segment_executor import SegmentExecutor
from opscope.adapters.onnx.trace_types import GraphKernel, RuntimeValue
from opscope.adapters.openvino import tensor_conversion
from opscope.adapters.openvino.ir_kernel_tracer import OpenVinoIrGraph, RuntimeKernelInfo, get_port_name
from opscope.adapters.openvino.state_variables import (
    StateVariables,
    copy_state_variable_tensors,
    restore_request_state_variables,
)
from opscope.backend.runtime_target import NamedValues, parse_choice, parse_thread_count
from opscope.errors import TargetError, UsageError

_PRECISION_DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_PRECISION_HINT_KEY = "INFERENCE_PRECISION_HINT"
_NON_KERNEL_LAYER_TYPES = ("Const", "Input", "Output")
original_compile_model, original_infer = openvino.Core.compile_model, openvino.InferRequest.infer
"""The methods from before any recording patched them."""


@cache
def _get_shared_openvino_core() -> openvino.Core:
    """Return the shared `Core`, which is never released. Releasing the last one unloads the CPU plugin, and reloading
    that can crash.
    """
    return openvino.Core()


class OpenVinoSession:
    """A compiled model with one inference request."""

    def __init__(self, runtime: "OpenVinoRuntime", model: openvino.Model) -> None:
        with TargetError.wrap_exceptions_as_target_error("OpenVINO cannot compile the model"):
            self.model = original_compile_model(runtime.core, model, runtime.device, runtime.config)
        self.request = self.model.create_infer_request()

    def __call__(self, feeds: NamedValues, variables: StateVariables | None = None) -> NamedValues:
        """Run an inference, and return each output under each of its names. Without `variables`, the state of the
        previous call is retained.
        """
        with TargetError.wrap_exceptions_as_target_error("OpenVINO failed"):
            if variables is not None:
                restore_request_state_variables(self.request, variables)
            names = [
                next((alias for alias in (*port.get_names(), get_port_name(port)) if alias in feeds), None)
                for port in self.model.inputs
            ]
            input_tensors = {
                index: tensor_conversion.to_tensor(np.asarray(feeds[name]), port.get_element_type())
                for index, (name, port) in enumerate(zip(names, self.model.inputs, strict=True))
                if name is not None
            }
            original_infer(self.request, input_tensors, share_inputs=False, share_outputs=True)
            arrays = (tensor_conversion.to_array(tensor).copy() for tensor in self.request.output_tensors)
            return {
                alias: array
                for port, array in zip(self.model.outputs, arrays, strict=True)
                for alias in port.get_names()
            }


class OpenVinoRuntime:
    """The target `openvino`. The parameters of the constructor are the target's options."""

    name, version = "openvino", openvino.__version__.partition("-")[0]

    def __init__(self, precision: str = "", device: str = "CPU", threads: str = "") -> None:
        # OpenVINO would load a path as a plugin library.
        if not re.fullmatch(r"[A-Za-z]+(\.[0-9]+)*(:[A-Za-z0-9.,()-]+)?", device):
            raise UsageError(f"{device!r} is not a device of OpenVINO")
        self.core, self.device = _get_shared_openvino_core(), device.upper()
        self.config: dict[str, Any] = {"INFERENCE_NUM_THREADS": parse_thread_count(threads)} if threads else {}
        if precision:
            self.config[_PRECISION_HINT_KEY] = parse_choice(
                "precision",
                precision,
                {
                    **{dtype_name: short_name for short_name, dtype_name in _PRECISION_DTYPES.items()},
                    **{short_name: short_name for short_name in _PRECISION_DTYPES},
                },
            )

    @property
    def precision(self) -> str:
        with TargetError.wrap_exceptions_as_target_error("OpenVINO has no such device"):
            hint = (
                self.config.get(_PRECISION_HINT_KEY)
                or self.core.get_property(self.device, _PRECISION_HINT_KEY).get_type_name()
            )
        return _PRECISION_DTYPES.get(hint, "float32")

    def read_model(self, path: Path) -> openvino.Model:
        if (
            path.suffix.lower() == ".xml"
            and path.is_file()
            and 'offset="' in path.read_text(errors="replace")
            and not path.with_suffix(".bin").is_file()
        ):
            raise UsageError(f"{path} stores its weights in {path.with_suffix('.bin')}, which is missing")
        with TargetError.wrap_exceptions_as_target_error("OpenVINO cannot read the model"):
            return self.core.read_model(path)

    def compile_model(self, model: OnnxModel) -> Callable[[NamedValues], NamedValues]:
        with TargetError.wrap_exceptions_as_target_error("OpenVINO cannot read the model"):
            openvino_model = self.core.read_model(model.copy_proto_with_external_data_loaded().SerializeToString(), b"")
        session, output_names = (
            OpenVinoSession(self, openvino_model),
            [graph_output.name for graph_output in model.proto.graph.output],
        )

        def run_inference(feeds: NamedValues) -> NamedValues:
            results = session(feeds)
            return {name: results.get(name) for name in output_names}

        return run_inference

    def generate_source(self) -> tuple[str, list[str]]:
        return "import openvino", [
            f"compiled = openvino.Core().compile_model(model, {self.device!r}, {self.config!r})",
            "return list(compiled(inputs).to_tuple())",
        ]

    def create_observer(self, path: Path, model: OnnxModel | None, temporary_directory: Path) -> "OpenVinoObserver":
        return OpenVinoObserver(self, self.read_model(path), model)


def _get_ir_input_specs(model: openvino.Model) -> list[ModelInputSpec]:
    input_specs = []
    for port in model.inputs:
        sizes = port.get_partial_shape()
        shape = (
            None
            if sizes.rank.is_dynamic
            else tuple(dimension.get_length() if dimension.is_static else "" for dimension in sizes)
        )
        input_specs.append(
            ModelInputSpec(get_port_name(port), tensor_conversion.to_numpy_dtype(port.get_element_type()), shape)
        )
    return input_specs


def _find_last_op_of_each_kernel(
    compiled_model: openvino.CompiledModel, model: openvino.Model
) -> dict[Any, RuntimeKernelInfo]:
    """Map the last operation of each kernel to OpenVINO's description of that kernel."""
    ops_by_name = {op.get_friendly_name(): (index, op) for index, op in enumerate(model.get_ordered_ops())}
    end_ops = {}
    for node in compiled_model.get_runtime_model().get_ordered_ops():
        keys = "layerType", "originalLayersNames", "primitiveType", "execOrder"
        info = {key: node.get_rt_info()[key].astype(str) for key in keys}
        original_ops = [ops_by_name[name] for name in info["originalLayersNames"].split(",") if name in ops_by_name]
        if original_ops and info["layerType"] not in _NON_KERNEL_LAYER_TYPES:
            index, op = max(original_ops, key=lambda indexed_op: indexed_op[0])
            if info["layerType"] != "Reorder" and op.get_type_name() not in ("Constant", "Parameter", "Result"):
                runtime_node = int(info["execOrder"]), info["layerType"], node.get_friendly_name()
                end_ops[index] = op, RuntimeKernelInfo(f"{info['layerType']} {info['primitiveType']}", runtime_node)
    return dict(end_ops.values())


class OpenVinoObserver:
    """Traces one model through a copy that has the values between its kernels as extra outputs."""

    def __init__(self, runtime: OpenVinoRuntime, model: openvino.Model, source_model: OnnxModel | None) -> None:
        self._runtime, self._model, self._source_model = runtime, model, source_model
        for op in model.get_ordered_ops():  # Generated names would differ in every copy.
            op.set_friendly_name(op.get_friendly_name())
        for index, port in enumerate(model.outputs):
            port.get_tensor().add_names(set() if port.get_names() else {f"output_{index}"})
        self.input_specs = get_input_specs(source_model.proto.graph) if source_model else _get_ir_input_specs(model)
        self._output_names = (
            [graph_output.name for graph_output in source_model.proto.graph.output]
            if source_model
            else list(map(get_port_name, model.outputs))
        )
        self._original_session: OpenVinoSession | None = OpenVinoSession(runtime, model)
        self.settings: dict[str, Any] = {"device": runtime.device}
        # A hint may be ignored.
        if _PRECISION_HINT_KEY in self._original_session.model.get_property("SUPPORTED_PROPERTIES"):
            precision = _PRECISION_DTYPES.get(
                self._original_session.model.get_property(_PRECISION_HINT_KEY).get_type_name(), "float32"
            )
            self.settings["precision"] = precision
        end_ops = _find_last_op_of_each_kernel(self._original_session.model, model)
        # Adding an output for a port without consumers can make OpenVINO select another kernel.
        self._observed_ports = [
            (port, kernel_info)
            for op, kernel_info in end_ops.items()
            for port in op.outputs()
            if port.get_target_inputs()
        ]
        self._instrumented_session: OpenVinoSession | None = None
        self._graph_tracer: Any = None
        self.state: StateVariables = {}

    def run_inference(self, feeds: NamedValues) -> NamedValues:
        assert self._original_session
        results = self._original_session(feeds)
        self.state = copy_state_variable_tensors(self._original_session.request.query_state())
        return {name: results[name] for name in self._output_names if name in results}

    def release_resources(self) -> None:
        self._original_session = None

    def _plan_kernels(
        self, source_model: OnnxModel, observed_values: dict[str, RuntimeKernelInfo], graph: onnx.GraphProto
    ) -> list[GraphKernel]:
        if graph is not source_model.proto.graph and graph != source_model.proto.graph:
            return build_one_kernel_per_node(source_model, graph, "on its own")
        known_names, kernels = {entry.name for entry in graph.input}, []
        for node in graph.node:
            output_names = [name for name in node.output if name in observed_values]
            if not output_names:
                continue
            nodes = source_model.find_ancestor_nodes(output_names, known_names)
            kernel = convert_onnx_node_to_kernel(
                node
                if get_control_flow_subgraphs(node)
                else select_primary_node_of_fused_kernel(
                    [ancestor for ancestor in nodes if ancestor.op_type != "Constant"] or nodes
                )
            )
            kernel.inputs = [
                name if name in known_names or name in source_model.initializers else "" for name in kernel.inputs
            ]
            kernel.sources = [
                name
                for entry in nodes
                for name in get_input_and_outer_scope_names(entry)
                if name in known_names and name not in kernel.inputs
            ]
            kernel.sources = list(dict.fromkeys(kernel.sources))
            kernel.outputs, (kernel.implementation, kernel.runtime_node) = (
                output_names,
                observed_values[output_names[0]],
            )
            attach_original_nodes(kernel, source_model, {name: name for name in output_names}, known_names)
            known_names.update(output_names)
            kernels.append(kernel)
        return kernels

    def _compile_model_with_extra_outputs(self) -> None:
        source_model = self._source_model
        if source_model:
            available_names = {
                name for op in self._model.get_ordered_ops() for port in op.outputs() for name in port.get_names()
            }
            control_flow_nodes = (node for node in source_model.proto.graph.node if get_control_flow_subgraphs(node))
            required_names = [
                *self._output_names,
                *(
                    name
                    for node in control_flow_nodes
                    for name in (*get_input_and_outer_scope_names(node), *node.output)
                ),
            ]
            observed_values = dict.fromkeys(
                (name for name in required_names if name in available_names and name in source_model.producers),
                RuntimeKernelInfo(),
            )
            observed_values |= {
                name: kernel_info
                for port, kernel_info in self._observed_ports
                for name in port.get_names()
                if name in source_model.producers
            }
            self._graph_tracer = SegmentExecutor(
                source_model, partial(self._plan_kernels, source_model, observed_values), self._runtime.compile_model
            )
        else:
            self._graph_tracer = OpenVinoIrGraph(self._model, self._observed_ports, self._output_names)
            observed_values = self._graph_tracer.observed_values
        instrumented_model = self._model.clone()
        instrumented_model.add_outputs([name for name in observed_values if name not in self._output_names])
        self._instrumented_session = OpenVinoSession(self._runtime, instrumented_model)

    def trace_kernels(self, feeds: Mapping[str, RuntimeValue], outputs: dict[str, RuntimeValue]) -> KernelTrace:
        if self._instrumented_session is None:
            self._compile_model_with_extra_outputs()
        assert self._instrumented_session
        values = self._instrumented_session(
            {name: runtime_value.raw for name, runtime_value in feeds.items()}, self.state
        )
        trace: KernelTrace = self._graph_tracer.trace_kernels(dict(feeds), outputs, values)
        return trace
