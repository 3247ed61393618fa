"""Convert Ascend's TBE single-operator JSON to a descriptor that converts back to the same JSON."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from opscope.analysis.describe import tbe_writer
from opscope.analysis.describe.descriptor import Descriptor
from opscope.analysis.describe.descriptor_fields import Port
from opscope.analysis.describe.memory_layout_inference import infer_device_layout
from opscope.analysis.describe.tbe_hash import hash_op_list
from opscope.analysis.describe.tbe_writer import MISSING_KEYS_FIELD, ORIGIN_FIELD

_TBE_DTYPE_ALIASES = {"float": "float32", "int": "int32", "uint": "uint32"}
_PARAMETER_NAME_SUFFIXES = {"required": "_0", "optional": "_optional_", "dynamic": r"_dynamic(_[0-9]+)?"}


def _find_non_default_tbe_fields(
    parsed: Mapping[str, Any], generated: Mapping[str, Any], *derived_keys: str
) -> dict[str, Any]:
    """Return the fields of `parsed` that differ from the writer's `generated` fields, ignoring `derived_keys`.

    Keys that only `generated` has are listed under `MISSING_KEYS_FIELD`.
    """
    missing_keys = [key for key in generated if key not in parsed and key not in derived_keys]
    differing_fields = {
        key: value for key, value in parsed.items() if key not in derived_keys and generated.get(key, ...) != value
    }
    return differing_fields | ({MISSING_KEYS_FIELD: missing_keys} if missing_keys else {})


def _parse_tbe_dynamic_shape(shape: list[int]) -> list[int | None]:
    """Return `shape` with each negative (unknown) size replaced by None."""
    return [None if size < 0 else size for size in msgspec.convert(shape, list[int])]


def _parse_tbe_tensor_entry_to_port(entry: dict[str, Any], index: int | None, is_input: bool) -> Port:
    kind = entry.get("param_type", "required")
    if kind not in _PARAMETER_NAME_SUFFIXES:
        raise ValueError(f"a param_type cannot be {kind!r}")
    name = re.sub(f"{_PARAMETER_NAME_SUFFIXES[kind]}$", "", entry["name"]) if is_input else entry["name"]
    fields = {"name": name, "kind": kind.replace("dynamic", "variadic"), "present": entry.get("valid", True)}
    if isinstance(entry["shape"], list):
        shape, device_shape = (
            _parse_tbe_dynamic_shape(entry.get("ori_shape", entry["shape"])),
            _parse_tbe_dynamic_shape(entry["shape"]),
        )
        dtype = entry.get("dtype") or entry["data_type"]
        fields |= {
            "index": index,
            "dtype": _TBE_DTYPE_ALIASES.get(dtype, dtype),
            "shape": shape,
            "device_shape": device_shape,
        }
        fields |= {"layout": entry.get("ori_format", "NCHW"), "device_layout": entry.get("format", "ND")}
        value = entry.get("const_value")
        has_all_elements = isinstance(value, list) and len(value) == math.prod(size or 0 for size in shape)
        fields |= {"constant": True, "value": value} if has_all_elements else {}
        if None in shape:
            fields["ranges"] = _convert_device_to_logical_ranges(shape, device_shape, entry.get("range") or [])
    port = msgspec.convert(fields, Port)
    port.tbe = _find_non_default_tbe_fields(
        entry, tbe_writer.build_tbe_tensor_entry(port, entry["name"], "build", is_input), "name"
    )
    return port


def _convert_device_to_logical_ranges(
    shape: list[int | None], device_shape: list[int | None], device_ranges: list[Any]
) -> list[Any]:
    """Convert a file's `device_ranges` to ranges of the logical axes. An axis that the layout has moved is
    unbounded.
    """
    ranges = [(size, size) if size is not None else (1, None) for size in shape]
    for axis, (size, device_size, (low, high)) in enumerate(zip(shape, device_shape, device_ranges, strict=False)):
        is_same_axis = shape == device_shape or axis == 0 or (axis > 1 and len(device_shape) == len(shape) + 1 == 5)
        if size is None and device_size is None and is_same_axis and low != high:
            ranges[axis] = (max(low, 0), None if high is None or high < 0 else high)
        elif size is device_size is None and axis == 1 and len(device_shape) == len(shape) + 1 == 5 and low > 0:
            block_size = device_shape[-1] or 1
            ranges[axis] = ((low - 1) * block_size + 1, None if high is None or high < 0 else high * block_size)
    return ranges


def _parse_tbe_entries_to_ports(entries: list[Any] | None, is_input: bool) -> Iterator[Port]:
    for entry in entries or ():
        if isinstance(entry, list):
            yield from (
                _parse_tbe_tensor_entry_to_port(element, index, is_input) for index, element in enumerate(entry)
            )
        else:
            yield _parse_tbe_tensor_entry_to_port(entry, None, is_input)


def _restore_descriptor_from_tbe_origin(descriptor: Descriptor, origin: dict[str, Any]) -> Descriptor:
    """Return the operator that the file was written from, using `origin`. Later edits to the file take precedence."""
    document = descriptor.as_json()
    for side in ("inputs", "outputs"):
        for port, original_port in zip(document[side], origin[side], strict=False):
            if "shape" not in port:
                continue
            original_port = {
                key: value for key, value in original_port.items() if key != "dtype" or port["dtype"] == "int8"
            }
            port |= (
                {"shape": [], "device_shape": []}
                if original_port.pop("shape", None) == [] and port["shape"] == [1]
                else {}
            )
            port |= original_port | {"layout": "ND"} | ({"value": port["value"]} if "value" in port else {})
            if None in port["shape"] or len(port.get("value", ())) != math.prod(port["shape"]):
                port.pop("value", None)
            if None in port["shape"] or len(port.get("strides", ())) != len(port["shape"]):
                port.pop("strides", None)
            if port["device_layout"] in ("ND", "NCHW"):
                has_strides = "strides" in port and port["shape"] == port["device_shape"]
                is_strided = has_strides and infer_device_layout(port["shape"], port["strides"], None) == "strided"
                port["device_layout"] = "strided" if is_strided else "ND"
    for name, exact_value in origin["attributes"].items():
        if document["attributes"].get(name) == tbe_writer.to_tbe_attribute(exact_value):
            document["attributes"][name] = exact_value
    return msgspec.convert(
        origin | {key: document[key] for key in ("inputs", "outputs", "attributes", "full_name")}, Descriptor
    )


def parse_tbe_document(document: dict[str, Any]) -> Descriptor:
    """Convert `document`, with or without its job envelope, to a descriptor.

    Raises ValueError, LookupError or TypeError if it is malformed.
    """
    content = document.get("job_content", document)
    compute_nodes = [node for node in content["op_list"] if node["type"] != "Data"]
    if len(compute_nodes) != 1:
        raise ValueError(f"it has {len(compute_nodes)} compute nodes, but a single operator must have exactly one")
    (node,), name = compute_nodes, str(content.get("fusion_op_name", ""))
    attrs = node.get("attrs") or []
    fields = {
        "descriptor_version": 1,
        "type": f"tbe.{node['type']}",
        "device": "ascend",
        "inputs": [],
        "outputs": [],
        "full_name": content.get("full_name", node.get("name", "")),
        "attributes": {
            attribute["name"]: attribute.get("value") if attribute.get("valid", True) else None for attribute in attrs
        },
    }
    descriptor = msgspec.structs.replace(
        msgspec.convert(fields, Descriptor),
        inputs=list(_parse_tbe_entries_to_ports(node.get("input_desc"), True)),
        outputs=list(_parse_tbe_entries_to_ports(node.get("output_desc"), False)),
    )
    if ORIGIN_FIELD in document and tbe_writer.to_tbe_type_name(document[ORIGIN_FIELD]["type"]) == node["type"]:
        descriptor = _restore_descriptor_from_tbe_origin(descriptor, document[ORIGIN_FIELD])
    matching_hash_modes = [
        with_output_data
        for with_output_data in (True, False)
        if f"_{hash_op_list(content['op_list'], with_output_data)}_" in name
    ]
    if not matching_hash_modes:
        descriptor.notes.append("The hash in its fusion_op_name does not match its content.")
    descriptor.tbe["attr_types"] = {
        attribute["name"]: attribute["dtype"] for attribute in attrs if "dtype" in attribute
    }
    generated_node = tbe_writer.build_tbe_op_list(descriptor, "build")[-1]
    extras = descriptor.tbe | {
        "node": _find_non_default_tbe_fields(node, generated_node, "op_name", "input_desc", "output_desc"),
        "content": _find_non_default_tbe_fields(
            content, tbe_writer.build_default_tbe_job_content(descriptor), "op_list", "fusion_op_name"
        ),
        "envelope": {key: document[key] for key in ("job_id", "source_id") if key in document},
    }
    descriptor.tbe = {key: value for key, value in extras.items() if value}
    descriptor.tbe |= {"hashes_output_data": False} if matching_hash_modes == [False] else {}
    descriptor.__post_init__()
    return descriptor
