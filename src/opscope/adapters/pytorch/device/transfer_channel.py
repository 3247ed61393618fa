"""Batched asynchronous transfers from one device stream to the host.

Data is first written to a staging buffer on the program's stream, which orders the write before any later write to the
tensor or reuse of its memory. A side stream then copies the buffer to pinned memory.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opscope.adapters.pytorch.device.dispatch_suppression import DispatchSuppressor
from opscope.adapters.pytorch.private_api import get_data_pointer, view_as_numpy

BATCH_BYTES = 8 << 20
MAX_IN_FLIGHT_BATCHES = 8
# The open batch is lost if the device hangs, so it is submitted after this many transfers.
_MAX_TRANSFERS_PER_BATCH = 128
_ALIGNMENT_BYTES = 64
_EMPTY_BUFFER = memoryview(bytearray(1))[:0]

ByteChunks = list[memoryview | bytearray]


class TensorTransfer:
    """The data transferred for one tensor. It may span several batches."""

    __slots__ = ("element_chunks", "on_completion", "row_chunks")

    def __init__(self, on_completion: Callable[[memoryview, memoryview], None]) -> None:
        """`on_completion` receives the row bytes and the element bytes, which are valid only during the call."""
        self.on_completion = on_completion
        self.row_chunks: ByteChunks = []
        self.element_chunks: ByteChunks = []


def _merge_into_owned_buffer(chunks: ByteChunks) -> bytearray:
    """Concatenate `chunks` into a `bytearray`. A leading `bytearray` is extended in place, so no byte is copied
    twice.
    """
    buffer = chunks[0] if isinstance(chunks[0], bytearray) else bytearray(chunks[0])
    for chunk in chunks[1:]:
        buffer += chunk
    return buffer


def _join_chunks(chunks: ByteChunks) -> memoryview:
    return memoryview(chunks[0] if len(chunks) == 1 else _merge_into_owned_buffer(chunks)) if chunks else _EMPTY_BUFFER


class _TransferBatch:
    def __init__(self, device: torch.device, event: Any) -> None:
        self.staging_buffer = torch.empty(BATCH_BYTES, dtype=torch.uint8, device=device)
        self.pinned_buffer = torch.empty(
            BATCH_BYTES, dtype=torch.uint8, pin_memory=bool(event) and device.type != "cpu"
        )
        self.host_view = view_as_numpy(self.pinned_buffer).data
        self.address = get_data_pointer(self.staging_buffer)
        self.event = event
        self.used_bytes = 0
        # Byte ranges of the buffer, each with its destination list, and the transfers that end in this batch.
        self.ranges: deque[tuple[ByteChunks, int, int]] = deque()
        self.transfers: deque[TensorTransfer] = deque()

    def deliver_batch_bytes_to_callbacks(self) -> None:
        """Distribute the received bytes, call `on_completion` of the finished transfers, and reset the batch."""
        filled_lists = []
        while self.ranges:
            chunks, start, end = self.ranges.popleft()
            chunks.append(self.host_view[start:end])
            filled_lists.append(chunks)
        while self.transfers:
            transfer = self.transfers.popleft()
            transfer.on_completion(_join_chunks(transfer.row_chunks), _join_chunks(transfer.element_chunks))
            del transfer.row_chunks[:], transfer.element_chunks[:]
        for chunks in filled_lists:
            if chunks:  # Its transfer continues in the next batch, and this buffer will be reused.
                chunks[:] = [_merge_into_owned_buffer(chunks)]
        self.used_bytes = 0


class TransferChannel:
    """`copy_tensor_to_staging_buffer`, `submit_batch` and `collect_batches` run operators, so call them inside
    `suppress_dispatch`.
    """

    def __init__(
        self,
        device: torch.device,
        stream: Any,
        wait_for_event: Callable[[Any], None],
        suppress_dispatch: DispatchSuppressor,
    ) -> None:
        """`stream` is None on a device without streams, where each batch is a blocking copy."""
        self.device, self.stream, self._wait_for_event, self.suppress_dispatch = (
            device,
            stream,
            wait_for_event,
            suppress_dispatch,
        )
        self._device_module = torch.get_device_module(device)
        self._copy_stream = None if stream is None else self._device_module.Stream()
        self._open_batch: _TransferBatch | None = None
        self._in_flight_batches: deque[_TransferBatch] = deque()
        self._free_batches: list[_TransferBatch] = []

    @property
    def is_idle(self) -> bool:
        return self._open_batch is None and not self._in_flight_batches

    def _get_batch_with_capacity(self, byte_count: int) -> _TransferBatch:
        batch = self._open_batch
        if batch and batch.used_bytes + byte_count <= BATCH_BYTES:
            return batch
        with self.suppress_dispatch():
            if batch:
                self.submit_batch()
            self.collect_batches(MAX_IN_FLIGHT_BATCHES - 1)
            needs_new_batch = not self._free_batches
            self._open_batch = (
                _TransferBatch(self.device, self._copy_stream and self._device_module.Event())
                if needs_new_batch
                else self._free_batches.pop()
            )
        return self._open_batch

    def reserve_bytes(self, chunks: ByteChunks, byte_count: int) -> int:
        """Reserve `byte_count` bytes, at most `BATCH_BYTES`, and return their device address.

        Fill them before the next reservation. They are appended to `chunks` once the batch reaches the host.
        """
        batch = self._get_batch_with_capacity(byte_count)
        start, batch.used_bytes = batch.used_bytes, batch.used_bytes + byte_count + -byte_count % _ALIGNMENT_BYTES
        batch.ranges.append((chunks, start, start + byte_count))
        return batch.address + start

    def cancel_last_staging_reservation(self) -> None:
        """Discard the last reservation, which could not be filled."""
        self._get_batch_with_capacity(0).ranges.pop()

    def copy_tensor_to_staging_buffer(self, chunks: ByteChunks, flat_tensor: Tensor) -> None:
        data_bytes = flat_tensor.view(torch.uint8)
        for chunk in data_bytes.split(BATCH_BYTES) if len(data_bytes) > BATCH_BYTES else (data_bytes,):
            address, batch = self.reserve_bytes(chunks, len(chunk)), self._get_batch_with_capacity(0)
            batch.staging_buffer.narrow(0, address - batch.address, len(chunk)).copy_(chunk)

    def append_transfer_to_open_batch(self, transfer: TensorTransfer) -> None:
        """Mark `transfer` as ending in the open batch."""
        batch = self._get_batch_with_capacity(0)
        batch.transfers.append(transfer)
        if len(batch.transfers) >= _MAX_TRANSFERS_PER_BATCH:
            with self.suppress_dispatch():
                self.submit_batch()

    def submit_batch(self) -> None:
        """Start copying the open batch to the host."""
        if (batch := self._open_batch) is None:
            return
        source, target = batch.staging_buffer[: batch.used_bytes], batch.pinned_buffer[: batch.used_bytes]
        if self._copy_stream is None:
            target.copy_(source)
        else:
            self._copy_stream.wait_stream(self.stream)
            with self._device_module.stream(self._copy_stream):
                target.copy_(source, non_blocking=True)
            batch.event.record(self._copy_stream)
        self._open_batch = None
        self._in_flight_batches.append(batch)

    def collect_batches(self, max_in_flight: int = MAX_IN_FLIGHT_BATCHES) -> None:
        """Process the completed batches, and wait for others until at most `max_in_flight` remain."""
        while self._in_flight_batches:
            event = self._in_flight_batches[0].event
            if event and not event.query():
                if len(self._in_flight_batches) <= max_in_flight:
                    return
                self._wait_for_event(event)
            self._in_flight_batches[0].deliver_batch_bytes_to_callbacks()
            self._free_batches.append(self._in_flight_batches.popleft())


def wait_for_event_with_timeout(event: Any, timeout_seconds: float) -> bool:
    """Return whether `event` completes within `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not event.query():
        if time.monotonic() > deadline:
            return False
        time.sleep(0)
    return True
