"""Assign ranks to the streams of a run. Processes start in no fixed order, so this is done when the run is read."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opscope.store import run_layout, segment_files
from opscope.store.directory_creation_and_deletion import STREAM_NAME_PATTERN
from opscope.store.local_and_remote_paths import StorageLocation
from opscope.store.parallel_map import map_in_threads
from opscope.store.stream_metadata_schema import RunMetadata


class _Process(NamedTuple):
    """The metadata that determines the rank of a stream, with defaults for absent keys."""

    root: str
    lineage: tuple[tuple[int, ...], ...]
    start_ns: int
    attempt: int
    restart_count: int
    rank: int | None
    """The rank in the default process group, or else the one that the launcher assigned."""
    world_size: int
    is_group_member: bool
    has_steps: bool


@dataclass
class RankAssignment:
    streams: dict[int, list[StorageLocation]] = field(default_factory=dict)
    """The stream of each rank, then the streams of its DataLoader batches."""
    unranked_streams: list[StorageLocation] = field(default_factory=list)
    """Those of processes that ran no operator, such as a launcher."""
    groups: list[list[int]] = field(default_factory=list)
    """The ranks of each distributed job or attempt."""
    notes: list[str] = field(default_factory=list)


def _parse_process_rank_metadata(metadata: RunMetadata) -> _Process:
    process, is_group_member = metadata.get("process", {}), metadata.get("group_rank") is not None
    return _Process(
        root=process.get("root", ""),
        lineage=tuple(map(tuple, process.get("lineage", ()))),
        start_ns=process.get("start_ns", 0),
        attempt=process.get("attempt", 0),
        restart_count=process.get("restart_count", 0),
        rank=metadata["group_rank"] if is_group_member else process.get("rank"),
        world_size=(metadata.get("group_size") if is_group_member else process.get("world_size")) or 0,
        is_group_member=is_group_member,
        has_steps=metadata.get("has_steps", False),
    )


def _find_launcher_ancestor_processes(processes: Iterable[_Process]) -> set[tuple[str, tuple[tuple[int, ...], ...]]]:
    """Return the ancestors of the processes that have a rank or have finished a step."""
    return {
        (process.root, process.lineage[:length])
        for process in processes
        if process.has_steps or process.rank is not None
        for length in range(1, len(process.lineage))
    }


def _format_rank_range(ranks: list[int]) -> str:
    return str(ranks[0]) if len(ranks) == 1 else f"{ranks[0]} to {ranks[-1]}"


def assign_process_ranks(metadata_by_stream: Mapping[StorageLocation, RunMetadata]) -> RankAssignment:
    """Assign a rank to each process that did work.

    The first distributed job keeps its ranks, and later jobs and attempts follow it. Next come the other processes in
    the order of their start, and last the launchers: those that finished no step while a descendant did.
    """
    processes = {stream: _parse_process_rank_metadata(metadata) for stream, metadata in metadata_by_stream.items()}
    ancestors = _find_launcher_ancestor_processes(processes.values())
    # The nodes of one job may count its restarts differently.
    counts_restarts = len({process.root for process in processes.values()}) == 1
    groups: defaultdict[tuple[int, ...], dict[int, StorageLocation]] = defaultdict(dict)
    occurrences: Counter[tuple[int, ...]] = Counter()
    ungrouped: list[tuple[bool, StorageLocation]] = []

    def get_process_start_sort_key(stream: StorageLocation) -> tuple[Any, ...]:
        process = processes[stream]
        return process.attempt, not process.is_group_member, process.lineage, process.start_ns, str(stream)

    for stream in sorted(processes, key=get_process_start_sort_key):
        process = processes[stream]
        is_launcher = (process.root, process.lineage) in ancestors and not (
            process.has_steps or process.is_group_member
        )
        if process.rank is None or is_launcher:
            ungrouped.append((is_launcher, stream))
            continue
        job = process.attempt, process.restart_count * counts_restarts, process.world_size
        groups[*job, occurrences[*job, process.rank]][process.rank] = stream
        occurrences[*job, process.rank] += 1

    assignment, offset = RankAssignment(), 0
    for key in sorted(groups, key=lambda key: key[:2]):
        ranks = sorted(groups[key])
        assignment.streams |= {offset + rank: [groups[key][rank]] for rank in ranks}
        assignment.groups.append([offset + rank for rank in ranks])
        if offset:
            job_name = "a restart of the job" if any(key[:2]) else "another group of processes"
            assigned, original = _format_rank_range(assignment.groups[-1]), _format_rank_range(ranks)
            assignment.notes.append(f"Here rank {assigned} stands for rank {original} of {job_name}.")
        offset += max(key[2], ranks[-1] + 1)
    for rank, (is_launcher, stream) in enumerate(sorted(ungrouped, key=lambda entry: entry[0]), offset):
        assignment.streams[rank] = [stream]
        if is_launcher:
            assignment.notes.append(f"Rank {rank} is a process that started others.")
        elif processes[stream].attempt or processes[stream].restart_count:
            assignment.notes.append(f"Rank {rank} is a restart of the job.")
    return assignment


def _read_metadata_if_stream_has_work(stream: StorageLocation) -> RunMetadata | None:
    metadata = run_layout.read_stream_metadata(stream)
    has_work = metadata.get("operators_seen") or metadata.get("has_steps")
    is_active = has_work or segment_files.list_segment_indices(stream) or (stream / "events.jsonl").exists()
    return metadata if is_active else None


def _get_owner_stream_name(stream: StorageLocation) -> str:
    match = STREAM_NAME_PATTERN.fullmatch(stream.name)
    return match["owner"] if match else stream.name


def assign_ranks_to_streams(streams: list[StorageLocation]) -> RankAssignment:
    """Assign ranks to the stream directories `streams`. No file is read if every stream is named for its rank."""
    streams_by_owner: defaultdict[str, list[StorageLocation]] = defaultdict(list)
    for stream in streams:
        streams_by_owner[_get_owner_stream_name(stream)].append(stream)
    named_ranks = {
        int(name.removeprefix("rank-")): streams_by_owner[name] for name in streams_by_owner if name.startswith("rank-")
    }
    if len(named_ranks) == len(streams_by_owner):
        return RankAssignment(named_ranks, groups=[sorted(named_ranks)])
    owners = [stream for stream in streams if stream.name in streams_by_owner]
    metadata_by_stream = dict(zip(owners, map_in_threads(_read_metadata_if_stream_has_work, owners), strict=True))
    assignment = assign_process_ranks(
        {stream: metadata for stream, metadata in metadata_by_stream.items() if metadata is not None}
    )
    assignment.streams = {rank: streams_by_owner[owner.name] for rank, [owner] in assignment.streams.items()}
    assignment.unranked_streams = [stream for stream, metadata in metadata_by_stream.items() if metadata is None]
    return assignment
