"""Encode and decode a segment's journal: append-only rows of integers, cheap to write, in checksummed frames."""

import json
import struct
import zlib
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from opscope.scan.record_format import COUNT_FIELDS, SCAN_RECORD_DTYPE, STATISTIC_FIELDS
from opscope.store import schema

_TABLE_FIELDS = {
    "ops": (
        *("id", "step", "CallRow", "CallSite", "GraphNodeRow", "ExecutionContextRow"),
        *("forward", "random_state", "start_ns", "duration_ns", "inputs", "outputs"),
    ),
    "values": ("id", "step", "op", "slot", "origin", "LayoutRow", "storage", "offset", "scan", "transposed", "sources"),
    "scans": ("id", "data", "file", "position"),
    "marks": ("value", "step", "after", "AnnotationRow"),
    "steps": ("step", "ended_by", "end_ns"),
    "checks": ("op", "slot", *schema.CHECK_MEASURES),
}
pack_op, pack_value, pack_scan, pack_mark, pack_step, pack_check = (
    struct.Struct("<" + "".join("d" if field in schema.CHECK_MEASURES else "q" for field in fields)).pack
    for fields in _TABLE_FIELDS.values()
)

_INTERNED_ROW_TYPES: tuple[Any, ...] = (
    schema.CallRow,
    schema.CallSite,
    schema.GraphNodeRow,
    schema.ExecutionContextRow,
    schema.LayoutRow,
    schema.AnnotationRow,
)
_ENUM_FIELDS = {"origin": schema.ORIGINS, "data": schema.DATA_LAYOUTS, "ended_by": schema.STEP_END_REASONS}
_LIST_FIELDS = ("inputs", "outputs", "sources")
_SECTION_NAMES = (*_TABLE_FIELDS, "records", *_LIST_FIELDS, "shared")
_SECTION_SIZES_STRUCT = struct.Struct(f"<{len(_SECTION_NAMES)}I")
_CHECKSUMS_STRUCT = struct.Struct("<2I")


class RowInterner(dict[Any, int]):
    """Assigns an index to each distinct tuple, so that a journal row stores one integer instead of several strings.

    An object with a `row` attribute represents that tuple, and is faster to look up.
    """

    def __init__(self) -> None:
        self.unwritten_rows: list[tuple[Any, ...]] = []

    def __missing__(self, row: Any) -> int:
        self.unwritten_rows.append(getattr(row, "row", row))
        self[row] = index = len(self)
        return index


class JournalBuffer:
    """The rows that have not been written to the journal file yet."""

    def __init__(self) -> None:
        self.ops, self.values, self.scans, self.marks, self.steps, self.checks, self.records = (
            bytearray() for _ in range(7)
        )
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.sources: list[int] = []
        self.reset_row_interners()

    def reset_row_interners(self) -> None:
        self._interners = [RowInterner() for _ in _INTERNED_ROW_TYPES]
        self.calls, self.sites, self.nodes, self.contexts, self.layouts, self.labels = self._interners

    def take_frame(self) -> bytes:
        """Return the buffered rows as one frame and clear the buffer. Return b"" if there are no rows."""
        sections = [getattr(self, name) for name in _SECTION_NAMES[:-1]]
        if not any(sections):
            return b""
        # A file name may hold lone surrogates, which UTF-8 and hence Arrow cannot.
        interned_json = json.dumps([rows.unwritten_rows for rows in self._interners], ensure_ascii=False).encode(
            errors="replace"
        )
        encoded_sections = [
            *(array("q", section).tobytes() if isinstance(section, list) else section for section in sections),
            interned_json,
        ]
        body, sizes = b"".join(encoded_sections), _SECTION_SIZES_STRUCT.pack(*map(len, encoded_sections))
        for rows in (*sections, *(rows.unwritten_rows for rows in self._interners)):
            del rows[:]
        return sizes + _CHECKSUMS_STRUCT.pack(zlib.crc32(sizes), zlib.crc32(body)) + body


def _iter_verified_journal_frames(journal: bytes) -> Iterator[list[memoryview]]:
    remaining_bytes = memoryview(journal)
    while len(remaining_bytes) >= _SECTION_SIZES_STRUCT.size + _CHECKSUMS_STRUCT.size:
        sizes_checksum, body_checksum = _CHECKSUMS_STRUCT.unpack_from(remaining_bytes, _SECTION_SIZES_STRUCT.size)
        if zlib.crc32(remaining_bytes[: _SECTION_SIZES_STRUCT.size]) != sizes_checksum:
            raise ValueError("a frame header fails its checksum")
        sizes = _SECTION_SIZES_STRUCT.unpack_from(remaining_bytes)
        remaining_bytes = remaining_bytes[_SECTION_SIZES_STRUCT.size + _CHECKSUMS_STRUCT.size :]
        if len(remaining_bytes) < sum(sizes):
            return  # The writer was stopped in the middle of this frame.
        if zlib.crc32(remaining_bytes[: sum(sizes)]) != body_checksum:
            raise ValueError("a frame fails its checksum")
        sections = []
        for size in sizes:
            sections.append(remaining_bytes[:size])
            remaining_bytes = remaining_bytes[size:]
        yield sections


def _decode_scan_columns(records: bytes) -> dict[str, pa.Array]:
    scans = np.frombuffer(records, SCAN_RECORD_DTYPE)
    columns = {name: pa.array(scans[name], mask=np.isnan(scans[name])) for name in STATISTIC_FIELDS}
    columns |= {name: pa.array(scans[name], mask=scans[name] < 0) for name in COUNT_FIELDS}
    is_imported = np.isnan(scans["sketch_norm"])  # Another tool's statistics come with no hash and no sketch.
    columns["hash"] = pa.array(scans["hash"], mask=is_imported)
    has_mask = scans["nan"] + scans["pos_inf"] + scans["neg_inf"] + scans["near_limit"] > 0
    for name, is_valid in (("sketch", ~is_imported), ("mask_sketch", has_mask & ~is_imported)):
        arrow_type = schema.TABLE_SCHEMAS["scans"].field(name).type
        columns[name] = pa.Array.from_buffers(
            arrow_type, len(scans), [pa.array(is_valid).buffers()[1], pa.py_buffer(scans[name].tobytes())]
        )
    return columns


def _take_dictionary_encoded(choices: pa.Array, indices: Any) -> pa.Array:
    # Parquet stores strings dictionary-encoded, so expanding them for each row would be wasted work.
    return (choices.dictionary_encode() if choices.type == pa.string() else choices).take(indices)


def _decode_interned_columns(
    fields: Sequence[str], rows: list[list[Any]], row_indices: np.ndarray, table_schema: pa.Schema
) -> dict[str, Any]:
    indices = pa.array(row_indices)
    # The rows of earlier releases end before the optional columns.
    padded_rows = [row + [None] * (len(fields) - len(row)) for row in rows]
    return {
        field: _take_dictionary_encoded(
            pa.array([row[field_index] for row in padded_rows], table_schema.field(field).type), indices
        )
        for field_index, field in enumerate(fields)
    }


def decode_journal_to_tables(journal: bytes, rank: int) -> dict[str, pa.Table]:
    """Decode all complete frames into tables with dictionary-encoded strings. Raise ValueError for a damaged frame."""
    frames = list(_iter_verified_journal_frames(journal))
    sections = {name: b"".join(frame[i] for frame in frames) for i, name in enumerate(_SECTION_NAMES[:-1])}
    additions = json.loads(b"[" + b",".join(frame[-1] for frame in frames) + b"]")
    interned_rows = {
        row_type.__name__: (row_type._fields, [row for frame_additions in additions for row in frame_additions[i]])
        for i, row_type in enumerate(_INTERNED_ROW_TYPES)
    }
    tables = {}
    for name, fields in _TABLE_FIELDS.items():
        table_schema = schema.TABLE_SCHEMAS[name]
        rows = np.frombuffer(sections[name], "<i8").reshape(-1, len(fields))
        columns = _decode_scan_columns(sections["records"]) if name == "scans" else {}
        columns["rank"] = np.full(len(rows), rank)
        for field, raw_values in zip(fields, rows.T, strict=True):
            if field in interned_rows:
                columns |= _decode_interned_columns(*interned_rows[field], raw_values, table_schema)
            elif field in _ENUM_FIELDS:
                columns[field] = _take_dictionary_encoded(pa.array(_ENUM_FIELDS[field], pa.string()), raw_values)
            elif field in schema.CHECK_MEASURES:
                columns[field] = raw_values.view("<f8")
            elif field in _LIST_FIELDS:
                list_offsets = np.concatenate([[0], np.cumsum(raw_values)]).astype(np.int32)
                columns[field] = pa.ListArray.from_arrays(list_offsets, np.frombuffer(sections[field], "<i8"))
            else:
                columns[field] = raw_values > 0 if field == "transposed" else pa.array(raw_values, mask=raw_values < 0)
        tables[name] = pa.table([columns[column] for column in table_schema.names], table_schema.names)
    return tables
