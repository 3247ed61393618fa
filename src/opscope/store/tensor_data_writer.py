"""Write tensor bytes to disk on background threads.

The kernel serializes the writes to each file, at a fraction of memory bandwidth. Bytes are therefore copied to a
bounded pool of chunks, and several threads each append chunks to a separate file.
"""

import mmap
import os
import threading
from pathlib import Path
from queue import LifoQueue, Queue

from opscope.store import segment_files
from opscope.store.append_only_file import AppendOnlyFile
from opscope.store.disk_space_guard import DiskSpaceGuard
from opscope.store.signal_mask import block_signals

ALIGNMENT_BYTES = 64
_CHUNK_BYTES = 1 << 21
_MAX_CHUNKS = 96
_MAX_FILES = 4


class _FileWriterThread:
    """Appends queued chunks to one file, and returns them to the pool."""

    def __init__(self, free_chunks: LifoQueue[mmap.mmap]) -> None:
        self.file: AppendOnlyFile
        self.size_bytes = 0
        self.error: OSError | None = None
        self.pending_chunks: Queue[tuple[mmap.mmap, int] | None] = Queue()
        self._free_chunks = free_chunks
        with block_signals():
            threading.Thread(target=self._write_pending_chunks, name="opscope-tensors", daemon=True).start()

    def _write_pending_chunks(self) -> None:
        while item := self.pending_chunks.get():
            chunk, length = item
            try:
                if self.error is None:
                    self.file.write(memoryview(chunk)[:length])
            except OSError as error:
                self.error = error
            self._free_chunks.put(chunk)
            self.pending_chunks.task_done()


class TensorDataWriter:
    """Distributes the tensor bytes of a segment over several files, each with a writer thread."""

    def __init__(self, stream_directory: Path, space_guard: DiskSpaceGuard) -> None:
        self._stream_directory, self._space_guard = stream_directory, space_guard
        self._owner_pid = os.getpid()
        # Last in, first out, so that a chunk takes up memory only if the disk falls behind.
        self._free_chunks: LifoQueue[mmap.mmap] = LifoQueue()
        for _ in range(_MAX_CHUNKS):
            self._free_chunks.put(mmap.mmap(-1, _CHUNK_BYTES, mmap.MAP_PRIVATE))
        self._workers = [_FileWriterThread(self._free_chunks) for _ in range(min(os.cpu_count() or 1, _MAX_FILES))]
        self._current_chunk = self._free_chunks.get()
        self._filled_bytes = self._worker_index = 0
        self._may_switch_worker = False

    def open_segment(self, segment_index: int) -> None:
        self.size_bytes = self._worker_index = 0
        for file_index, worker in enumerate(self._workers):
            worker.file, worker.size_bytes = (
                AppendOnlyFile(
                    segment_files.get_segment_tensor_file_path(self._stream_directory, segment_index, file_index),
                    self._space_guard,
                ),
                0,
            )

    def enqueue_bytes_for_writing(self, data: memoryview) -> tuple[int, int]:
        """Queue `data` for writing, and return its file index and its position in that file."""
        if self._may_switch_worker:
            self._enqueue_chunk_for_writer_thread()
            backlogs = [worker.pending_chunks.unfinished_tasks for worker in self._workers]
            self._worker_index, self._may_switch_worker = backlogs.index(min(backlogs)), False
        worker = self._workers[self._worker_index]
        position, padding = worker.size_bytes, bytes(-len(data) % ALIGNMENT_BYTES)
        for remaining_data in (data, padding) if padding else (data,):
            while len(remaining_data) >= (capacity_bytes := _CHUNK_BYTES - self._filled_bytes):
                self._copy_to_chunk(worker, remaining_data[:capacity_bytes])
                self._enqueue_chunk_for_writer_thread()
                remaining_data, self._may_switch_worker = remaining_data[capacity_bytes:], True
            self._copy_to_chunk(worker, remaining_data)
        return self._worker_index, position

    def _copy_to_chunk(self, worker: _FileWriterThread, data: memoryview | bytes) -> None:
        length = len(data)
        self._current_chunk[self._filled_bytes : self._filled_bytes + length] = data
        self._filled_bytes += length
        self.size_bytes += length
        worker.size_bytes += length

    def _enqueue_chunk_for_writer_thread(self) -> None:
        worker = self._workers[self._worker_index]
        if worker.error:
            raise worker.error
        if self._filled_bytes:
            filled_chunk, self._current_chunk, self._filled_bytes = (
                (self._current_chunk, self._filled_bytes),
                self._free_chunks.get(),
                0,
            )
            worker.pending_chunks.put(filled_chunk)

    def flush(self) -> None:
        """Return once every byte is in its file."""
        self._enqueue_chunk_for_writer_thread()
        for worker in self._workers:
            worker.pending_chunks.join()
            if worker.error:
                raise worker.error

    def close_segment(self) -> None:
        for worker in self._workers:
            if os.getpid() == self._owner_pid:  # A forked child has none of the threads.
                worker.pending_chunks.join()
            worker.file.close()

    def close(self) -> None:
        self.close_segment()
        for worker in self._workers if os.getpid() == self._owner_pid else ():
            worker.pending_chunks.put(None)
        self._workers, self._free_chunks = [], LifoQueue()
