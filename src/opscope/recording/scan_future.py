"""Asynchronous scans, which an accelerator computes while the program continues."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class ShardPosition(NamedTuple):
    """The location of a shard in the full tensor."""

    first_position: int
    """The row-major index of the shard's first element."""
    strides: tuple[int, ...]
    """The strides of the full tensor."""


@dataclass(slots=True, eq=False)
class ScanFuture:
    """A scan record that may not be available yet. `bytes(future)` returns the record, and waits for the device if
    necessary.
    """

    wait_for_scans: Callable[[], None]
    """Completes every pending future of the device scanner."""
    is_transposed: bool
    needs_elements: bool = False
    shard_position: ShardPosition | None = None
    on_completion: Callable[["ScanFuture", memoryview], None] | None = None
    """Called with this future and the element bytes in their stored format, once the result is set."""
    record: bytes | None = None

    def set_result(self, record: bytes, element_bytes: memoryview) -> None:
        """Store `record` and pass `element_bytes` to `on_completion`."""
        self.record, callback, self.on_completion = record, self.on_completion, None
        if callback:
            callback(self, element_bytes)

    def wait_for_scan_record(self) -> bytes | None:
        """Return the scan record, or None if the device has failed."""
        if self.record is None:
            self.wait_for_scans()
        return self.record

    def __bytes__(self) -> bytes:
        if (record := self.wait_for_scan_record()) is None:
            raise RuntimeError("the device failed before it returned the scan record")
        return record
