"""Build a runnable operator case from a recorded operator or from a descriptor."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opscope.adapters import replay_dispatch
from opscope.analysis.describe.descriptor import Descriptor
from opscope.analysis.describe.descriptor_builder import (
    LAZY_NOTES,
    get_operator_device,
    infer_operator_runtime_target,
    restore_lift_fresh_input,
)
from opscope.analysis.describe.descriptor_fields import Port
from opscope.analysis.describe.memory_layout_inference import infer_device_layout
from opscope.analysis.operator_rerunner import make_placeholder_array
from opscope.analysis.replay import input_generation
from opscope.analysis.small_tensor_reconstruction import (
    decode_tensor_elements_from_sketch,
    matches_recorded_tensor_hash,
)
from opscope.backend.operator_case import BackwardSpec, CaseOperand, OperatorCase, UnsupportedCaseError
from opscope.backend.runtime_target import RuntimeTarget, parse_runtime_target
from opscope.dtypes import DTYPES
from opscope.errors import RunError, TargetError
from opscope.operators.canonical_names import is_graph_runtime_operator_type
from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.run_reader import Run
from opscope.store.stride_arithmetic import compute_row_major_strides

_UNREPLAYABLE_REASONS = {
    "load": "it loads data and computes nothing",
    "opaque": "it represents a whole region of the program, of which only the inputs and outputs are recorded",
}
_DEFAULT_DYNAMIC_SIZE = 2


@dataclass
class PreparedCase:
    case: OperatorCase
    target: RuntimeTarget
    """The target that ran the operator, or the default target for a descriptor."""
    synthetic_inputs: list[str] = field(default_factory=list)
    """The names of the inputs that had to be generated."""


def load_stored_tensor_elements(run: Run, tensor: Tensor) -> np.ndarray | None:
    """Return the stored elements of `tensor`, or None. A view that was never read has no scan, but may still be sliced
    from its base.
    """
    if run.has_stored_elements(tensor):
        return tensor.numpy()
    try:
        return tensor.numpy() if tensor.stats is None and run.has_tensors else None
    except RunError:
        return None


def _load_or_generate_tensor_elements(
    run: Run, tensor: Tensor, generator: np.random.Generator
) -> tuple[np.ndarray, bool]:
    """Return elements for `tensor`, and whether they are the recorded ones."""
    if (values := load_stored_tensor_elements(run, tensor)) is not None:
        return values, True
    if tensor.stats is None:
        return input_generation.generate_uniform_values(tensor.dtype, tensor.shape, None, generator), not tensor.size
    if (values := decode_tensor_elements_from_sketch(run, tensor)) is None:
        values = input_generation.generate_tensor_matching_statistics(
            tensor.dtype, tensor.shape, tensor.stats, generator
        )
    return values, matches_recorded_tensor_hash(run, tensor, values)


def _map_backward_to_forward_operator(run: Run, op: Op) -> tuple[Op, BackwardSpec | None]:
    """Return the operator to run for `op`, and its `BackwardSpec`. A backward pass that is recorded as one operator is
    run through its forward operator.
    """
    forward_op = (
        run.find_op(op.forward, op.rank) if op.type.startswith("autograd.") and op.forward is not None else None
    )
    if forward_op is None:
        return op, None
    shapes = [entry.shape for entry in op.outputs]
    differentiated_slots = [
        slot for slot, entry in enumerate(forward_op.inputs) if entry.shape in shapes and DTYPES[entry.dtype].is_float
    ]
    output_gradient_slots = [entry and len(forward_op.input_ids) + entry["tensor"] for entry in op.arguments["inputs"]]
    return replace(forward_op, input_ids=forward_op.input_ids + op.input_ids), BackwardSpec(
        output_gradient_slots, differentiated_slots
    )


def build_replay_case_from_operator(run: Run, op: Op, seed: int) -> PreparedCase:
    """Build the case for the recorded `op`. Inputs that are not stored are generated from `seed`."""
    op, backward = _map_backward_to_forward_operator(run, restore_lift_fresh_input(op))
    if op.kind in _UNREPLAYABLE_REASONS:
        hint = ". Compare the script --on eager --on inductor to check its operators" * op.type.startswith("compiled.")
        raise UnsupportedCaseError(f"{op.type} cannot be replayed: {_UNREPLAYABLE_REASONS[op.kind]}{hint}")
    tensors, input_names = op.inputs, op.get_input_names()
    if unsupported_note := next((tensor.note for tensor in tensors if tensor.note not in LAZY_NOTES), None):
        raise UnsupportedCaseError(f"{op.type} cannot be replayed: an input is not a plain tensor ({unsupported_note})")
    input_generation.validate_tensor_layouts_and_size(
        (operand_tensor.dtype, operand_tensor.shape, operand_tensor.strides)
        for operand_tensor in (*tensors, *op.outputs)
        if not operand_tensor.note
    )
    generator, operands, synthetic_inputs = np.random.default_rng(seed), [], []
    for slot, tensor in enumerate(tensors):
        is_read = slot not in op.unread or op.kind == "view"
        values, is_exact = (
            _load_or_generate_tensor_elements(run, tensor, generator)
            if is_read
            else (make_placeholder_array(tensor.shape, tensor.dtype), True)
        )
        assert values is not None
        values = values if is_exact else input_generation.sort_input_if_argument_requires(input_names.get(slot), values)
        synthetic_inputs += [] if is_exact else [tensor.name or input_names.get(slot, str(slot))]
        offset, is_constant = tensor.offset // DTYPES[tensor.dtype].itemsize, tensor.role == "parameter"
        operands.append(
            CaseOperand(
                values, tensor.strides, tensor.storage, offset, tensor.device, is_constant, is_read, tensor.note
            )
        )
    state_tensor = None if op.random_state is None else run.find_tensor(op.random_state, op.rank)
    random_state, is_exact = (
        _load_or_generate_tensor_elements(run, state_tensor, generator) if state_tensor else (None, False)
    )
    case = OperatorCase(
        op.type,
        op.overload,
        op.arguments,
        operands,
        op.settings,
        random_state if is_exact else None,
        get_operator_device(op),
        bool(op.fused),
        backward,
    )
    return PreparedCase(case, infer_operator_runtime_target(run, op), synthetic_inputs)


def _resolve_port_dynamic_shape(port: Port) -> list[int]:
    """Return the shape of `port`, with a default size within the allowed range for each dynamic dimension."""
    shape = port.shape or []
    ranges = port.ranges if port.ranges and len(port.ranges) == len(shape) else [(1, None)] * len(shape)
    default_sizes = (
        max(low, min(_DEFAULT_DYNAMIC_SIZE, _DEFAULT_DYNAMIC_SIZE if high is None else high)) for low, high in ranges
    )
    return [default_size if size is None else size for size, default_size in zip(shape, default_sizes, strict=True)]


def _resolve_port_strides(port: Port) -> tuple[int, ...]:
    """Return the strides of `port`. Its declared strides are used only if they agree with its layout, because the shape
    may have been edited by hand.
    """
    shape = _resolve_port_dynamic_shape(port)
    declared_strides = port.strides or []
    if len(declared_strides) == len(shape) and infer_device_layout(shape, declared_strides, None) == (
        port.device_layout or "strided"
    ):
        return tuple(declared_strides)
    if port.layout == "ND" and len(shape) > 3 and port.device_layout in ("NHWC", "NDHWC"):
        first, *middle, last = compute_row_major_strides([shape[0], *shape[2:], shape[1]])
        return first, last, *middle
    return compute_row_major_strides(shape)


def _build_case_operand_from_port(port: Port, slot: int, device: str, generator: np.random.Generator) -> CaseOperand:
    shape, dtype = _resolve_port_dynamic_shape(port), str(port.dtype)
    with TargetError.wrap_exceptions_as_target_error(f"the value of {port.name} does not match its dtype and shape"):
        if port.value is not None:
            numbers = [float(element["float"]) if isinstance(element, dict) else element for element in port.value]
            values = np.array(numbers, DTYPES[dtype].numpy_dtype).reshape(shape)
        else:
            values = input_generation.sort_input_if_argument_requires(
                port.name, input_generation.generate_uniform_values(dtype, shape, port.bounds, generator)
            )
    return CaseOperand(
        values, _resolve_port_strides(port), slot, 0, port.device or device, port.constant, True, port.lazy
    )


def build_replay_case_from_descriptor(descriptor: Descriptor, seed: int) -> PreparedCase:
    """Build the case for `descriptor`. Inputs without a value are generated from `seed`."""
    ports = [*descriptor.inputs, *descriptor.sources]
    present_ports = [port for port in ports if port.present]
    if incomplete_port := next((port for port in present_ports if port.shape is None or port.dtype is None), None):
        raise TargetError(f"the input {incomplete_port.name} is present, and so needs a dtype and a shape")
    allocated_ports = [*present_ports, *(port for port in descriptor.outputs if port.dtype in DTYPES)]
    input_generation.validate_tensor_layouts_and_size(
        (port.dtype, _resolve_port_dynamic_shape(port), _resolve_port_strides(port)) for port in allocated_ports
    )
    device = "cpu" if descriptor.type.startswith("tbe.") else descriptor.device
    generator, slots = np.random.default_rng(seed), iter(range(len(present_ports)))
    operands = [_build_case_operand_from_port(port, slot, device, generator) for slot, port in enumerate(present_ports)]
    references = [{"tensor": next(slots)} if port.present else None for port in ports]
    arguments: dict[str, Any] = descriptor.attributes | descriptor.nodes
    if descriptor.is_positional:
        arguments["inputs"] = references[: len(descriptor.inputs)]
    for port, reference in zip(() if descriptor.is_positional else ports, references, strict=False):
        if port.kind != "variadic":
            arguments[port.name] = reference
        elif isinstance(elements := arguments.setdefault(port.name, []), list) and (
            reference or port.index is not None
        ):
            elements.append(reference)
    case = OperatorCase(
        descriptor.type, descriptor.overload, arguments, operands, {}, None, device, bool(descriptor.fused)
    )
    case = replay_dispatch.rebuild_onnx_nodes_from_attributes(
        case, sum(port.present for port in descriptor.outputs), descriptor.opset
    )
    target = descriptor.target or ("onnxruntime" if is_graph_runtime_operator_type(descriptor.type) else "eager")
    return PreparedCase(case, parse_runtime_target(target), [port.name for port in present_ports if port.value is None])
