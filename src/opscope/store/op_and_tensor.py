"""`Op`, `Tensor` and `Statistics`: the public objects for one operator and one tensor of a stored run."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from opscope.operators.canonical_names import get_canonical_name
from opscope.text.notebook_display import NotebookDisplayMixin

INTERNAL_ARGUMENT_NAMES = ("_original", "_executed")
"""The argument keys that store a graph kernel's nodes, as in the original model and as executed by the runtime."""


def get_input_names(arguments: dict[str, Any]) -> dict[int, str]:
    """Map each input slot to the name of its argument, such as `weight` or `tensors[2]`."""
    names: dict[int, str] = {}
    pending = list(arguments.items())
    while pending:
        name, value = pending.pop()
        if isinstance(value, list):
            pending += [(f"{name}[{index}]", item) for index, item in enumerate(value)]
        elif isinstance(value, dict) and "tensor" in value:
            names[value["tensor"]] = name
    return names


@dataclass(frozen=True)
class Statistics:
    """Statistics of the finite elements, and counts of the others. A measure is None if no element is finite.

    Statistics imported from another tool may lack any measure, and `zeros`, `negatives` and `hash`.
    """

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    mean_abs: float | None
    l2: float | None
    nan: int
    pos_inf: int
    neg_inf: int
    zeros: int | None
    negatives: int | None
    near_limit: int
    hash: int | None

    @property
    def inf(self) -> int:
        return self.pos_inf + self.neg_inf

    @property
    def max_magnitude(self) -> float:
        """The greatest finite magnitude."""
        return max(-(self.min or 0.0), self.max or 0.0)


@dataclass(frozen=True)
class Tensor:
    """A row of the table `values`, with its name and statistics."""

    id: int
    rank: int
    step: int
    op: int | None
    slot: int | None
    origin: str
    sources: list[int]
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str
    storage: int
    offset: int
    scan: int
    transposed: bool
    note: str | None
    role: str | None
    name: str | None
    stats: Statistics | None
    _load_elements: Callable[["Tensor", bool], np.ndarray] = field(repr=False, compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def numpy(self, verify: bool = True) -> np.ndarray:
        """Return the elements as a read-only array, memory-mapped if large. `verify` checks them against their hash."""
        return self._load_elements(self, verify)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def as_json(self) -> dict[str, Any]:
        attributes = {
            dataclass_field.name: getattr(self, dataclass_field.name)
            for dataclass_field in fields(self)
            if dataclass_field.name not in ("_load_elements", "stats", "scan")
        }
        return attributes | {
            dataclass_field.name: getattr(self.stats, dataclass_field.name, None)
            for dataclass_field in fields(Statistics)
        }


@dataclass(frozen=True)
class Op(NotebookDisplayMixin):
    """A row of the table `ops`. A faulty weight or input is also reported as an `Op`, whose `id` is None."""

    id: int | None
    type: str
    rank: int
    step: int
    phase: str
    name: str | None = None
    model: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None
    library_file: str | None = None
    library_line: int | None = None
    library_source: str | None = None
    overload: str | None = None
    kind: str = "load"
    arguments: dict[str, Any] = field(default_factory=dict)
    input_ids: list[int] = field(default_factory=list)
    output_ids: list[int] = field(default_factory=list)
    unread: list[int] = field(default_factory=list)
    forward: int | None = None
    random_state: int | None = None
    fused: list[str] | None = None
    kernel: str | None = None
    graph: str | None = None
    iteration: int | None = None
    thread: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    device_stream: int | None = None
    start_ns: int | None = None
    duration_ns: int | None = None
    _get_tensor: Callable[[int, int], Tensor] | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return repr(self)

    @classmethod
    def from_row(cls, row: dict[str, Any], tensor: Callable[[int, int], Tensor]) -> "Op":
        row = dict(row)
        id_lists = {"input_ids": row.pop("inputs"), "output_ids": row.pop("outputs")}
        decoded_json = {key: json.loads(row[key] or "{}") for key in ("arguments", "settings")}
        return cls(**row | id_lists | decoded_json, _get_tensor=tensor)

    @property
    def inputs(self) -> list[Tensor]:
        return [self._get_tensor(value_id, self.rank) for value_id in self.input_ids] if self._get_tensor else []

    @property
    def outputs(self) -> list[Tensor]:
        return [self._get_tensor(value_id, self.rank) for value_id in self.output_ids] if self._get_tensor else []

    @property
    def canonical_name(self) -> str:
        """The canonical name of `type`, which is the same for all frameworks."""
        return get_canonical_name(self.type)

    def get_input_names(self) -> dict[int, str]:
        return get_input_names(self.arguments)

    def get_dependency_slots(self, output_slot: int) -> list[int]:
        """Return the slots of the inputs on whose elements the output in `output_slot` depends."""
        slots = [slot for slot in range(len(self.input_ids)) if slot not in self.unread]
        foreach_elements = next(iter(self.arguments.values()), None)
        if self.kind != "each" or not isinstance(foreach_elements, list) or not foreach_elements:
            return slots
        names = self.get_input_names()
        return [
            slot
            for slot in slots
            if not names[slot].endswith("]") or names[slot].endswith(f"[{output_slot % len(foreach_elements)}]")
        ]

    def as_json(self) -> dict[str, Any]:
        json_keys = {"input_ids": "inputs", "output_ids": "outputs"}
        attributes = {
            json_keys.get(dataclass_field.name, dataclass_field.name): getattr(self, dataclass_field.name)
            for dataclass_field in fields(self)
            if dataclass_field.name != "_get_tensor"
        }
        return attributes | {
            "arguments": {name: value for name, value in self.arguments.items() if name not in INTERNAL_ARGUMENT_NAMES}
        }
