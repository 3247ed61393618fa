"""Read MindSpore's summary event files. They use TensorBoard's record framing, but different protobuf messages."""

import io
import math
import re
import struct
import warnings
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from opscope.errors import DumpError
from opscope.formats.binary_io import get_file_size, read_bytes, validate_shape, wrap_read_errors_with_path
from opscope.formats.dump_reader_options_and_result import ImportOptions, ParsedDump
from opscope.formats.importer.directory_listing import DirectoryListing
from opscope.formats.importer.file_grouping import (
    RankAndStep,
    group_steps_by_rank,
    make_natural_sort_key,
    suppress_damaged_file_error,
)
from opscope.formats.protobuf_class_builder import build_protobuf_message_classes, parse_protobuf_message
from opscope.store.hit_and_summary_events import Summary
from opscope.text.plurals_and_suggestions import format_count

_EVENT_FILE_PATTERN = re.compile(r".*\.out\.events\.summary\.[0-9]+\.([0-9]{1,9})\..*", re.S)
_RECORD_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
_MAX_PIXELS = 1 << 26


@cache
def _get_event_message_class() -> Any:
    return build_protobuf_message_classes(
        "proto2",
        Event="1 wall_time double, 2 step int64, 5 summary Values",
        Values="1 value Value*",
        Value="1 tag bytes, 3 scalar float, 4 image Image, 8 tensor Tensor, 9 histogram Histogram",
        Image="4 png bytes",
        Tensor="1 dims int64*, 3 float_data float*",
        Histogram="1 buckets Bucket*",
        Bucket="1 left double, 2 width double, 3 count int64",
    )["Event"]


def is_event_file_name(name: str) -> bool:
    return bool(_EVENT_FILE_PATTERN.fullmatch(name))


def parse_event_file_rank(name: str) -> int:
    match = _EVENT_FILE_PATTERN.fullmatch(name)
    return int(match[1]) if match else 0


def _compute_masked_crc32c(data: bytes) -> int:
    import google_crc32c

    crc = int(google_crc32c.value(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _read_checksummed_event_records(
    file: Path, import_options: ImportOptions, notes: list[str]
) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and payload of each record. After a damaged length field, no later record can be located."""
    with (
        suppress_damaged_file_error(import_options, notes),
        wrap_read_errors_with_path(file),
        file.open("rb") as stream,
    ):
        file_size = get_file_size(stream)
        while record_header := stream.read(_RECORD_HEADER.size):
            offset = stream.tell()
            length, checksum = (
                _RECORD_HEADER.unpack(record_header) if len(record_header) == _RECORD_HEADER.size else (file_size, None)
            )
            if checksum not in (None, _compute_masked_crc32c(record_header[:8])):
                raise ValueError(
                    f"the length of the record at byte {offset - _RECORD_HEADER.size:,} fails its checksum"
                )
            if offset + length + _CHECKSUM_BYTES > file_size:
                notes.append(f"The last record of {file.name} is truncated and was skipped.")
                return
            payload = stream.read(length)
            with suppress_damaged_file_error(import_options, notes), wrap_read_errors_with_path(file):
                if int.from_bytes(stream.read(_CHECKSUM_BYTES), "little") != _compute_masked_crc32c(payload):
                    raise ValueError(f"the record at byte {offset - _RECORD_HEADER.size:,} fails its checksum")
                yield offset, payload


def _decode_png_to_array(image: Any) -> np.ndarray:
    from PIL import Image

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            decoded_image = Image.open(io.BytesIO(image.png), formats=["PNG"])
        if decoded_image.width * decoded_image.height > _MAX_PIXELS:
            raise ValueError(f"it has over {_MAX_PIXELS:,} pixels")
        pixels = np.asarray(
            decoded_image if decoded_image.mode in ("L", "RGB", "RGBA") else decoded_image.convert("RGB")
        )
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError("it is not a readable PNG") from error
    return pixels.reshape(1, decoded_image.height, decoded_image.width, -1)


def _decode_histogram(histogram: Any) -> np.ndarray:
    rows = [(bucket.left, bucket.left + bucket.width, bucket.count) for bucket in histogram.buckets]
    return np.array(rows or [(0, 0, 0)], np.float64)


def _decode_summary_tensor_protobuf(tensor: Any) -> np.ndarray:
    """Return the tensor as float32, which MindSpore writes regardless of the original dtype."""
    shape = validate_shape(tensor.dims)
    if len(tensor.float_data) != math.prod(shape):
        raise ValueError(f"it has {format_count(len(tensor.float_data), 'value')} for the shape {list(shape)}")
    return np.array(tensor.float_data, np.float32).reshape(shape)


_DECODERS_BY_KIND = {
    "scalar": partial(np.array, dtype=np.float32),
    "image": _decode_png_to_array,
    "histogram": _decode_histogram,
    "tensor": _decode_summary_tensor_protobuf,
}


def _parse_summaries_from_event(
    file: Path, payload: bytes, import_options: ImportOptions, notes: list[str]
) -> list[Summary]:
    summaries = []
    with suppress_damaged_file_error(import_options, notes):
        event = parse_protobuf_message(_get_event_message_class(), payload, file)
        for value in event.summary.value:
            tag, kind = value.tag.decode(errors="replace"), next(filter(value.HasField, _DECODERS_BY_KIND), None)
            if kind is None:
                note = f"The summary {tag!r} was skipped: it is not a scalar, image, histogram or tensor."
                notes += [note] * (note not in notes[-10:])
                continue
            with (
                suppress_damaged_file_error(import_options, notes),
                wrap_read_errors_with_path(f"the {kind} {tag!r} of step {event.step} in {file}"),
            ):
                values = _DECODERS_BY_KIND[kind](getattr(value, kind))  # type: ignore[operator]
                summaries.append(
                    Summary(tag, kind, event.step, parse_event_file_rank(file.name), event.wall_time, [values])
                )
    return summaries


def read_summaries(
    file: Path,
    import_options: ImportOptions = ImportOptions(),  # noqa: B008
    notes: list[str] | None = None,
) -> Iterator[Summary]:
    """Yield the summaries of `file` in file order. Append a note to `notes` for anything that is skipped."""
    notes = [] if notes is None else notes
    for _, payload in _read_checksummed_event_records(file, import_options, notes):
        yield from _parse_summaries_from_event(file, payload, import_options, notes)


def read_dump(path: Path, listing: DirectoryListing, import_options: ImportOptions) -> ParsedDump | None:
    """Return the event files in `listing` as a dump that contains only summaries, or None if there are none."""
    files = [
        directory / name
        for directory, names in listing.items()
        for name in sorted(filter(is_event_file_name, names), key=make_natural_sort_key)
    ]
    if not files:
        return None
    rank_directories: dict[int, Path] = {}
    steps: dict[RankAndStep, list[tuple[Path, int, int]]] = {}
    notes: list[str] = []
    for file in files:
        rank = parse_event_file_rank(file.name)
        if rank_directories.setdefault(rank, file.parent) != file.parent:
            raise DumpError(
                f"{path} contains the summaries of several runs, such as {rank_directories[rank]} and "
                f"{file.parent}. Specify one."
            )
        for offset, payload in _read_checksummed_event_records(file, import_options, notes):
            with suppress_damaged_file_error(import_options, notes):
                if (event := parse_protobuf_message(_get_event_message_class(), payload, file)).summary.value:
                    steps.setdefault(RankAndStep(rank, max(event.step, 0)), []).append((file, offset, len(payload)))
    if not steps:
        raise DumpError(" ".join([f"the event files in {path} contain no summary.", *notes[:1]]))

    def read_summaries_at_record_offsets(records: list[tuple[Path, int, int]]) -> Iterator[Summary]:
        for file, offset, length in records:
            with wrap_read_errors_with_path(file):
                payload = bytes(read_bytes(file, offset, length))
            yield from _parse_summaries_from_event(file, payload, import_options, notes)

    return ParsedDump(
        "MindSpore summary", "mindspore", group_steps_by_rank(steps, read_summaries_at_record_offsets), 0, notes=notes
    )
