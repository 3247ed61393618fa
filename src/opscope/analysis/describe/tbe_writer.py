"""Convert a descriptor to Ascend's TBE single-operator JSON."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opscope.analysis.describe import memory_layout_inference
from opscope.analysis.describe.descriptor_fields import DescriptorFields, Port
from opscope.analysis.describe.tbe_hash import hash_op_list, remove_name_keys_from_entries
from opscope.errors import UsageError

JOB_TYPES = {"build": "Compile", "select": "SelectFormat", "check": "CheckSupport"}
ORIGIN_FIELD = "opscope"
"""A key outside the hashed content. It stores the properties of a non-TBE operator that TBE's JSON cannot express."""
MISSING_KEYS_FIELD = "lacks"
"""The key, among the extra fields of a parsed file, that lists the default keys which the file does not have."""

_SOC_INFO = {
    **dict.fromkeys(("coreNum", "coreType", "mdl_bank_path", "op_bank_path", "op_impl_mode", "vector_fp_ceiling"), ""),
    "autoTilingMode": "NO_TUNE", "deviceId": "0", "l1Fusion": "false", "l2Fusion": "false", "l2Mode": "2",
    "offlineTune": False, "op_bank_update": False, "op_debug_dir": "./rank_0/", "op_debug_level": "0",
    "op_impl_mode_list": [], "socVersion": "Ascend910A",
}  # fmt: skip
_TENSOR_DEFAULTS = {
    "L1_addr_offset": 0, "L1_fusion_type": -1, "L1_workspace_size": -1, "addr_type": 0, "slice_offset": [],
    "split_index": 0, "total_shape": [], "valid_shape": [],
}  # fmt: skip
_NODE_DEFAULTS = {
    "build_type": "accurately_build", "dynamic_compile_static": False, "int64mode": False, "max_kernel_id": 10,
    "miss_support_info": "", "pattern": "Opaque",
    "py_module_path": "/usr/local/Ascend/opp/op_impl/built-in/ai_core/tbe",
}  # fmt: skip


def _merge_extra_tbe_fields(generated: dict[str, Any], extras: Mapping[str, Any]) -> dict[str, Any]:
    """Return `generated` updated with `extras`, without the keys listed under `MISSING_KEYS_FIELD`."""
    return {
        key: value
        for key, value in {**generated, **extras}.items()
        if key not in (MISSING_KEYS_FIELD, *extras.get(MISSING_KEYS_FIELD, ()))
    }


def _build_tbe_shape_fields(port: Port, variant: str) -> dict[str, Any]:
    """Return the shape, format and range fields of the TBE entry for `port`."""
    shape, device_shape = port.shape or [], port.device_shape or port.shape or []
    ranges = port.ranges or [(1, None) if size is None else (size, size) for size in shape]
    sizes = [low if low == high else None for low, high in ranges]
    is_native_layout = port.layout in (None, "ND")  # TBE never uses the name ND for a logical layout.
    logical_layout = "NCHW" if is_native_layout else port.layout
    layout = port.device_layout
    block_size = device_shape[-1] if layout == "NC1HWC0" and device_shape else None
    if variant != "build":
        device_shape, layout = sizes, logical_layout
    elif port.ranges and (is_native_layout or block_size):
        device_shape = (
            memory_layout_inference.to_device_shape(sizes, layout, block_size) if is_native_layout else device_shape
        )
        ranges = list(
            zip(
                *(
                    memory_layout_inference.to_device_shape(bounds, layout, block_size)
                    for bounds in zip(*ranges, strict=True)
                ),
                strict=True,
            )
        )
    elif device_shape != shape:
        ranges = [(1, None) if size is None else (size, size) for size in device_shape]
    if is_native_layout and layout in (None, "ND", "strided"):
        layout = "NCHW" if len(shape) == 4 else "ND"

    def encode_tbe_shape(axes: Any) -> list[int]:
        return [-1 if size is None else size for size in axes] or [1]

    return {
        "ori_shape": encode_tbe_shape(sizes),
        "ori_format": logical_layout,
        "shape": encode_tbe_shape(device_shape),
        "format": layout,
        "range": list(map(encode_tbe_shape, ranges)) or [[1, 1]],
    }


def build_tbe_tensor_entry(port: Port, name: str, variant: str, is_input: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "name": name, "param_type": "dynamic" if port.kind == "variadic" else port.kind, "valid": port.present,
    }  # fmt: skip
    if port.dtype is None:
        return entry | {"shape": "NULL"} | ({"data_type": 0} if is_input else {})
    dtype = "int8" if port.dtype == "bool" else port.dtype
    entry |= _TENSOR_DEFAULTS | _build_tbe_shape_fields(port, variant) | {"dtype": dtype, "data_type": dtype}
    has_value = (
        port.constant and port.value is not None and not any(isinstance(element, dict) for element in port.value)
    )
    if has_value and variant != "select" and ("int" in dtype or dtype in ("float32", "float64")):
        entry |= {"const_value": [+element for element in port.value or ()], "const_value_dtype": dtype}
    return entry


def _iter_tbe_parameter_entries(ports: list[Port], variant: str, is_input: bool) -> Iterator[tuple[str, Any]]:
    """Yield the name of the Data node and the tensor entry, or list of entries, of each parameter."""
    groups = itertools.groupby(
        enumerate(ports),
        lambda indexed_port: indexed_port[1].name if indexed_port[1].kind == "variadic" else indexed_port[0],
    )
    for _, indexed_ports in groups:
        group = [port for _, port in indexed_ports]
        first_port = group[0]
        data_name = (
            first_port.name + {"required": "_0", "optional": "_optional_", "variadic": "_dynamic"}[first_port.kind]
        )
        entries = []
        for index, port in enumerate(group):
            name = (
                first_port.name
                if not is_input
                else f"{data_name}_{index}"
                if first_port.kind == "variadic"
                else data_name
            )
            extras = {key: value for key, value in port.tbe.items() if key != "range" or variant == "build"}
            entries.append(_merge_extra_tbe_fields(build_tbe_tensor_entry(port, name, variant, is_input), extras))
        is_list = first_port.kind == "variadic" and (len(group) > 1 or first_port.dtype is not None)
        yield data_name, entries if is_list else entries[0]


def to_tbe_attribute(value: Any) -> Any:
    """Convert `value` to a type that TBE supports: a number, a string or a list of them. Floats are rounded to
    float32.
    """
    if isinstance(value, list):
        return list(map(to_tbe_attribute, value))
    if isinstance(value, dict):
        return ",".join(map(str, value.values()))
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            return rounded if math.isfinite(rounded := float(np.float32(value))) else str(rounded)
    return value


def _build_tbe_attribute_fields(descriptor: DescriptorFields, type_name: str, variant: str) -> dict[str, Any]:
    attribute_types, is_tbe_operator = descriptor.tbe.get("attr_types", {}), descriptor.type.startswith("tbe.")
    attrs = [
        {"name": name, "valid": value is not None}
        | ({} if value is None else {"value": value if is_tbe_operator else to_tbe_attribute(value)})
        | ({"dtype": attribute_types[name]} if name in attribute_types else {})
        for name, value in descriptor.attributes.items()
        if (variant, type_name, name) != ("select", "LayerNorm", "epsilon")
    ]
    values = [attribute["value"] for attribute in attrs if attribute["valid"] and attribute["name"] != "isRef"]
    return ({"attrs": attrs} if attrs else {}) | ({"attr_desc": values} if values else {})


def _flatten_entries(entries: list[Any]) -> list[dict[str, Any]]:
    return [element for entry in entries for element in (entry if isinstance(entry, list) else [entry])]


def to_tbe_type_name(full_name: str) -> str:
    """Return the operator type `full_name` in CamelCase, without its namespace."""
    return "".join(word[:1].upper() + word[1:] for word in full_name.rpartition(".")[2].split("_"))


def build_tbe_op_list(descriptor: DescriptorFields, variant: str) -> list[dict[str, Any]]:
    """Return TBE's `op_list`: a Data node for each input parameter, followed by the compute node."""
    type_name = descriptor.type[4:] if descriptor.type.startswith("tbe.") else to_tbe_type_name(descriptor.type)
    function_name = re.sub(r"\W", "_", re.sub("(?<=[a-z])(?=[A-Z])", "_", type_name).lower(), flags=re.ASCII)
    inputs = list(_iter_tbe_parameter_entries(descriptor.inputs, variant, is_input=True))
    outputs = [entry for _, entry in _iter_tbe_parameter_entries(descriptor.outputs, variant, is_input=False)]
    entries_with_shape = [
        tensor_entry
        for tensor_entry in _flatten_entries([*(entry for _, entry in inputs), *outputs])
        if "ori_shape" in tensor_entry
    ]
    node = (
        _NODE_DEFAULTS
        | _build_tbe_attribute_fields(descriptor, type_name, variant)
        | {
            "type": type_name,
            "name": descriptor.full_name,
            "ori_name": [descriptor.full_name],
            "func_name": function_name,
            "module_name": f"impl.{function_name}",
            "input_desc": [entry for _, entry in inputs],
            "output_desc": outputs,
            "output_data_desc": remove_name_keys_from_entries(
                [tensor_entry for tensor_entry in _flatten_entries(outputs) if "ori_shape" in tensor_entry]
            ),
            "unknown_shape": any(-1 in tensor_entry["ori_shape"] for tensor_entry in entries_with_shape),
        }
    )
    data_nodes = [{"type": "Data", "name": name, "output_desc": _flatten_entries([entry])} for name, entry in inputs]
    return [*data_nodes, _merge_extra_tbe_fields(node, descriptor.tbe.get("node", {}))]


def _collect_properties_missing_in_tbe(descriptor: DescriptorFields) -> dict[str, Any]:
    """Return the properties of `descriptor` that TBE's JSON cannot express, for storage under `ORIGIN_FIELD`."""
    document = descriptor.as_json()
    origin = {key: value for key, value in document.items() if key not in ("inputs", "outputs", "full_name", "tbe")}
    inexact_attributes = {
        name: value for name, value in descriptor.attributes.items() if to_tbe_attribute(value) != value
    }
    ports: dict[str, Any] = {
        side: [{key: port[key] for key in port if key in ("bounds", "value", "strides", "device", "constant", "lazy")}
               | {key: None for key in ("device_layout", "device_shape") if key not in port}
               | ({"dtype": "bool"} if port.get("dtype") == "bool" else {})
               | ({"shape": []} if port.get("shape") == [] else {}) for port in document[side]]
        for side in ("inputs", "outputs")
    }  # fmt: skip
    return origin | ports | {"attributes": inexact_attributes}


def build_default_tbe_job_content(descriptor: DescriptorFields) -> dict[str, Any]:
    return {"SocInfo": _SOC_INFO, "full_name": descriptor.full_name, "graph_name": "", "l1_size": -1, "scope_id": -1}


def build_tbe_document(descriptor: DescriptorFields, variant: str) -> dict[str, Any]:
    """Return the TBE job for `descriptor`. `variant` is a key of `JOB_TYPES`."""
    if variant not in JOB_TYPES:
        raise UsageError(f"a TBE variant cannot be {variant!r}: choose from {', '.join(JOB_TYPES)}")
    extras = descriptor.tbe
    try:
        nodes = build_tbe_op_list(descriptor, variant)
        content = _merge_extra_tbe_fields(build_default_tbe_job_content(descriptor), extras.get("content", {}))
        content_hash = hash_op_list(nodes, extras.get("hashes_output_data", True))
        kernel_name = f"{nodes[-1].get('func_name')}_{content_hash}_{content.get('SocInfo', {}).get('deviceId', 0)}"
        envelope = {"job_id": 1, "source_id": 0} | extras.get("envelope", {}) | {"job_type": JOB_TYPES[variant]}
    except (TypeError, AttributeError, ValueError) as error:
        raise UsageError(f"the descriptor cannot be written for TBE: {error}") from error
    nodes[-1]["op_name"] = kernel_name
    origin = (
        {} if descriptor.type.startswith("tbe.") else {ORIGIN_FIELD: _collect_properties_missing_in_tbe(descriptor)}
    )
    return envelope | {"job_content": content | {"fusion_op_name": kernel_name, "op_list": nodes}} | origin
