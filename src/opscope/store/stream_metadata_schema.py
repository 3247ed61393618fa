"""`RunMetadata`: the keys of a stream's `stream.json`, and their validation."""

from typing import Annotated, Any, Literal, TypedDict, cast

import msgspec

from opscope.errors import RunError
from opscope.store.local_and_remote_paths import StorageLocation

_NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]


class ProcessMetadata(TypedDict, total=False):
    """The position of a process in its job, from which a reader assigns the stream's rank."""

    root: str
    """The id of the recording from which the process descends."""
    lineage: list[list[int]]
    """[rank, 0] of the process that began the recording, then [start time, process id] of each descendant."""
    start_ns: int
    attempt: _NonNegativeInt
    restart_count: _NonNegativeInt
    rank: _NonNegativeInt | None
    world_size: _NonNegativeInt | None


class RunMetadata(TypedDict, total=False):
    """The metadata of one stream. A key is absent until the writer knows its value."""

    opscope: str
    """The release that wrote the stream."""
    program: str
    options: dict[str, Any]
    """The recording options that differ from their defaults."""
    framework: str
    framework_version: str | None
    target: str
    """The runtime and configuration on which opscope itself ran a model file."""
    has_dataflow: bool

    rank: int
    process: ProcessMetadata
    group_rank: _NonNegativeInt | None
    """The rank in the default process group."""
    group_size: _NonNegativeInt | None
    world_size: int
    """The number of ranks. It is stored at the first collective operation."""
    worker: bool
    """Whether the stream contains a batch of a DataLoader worker."""

    state: Literal["open", "complete", "incomplete"]
    reason: str
    """Why the state is `incomplete`."""
    failed: bool
    """Whether the program raised an exception or exited with a non-zero status."""
    first_segment: int
    end_segment: int
    """The index after that of the last segment."""
    has_steps: bool
    last_step: int
    operators_seen: int
    operators_recorded: int

    notes: list[str]
    note_codes: list[str]
    """The `NoteCode` of each of `notes`."""
    note_subjects: list[str]
    """The `Note.subject` of each of `notes`."""
    unobserved_work: list[str]
    """A sentence for each part of the program that ran and was not recorded."""
    unmatched_filters: list[str]
    """The notes on filters and rules that matched nothing, for readers that predate `note_codes`."""

    dump: str
    """The format of the dump from which the run was imported."""
    digits: int | None
    """The number of significant digits, if the dump stores numbers as text."""
    observation_error: float
    """The relative error that exposing a model's intermediate values caused in its outputs."""
    runtime_nodes: dict[str, dict[str, tuple[int, str, str]]]
    """The execution index, layer type and name of each OpenVINO node, by model name and operator name."""
    compiled_calls: list[dict[str, Any]]
    """The calls of compiled graphs, in both runs of a compiled comparison."""
    compiler_audit: dict[str, Any]
    """The summary of the graph checker, in the suspect of a compiled comparison."""


def parse_run_metadata(content: dict[str, Any], path: StorageLocation) -> RunMetadata:
    """Validate the `content` of the file `path`. Unknown keys are kept, since a later release may have added them."""
    try:
        metadata = msgspec.convert(content, RunMetadata)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise RunError(f"{path} is damaged: {error}") from error
    if not metadata:
        raise RunError(f"{path} is damaged or is not from opscope: it has no metadata key, such as 'rank' or 'state'")
    note_count = len(metadata.get("notes", ()))
    for key in ("note_codes", "note_subjects"):
        if key in content and len(content[key]) != note_count:
            raise RunError(f"{path} is damaged: {key!r} has length {len(content[key])}, and 'notes' has {note_count}")
    return cast(RunMetadata, content | metadata)
