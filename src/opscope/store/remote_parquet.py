"""Read single columns of a Parquet file from object storage, and verify the checksum of each byte range."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from opscope.store.local_and_remote_paths import RemotePath, get_file_size

_MIN_RANGED_FILE_BYTES = 1 << 14
_FOOTER_KEY = "_footer"


def compute_parquet_column_byte_ranges(data: pa.Buffer) -> dict[str, list[int]]:
    """Return the start, end and CRC-32 of each column and of the footer of a Parquet file with one row group.

    The result is empty for a small file.
    """
    if data.size < _MIN_RANGED_FILE_BYTES:
        return {}
    file = pq.ParquetFile(pa.BufferReader(data))
    row_group = file.metadata.row_group(0)
    end_offsets = np.cumsum(
        [4, *(row_group.column(column_index).total_compressed_size for column_index in range(row_group.num_columns))]
    ).tolist()
    spans = zip(
        [*file.schema_arrow.names, _FOOTER_KEY], [0, *end_offsets[1:]], [*end_offsets[1:], data.size], strict=True
    )
    return {name: [start, end, zlib.crc32(memoryview(data)[start:end])] for name, start, end in spans}


class RemoteParquetFile:
    """A Parquet file in object storage. One without column ranges is read whole. Damaged data raises ValueError."""

    def __init__(self, file: RemotePath, table_name: str, checksums: dict[str, Any]) -> None:
        self._file, self.size = file, get_file_size(file)
        stored_ranges = checksums.get("parts", {}).get(table_name)
        self._byte_ranges: dict[str, list[int]] = stored_ranges or {
            _FOOTER_KEY: [0, self.size, checksums["crc32"][table_name]]
        }
        if self._byte_ranges[_FOOTER_KEY][1] != self.size:
            raise ValueError(f"{file.name} has the wrong length")

    def _fetch_verified_ranges(self, names: Iterable[str]) -> dict[int, bytes]:
        byte_ranges = [self._byte_ranges[name] for name in names]
        contents = self._file.read_ranges([(start, end) for start, end, _ in byte_ranges]) if byte_ranges else []
        if [zlib.crc32(data) for data in contents] != [checksum for _, _, checksum in byte_ranges]:
            raise ValueError(f"{self._file.name} fails its checksum")
        return {byte_range[0]: data for byte_range, data in zip(byte_ranges, contents, strict=True)}

    def fetch_parquet_column_bytes(self, columns: list[str]) -> pa.Buffer:
        """Return the file's contents, with zeros instead of the columns that are not in `columns`."""
        content = np.zeros(self.size, np.uint8)
        for start, data in self._fetch_verified_ranges(
            name for name in (*columns, _FOOTER_KEY) if name in self._byte_ranges
        ).items():
            content[start : start + len(data)] = np.frombuffer(data, np.uint8)
        return pa.py_buffer(content)

    def read_range(self, start: int, end: int, range_cache: dict[int, bytes]) -> bytes:
        """Return the bytes from `start` to `end`. `range_cache` maps start offsets to fetched ranges, and is
        updated.
        """
        overlapping_ranges = {
            name: byte_range[0]
            for name, byte_range in self._byte_ranges.items()
            if byte_range[0] < end and start < byte_range[1]
        }
        range_cache |= self._fetch_verified_ranges(
            name for name, range_start in overlapping_ranges.items() if range_start not in range_cache
        )
        return b"".join(
            range_cache[range_start][max(start - range_start, 0) : end - range_start]
            for range_start in sorted(overlapping_ranges.values())
        )
