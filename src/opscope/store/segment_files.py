"""The files of a segment: a journal while it is written, Parquet tables once it is sealed, and tensor bytes."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from opscope.store import journal, run_layout, schema
from opscope.store.local_and_remote_paths import StorageLocation, StorageLocationT
from opscope.store.remote_parquet import compute_parquet_column_byte_ranges


def get_segment_path(stream_directory: StorageLocationT, segment_index: int, suffix: str) -> StorageLocationT:
    return stream_directory / f"{segment_index:06}.{suffix}"


def get_table_path(stream_directory: StorageLocationT, segment_index: int, table_name: str) -> StorageLocationT:
    return get_segment_path(stream_directory, segment_index, f"{table_name}.parquet")


def get_segment_tensor_file_path(
    stream_directory: StorageLocationT, segment_index: int, file_index: int
) -> StorageLocationT:
    return get_segment_path(stream_directory, segment_index, f"{file_index}.bin")


def list_segment_indices(stream_directory: StorageLocation) -> list[int]:
    stems = (
        file.name.partition(".")[0] for file in stream_directory.iterdir() if file.suffix in (".journal", ".parquet")
    )
    return sorted({int(stem) for stem in stems if stem.isdecimal()})


def _write_table(file: Path, table_name: str, table: pa.Table) -> tuple[int, dict[str, list[int]]]:
    """Write `table` as Parquet, and return the CRC-32 of the file and the byte ranges of its columns."""
    content = pa.BufferOutputStream()
    pq.write_table(
        table,
        content,
        use_dictionary=[field.name for field in schema.TABLE_SCHEMAS[table_name] if field.type == pa.string()],
        compression="none" if table_name == "scans" else "snappy",  # Sketches and statistics do not compress.
        write_statistics=["id", "step"],
        store_schema=False,
        row_group_size=len(table) or 1,
    )
    data = content.getvalue()
    file.write_bytes(data)
    return zlib.crc32(data), compute_parquet_column_byte_ranges(data)


def write_tables(stream_directory: Path, segment_index: int, tables: Mapping[str, pa.Table]) -> None:
    written = {
        table_name: _write_table(get_table_path(stream_directory, segment_index, table_name), table_name, table)
        for table_name, table in tables.items()
    }
    checksums = {table_name: checksum for table_name, (checksum, _) in written.items()}
    column_ranges = {table_name: column_ranges for table_name, (_, column_ranges) in written.items() if column_ranges}
    run_layout.write_json(
        get_segment_path(stream_directory, segment_index, "json"), {"crc32": checksums, "parts": column_ranges}
    )


def parse_parquet_table(file: Any, columns: list[str] | None) -> pa.Table:
    # Pre-buffering starts a thread, which aborts the process if it frees a Python buffer during interpreter shutdown.
    return pq.ParquetFile(file, pre_buffer=False).read(columns, use_threads=False)


def read_table(
    stream_directory: Path, segment_index: int, table_name: str, columns: list[str] | None = None
) -> pa.Table:
    with get_table_path(stream_directory, segment_index, table_name).open("rb") as file:
        return parse_parquet_table(file, columns)


def convert_journal_to_parquet(stream_directory: Path, segment_index: int, rank: int) -> None:
    """Convert the segment's journal to Parquet tables. Readers prefer the journal, so it is deleted last."""
    journal_path = get_segment_path(stream_directory, segment_index, "journal")
    try:
        write_tables(stream_directory, segment_index, journal.decode_journal_to_tables(journal_path.read_bytes(), rank))
    except OSError:
        for table_name in schema.TABLE_SCHEMAS:
            get_table_path(stream_directory, segment_index, table_name).unlink(missing_ok=True)
        raise
    journal_path.unlink()


def delete_segment(stream_directory: Path, segment_index: int) -> int:
    """Delete a segment, and return the bytes freed."""
    freed_bytes = 0
    for file in list(stream_directory.glob(get_segment_path(stream_directory, segment_index, "*").name)):
        freed_bytes += file.stat().st_size
        file.unlink()
    return freed_bytes
