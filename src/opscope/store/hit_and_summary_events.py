"""Write and read the events of a stream: watchpoint hits, summaries, and the tensors that a hit saved."""

import json
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from opscope.dtypes import DTYPES, get_array_dtype
from opscope.errors import RunError
from opscope.store.append_only_file import AppendOnlyFile
from opscope.store.disk_space_guard import DiskSpaceGuard
from opscope.store.local_and_remote_paths import StorageLocation, StorageLocationT, get_file_size, read_byte_range

_STORED_INFINITY = 1e308  # Encodes an infinite measure of a hit, since JSON has no Inf.
_ROLE_DESCRIPTIONS = {
    "parameter": "the weight",
    "gradient": "the gradient of",
    "buffer": "the buffer",
    "state": "the state",
}


@dataclass
class Hit:
    """The first match of a rule at one location, with the count of all its matches there."""

    rule: str
    role: str
    """output, input, loss, parameter, gradient, buffer or state."""
    step: int
    rank: int = 0
    op: int | None = None
    tensor: int | None = None
    name: str | None = None
    type: str | None = None
    node: str | None = None
    module: str | None = None
    phase: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None
    measured: dict[str, float | int] = field(default_factory=dict)
    detail: str | None = None
    count: int = 1
    last_step: int = 0
    saved: bool = False
    """Whether its operator's inputs and outputs are in the run."""
    number: int = 0

    def as_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @property
    def subject(self) -> str:
        if self.role in _ROLE_DESCRIPTIONS:
            return f"{_ROLE_DESCRIPTIONS[self.role]} {self.name}"
        operator_description = f"{self.type}{'' if self.op is None else f' (operator {self.op})'}"
        return (
            "the loss"
            if self.role == "loss"
            else f"an input of {operator_description}"
            if self.role == "input"
            else operator_description
        )

    def __str__(self) -> str:
        location_parts = [f"step {self.step}", self.phase, self.module and f"module {self.module}"]
        location_parts.append(self.file and f"{Path(self.file).name}:{self.line}")
        measurements = ", ".join(f"{name} is {value:z.6g}" for name, value in self.measured.items())
        message = (
            f"`{self.rule}` hit {self.subject}, "
            f"{', '.join(filter(None, location_parts))}{measurements and f': {measurements}'}."
        )
        return f"{message} {self.detail}" if self.detail else message


@dataclass
class Summary:
    """The values logged under one tag and kind in one step, in order."""

    tag: str
    kind: str
    step: int
    rank: int
    time: float
    values: list[np.ndarray] = field(default_factory=list)
    """A histogram is a row for each bin: its two edges and its count."""


def get_saved_tensor_path(stream_directory: StorageLocationT, value_id: int) -> StorageLocationT:
    return stream_directory / "saved" / f"{value_id:d}.bin"


class EventWriter:
    """Appends the hits and summaries of one stream to `events.jsonl` and `events.bin`."""

    def __init__(self, stream_directory: Path, space_guard: DiskSpaceGuard, ensure_open: Callable[[], None]) -> None:
        self._stream_directory, self._space_guard, self._ensure_open = stream_directory, space_guard, ensure_open
        self._event_file, self._data_file = (
            AppendOnlyFile(stream_directory / "events.jsonl", space_guard),
            AppendOnlyFile(stream_directory / "events.bin", space_guard),
        )
        self._saved_bytes = 0

    @property
    def size_bytes(self) -> int:
        return self._event_file.size + self._data_file.size + self._saved_bytes

    def _append_event(self, event: dict[str, Any]) -> None:
        self._ensure_open()
        self._event_file.write(json.dumps(event).encode() + b"\n")

    def append_watchpoint_hit_event(self, hit: Hit) -> None:
        """Append `hit`. On reading, it replaces any earlier hit with the same `number`."""
        measured = {name: _STORED_INFINITY if value == math.inf else value for name, value in hit.measured.items()}
        self._append_event({"hit": hit.as_json() | {"measured": measured}})

    def write_summary(self, summary: Summary, values: np.ndarray) -> None:
        data, position = values.tobytes(), self._data_file.size
        self._data_file.write(data)
        array_metadata = {
            "dtype": get_array_dtype(values).name,
            "shape": values.shape,
            "position": position,
            "crc32": zlib.crc32(data),
        }
        self._append_event(
            {"summary": {key: getattr(summary, key) for key in ("tag", "kind", "step", "time")} | array_metadata}
        )

    def save_tensor(self, value_id: int, values: np.ndarray) -> None:
        path = get_saved_tensor_path(self._stream_directory, value_id)
        if not path.exists():
            self._ensure_open()
            self._space_guard.require_free_disk_space(values.nbytes)
            path.parent.mkdir(exist_ok=True)
            self._saved_bytes += path.with_suffix(".tmp").write_bytes(values.tobytes())
            path.with_suffix(".tmp").replace(path)

    def reassign_all_to_step_zero(self) -> None:
        """Reassign all hits and summaries written so far to step 0."""
        if not self._event_file.size:
            return
        self._event_file.close()
        file, merged_file = (
            self._stream_directory / "events.jsonl",
            AppendOnlyFile(self._stream_directory / "events.tmp", self._space_guard),
        )
        for line in file.read_bytes().splitlines():
            [(kind, event)] = json.loads(line).items()
            steps = dict.fromkeys(event.keys() & {"step", "last_step"}, 0)
            merged_file.write(json.dumps({kind: event | steps}).encode() + b"\n")
        (self._stream_directory / "events.tmp").replace(file)
        self._event_file = AppendOnlyFile(file, self._space_guard)
        self._event_file.size = merged_file.size
        merged_file.close()

    def close(self) -> None:
        self._event_file.close()
        self._data_file.close()


def _iter_events(stream_directory: StorageLocation, kind: str) -> Iterator[dict[str, Any]]:
    if (stream_directory / "events.jsonl").exists():
        with (stream_directory / "events.jsonl").open("rb") as lines:
            # A last line without a newline was truncated.
            complete_lines = (line for line in lines if line.endswith(b"\n"))
            yield from (event[kind] for event in map(json.loads, complete_lines) if kind in event)


_CORRUPTION_ERRORS = (OSError, ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError)


def _decode_hit(fields: dict[str, Any], rank: int) -> Hit:
    hit = msgspec.convert(fields | {"rank": rank}, Hit)
    hit.measured.update({name: math.inf for name, value in hit.measured.items() if value == _STORED_INFINITY})
    return hit


def read_hits(stream_directory: StorageLocation, rank: int) -> list[Hit]:
    try:
        hits = (_decode_hit(fields, rank) for fields in _iter_events(stream_directory, "hit"))
        return list({hit.number: hit for hit in hits}.values())
    except _CORRUPTION_ERRORS as error:
        raise RunError(f"the hits of {stream_directory} are damaged: {error}") from error


def read_summaries(stream_directory: StorageLocation, rank: int) -> list[Summary]:
    summaries: dict[tuple[Any, ...], Summary] = {}
    try:
        file = stream_directory / "events.bin"
        data = np.frombuffer(read_byte_range(file, 0, get_file_size(file)) if file.exists() else b"", np.uint8)
        for event in _iter_events(stream_directory, "summary"):
            dtype, key = DTYPES[event["dtype"]], (str(event["tag"]), str(event["kind"]), int(event["step"]))
            data_bytes = np.asarray(data[event["position"] :][: math.prod(event["shape"]) * dtype.itemsize])
            if zlib.crc32(data_bytes.data) != event["crc32"]:
                raise ValueError(f"the values of {key[0]!r} fail their checksum")
            summary = summaries.setdefault(key, Summary(*key, rank, float(event["time"])))
            summary.values.append(data_bytes.view(dtype.numpy_dtype).reshape(event["shape"]))
    except _CORRUPTION_ERRORS as error:
        raise RunError(f"the summaries of {stream_directory} are damaged: {error}") from error
    return list(summaries.values())
