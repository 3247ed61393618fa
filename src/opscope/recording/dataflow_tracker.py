"""Track reads and writes of storages as immutable values that refer to their sources."""

from collections.abc import Sequence

from opscope.recording.tensor_scan_and_save import TensorCapture
from opscope.recording.tensor_storage_and_view_types import Storage, StorageView, TensorLayout, TensorRef, TensorValue
from opscope.store import schema
from opscope.store.journal import JournalBuffer, pack_value
from opscope.store.schema import OUTPUT, VIEW

# Limits on the state per storage, so that slicing a data set for days does not grow the recorder's memory use.
_MAX_CURRENT_VALUES = 2048
_MAX_SEGMENTS = 256


class DataflowTracker:
    """Assigns a `TensorValue` to each state of each storage view, and writes one row per value."""

    def __init__(self, rows: JournalBuffer, capture: TensorCapture, first_id: int) -> None:
        self._rows = rows
        self._capture = capture
        self._last_value_id = first_id - 1
        self._epoch = 0
        self.step = 0
        # If an operator has run unrecorded, the program may have computed any unknown tensor.
        self.has_unrecorded_operators = False

    def invalidate_all_tracked_tensor_values(self) -> None:
        """Start a new epoch, in which every tensor is declared and scanned again at its next use."""
        self._epoch += 1

    def mark_storage_values_stale(self, storage: Storage) -> None:
        """Mark the values of `storage` as stale, because an unrecorded operator wrote to it."""
        storage.epoch = -1
        for segment in storage.segments:
            segment.epoch = -1

    def _create_tensor_value_and_write_row(
        self,
        storage: Storage,
        view: StorageView,
        origin: int,
        sources: Sequence[TensorValue] = (),
        operator_id: int = -1,
        slot: int = -1,
        scan_owner: TensorValue | None = None,
        is_transposed: bool = False,
    ) -> TensorValue:
        """Create a value with the next id, and write its row and its `sources`."""
        rows = self._rows
        value_id = self._last_value_id = self._last_value_id + 1
        value = TensorValue(value_id, view, self._epoch)
        scan_id = value_id
        if scan_owner:
            value.scan_owner, value.is_transposed, scan_id = scan_owner, is_transposed, scan_owner.id
        row = pack_value(
            value_id, self.step, operator_id, slot, origin, rows.layouts[view.layout], storage.id, view.start, scan_id,
            is_transposed, len(sources),
        )  # fmt: skip
        if sources:
            rows.sources += [sources[0].id] if len(sources) == 1 else [source.id for source in sources]
        rows.values += row
        return value

    def has_value_in_current_epoch(self, tensor_ref: TensorRef) -> bool:
        """Return whether `tensor_ref` has a value in the current epoch."""
        return tensor_ref.storage.epoch == self._epoch and tensor_ref.view in tensor_ref.storage.current_values

    @property
    def next_value_id(self) -> int:
        return self._last_value_id + 1

    def is_in_current_epoch(self, value: TensorValue) -> bool:
        """Return whether an operator may refer to `value`: it was declared after the last
        `invalidate_all_tracked_tensor_values`.
        """
        return value.epoch == self._epoch

    def is_uninitialized(self, tensor_ref: TensorRef) -> bool:
        """Return whether `tensor_ref` was allocated by a recorded operator, and no part of it has been written
        since.
        """
        view = tensor_ref.view
        ranges = self._find_unwritten_byte_ranges(tensor_ref.storage.segments)
        return any(start <= view.start and view.end <= end for start, end in ranges)

    def _find_unwritten_byte_ranges(self, segments: Sequence[TensorValue]) -> list[tuple[int, int]]:
        ranges: list[tuple[int, int]] = []
        for segment in segments:
            if ranges:
                write_start, write_end = segment.view.start, segment.view.end
                parts = (
                    part
                    for start, end in ranges
                    for part in ((start, min(end, write_start)), (max(start, write_end), end))
                )
                ranges = [(start, end) for start, end in parts if start < end]
            if segment.unwritten_ranges and segment.epoch == self._epoch:
                ranges += segment.unwritten_ranges
        return ranges

    def resolve_tensor_value_without_scan(self, tensor_ref: TensorRef) -> TensorValue:
        """Return the value that `tensor_ref` holds, without reading its elements."""
        return self.read_value(tensor_ref, False)

    def read_value(self, tensor_ref: TensorRef, should_scan: bool = True) -> TensorValue:
        """Return the value that `tensor_ref` holds. With `should_scan`, scan it if it has no record or may be stale."""
        storage = tensor_ref.storage
        if storage.epoch != self._epoch:
            storage.epoch = self._epoch
            storage.current_values.clear()
        value = storage.current_values.get(tensor_ref.view) or self._declare_value_from_overlapping_writes(
            storage, tensor_ref.view
        )
        if should_scan:
            if storage.is_volatile or storage.may_be_modified:
                return self.rescan_tensor_for_unobserved_write(tensor_ref, value)
            if (value.scan_owner or value).scan_record is None:
                self._capture.scan_and_store_tensor_value(value, tensor_ref)
        return value

    def _declare_value_from_overlapping_writes(self, storage: Storage, view: StorageView) -> TensorValue:
        """Declare a value for a new `view` of `storage`, with the overlapping segments as its sources."""
        sources = [segment for segment in storage.segments if segment.view.overlaps_view(view)]
        base = None
        if not sources:
            origin = schema.UNRECORDED if self.has_unrecorded_operators else schema.EXTERNAL
        elif any(segment.epoch != self._epoch for segment in sources):
            origin = schema.UNRECORDED if self.has_unrecorded_operators else schema.CARRIED
        else:
            origin, base = schema.ASSEMBLED, sources[0] if len(sources) == 1 else None
        value = self._create_tensor_value_and_write_row(
            storage, view, origin, sources, scan_owner=base and _find_shared_scan_owner(view, base)
        )
        value.is_stored = base is not None and _is_view_within_stored_base_tensor(view, base)
        if sources and (ranges := self._find_unwritten_byte_ranges(sources)):
            clipped = ((max(start, view.start), min(end, view.end)) for start, end in ranges)
            value.unwritten_ranges = [(start, end) for start, end in clipped if start < end][-_MAX_SEGMENTS:]
        _cache_current_value_of_view(storage, value)
        self._append_storage_write_segment(storage, value)
        return value

    def _append_storage_write_segment(self, storage: Storage, value: TensorValue) -> None:
        """Append `value` to the segments of `storage` and drop those it covers. Merge them if there are over
        `_MAX_SEGMENTS`.
        """
        segments = storage.segments = [
            segment for segment in storage.segments if not value.view.covers_view(segment.view)
        ]
        if len(segments) > _MAX_SEGMENTS:
            start, end = min(segment.view.start for segment in segments), max(segment.view.end for segment in segments)
            layout = TensorLayout("uint8", (end - start,), (1,), value.view.layout.row.device, "many writes")
            merged_value = self._create_tensor_value_and_write_row(
                storage, StorageView(layout, start), schema.ASSEMBLED, segments
            )
            merged_value.epoch = min(segment.epoch for segment in segments)
            storage.segments = [merged_value]
        storage.segments.append(value)

    def has_content_changed(self, tensor_ref: TensorRef, value: TensorValue) -> bool:
        return self._capture.has_content_changed(value, tensor_ref)

    def record_external_write(self, tensor_ref: TensorRef, previous_value: TensorValue) -> TensorValue:
        """Declare and return the value that `tensor_ref` holds after an unobserved write modified `previous_value`."""
        value = self._create_tensor_value_and_write_row(
            tensor_ref.storage, tensor_ref.view, schema.CHANGED, [previous_value]
        )
        self._replace_overlapping_storage_values(tensor_ref.storage, value)
        return value

    def mark_tensor_as_unrecorded_result(self, tensor_ref: TensorRef, sources: Sequence[TensorValue]) -> None:
        """Declare that `tensor_ref` holds the result of unrecorded work, which may depend on any of `sources`."""
        self._replace_overlapping_storage_values(
            tensor_ref.storage,
            self._create_tensor_value_and_write_row(tensor_ref.storage, tensor_ref.view, schema.UNRECORDED, sources),
        )

    def record_shard_position(self, tensor_ref: TensorRef, first_position: int, strides: Sequence[int]) -> None:
        """Record the position of `tensor_ref` within a tensor that is sharded over several ranks."""
        value, layout = self.read_value(tensor_ref), tensor_ref.view.layout
        local_record = (value.scan_owner or value).scan_record
        if local_record is not None and not value.has_shard_position:
            value.has_shard_position = True
            view = StorageView(
                TensorLayout(layout.row.dtype, layout.row.shape, strides, layout.row.device),
                first_position * layout.itemsize,
            )
            self._capture.scan_shard(
                self._create_tensor_value_and_write_row(tensor_ref.storage, view, schema.SHARD, [value]),
                tensor_ref,
                first_position,
                strides,
                local_record,
            )

    def rescan_tensor_for_unobserved_write(self, tensor_ref: TensorRef, value: TensorValue) -> TensorValue:
        """Rescan `tensor_ref`. Return `value`, or a new value if an unobserved write has changed the content."""
        storage, view = tensor_ref.storage, tensor_ref.view
        if self.has_content_changed(tensor_ref, value):
            value = self.record_external_write(tensor_ref, value)
            storage.may_be_modified = len(storage.segments) > 1
        elif (
            all(view.covers_view(segment.view) for segment in storage.segments)
            and (value.scan_owner or value).scan_record is not None
        ):
            storage.may_be_modified = False
        scan_owner = value.scan_owner or value
        if scan_owner.scan_record is None:
            scan_owner.is_stored = False  # The stored bytes of this storage may be stale.
            self._capture.scan_and_store_tensor_value(value, tensor_ref)
        return value

    def detect_unobserved_write(self, tensor_ref: TensorRef) -> bool:
        """Return whether `tensor_ref` was written without any hook observing it, and declare a new value if so."""
        # `read_value` checks those storages itself.
        if self.has_value_in_current_epoch(tensor_ref) and not (
            tensor_ref.storage.is_volatile or tensor_ref.storage.may_be_modified
        ):
            value = self.resolve_tensor_value_without_scan(tensor_ref)
            if self.has_content_changed(tensor_ref, value):
                self.mark_tensor_as_unrecorded_result(tensor_ref, [value])
                return True
        return False

    def record_operator_output_write(self, tensor_ref: TensorRef, operator_id: int, slot: int) -> TensorValue:
        """Declare and return the value that output `slot` of operator `operator_id` wrote to `tensor_ref`."""
        storage, view = tensor_ref.storage, tensor_ref.view
        value = self._create_tensor_value_and_write_row(storage, view, OUTPUT, (), operator_id, slot)
        segments = storage.segments
        if segments and (len(segments) > 1 or segments[0].view is not view or len(storage.current_values) > 1):
            self._replace_overlapping_storage_values(storage, value)
        else:
            storage.epoch = self._epoch
            storage.current_values = {view: value}
            storage.segments = [value]
        return value

    def _replace_overlapping_storage_values(self, storage: Storage, value: TensorValue) -> None:
        start, end = value.view.start, value.view.end
        current_items = storage.current_values.items() if storage.epoch == self._epoch else ()
        storage.epoch = self._epoch
        storage.current_values = {
            view: other_value for view, other_value in current_items if view.end <= start or end <= view.start
        }
        _cache_current_value_of_view(storage, value)
        self._append_storage_write_segment(storage, value)

    def record_view_output_value(
        self, tensor_ref: TensorRef, base: TensorValue, operator_id: int, slot: int, is_plain_transpose: bool
    ) -> TensorValue:
        """Declare and return an output that is a view of `base`. A reshape or a plain transpose shares the scan of
        `base`.
        """
        storage, view = tensor_ref.storage, tensor_ref.view
        existing_value = storage.current_values.get(view)
        if existing_value is not None:
            scan_owner, is_transposed = existing_value.scan_owner or existing_value, existing_value.is_transposed
        elif shared_owner := _find_shared_scan_owner(view, base):
            scan_owner, is_transposed = shared_owner, False
        elif is_plain_transpose and not base.is_transposed:
            scan_owner, is_transposed = base.scan_owner or base, True
        else:
            scan_owner, is_transposed = None, False
        value = self._create_tensor_value_and_write_row(
            storage, view, VIEW, (base,), operator_id, slot, scan_owner, is_transposed
        )
        value.is_view = True
        if self._capture.stores_tensors:
            value.is_stored = _is_view_within_stored_base_tensor(view, base)
        # An alias does not replace the value that it aliases, so consumers refer to the operator that computed the
        # data.
        if existing_value is None or (existing_value.is_view and existing_value is not base):
            _cache_current_value_of_view(storage, value)
        return value


def _cache_current_value_of_view(storage: Storage, value: TensorValue) -> None:
    if len(storage.current_values) > _MAX_CURRENT_VALUES:
        storage.current_values.clear()
    storage.current_values[value.view] = value


def _find_shared_scan_owner(view: StorageView, base: TensorValue) -> TensorValue | None:
    """Return the value whose scan also applies to `view` if that is only a reshape of `base`, or None."""
    if (
        view.start == base.view.start
        and view.layout.traversal_key == base.view.layout.traversal_key
        and not base.is_transposed
    ):
        return base.scan_owner or base
    return None


def _is_view_within_stored_base_tensor(view: StorageView, base: TensorValue) -> bool:
    """Return whether `view` lies within `base` and the run stores the bytes of `base`."""
    is_within_base = base.view.start <= view.start and view.end <= base.view.end
    return is_within_base and (base.is_stored or (base.scan_owner or base).is_stored)
