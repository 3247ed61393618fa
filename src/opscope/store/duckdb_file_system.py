"""A read-only file system through which DuckDB reads a run's tables.

DuckDB's `allowed_paths` grants write access as well as read access, so it is never given a real path.
"""

import os
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from opscope.errors import RunError
from opscope.store.stream_reader import SegmentReader

RangeReader = Callable[[int, int], bytes]


class _ReadOnlyTableFile(AbstractBufferedFile):
    def __init__(self, file_system: "TableFileSystem", path: str, read_range: RangeReader) -> None:
        self._read_range = read_range
        # Not `threading.local`: on DuckDB's threads, Python's thread state may not last from `seek` to `read`.
        self._positions_by_thread: dict[int, int] = {}
        super().__init__(file_system, path, cache_type="none")

    @property
    def loc(self) -> int:
        """The file position. DuckDB 2 calls `seek` and then `read` on one file from several threads."""
        return self._positions_by_thread.get(threading.get_ident(), 0)

    @loc.setter
    def loc(self, position: int) -> None:
        self._positions_by_thread[threading.get_ident()] = position

    def _fetch_range(self, start: int, end: int) -> bytes:
        try:
            return self._read_range(start, end)
        except RunError as error:
            self.fs.failure = error
            raise


class TableFileSystem(AbstractFileSystem):
    protocol, cachable = "opscope", False

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[str, tuple[int, Callable[[], RangeReader]]] = {}
        self._lock = threading.Lock()
        self.failure: RunError | None = None
        """The last error from reading a table, which DuckDB would report as an error in the query."""

    def _register_virtual_parquet_file(self, size: int, create_reader: Callable[[], RangeReader]) -> str:
        with self._lock:
            path = f"{len(self._files)}.parquet"
            self._files[path] = size, create_reader
        return f"{self.protocol}://{path}"

    def register_local_file_url(self, path: Path) -> str:
        """Return the URL under which DuckDB can read `path`."""

        def read_range(start: int, end: int) -> bytes:
            with path.open("rb") as file:
                return os.pread(file.fileno(), end - start, start)

        return self._register_virtual_parquet_file(path.stat().st_size, lambda: read_range)

    def register_remote_table_url(self, segment: SegmentReader, table_name: str) -> str:
        """Return the URL of the table `table_name` in object storage. Each range that is read is verified."""

        def create_reader() -> RangeReader:
            range_cache: dict[int, bytes] = {}

            def read_range(start: int, end: int) -> bytes:
                with segment.translate_read_errors():
                    return segment.open_remote_table(table_name).read_range(start, end, range_cache)

            return read_range

        with segment.translate_read_errors():
            return self._register_virtual_parquet_file(segment.open_remote_table(table_name).size, create_reader)

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        if (path := self._strip_protocol(path)) not in self._files:
            raise FileNotFoundError(path)
        return {"name": path, "type": "file", "size": self._files[path][0]}

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(0, UTC)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> _ReadOnlyTableFile:
        if mode != "rb":
            raise PermissionError(f"cannot open {path} with mode {mode!r}: a run's tables are read-only")
        return _ReadOnlyTableFile(self, path, self._files[path][1]())
