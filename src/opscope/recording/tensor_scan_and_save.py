"""Scan tensor values, and store their bytes if the options request it."""

import ctypes
import math
import struct
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np

from opscope.dtypes import DTYPES, get_array_dtype
from opscope.recording.options import RecordingOptions
from opscope.recording.scan_future import ScanFuture, ShardPosition
from opscope.recording.tensor_storage_and_view_types import TensorLayout, TensorRef, TensorValue
from opscope.scan.cpu_scanner import CpuScanner, ScanPlan
from opscope.scan.record_format import COUNT_FIELDS, STATISTIC_FIELDS
from opscope.store import schema
from opscope.store.journal import pack_scan
from opscope.store.op_and_tensor import Statistics
from opscope.store.schema import NO_DATA
from opscope.store.stream_writer import StreamWriter

_PYBUF_READ = 0x100
_create_memoryview = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_STATISTICS_STRUCT = struct.Struct(f"<{len(STATISTIC_FIELDS)}d{len(COUNT_FIELDS)}qQ")
_TENSOR_FRACTION_OF_SIZE_LIMIT = 0.9
_STORED_DATA_FORMATS = (schema.STRIDED, schema.PACKED)
_NON_FINITE_COUNTS_OFFSET = 8 * len(STATISTIC_FIELDS)  # The counts of NaN, +Inf and -Inf.
_COUNTS_AND_HASH = slice(_NON_FINITE_COUNTS_OFFSET, _STATISTICS_STRUCT.size)


def has_non_finite(record: bytes | ScanFuture | None) -> bool:
    """Return whether the scan `record` counts a NaN or an Inf. A `ScanFuture` is waited for."""
    if isinstance(record, ScanFuture):
        record = record.wait_for_scan_record()
    return record is not None and any(record[_NON_FINITE_COUNTS_OFFSET : _NON_FINITE_COUNTS_OFFSET + 24])


def _copy_contiguous_bytes(address: int, layout: TensorLayout) -> memoryview:
    """Return the bytes of the strided tensor at `address` in row-major order."""
    element_dtype = np.dtype((np.void, layout.itemsize))
    strides = [stride * layout.itemsize for stride in layout.row.strides]
    view: np.ndarray = np.ndarray(
        layout.row.shape, element_dtype, _create_memoryview(address, layout.extent_bytes, _PYBUF_READ), 0, strides
    )
    return view.flatten().view(np.uint8).data


def unpack_scan_record_statistics(record: bytes | ScanFuture) -> Statistics:
    fields = _STATISTICS_STRUCT.unpack_from(bytes(record))
    measures = fields[:5] if fields[0] == fields[0] else (None,) * 5
    return Statistics(*(*measures, fields[5], *fields[len(STATISTIC_FIELDS) :]))


def copy_tensor_elements_to_array(tensor_ref: TensorRef) -> np.ndarray | None:
    """Return a row-major copy of the elements of `tensor_ref`, or None if they are unreadable."""
    layout, content = tensor_ref.view.layout, tensor_ref.content
    if content is None or callable(content):
        return content and np.array(content())
    dtype = DTYPES[layout.row.dtype].numpy_dtype
    return (
        np.frombuffer(_copy_contiguous_bytes(content, layout), dtype) if layout.nbytes else np.empty(0, dtype)
    ).reshape(layout.row.shape)


class AsyncScanner(Protocol):
    """The interface through which an adapter scans tensors on an accelerator."""

    def start_scan(self, future: ScanFuture, tensor_ref: TensorRef) -> bool:
        """Start a scan of the current content of `tensor_ref`. Return False if it must be copied to the host
        instead.
        """

    def collect_finished_device_scans(self) -> None:
        """Complete the futures whose results are ready, without waiting. Any thread may call this."""

    def wait_for_scans(self, timeout_seconds: float | None = None) -> None:
        """Complete every pending future, or those that are ready within `timeout_seconds`."""


class TensorCapture:
    """Scans tensors on the host or on a device, and writes their scan records and bytes to the stream."""

    def __init__(self, writer: StreamWriter, options: RecordingOptions) -> None:
        self.scanner = CpuScanner()
        self.device_scanner: AsyncScanner | None = None
        self.omitted_tensor_count = self._pending_bytes = 0
        self._writer = writer
        self._rows = writer.rows
        self.stores_tensors = options.tensors
        self.references_source_files = False
        """Whether tensor bytes stay in the files of an imported dump, which the run only indexes."""
        self._max_tensor_bytes = math.inf if options.max_tensor is None else options.max_tensor
        self._max_total_bytes = (
            None if options.size_limit_bytes is None else options.size_limit_bytes * _TENSOR_FRACTION_OF_SIZE_LIMIT
        )

    def collect_finished_device_scans(self) -> None:
        """Store the results of the device scans that have finished, without waiting."""
        if self.device_scanner:
            self.device_scanner.collect_finished_device_scans()

    def wait_for_scans(self, timeout_seconds: float | None = None) -> None:
        """Wait for every pending device scan. Call this before the run is read, and before a segment ends."""
        if self.device_scanner:
            self.device_scanner.wait_for_scans(timeout_seconds)

    def compute_scan_record(self, value: TensorValue, tensor_ref: TensorRef) -> bytes:
        """Scan `tensor_ref` synchronously in the element order of the scan owner of `value`, and return the record
        without storing it.
        """
        if type(tensor_ref.content) is not int and self.device_scanner:
            future = ScanFuture(self.device_scanner.wait_for_scans, value.is_transposed)
            if self.device_scanner.start_scan(future, tensor_ref):
                return bytes(future)
        return self._scan_on_host(value, tensor_ref)[0]

    def _scan_on_host(self, value: TensorValue, tensor_ref: TensorRef) -> tuple[bytes, np.ndarray | None]:
        """Return the scan record, and the host copy of the elements if one was made."""
        content = tensor_ref.content
        if type(content) is int:
            return self.scanner.scan_memory(content, (value.scan_owner or value).view.layout.scan_plan), None  # type: ignore[arg-type]
        assert callable(content)
        host_copy = np.ascontiguousarray(content().T if value.is_transposed else content()).reshape(-1)
        return self.scanner.scan_memory(
            host_copy.ctypes.data, ScanPlan(get_array_dtype(host_copy), host_copy.shape, (1,))
        ), host_copy

    def contains_non_finite(self, tensor_ref: TensorRef) -> bool:
        return tensor_ref.content is not None and has_non_finite(
            self.compute_scan_record(TensorValue(-1, tensor_ref.view, 0), tensor_ref)
        )

    def has_content_changed(self, value: TensorValue, tensor_ref: TensorRef) -> bool:
        """Return whether `tensor_ref` differs from the earlier scan of `value`. False if there is no earlier scan."""
        previous_record = (value.scan_owner or value).scan_record
        if tensor_ref.content is None or previous_record is None:
            return False
        current_record = self.compute_scan_record(value, tensor_ref)
        # Only the counts and the hash are bit-identical between the CPU and device kernels.
        return bytes(previous_record)[_COUNTS_AND_HASH] != current_record[_COUNTS_AND_HASH]

    def scan_and_store_tensor_value(self, value: TensorValue, tensor_ref: TensorRef, store_data: bool = True) -> None:
        """Scan `tensor_ref` and write the record for `value`, with its bytes if `store_data` and `stores_tensors` are
        set.
        """
        content = tensor_ref.content
        if content is None:
            return
        scan_owner, rows = value.scan_owner or value, self._rows
        if type(content) is int:
            record, host_copy = self.scanner.scan_memory(content, scan_owner.view.layout.scan_plan), None  # type: ignore[arg-type]
        elif self._start_device_scan(value, tensor_ref, store_data):
            return
        else:
            record, host_copy = self._scan_on_host(value, tensor_ref)
        scan_owner.scan_record = record
        if self.stores_tensors and store_data:
            rows.scans += pack_scan(scan_owner.id, *self._write_tensor_bytes(scan_owner, content, host_copy))
        else:
            rows.scans += pack_scan(scan_owner.id, NO_DATA, -1, -1)
        rows.records += record

    def _start_device_scan(
        self, value: TensorValue, tensor_ref: TensorRef, store_data: bool, shard_position: ShardPosition | None = None
    ) -> bool:
        """Start an asynchronous scan on the device. Return False if the tensor must be scanned on the host."""
        if self.device_scanner is None:
            return False
        scan_owner, should_store = value.scan_owner or value, self.stores_tensors and store_data
        data_format = self._choose_tensor_storage_format(scan_owner) if should_store else NO_DATA
        future = ScanFuture(
            self.device_scanner.wait_for_scans,
            value.is_transposed,
            data_format in _STORED_DATA_FORMATS,
            shard_position,
            partial(self._store_device_scan_result, scan_owner, data_format),
        )
        if not self.device_scanner.start_scan(future, tensor_ref):
            return False
        scan_owner.scan_record = future
        if should_store:
            self._mark_tensor_stored_or_omitted(scan_owner, data_format)
        self._pending_bytes += scan_owner.view.layout.nbytes * future.needs_elements
        return True

    def _store_device_scan_result(
        self, scan_owner: TensorValue, data_format: int, future: ScanFuture, element_bytes: memoryview
    ) -> None:
        scan_owner.scan_record = record = bytes(future)
        layout, data_location = scan_owner.view.layout, (-1, -1)
        if future.needs_elements:
            self._pending_bytes -= layout.nbytes
            data_location = self._writer.store_deduplicated_tensor_bytes(element_bytes, (record, layout.traversal_key))
        self._rows.scans += pack_scan(scan_owner.id, data_format, *data_location)
        self._rows.records += record

    def scan_shard(
        self,
        value: TensorValue,
        tensor_ref: TensorRef,
        first_position: int,
        strides: Sequence[int],
        local_record: bytes | ScanFuture,
    ) -> None:
        """Write a copy of the shard's `local_record`, with the sketch and the hash for its position in the full
        tensor.
        """
        if self._start_device_scan(value, tensor_ref, False, ShardPosition(first_position, tuple(strides))):
            return
        from opscope.scan.shard_hash_and_sketch import compute_shard_global_hash_and_sketch

        elements = copy_tensor_elements_to_array(tensor_ref)
        assert elements is not None
        self.add_scan_record(
            value, compute_shard_global_hash_and_sketch(bytes(local_record), elements, first_position, strides)
        )

    def add_scan_record(self, value: TensorValue, record: bytes) -> None:
        """Write a precomputed scan `record` for `value`, without tensor bytes."""
        scan_owner = value.scan_owner or value
        scan_owner.scan_record = record
        self._rows.scans += pack_scan(scan_owner.id, NO_DATA, -1, -1)
        self._rows.records += record

    def _choose_tensor_storage_format(self, value: TensorValue) -> int:
        """Return the format in which the run stores the bytes of `value`, or `NO_DATA` if a size limit excludes
        them.
        """
        layout = value.view.layout
        if self.references_source_files or (value.is_stored and not layout.row.note):
            return schema.IN_SOURCE
        exceeds_size_limit = (
            self._max_total_bytes is not None
            and self._writer.size_bytes + self._pending_bytes + layout.nbytes > self._max_total_bytes
        )
        if exceeds_size_limit or layout.nbytes > self._max_tensor_bytes:
            return NO_DATA
        return schema.STRIDED if layout.is_stored_strided else schema.PACKED

    def _mark_tensor_stored_or_omitted(self, value: TensorValue, data_format: int) -> None:
        """Count `value` as omitted, or set its `is_stored` flag, according to `data_format`."""
        if data_format == NO_DATA:
            self.omitted_tensor_count += 1
        elif data_format != schema.IN_SOURCE:
            value.is_stored = value.view.layout.is_dense and not value.view.layout.row.note

    def _write_tensor_bytes(
        self, value: TensorValue, address: object, host_copy: np.ndarray | None
    ) -> tuple[int, int, int]:
        """Write the bytes of `value` if its data format requires it. Return the format and their location, or -1,
        -1.
        """
        layout, data_format = value.view.layout, self._choose_tensor_storage_format(value)
        self._mark_tensor_stored_or_omitted(value, data_format)
        if data_format not in _STORED_DATA_FORMATS:
            return data_format, -1, -1
        if host_copy is not None or not layout.nbytes:
            data_bytes = memoryview(b"") if host_copy is None else host_copy.view(np.uint8).data
            return schema.PACKED, *self._writer.store_deduplicated_tensor_bytes(
                data_bytes, (value.scan_record, layout.row.dtype, layout.nbytes)
            )
        assert isinstance(address, int)
        data_bytes = (
            _create_memoryview(address, layout.extent_bytes, _PYBUF_READ)
            if data_format == schema.STRIDED
            else _copy_contiguous_bytes(address, layout)
        )
        return data_format, *self._writer.store_deduplicated_tensor_bytes(
            data_bytes, (value.scan_record, layout.traversal_key)
        )
