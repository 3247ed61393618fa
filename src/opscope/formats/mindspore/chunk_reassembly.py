"""Reassemble Ascend dump files from the interleaved DumpChunk structs that its callback delivers."""

import io
import os
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

import numpy as np

from opscope.errors import DumpError, UsageError
from opscope.formats.dump_reader_options_and_result import DumpedStep, ImportOptions, ParsedDump, UnobservedWorkNote
from opscope.formats.importer.directory_listing import DirectoryListing, list_files
from opscope.formats.mindspore.ascend_dump_file_parser import is_ascend_file_name
from opscope.recording.dump_item_types import DumpedOperator, DumpItem
from opscope.text.plurals_and_suggestions import format_count

_CHUNK_HEADER = struct.Struct("<4096sIIqi")
_PADDING_BYTES = 4
"""The data starts at offset 4116 but the struct's size is 4120, so a writer that uses the size emits 4 extra bytes."""
_READ_BLOCK_BYTES = 1 << 20
_MAX_UNFINISHED_FILES = 100_000
_MAX_PATH_DEPTH = 64


class _DumpChunkHeader(NamedTuple):
    name: str
    size: int
    is_last: bool


def _parse_chunk_header(header: bytes) -> _DumpChunkHeader | None:
    """Return the parsed `header`, or None if it is not a valid DumpChunk."""
    if len(header) != _CHUNK_HEADER.size:
        return None
    name_field, size, is_last, offset, _ = _CHUNK_HEADER.unpack(header)
    name, terminator, _ = name_field.partition(b"\0")
    return (
        _DumpChunkHeader(os.fsdecode(name), size, bool(is_last))
        if name and terminator and is_last < 2 and offset >= -1
        else None
    )


def _iter_stream_byte_blocks(stream: BinaryIO, size: int) -> Iterator[bytes]:
    """Yield the next `size` bytes of `stream` in blocks. A pipe may return fewer bytes than requested."""
    while size and (block := stream.read(min(size, _READ_BLOCK_BYTES))):
        size -= len(block)
        yield block


def _read_chunk_headers(stream: BinaryIO) -> Iterator[_DumpChunkHeader]:
    """Yield each chunk header in `stream`. The caller must read the chunk's data before requesting the next header."""
    previous = None
    while header := b"".join(_iter_stream_byte_blocks(stream, _CHUNK_HEADER.size)):
        chunk = _parse_chunk_header(header)
        if chunk is None and previous:
            if len(header) == _PADDING_BYTES:
                return
            chunk = _parse_chunk_header(
                header[_PADDING_BYTES:] + b"".join(_iter_stream_byte_blocks(stream, _PADDING_BYTES))
            )
        if chunk is None:
            description = f"the chunk after one of {previous.name!r}" if previous else "a chunk"
            raise DumpError(f"{description} is truncated, or is not a DumpChunk")
        yield (previous := chunk)


def _resolve_safe_chunk_output_path(output_directory: Path, name: str) -> Path:
    """Return the path for the chunk file `name`. Raises DumpError if it exists or is outside `output_directory`."""
    parts = [part for part in PurePosixPath(name).parts if part.strip("/")]
    output_path = output_directory.joinpath(*parts)
    if (
        not 0 < len(parts) <= _MAX_PATH_DEPTH
        or ".." in parts
        or not Path(os.path.realpath(output_path)).is_relative_to(output_directory)
    ):
        raise DumpError(f"the chunk's file name {name!r} does not resolve to a file inside the output directory")
    if os.path.lexists(output_path):
        raise DumpError(f"{output_path} already exists and was not replaced")
    return output_path


def _assemble_files_from_chunks(
    streams: Iterable[BinaryIO], output_directory: Path, temporary_directory: Path
) -> list[Path]:
    unfinished_paths: dict[str, Path] = {}
    completed_paths: list[Path] = []
    for stream in streams:
        for chunk in _read_chunk_headers(stream):
            if chunk.name not in unfinished_paths:
                _resolve_safe_chunk_output_path(output_directory, chunk.name)
                if len(unfinished_paths) >= _MAX_UNFINISHED_FILES:
                    raise DumpError(f"over {_MAX_UNFINISHED_FILES:,} files are incomplete at the same time")
                unfinished_paths[chunk.name] = temporary_directory / str(len(completed_paths) + len(unfinished_paths))
            # As in MindSpore, chunks are appended in arrival order and their offsets are ignored.
            with unfinished_paths[chunk.name].open("ab") as file:
                if (written_bytes := sum(map(file.write, _iter_stream_byte_blocks(stream, chunk.size)))) < chunk.size:
                    raise DumpError(
                        f"a chunk of {chunk.name!r} claims {format_count(chunk.size, 'byte')}, and has "
                        f"{written_bytes:,}"
                    )
            if chunk.is_last:
                output_path = _resolve_safe_chunk_output_path(output_directory, chunk.name)
                output_path.parent.mkdir(parents=True, exist_ok=True)
                completed_paths.append(unfinished_paths.pop(chunk.name).rename(output_path))
    if unfinished_paths:
        description = format_count(
            len(unfinished_paths), "file is missing its last chunk:", "files are missing their last chunks, including"
        )
        raise DumpError(f"{description} {next(iter(unfinished_paths))!r}")
    return completed_paths


def reassemble_chunks(chunks: Iterable[bytes] | BinaryIO | bytes, out: str | os.PathLike[str]) -> list[Path]:
    """Write the files contained in Ascend's DumpChunk structs, and return their paths in order of completion.

    `chunks` yields the bytes of one struct at a time, or is a binary stream of structs. Each file is written to its
    path below `out`, and appears only when it is complete. No file is replaced, and files completed before an error are
    kept.
    """
    if isinstance(chunks, str | os.PathLike | io.TextIOBase):
        raise UsageError("reassemble_chunks takes the chunks themselves, or a file that is open in the mode 'rb'")
    sources = [chunks] if isinstance(chunks, bytes | bytearray | memoryview) or hasattr(chunks, "read") else chunks
    streams = (source if hasattr(source, "read") else io.BytesIO(source) for source in sources)
    output_directory = Path(out).expanduser().resolve()
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".opscope-", dir=output_directory) as temporary_directory:
            return _assemble_files_from_chunks(streams, output_directory, Path(temporary_directory))  # type: ignore[arg-type]
    except OSError as error:
        raise DumpError(f"cannot reassemble chunks in {output_directory}: {error}") from error


def _load_keeping_directory_alive(_directory: object, load: Callable[[], np.ndarray]) -> np.ndarray:
    """Call `load`. Binding `_directory` to this function keeps the temporary directory alive."""
    return load()


def _bind_temporary_directory_to_loaders(temporary_directory: object, items: Iterable[DumpItem]) -> Iterator[DumpItem]:
    """Yield `items` with loaders that keep `temporary_directory` alive for as long as a tensor can be read from it."""
    for item in items:
        for tensor_source in (*item.inputs, *item.outputs) if isinstance(item, DumpedOperator) else ():
            tensor_source.load = tensor_source.load and partial(
                _load_keeping_directory_alive, temporary_directory, tensor_source.load
            )
        yield item


def read_dump(path: Path, listing: DirectoryListing, import_options: ImportOptions) -> ParsedDump | None:
    """Read `path` as a file of chunks, or return None unless its first chunk has the name of an Ascend dump file."""
    from opscope.formats.mindspore import dump_tree_reader as mindspore

    if not path.is_file():
        return None
    with path.open("rb") as stream:
        first_chunk = _parse_chunk_header(stream.read(_CHUNK_HEADER.size))
        if first_chunk is None or not is_ascend_file_name(PurePosixPath(first_chunk.name).name):
            return None
        stream.seek(0)
        temporary_directory, notes = tempfile.TemporaryDirectory(prefix="opscope-"), []
        try:
            reassemble_chunks(stream, temporary_directory.name)
        except DumpError as error:
            if not import_options.skip_damaged:
                temporary_directory.cleanup()
                raise DumpError(f"cannot read {path}: {error}") from error
            notes.append(UnobservedWorkNote(f"Left unrecorded: {error}"))
    dump = mindspore.read_dump(
        Path(temporary_directory.name), list_files(Path(temporary_directory.name)), import_options
    )
    if dump is None:
        raise DumpError(f"{path} contains no complete file")
    dump.notes += notes
    dump.ranks = {
        rank: (
            DumpedStep(step_index, _bind_temporary_directory_to_loaders(temporary_directory, items))
            for step_index, items in steps
        )
        for rank, steps in dump.ranks.items()
    }
    return dump
