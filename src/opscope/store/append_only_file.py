"""An append-only file that is created on the first write."""

import os
from pathlib import Path

from opscope.store.disk_space_guard import DiskSpaceGuard


class AppendOnlyFile:
    """Writes are unbuffered, so that a forked child cannot flush its parent's data."""

    def __init__(self, path: Path, space_guard: DiskSpaceGuard) -> None:
        self._path, self._space_guard = path, space_guard
        self._descriptor: int | None = None
        self.size = 0

    def write(self, data: bytes | bytearray | memoryview) -> None:
        data = memoryview(data)
        if data and self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        while data and self._descriptor is not None:
            written_bytes = os.write(self._descriptor, data[: self._space_guard.grant_disk_write_quota(len(data))])
            self.size += written_bytes
            data = data[written_bytes:]

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
