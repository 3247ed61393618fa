"""The description of a tensor that an adapter passes to the recorder: a storage, a view of it and its current value."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from opscope.dtypes import DTYPES
from opscope.recording.scan_future import ScanFuture
from opscope.scan.cpu_scanner import ScanPlan
from opscope.store import stride_arithmetic
from opscope.store.schema import LayoutRow


class TensorLayout:
    """A dtype, shape and strides, with their derived properties. Adapters cache and reuse instances."""

    __slots__ = (
        "extent_bytes",
        "is_dense",
        "is_stored_strided",
        "itemsize",
        "nbytes",
        "row",
        "scan_plan",
        "traversal_key",
    )

    def __init__(
        self, dtype: str, shape: Sequence[int], strides: Sequence[int], device: str = "cpu", note: str | None = None
    ) -> None:
        self.row = LayoutRow(dtype, tuple(shape), tuple(strides), device, note)
        self.scan_plan = ScanPlan(DTYPES[dtype], shape, strides) if dtype in DTYPES else None
        self.itemsize = DTYPES[dtype].itemsize if dtype in DTYPES else 1
        self.nbytes = math.prod(shape) * self.itemsize
        self.extent_bytes = stride_arithmetic.compute_storage_span_in_elements(shape, strides) * self.itemsize
        self.is_dense = stride_arithmetic.is_dense(shape, strides)
        self.is_stored_strided = 0 < self.extent_bytes <= self.nbytes and not note
        # Equal for two layouts that visit the same bytes in the same order, as a reshape does.
        self.traversal_key = (dtype, note, self.scan_plan.traversal if self.scan_plan else None)


class StorageView:
    """A layout at a byte offset in a storage. Adapters cache and reuse instances, since they are compared by
    identity.
    """

    __slots__ = ("end", "layout", "start")

    def __init__(self, layout: TensorLayout, start: int = 0) -> None:
        self.layout = layout
        self.start = start
        self.end = start + layout.extent_bytes

    def overlaps_view(self, other: "StorageView") -> bool:
        return self.start < other.end and other.start < self.end

    def covers_view(self, other: "StorageView") -> bool:
        """Return whether a write to this view overwrites every byte of `other`."""
        return self is other or (self.layout.is_dense and self.start <= other.start and other.end <= self.end)


class TensorValue:
    """One immutable state of one tensor. A write to its storage creates a new value."""

    __slots__ = (
        "epoch",
        "has_shard_position",
        "id",
        "is_partly_uninitialized",
        "is_stored",
        "is_transposed",
        "is_view",
        "label",
        "scan_owner",
        "scan_record",
        "unwritten_ranges",
        "view",
    )  # fmt: skip

    def __init__(self, value_id: int, view: StorageView, epoch: int) -> None:
        self.id = value_id
        self.view = view
        self.epoch = epoch
        # The value whose scan record this value shares.
        self.scan_owner: TensorValue | None = None
        self.scan_record: bytes | ScanFuture | None = None
        self.label: object = None
        # `is_stored`: whether the run stores every byte that the view spans.
        self.is_stored = self.is_transposed = self.is_view = self.has_shard_position = False
        # The byte ranges, as start and end, that nothing has written since they were allocated.
        self.unwritten_ranges: Sequence[tuple[int, int]] = ()
        # True for a kernel output whose NaN and Inf were all in the memory when it was allocated.
        self.is_partly_uninitialized = False


class Storage:
    """One allocation, and the values that describe its content."""

    __slots__ = ("current_values", "epoch", "id", "is_volatile", "is_weight", "may_be_modified", "segments")

    def __init__(self, storage_id: int) -> None:
        self.id = storage_id
        self.epoch = 0
        # The values that still match the storage's content.
        self.current_values: dict[StorageView, TensorValue] = {}
        # The writes that make up the content, oldest first.
        self.segments: list[TensorValue] = []
        # `is_volatile`: an unobserved write can happen at any time. `may_be_modified`: one may have happened since the
        # last read.
        # `is_weight`: it holds a weight, a weight's gradient or optimizer state. Only `weights=False` relies on it.
        self.is_volatile = self.may_be_modified = self.is_weight = False

    def is_view_written_since_value_id(self, view: StorageView, first_value_id: int) -> bool:
        """Return whether a part of `view` belongs to a value whose id is at least `first_value_id`."""
        return any(segment.id >= first_value_id and segment.view.overlaps_view(view) for segment in self.segments)


class TensorRef(Struct, frozen=True):
    """A tensor as an adapter passes it to the recorder. It is valid only while the tensor's memory is."""

    storage: Storage
    view: StorageView
    content: int | Callable[[], np.ndarray] | None
    """The address of the elements, a function that copies them, or None if they are unreadable."""
