"""The fields of an operator descriptor, with their validation and hash. They define its JSON schema."""

import hashlib
import json
import math
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from opscope.operators.canonical_names import is_graph_runtime_operator_type

NonNegativeSize = Annotated[int, Meta(ge=0, le=1 << 62)]
AxisSizes = Annotated[list[NonNegativeSize | None], Meta(max_length=64)]


def _create_field_description_metadata(description: str) -> Meta:
    return Meta(description=description)


class Port(Struct, omit_defaults=True, forbid_unknown_fields=True, kw_only=True):
    """An input or an output. A variadic parameter has one for each of its elements."""

    name: Annotated[str, _create_field_description_metadata("The parameter, as the operator's schema names it.")]
    kind: Literal["required", "optional", "variadic"]
    present: bool
    index: Annotated[
        NonNegativeSize | None, _create_field_description_metadata("The index within a variadic parameter.")
    ] = None
    dtype: str | None = None
    shape: Annotated[
        AxisSizes | None, _create_field_description_metadata("The logical shape. An axis of unknown size is null.")
    ] = None
    layout: Annotated[
        str | None, _create_field_description_metadata("The order of the logical axes. ND is row-major.")
    ] = None
    device_shape: Annotated[
        AxisSizes | None, _create_field_description_metadata("The shape in the order of memory.")
    ] = None
    device_layout: Annotated[
        str | None, _create_field_description_metadata("ND, NHWC, NDHWC, NC1HWC0, strided, or a layout of Ascend.")
    ] = None
    strides: Annotated[
        list[NonNegativeSize] | None, _create_field_description_metadata("In elements, for each logical axis.")
    ] = None
    ranges: Annotated[
        list[tuple[NonNegativeSize, NonNegativeSize | None]] | None,
        _create_field_description_metadata(
            "If an axis is dynamic: the least and greatest size of each logical axis. null is unbounded."
        ),
    ] = None
    device: Annotated[str | None, _create_field_description_metadata("Given only if it is not the operator's.")] = None
    lazy: Annotated[
        Literal["conjugated", "negated", "conjugated negated"] | None,
        _create_field_description_metadata("The conjugation or negation that PyTorch applies lazily to its storage."),
    ] = None
    constant: Annotated[bool, _create_field_description_metadata("Whether the graph fixes its value.")] = False
    value: Annotated[
        list[Any] | None,
        _create_field_description_metadata("The elements of a small constant or shape, in row-major order."),
    ] = None
    bounds: Annotated[
        tuple[float, float] | None, _create_field_description_metadata("Its least and greatest finite element.")
    ] = None
    value_name: Annotated[str | None, _create_field_description_metadata("The tensor's name in the model.")] = None
    tbe: Annotated[dict[str, Any], _create_field_description_metadata("Additional fields of a TBE file.")] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        shape = self.shape or []
        for name, per_axis_values in (("strides", self.strides), ("ranges", self.ranges)):
            if per_axis_values is not None and len(per_axis_values) != len(shape):
                raise ValueError(f"{name} must have one item for each axis of the shape")
        if any(high is not None and low > high for low, high in (*(self.ranges or ()), self.bounds or (0, 0))):
            raise ValueError("ranges and bounds must give the lower bound first")
        if self.value is not None and None not in shape and len(self.value) != math.prod(size or 0 for size in shape):
            raise ValueError("value must have as many elements as the shape")

    def get_kernel_selection_properties(self) -> list[Any]:
        """Return the properties of this port that affect kernel selection, as input to the descriptor hash."""
        # The stride of an axis of size 1 does not affect the memory layout.
        strides = self.device_layout == "strided" and [
            stride for stride, size in zip(self.strides or (), self.shape or (), strict=False) if size != 1
        ]
        ranges = None in (self.shape or ()) and [self.ranges, self.tbe.get("range")]
        value = self.constant and "float" not in str(self.dtype) and self.value
        return [
            self.dtype,
            self.shape,
            self.device_shape,
            self.device_layout,
            strides,
            ranges,
            value or None,
            self.lazy,
        ]


class DescriptorFields(Struct, omit_defaults=True, forbid_unknown_fields=True, kw_only=True):
    """The data of a `Descriptor`, without its conversions to other formats."""

    descriptor_version: Literal[1]
    type: Annotated[
        str,
        _create_field_description_metadata(
            "With its namespace: aten.addmm, onnx.Conv, com.microsoft.Gelu, tbe.Square."
        ),
    ]
    overload: str | None = None
    full_name: Annotated[str, _create_field_description_metadata("The operator's scoped name in the model.")]
    hash: Annotated[
        str,
        _create_field_description_metadata("Equal for operators that need the same kernel. It is ignored when read."),
    ] = ""
    device: str
    inputs: list[Port]
    outputs: list[Port]
    attributes: Annotated[
        dict[str, Any],
        _create_field_description_metadata(
            'Values that JSON lacks are objects, such as {"dtype": "int64"} and {"float": "inf"}.'
        ),
    ]
    opset: Annotated[
        NonNegativeSize | None, _create_field_description_metadata("The ONNX opset, where there are no nodes.")
    ] = None
    target: Annotated[str | None, _create_field_description_metadata("The target that ran the operator.")] = None
    kernel: Annotated[str | None, _create_field_description_metadata("The runtime's name for its implementation.")] = (
        None
    )
    fused: Annotated[
        list[str] | None, _create_field_description_metadata("The model nodes that were fused into this operator.")
    ] = None
    sources: Annotated[list[Port], _create_field_description_metadata("Additional inputs of the fused nodes.")] = field(
        default_factory=list
    )
    nodes: Annotated[
        dict[Literal["_original", "_executed"], dict[str, Any]],
        _create_field_description_metadata("Its nodes in ONNX, as a run stores them."),
    ] = field(default_factory=dict)
    tbe: Annotated[dict[str, Any], _create_field_description_metadata("Additional fields of a TBE file.")] = field(
        default_factory=dict
    )
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.hash = hashlib.sha256(json.dumps(self._collect_hash_inputs(), sort_keys=True).encode()).hexdigest()[:16]

    @property
    def is_positional(self) -> bool:
        """Whether the operator identifies its inputs by position instead of by parameter name."""
        return is_graph_runtime_operator_type(self.type) or self.type.startswith("tbe.")

    def _collect_hash_inputs(self) -> list[Any]:
        """Return the properties that determine the kernel.

        None depends on the framework's operator schema, so the hash is the same when that schema is unavailable.
        """
        nodes = self.nodes.get("_executed") or self.nodes.get("_original") or {}
        inputs = self.inputs if "_executed" in self.nodes else self.inputs + self.sources
        port_keys = (index if self.is_positional else port.name for index, port in enumerate(inputs))
        return [
            self.type, self.overload, self.device.partition(":")[0], self.kernel, self.opset, nodes.get("form"),
            [[port_key, port.index if not self.is_positional else None, port.get_kernel_selection_properties()]
             for port_key, port in zip(port_keys, inputs, strict=True) if port.present],
            [port.get_kernel_selection_properties() for port in self.outputs if port.present],
            {name: value for name, value in self.attributes.items() if value not in (None, [])},
        ]  # fmt: skip

    def as_json(self) -> dict[str, Any]:
        return dict(msgspec.json.decode(msgspec.json.encode(self)))
