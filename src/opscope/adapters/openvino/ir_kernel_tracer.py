"""Plan and trace the kernels of a model that has no ONNX source, in terms of OpenVINO's operations."""

import json
from collections import ChainMap
from functools import partial
from typing import Any, NamedTuple

import openvino

from opscope.adapters.onnx.runtime_protocols import KernelTrace
from opscope.adapters.onnx.trace_types import (
    GraphKernel,
    LazyConstantValue,
    RuntimeValue,
    format_unrecorded_body_message,
)
from opscope.adapters.openvino.tensor_conversion import to_array
from opscope.backend.runtime_target import NamedValues

_COMPUTE_INTENSIVE_OP_TYPES = ("Convolution", "GroupConvolution", "ConvolutionBackpropData", "MatMul")
_CONTROL_FLOW_TYPES = ("If", "Loop", "TensorIterator")


class RuntimeKernelInfo(NamedTuple):
    """OpenVINO's description of the kernel that produced a value. It is empty for an output that is not the end of a
    kernel.
    """

    implementation: str | None = None
    runtime_node: tuple[int, str, str] | None = None


def get_port_name(port: Any) -> str:
    return str(min(port.get_names(), default=f"{port.get_node().get_friendly_name()}:{port.get_index()}"))


def _get_json_attributes(op: openvino.Node) -> dict[str, Any]:
    json_text = json.dumps(op.get_attributes(), default=lambda value: type(value).__name__)
    return dict(json.loads(json_text, parse_constant=lambda constant_name: {"float": str(float(constant_name))}))


class OpenVinoIrGraph:
    """The kernels of an OpenVINO model, delimited by the values in `observed_values`."""

    def __init__(
        self, model: openvino.Model, observed_ports: list[tuple[Any, RuntimeKernelInfo]], outputs: list[str]
    ) -> None:
        for port, _ in observed_ports:
            port.get_tensor().add_names({get_port_name(port)})
        self.observed_values = dict.fromkeys(outputs, RuntimeKernelInfo()) | {
            get_port_name(port): kernel_info for port, kernel_info in observed_ports
        }
        self._outputs = outputs
        self._constants: dict[str, RuntimeValue] = {}
        self._kernels: list[GraphKernel] = []
        ops = model.get_ordered_ops()
        self._op_indices = {op.get_friendly_name(): index for index, op in enumerate(ops)}
        for op in ops:
            output_names = [
                name for port in op.outputs() for name in sorted(port.get_names()) if name in self.observed_values
            ]
            if output_names and op.get_type_name() not in ("Result", "Parameter", "Constant"):
                self._kernels.append(self._build_kernel_from_fused_ops(op, output_names))

    def _build_kernel_from_fused_ops(self, last_op: openvino.Node, output_names: list[str]) -> GraphKernel:
        """Build the kernel that ends at `last_op` from the operations back to the nearest observed values."""
        inputs: dict[tuple[int, int], str] = {}
        ops, pending = {}, [last_op]
        while pending:
            op = pending.pop()
            if op.get_friendly_name() in ops:
                continue
            ops[op.get_friendly_name()] = op
            for port in op.input_values():
                producer, names = (
                    port.get_node(),
                    [name for name in sorted(port.get_names()) if name in self.observed_values],
                )
                if producer.get_type_name() == "Constant":
                    self._constants.setdefault(get_port_name(port), LazyConstantValue(partial(to_array, producer)))
                if names or producer.get_type_name() in ("Constant", "Parameter"):
                    key = self._op_indices[op.get_friendly_name()], len(inputs)
                    inputs[key] = names[0] if names and producer.get_type_name() != "Constant" else get_port_name(port)
                else:
                    pending.append(producer)
        names = sorted(ops, key=self._op_indices.__getitem__)
        primary_op = next(
            (ops[name] for name in reversed(names) if ops[name].get_type_name() in _COMPUTE_INTENSIVE_OP_TYPES), last_op
        )
        control_node = next((name for name in names if ops[name].get_type_name() in _CONTROL_FLOW_TYPES), None)
        return GraphKernel(
            primary_op.get_friendly_name(),
            f"openvino.{primary_op.get_type_name()}",
            [inputs[key] for key in sorted(inputs)],
            output_names,
            _get_json_attributes(primary_op),
            fused=tuple(names) if len(names) > 1 else None,
            implementation=self.observed_values[output_names[0]].implementation,
            runtime_node=self.observed_values[output_names[0]].runtime_node,
            unobserved_work=control_node and format_unrecorded_body_message(control_node),
        )

    def trace_kernels(
        self, feeds: dict[str, RuntimeValue], outputs: dict[str, RuntimeValue], values: NamedValues
    ) -> KernelTrace:
        scope = ChainMap(feeds, self._constants)
        for kernel in self._kernels:
            scope.update({name: RuntimeValue(values[name]) for name in kernel.outputs})
            yield kernel, scope
        outputs.update({name: scope[name] for name in self._outputs if name in scope})
