"""Read .npy, .npz and .safetensors files that a program saved as a dump. Each array is an operator with one output."""

import io
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from opscope.errors import DumpError
from opscope.formats import zip_reader
from opscope.formats.arrays.npy_file import load_npy, read_npy_header
from opscope.formats.binary_io import decode_array_from_bytes, read_bytes, wrap_read_errors_with_path
from opscope.formats.dump_reader_options_and_result import ImportOptions, ParsedDump
from opscope.formats.importer.directory_listing import DirectoryListing
from opscope.formats.importer.file_grouping import (
    RankAndStep,
    group_steps_by_rank,
    make_natural_sort_key,
    parse_rank_and_step,
    suppress_damaged_file_error,
)
from opscope.recording.dump_item_types import DumpedOperator, TensorSource
from opscope.store.schema import GraphNodeRow
from opscope.store.tensor_note_codes import format_unreadable_tensor_note

SAVED_TENSOR_TYPE = "saved.tensor"
SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_MAX_SAFETENSORS_HEADER_BYTES = 100_000_000
"""The limit that the safetensors format specifies."""
_NPY_PREFIX_BYTES = 1 << 17

_SafetensorsSize = Annotated[int, msgspec.Meta(ge=0)]


class _SafetensorsEntry(msgspec.Struct):
    dtype: str
    shape: list[_SafetensorsSize]
    data_offsets: tuple[_SafetensorsSize, _SafetensorsSize]


class _SavedArray(NamedTuple):
    relative_path: str
    """The path in the dump, without its suffix and the components that name a step or a rank."""
    key: str | None
    tensor_source: TensorSource


def _load_npz_member(member: zip_reader.ZipMember) -> np.ndarray:
    source_name = f"{member.info.filename} in {member.path}"
    with wrap_read_errors_with_path(source_name):
        data = member.read_zip_member_bytes()
        prefix = io.BytesIO(data[:_NPY_PREFIX_BYTES])
        return read_npy_header(prefix, len(data), source_name).decode_array_from_buffer(data, prefix.tell())  # type: ignore[arg-type]


def _list_npz_arrays(file: Path) -> dict[str | None, TensorSource]:
    npy_members = [member for member in zip_reader.list_zip_members(file) if member.info.filename.endswith(".npy")]
    tensor_sources: dict[str | None, TensorSource] = {
        member.info.filename[:-4]: TensorSource(partial(_load_npz_member, member)) for member in npy_members
    }
    if len(tensor_sources) < len(npy_members):
        raise ValueError("two of its arrays have the same name")
    return tensor_sources


def _load_safetensors_entry(file: Path, key: str, entry: _SafetensorsEntry, data_offset: int) -> np.ndarray:
    with wrap_read_errors_with_path(f"{key} in {file}"):
        begin, end = entry.data_offsets
        return decode_array_from_bytes(
            read_bytes(file, data_offset + begin, end - begin), SAFETENSORS_DTYPES[entry.dtype], entry.shape
        )


def _list_safetensors_arrays(file: Path) -> dict[str | None, TensorSource]:
    header_length = int.from_bytes(read_bytes(file, 0, 8), "little")
    if header_length > _MAX_SAFETENSORS_HEADER_BYTES:
        raise ValueError(f"it claims a header of {header_length:,} bytes")
    try:
        header = msgspec.json.decode(read_bytes(file, 8, header_length), type=dict[str, msgspec.Raw])
        entries = {
            key: msgspec.json.decode(raw, type=_SafetensorsEntry)
            for key, raw in header.items()
            if key != "__metadata__"
        }
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"its header is damaged: {error}") from error
    expected_offset = 0
    for begin, end in sorted(entry.data_offsets for entry in entries.values()):
        if not expected_offset == begin <= end:
            raise ValueError(f"its tensors overlap, or leave a gap, at byte {expected_offset:,} of its data")
        expected_offset = end
    return {
        key: TensorSource(partial(_load_safetensors_entry, file, key, entry, 8 + header_length))
        if entry.dtype in SAFETENSORS_DTYPES
        else TensorSource(note=format_unreadable_tensor_note(f"{entry.dtype[:20]} of the shape {entry.shape[:32]}"))
        for key, entry in sorted(entries.items(), key=lambda pair: make_natural_sort_key(pair[0]))
    }


_LISTERS_BY_SUFFIX: dict[str, Callable[[Path], dict[str | None, TensorSource]]] = {
    "npy": lambda file: {None: TensorSource(partial(load_npy, file))},
    "npz": _list_npz_arrays,
    "safetensors": _list_safetensors_arrays,
}


def _generate_operator_per_saved_array(saved_arrays: list[_SavedArray]) -> Iterator[DumpedOperator]:
    """Yield one operator for each of `saved_arrays`.

    A key that is unique across files is used alone as the name, so that it matches however the arrays were split into
    files.
    """
    name_counts = Counter(saved_array.key or saved_array.relative_path for saved_array in saved_arrays)
    for file, key, tensor_source in sorted(
        saved_arrays, key=lambda saved_array: make_natural_sort_key(saved_array.relative_path)
    ):
        qualified_name = "/".join(filter(None, (file, key)))
        tensor_source.name = key if key and name_counts[key] == 1 else qualified_name
        yield DumpedOperator(SAVED_TENSOR_TYPE, [], [tensor_source], GraphNodeRow(qualified_name))


def read_dump(path: Path, listing: DirectoryListing, import_options: ImportOptions) -> ParsedDump | None:
    """Return the array files in `listing` as a dump, or None if there are none."""
    steps: dict[RankAndStep, list[_SavedArray]] = {}
    notes: list[str] = []
    is_single_file, has_files = path.is_file(), False
    for directory, names in listing.items():
        directory_position = parse_rank_and_step(directory, path)
        for name in names:
            stem, _, suffix = name.rpartition(".")
            if not stem or (list_arrays := _LISTERS_BY_SUFFIX.get(suffix := suffix.lower())) is None:
                continue
            has_files = True
            if suffix == "npy":
                position, parts = directory_position[0], (*directory_position[1], stem)
            else:  # An archive is equivalent to a directory of arrays, so its name may specify a step.
                position, parts = parse_rank_and_step(directory / stem, directory / stem if is_single_file else path)
            with suppress_damaged_file_error(import_options, notes), wrap_read_errors_with_path(directory / name):
                saved_arrays = [_SavedArray("/".join(parts), *pair) for pair in list_arrays(directory / name).items()]
                steps.setdefault(position, []).extend(saved_arrays)
    if not has_files:
        return None
    if not (array_count := sum(map(len, steps.values()))):
        raise DumpError(" ".join([f"{path} contains no array.", *notes[:1]]))
    return ParsedDump(
        "array directory",
        "arrays",
        group_steps_by_rank(steps, _generate_operator_per_saved_array),
        array_count,
        is_partial=True,
        notes=notes,
    )
