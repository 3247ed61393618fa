"""The flight recorder's stream writer, which buffers the last steps in memory and writes them on request."""

from collections import deque
from pathlib import Path
from typing import Any

from opscope.store import run_layout, segment_files
from opscope.store.stream_metadata_schema import RunMetadata
from opscope.store.stream_writer import StreamWriter
from opscope.store.tensor_data_writer import ALIGNMENT_BYTES


class _BufferedStep:
    def __init__(self) -> None:
        self.journal_frames: list[bytes] = []
        self.tensor_chunks: list[bytes] = []
        self.size_bytes = self.tensor_bytes = 0
        self.segment_index: int | None = None

    def append_to_segment(self, stream_directory: Path, segment_index: int) -> None:
        for path, chunks in (
            (segment_files.get_segment_tensor_file_path(stream_directory, segment_index, 0), self.tensor_chunks),
            (segment_files.get_segment_path(stream_directory, segment_index, "journal"), self.journal_frames),
        ):
            if chunks:
                with path.open("ab") as file:
                    file.writelines(chunks)


class FlightRecorderWriter(StreamWriter):
    """Stores each step as one segment, whose index is assigned when the step is written to disk."""

    def __init__(
        self, stream_directory: Path, rank: int, metadata: RunMetadata, max_steps: int, max_bytes: int
    ) -> None:
        super().__init__(stream_directory, rank, metadata)
        self._steps = deque([_BufferedStep()], maxlen=max_steps + 1)
        self._max_bytes = max_bytes
        self._earlier_steps_bytes = 0
        self._is_writing_through = False

    @property
    def size_bytes(self) -> int:
        return self._steps[-1].size_bytes

    @property
    def is_segment_full(self) -> bool:
        return False

    def _count_bytes_and_evict_oldest_steps(self, byte_count: int) -> None:
        """Add `byte_count` to the size of the current step, and evict the oldest steps while the total exceeds the
        limit.
        """
        self._steps[-1].size_bytes += byte_count
        while len(self._steps) > 1 and self._earlier_steps_bytes + self.size_bytes > self._max_bytes:
            self._earlier_steps_bytes -= self._steps.popleft().size_bytes

    def store_deduplicated_tensor_bytes(self, data: memoryview, deduplication_key: Any) -> tuple[int, int]:
        if deduplication_key not in self._tensor_positions:
            step, padding = self._steps[-1], bytes(-len(data) % ALIGNMENT_BYTES)
            self._count_bytes_and_evict_oldest_steps(len(data) + len(padding))
            self._tensor_positions[deduplication_key] = 0, step.tensor_bytes
            step.tensor_chunks += [bytes(data), padding]
            step.tensor_bytes += len(data) + len(padding)
        return self._tensor_positions[deduplication_key]

    def flush(self) -> None:
        if frame := self.rows.take_frame():
            self._count_bytes_and_evict_oldest_steps(len(frame))
            self._steps[-1].journal_frames.append(frame)
        if self._is_writing_through:
            self._write_buffered_step_to_segment(self._steps[-1])

    def _write_buffered_step_to_segment(self, step: _BufferedStep) -> None:
        if step.journal_frames:
            self.ensure_open()
            self._space_guard.require_free_disk_space(sum(map(len, step.journal_frames + step.tensor_chunks)))
        if step.journal_frames and step.segment_index is None:
            step.segment_index, self.segment_index = self.segment_index, self.segment_index + 1
            self._unsealed_segments.append(step.segment_index)
        if step.segment_index is not None:
            step.append_to_segment(self.stream_directory, step.segment_index)
            step.journal_frames, step.tensor_chunks = [], []

    def write_buffered_steps(self) -> None:
        """Write all buffered steps. The rest of the current step is written on each flush."""
        while len(self._steps) > 1:
            self._write_buffered_step_to_segment(self._steps.popleft())
        self._is_writing_through = True
        self.flush()

    def rotate_segment(self, seal: bool) -> None:
        self.flush()
        if self._is_writing_through:
            self._steps.pop()
        if self._is_writing_through or self._steps[-1].journal_frames:
            self._steps.append(_BufferedStep())
            self._earlier_steps_bytes = sum(step.size_bytes for step in self._steps)
            self._tensor_positions, self._is_writing_through = {}, False
            self.rows.reset_row_interners()

    def delete_segments_before(self, segment_index: int) -> None:
        self._steps = deque([self._steps[-1]], self._steps.maxlen)

    def reassign_all_to_step_zero(self) -> None:
        self.rotate_segment(seal=False)
        self.delete_segments_before(self.segment_index)

    def create_temporary_run_snapshot(self, temporary_directory: Path) -> Path:
        self.flush()
        if self._is_writing_through:
            return super().create_temporary_run_snapshot(temporary_directory)
        stream_directory = self._create_empty_temporary_run(temporary_directory)
        stream_directory.mkdir()
        run_layout.write_json(stream_directory / run_layout.METADATA_FILE_NAME, self.metadata)
        for segment_index, step in enumerate(step for step in self._steps if step.journal_frames):
            segment_files.get_segment_path(stream_directory, segment_index, "journal").write_bytes(
                b"".join(step.journal_frames)
            )
        return temporary_directory
