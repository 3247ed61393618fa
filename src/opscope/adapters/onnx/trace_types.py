"""The types in a graph runtime's trace: kernels, and the values that they read and write."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from opscope.adapters.onnx.node_serialization import SerializedNodes
from opscope.dtypes import DTYPES
from opscope.recording.tensor_storage_and_view_types import Storage, StorageView, TensorLayout, TensorRef
from opscope.store.schema import CallSite
from opscope.store.stride_arithmetic import compute_row_major_strides

_storage_ids = itertools.count(1 << 40)  # Disjoint from the storage ids of a framework that records in the same run.


@dataclass(eq=False)
class GraphKernel:
    """One kernel that a graph runtime executes. It corresponds to one or more nodes of the model."""

    name: str
    type: str
    inputs: list[str]
    """The names of its inputs. An omitted input has an empty name."""
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)
    """The additional values that its original nodes read, such as weights from before constant folding."""
    fused: tuple[str, ...] | None = None
    implementation: str | None = None
    runtime_node: tuple[int, str, str] | None = None
    """Its execution index, type and name in OpenVINO's compiled graph."""
    site: CallSite = field(default_factory=CallSite)
    original_nodes: SerializedNodes | None = None
    """Its nodes in the user's model, with the runtime's names for their inputs and outputs."""
    executed_node: SerializedNodes | None = None
    """The node that the runtime's optimizer produced from `original_nodes`."""
    original_output_names: dict[str, str] = field(default_factory=dict)
    """Maps each output that the runtime renamed to its original name."""
    is_mapping_guessed: bool = False
    """Whether its original nodes were inferred from its name."""
    graph: str | None = None
    iteration: int | None = None
    node: Any = None
    unobserved_work: str | None = None
    """A description of the part of its computation that the run cannot show."""


def format_unrecorded_body_message(node_name: str) -> str:
    return f"The body of the node {node_name} was left unrecorded."


def to_scannable_array(array: np.ndarray) -> tuple[np.ndarray, str | None]:
    """Return `array` in a dtype that can be scanned, and a note that describes the conversion, or None if there was
    none.
    """
    if array.dtype.name in DTYPES:
        return array, None
    if array.dtype.kind in "OUS":
        encoded_strings = [
            element if isinstance(element, bytes) else str(element).encode(errors="replace") for element in array.flat
        ]
        return np.frombuffer(
            b"\0".join(encoded_strings), np.uint8
        ), f"string{list(array.shape)}: its UTF-8, with a zero between"
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32), f"{array.dtype.name}, unpacked"


def _flatten_to_arrays(value: Any) -> list[np.ndarray]:
    """Return the arrays in `value`: several for a sequence, and none for an empty optional."""
    if isinstance(value, dict):
        return [np.array(list(value.values()))]
    if isinstance(value, list):
        return [array for item in value for array in _flatten_to_arrays(item)]
    return [] if value is None else [np.asarray(value)]


def _create_tensor_ref(
    dtype: str, shape: Sequence[int], note: str | None, load_array: Callable[[], np.ndarray]
) -> TensorRef:
    return TensorRef(
        Storage(next(_storage_ids)),
        StorageView(TensorLayout(dtype, shape, compute_row_major_strides(shape), "cpu", note)),
        load_array,
    )


class RuntimeValue:
    """One value of a graph. `raw` is in the runtime's layout, and `logical_array` has the same elements in logical
    order.
    """

    block_size: int | None = None
    """The channel block size of `raw`, or None if its layout is not blocked."""

    def __init__(self, raw: Any, logical_array: Any = None, note: str | None = None) -> None:
        self.raw, self.note = raw, note
        self.logical_array = raw if logical_array is None else logical_array
        self.is_constant = False

    def get_arrays(self) -> list[np.ndarray]:
        return _flatten_to_arrays(self.logical_array)

    @cached_property
    def tensor_refs(self) -> list[TensorRef]:
        arrays = map(to_scannable_array, self.get_arrays())
        return [
            _create_tensor_ref(array.dtype.name, array.shape, note or self.note, array.view) for array, note in arrays
        ]


class LazyConstantValue(RuntimeValue):
    """A constant that is loaded on every access and never cached."""

    def __init__(self, load: Callable[[], np.ndarray]) -> None:
        self._load, self.note, self.is_constant = load, None, True
        self._recorder: object = None

    def reset_refs_if_recorder_changed(self, recorder: object) -> None:
        """Drop the cached `tensor_refs` if `recorder` has changed. A model may be recorded twice, and storage state is
        specific to one recorder.
        """
        if recorder is not self._recorder:
            self._recorder = recorder
            vars(self).pop("tensor_refs", None)

    @property
    def raw(self) -> np.ndarray:
        return self._load()

    logical_array = raw

    @cached_property
    def tensor_refs(self) -> list[TensorRef]:
        array, note = to_scannable_array(self._load())
        return [_create_tensor_ref(array.dtype.name, array.shape, note, lambda: to_scannable_array(self._load())[0])]
