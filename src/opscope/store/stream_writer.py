"""Write one process's stream: rows, tensor bytes and metadata. The caller decides what to record."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack

import pyarrow as pa

from opscope.store import journal, leases, run_layout, schema, segment_files
from opscope.store.append_only_file import AppendOnlyFile
from opscope.store.disk_space_guard import DiskSpaceGuard
from opscope.store.hit_and_summary_events import EventWriter
from opscope.store.stream_metadata_schema import RunMetadata
from opscope.store.tensor_data_writer import TensorDataWriter

_MAX_SEGMENT_JOURNAL_BYTES = 16 << 20
_MAX_SEGMENT_BYTES = 8 << 30
_RESERVE_FILE_BYTES = 1 << 15


class StreamWriter:
    """Every method that writes may raise OSError; what was flushed before stays readable."""

    def __init__(self, stream_directory: Path, rank: int, metadata: RunMetadata, stores_tensors: bool = False) -> None:
        self.stream_directory, self.rank = stream_directory, rank
        self.rows = journal.JournalBuffer()
        self.metadata: RunMetadata = metadata | {"rank": rank, "state": "open", "first_segment": 0}
        self.deferred_open: Callable[[], None] | None = None
        """Creates the stream and calls `open_stream`. It is set for a process that must create no stream unless it does
        work.
        """
        self.was_opened = False
        self._space_guard = DiskSpaceGuard(stream_directory.parent)
        self.events = EventWriter(stream_directory, self._space_guard, self.ensure_open)
        self._lease_descriptor, self._renewal_time = -1, 0.0
        self._tensor_writer = TensorDataWriter(stream_directory, self._space_guard) if stores_tensors else None
        self._earlier_segments_bytes = 0
        self._unsealed_segments: list[int] = []
        self._open_segment(0)

    def open_stream(self, lease_descriptor: int, reserve_bytes: int = 0) -> None:
        """Start writing the stream that `lease_descriptor` locks. No write leaves less than `reserve_bytes` free on
        disk.
        """
        self._lease_descriptor, self.was_opened, self._space_guard.reserve_bytes = lease_descriptor, True, reserve_bytes
        # Arrow loads its modules on first use, which should not be counted in the time of a step.
        journal.decode_journal_to_tables(b"", self.rank)
        self.update_metadata()
        # This file is deleted when the disk is full, to free the space for writing the final metadata.
        (self.stream_directory / "reserve").write_bytes(bytes(_RESERVE_FILE_BYTES))

    def ensure_open(self) -> None:
        if open_stream := self.deferred_open:
            self.deferred_open = None
            open_stream()

    def renew_lease(self) -> None:
        if self.is_open and time.monotonic() > self._renewal_time:
            self._renewal_time = time.monotonic() + leases.RENEWAL_SECONDS
            leases.renew_lease(self._lease_descriptor)

    def _open_segment(self, segment_index: int) -> None:
        self.segment_index = segment_index
        self._journal = AppendOnlyFile(
            segment_files.get_segment_path(self.stream_directory, segment_index, "journal"), self._space_guard
        )
        if self._tensor_writer:
            self._tensor_writer.open_segment(segment_index)
        self._tensor_positions: dict[Any, tuple[int, int]] = {}
        self.rows.reset_row_interners()

    def update_metadata(self, **changes: Unpack[RunMetadata]) -> None:
        self.metadata.update(changes)
        if self.was_opened:
            run_layout.write_json(self.stream_directory / run_layout.METADATA_FILE_NAME, self.metadata)

    @property
    def is_open(self) -> bool:
        return self._lease_descriptor >= 0

    @property
    def size_bytes(self) -> int:
        return (
            self._earlier_segments_bytes
            + self._journal.size
            + (self._tensor_writer.size_bytes if self._tensor_writer else 0)
        )

    @property
    def is_segment_full(self) -> bool:
        return (
            self._journal.size > _MAX_SEGMENT_JOURNAL_BYTES
            or self.size_bytes - self._earlier_segments_bytes > _MAX_SEGMENT_BYTES
        )

    def store_deduplicated_tensor_bytes(self, data: memoryview, deduplication_key: Any) -> tuple[int, int]:
        """Store `data` once per `deduplication_key` and segment, and return its file index and position."""
        assert self._tensor_writer
        self.ensure_open()
        if deduplication_key not in self._tensor_positions:
            self._tensor_positions[deduplication_key] = self._tensor_writer.enqueue_bytes_for_writing(data)
        return self._tensor_positions[deduplication_key]

    def flush(self) -> None:
        """Write the buffered rows if the stream is open. Tensor bytes are written first, so no row refers to missing
        bytes.
        """
        if self.is_open:
            if self._tensor_writer:
                self._tensor_writer.flush()
            self._journal.write(self.rows.take_frame())

    def write_buffered_steps(self) -> None:
        """Write the steps that are buffered in memory. Only a flight recorder buffers any."""

    def create_temporary_run_snapshot(self, temporary_directory: Path) -> Path:
        """Create a run in `temporary_directory` that contains this process's rows so far under `rank`, and return its
        path.
        """
        self.flush()
        alias = self._create_empty_temporary_run(temporary_directory)
        for stream_directory in (
            self.stream_directory,
            *self.stream_directory.parent.glob(f"{self.stream_directory.name}-batch-*"),
        ):
            alias.with_name(alias.name + stream_directory.name.removeprefix(self.stream_directory.name)).symlink_to(
                stream_directory
            )
        return temporary_directory

    def _create_empty_temporary_run(self, temporary_directory: Path) -> Path:
        """Create a run without streams in `temporary_directory`, and return the path that this stream is to have in
        it.
        """
        (temporary_directory / "streams").mkdir(parents=True)
        (temporary_directory / run_layout.MANIFEST_FILE_NAME).write_bytes(
            (self.stream_directory.parents[1] / run_layout.MANIFEST_FILE_NAME).read_bytes()
        )
        return temporary_directory / "streams" / f"rank-{self.rank}"

    def rotate_segment(self, seal: bool) -> None:
        """Close the current segment and start a new one. Pass `seal=False` if it may soon be deleted."""
        self.flush()
        if not self._journal.size:
            return
        self._earlier_segments_bytes = self.size_bytes
        self._journal.close()
        if self._tensor_writer:
            self._tensor_writer.close_segment()
        self._unsealed_segments.append(self.segment_index)
        self._open_segment(self.segment_index + 1)
        if seal:
            self._convert_pending_journals_to_parquet()

    def _convert_pending_journals_to_parquet(self) -> None:
        while self._unsealed_segments:
            self._space_guard.require_free_disk_space(
                segment_files.get_segment_path(self.stream_directory, self._unsealed_segments[0], "journal")
                .stat()
                .st_size
            )
            segment_files.convert_journal_to_parquet(self.stream_directory, self._unsealed_segments[0], self.rank)
            del self._unsealed_segments[0]

    def delete_segments_before(self, segment_index: int) -> None:
        deleted_indices = range(self.metadata["first_segment"], segment_index)
        self.update_metadata(first_segment=segment_index)
        self._unsealed_segments = [index for index in self._unsealed_segments if index >= segment_index]
        self._earlier_segments_bytes -= sum(
            segment_files.delete_segment(self.stream_directory, index) for index in deleted_indices
        )

    def reassign_all_to_step_zero(self) -> None:
        """Reassign all rows written so far to an unfinished step 0."""
        self.rotate_segment(seal=True)
        self._convert_pending_journals_to_parquet()
        for segment_index in segment_files.list_segment_indices(self.stream_directory):
            tables = {
                name: segment_files.read_table(self.stream_directory, segment_index, name)
                for name in schema.TABLE_SCHEMAS
            }
            for name in ("ops", "values", "marks"):
                table = tables[name]
                tables[name] = table.set_column(table.column_names.index("step"), "step", pa.repeat(0, len(table)))
            segment_files.write_tables(self.stream_directory, segment_index, tables | {"steps": tables["steps"][:0]})

    def close(self, **metadata: Unpack[RunMetadata]) -> None:
        self.rotate_segment(seal=False)
        (self.stream_directory / "reserve").unlink(missing_ok=True)
        # Journals are as readable as Parquet files, so a run is complete even if there is no disk space to seal them.
        with contextlib.suppress(OSError):
            self._convert_pending_journals_to_parquet()
        self.metadata.update({"state": "complete", "end_segment": self.segment_index})
        self.update_metadata(**metadata)
        self.release_resources()

    def close_stream_as_incomplete(self, **metadata: Unpack[RunMetadata]) -> None:
        """Stop writing rows, and mark the stream as incomplete if its metadata can still be written."""
        with contextlib.suppress(OSError):
            (self.stream_directory / "reserve").unlink(missing_ok=True)
            self.metadata["state"] = "incomplete"
            self.update_metadata(**metadata)
        self.release_resources()

    def release_resources(self) -> None:
        """Close all files and release the lease, without flushing rows or updating the metadata."""
        self.events.close()
        self._journal.close()
        if self._tensor_writer:
            self._tensor_writer.close()
        if self.is_open:
            os.close(self._lease_descriptor)
            self._lease_descriptor = -1
