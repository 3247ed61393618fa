"""Read one process's stream, whether it is complete, still being written, or truncated."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from opscope.errors import RunError
from opscope.store import hit_and_summary_events, journal, run_layout, schema, segment_files
from opscope.store.local_and_remote_paths import RemotePath, StorageLocation
from opscope.store.note_serialization import deserialize_notes, list_unrecorded_work_notes
from opscope.store.remote_parquet import RemoteParquetFile
from opscope.store.stream_metadata_schema import RunMetadata
from opscope.text.plurals_and_suggestions import format_count

MAX_CACHED_JOURNALS = 8
_CHECKSUM_CHUNK_BYTES = 1 << 20


class SegmentReader:
    """Reads the tables of one segment from its journal or from its Parquet files."""

    def __init__(
        self, stream_directory: StorageLocation, index: int, rank: int, is_live: bool, stored_rank: int
    ) -> None:
        self.stream_directory, self.index, self.rank = stream_directory, index, rank
        self.is_renumbered = rank != stored_rank
        """Whether the column `rank` of its Parquet files differs from `rank`."""
        self._verified_tables: set[str] = set()
        self._live_snapshot: dict[str, pa.Table] | None = None
        # The journal of a live stream grows, and may be deleted before it is accessed, so it is decoded now.
        if is_live:
            with self.translate_read_errors(), suppress(FileNotFoundError):
                self._live_snapshot = self._decode_journal()
        self.is_sealed = not (
            self._live_snapshot
            if is_live
            else segment_files.get_segment_path(stream_directory, index, "journal").exists()
        )

    def _decode_journal(self) -> dict[str, pa.Table]:
        tables = journal.decode_journal_to_tables(
            segment_files.get_segment_path(self.stream_directory, self.index, "journal").read_bytes(), self.rank
        )
        return {name: table.cast(schema.TABLE_SCHEMAS[name]) for name, table in tables.items()}

    @contextmanager
    def translate_read_errors(self) -> Iterator[None]:
        """Convert errors from reading the segment's files to RunError."""
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError, AttributeError, pa.ArrowException) as error:
            raise RunError(f"segment {self.index} of {self.stream_directory} is damaged: {error}") from error

    @cached_property
    def _checksums(self) -> dict[str, Any]:
        return run_layout.read_json(segment_files.get_segment_path(self.stream_directory, self.index, "json"))

    def verify_table_file_checksum(self, table_name: str) -> Path:
        """Verify the checksum of the local Parquet file of `table_name` once, and return its path."""
        assert isinstance(self.stream_directory, Path)
        path, checksum = segment_files.get_table_path(self.stream_directory, self.index, table_name), 0
        if table_name not in self._verified_tables:
            with self.translate_read_errors(), path.open("rb") as file:
                while data := file.read(_CHECKSUM_CHUNK_BYTES):
                    checksum = zlib.crc32(data, checksum)
                if checksum != self._checksums["crc32"][table_name]:
                    raise ValueError(f"{path.name} fails its checksum")
            self._verified_tables.add(table_name)
        return path

    def open_remote_table(self, table_name: str) -> RemoteParquetFile:
        assert isinstance(self.stream_directory, RemotePath)
        return RemoteParquetFile(
            segment_files.get_table_path(self.stream_directory, self.index, table_name), table_name, self._checksums
        )

    def read_table(self, table_name: str, columns: list[str] | None = None) -> pa.Table:
        with self.translate_read_errors():
            requested_schema = pa.schema(
                [
                    schema.TABLE_SCHEMAS[table_name].field(column)
                    for column in columns or schema.TABLE_SCHEMAS[table_name].names
                ]
            )
            if not self.is_sealed:
                return (self._live_snapshot or _decode_journal_cached(self))[table_name].select(requested_schema.names)
            if isinstance(self.stream_directory, RemotePath):
                content = self.open_remote_table(table_name).fetch_parquet_column_bytes(requested_schema.names)
                table = segment_files.parse_parquet_table(pa.BufferReader(content), requested_schema.names)
            else:
                self.verify_table_file_checksum(table_name)
                table = segment_files.read_table(self.stream_directory, self.index, table_name, requested_schema.names)
            for name in schema.OPTIONAL_COLUMNS.get(table_name, ()):
                if name in requested_schema.names and name not in table.column_names:
                    table = table.append_column(name, pa.nulls(len(table), pa.string()))
            table = table.select(requested_schema.names).cast(requested_schema)
            if self.is_renumbered and "rank" in requested_schema.names:
                ranks = pa.repeat(self.rank, len(table)).cast(requested_schema.field("rank").type)
                return table.set_column(requested_schema.names.index("rank"), requested_schema.field("rank"), ranks)
            return table


_decode_journal_cached = lru_cache(MAX_CACHED_JOURNALS)(SegmentReader._decode_journal)
"""The cache is bounded: every rank of a killed job leaves a journal, and together they would not fit in memory."""


class StreamReader:
    """The metadata and segments of one stream. `state` is complete, incomplete (recording stopped early), killed, or
    live.
    """

    def __init__(self, path: StorageLocation, rank: int) -> None:
        """`rank` is the one that the run assigns, and -1 for a stream that has none."""
        self.path = path
        is_locked = run_layout.is_stream_locked(path)
        segment_indices = segment_files.list_segment_indices(path)
        has_started = segment_indices or (path / run_layout.METADATA_FILE_NAME).exists()
        self.rank = rank
        named_rank = int(path.name.split("-")[1]) if path.name.startswith("rank-") else None
        self.metadata: RunMetadata = {
            "rank": named_rank or 0,
            "state": "open",
            "first_segment": 0,
            "notes": [],
            "options": {},
        }
        if has_started:
            self.metadata.update(run_layout.read_metadata_file(path / run_layout.METADATA_FILE_NAME))
        self.notes = deserialize_notes(self.metadata)
        self.unobserved_work = list_unrecorded_work_notes(self.metadata)
        if named_rank not in (None, self.metadata["rank"]):
            raise RunError(f"{path} is damaged: it holds the stream of rank {self.metadata['rank']}")
        self.has_saved_tensors = hit_and_summary_events.get_saved_tensor_path(path, 0).parent.exists()
        self.is_worker = self.metadata.get("worker", False)
        self.state: str = self.metadata["state"]
        if self.state == "open":
            self.state = "live" if is_locked else "killed"
        first_index = self.metadata["first_segment"]
        segment_indices = [index for index in segment_indices if index >= first_index]
        end_index = self.metadata.get("end_segment", segment_indices[-1] + 1 if segment_indices else first_index)
        if len(segment_indices) != end_index - first_index:
            raise RunError(
                f"{path} is damaged: it should hold {format_count(end_index - first_index, 'segment')}, and holds "
                f"{len(segment_indices)}"
            )
        self.segments = [
            SegmentReader(path, index, self.rank, is_locked, self.metadata["rank"]) for index in segment_indices
        ]
