"""`Run`: read a stored run lazily. No code from the run's files is executed."""

import copy
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import fields
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from opscope.errors import RunError, UsageError
from opscope.store import hit_and_summary_events, run_layout, schema, segment_files, tensor_loader
from opscope.store.coded_user_notes import UNMATCHED_CODES, Note, NoteCode, make_early_stop_note
from opscope.store.local_and_remote_paths import StorageLocation
from opscope.store.op_and_tensor import Op, Statistics, Tensor
from opscope.store.parallel_map import map_in_threads
from opscope.store.rank_assignment import RankAssignment, assign_ranks_to_streams
from opscope.store.row_index import RowIndex, load_column_accessors
from opscope.store.schema import UNDEFINED_OBSERVATION_ERROR
from opscope.store.stream_metadata_schema import RunMetadata
from opscope.store.stream_reader import SegmentReader, StreamReader
from opscope.text.notebook_display import NotebookDisplayMixin

_open_runs: "weakref.WeakValueDictionary[str, Run]" = weakref.WeakValueDictionary()
_STATISTICS_COLUMNS = [field.name for field in fields(Statistics)]
_MAX_CACHED_TENSOR_ELEMENTS = 1 << 12
_get_cached_tensor_path = lru_cache(1 << 8)(segment_files.get_segment_tensor_file_path)


@lru_cache(2)  # A worker's next task is likely to use the same runs.
def _open_run_and_verify_identity(
    token: str, location: StorageLocation, path: StorageLocation, identity: str, ranks: tuple[int, ...] | None
) -> "Run":
    run = Run(location)
    if run._identity != identity:
        raise RunError(f"{path} no longer holds the run that was opened")
    run = run if ranks is None else run.select_ranks(list(ranks))
    run.path, run._token = path, token
    return run


def _unpickle_run(token: str, *reopen_arguments: Any) -> "Run":
    return _open_runs.get(token) or _open_run_and_verify_identity(token, *reopen_arguments)


class Run(NotebookDisplayMixin):
    """A stored run. Each rank is a snapshot from its first access. A run pickles as a reference to its directory.

    Ids are unique within a rank. The default rank is the lowest.
    """

    temporary_directory: object | None = None
    """For a run in a temporary directory, the object that deletes that directory when it is garbage-collected."""

    def __init__(self, path: StorageLocation) -> None:
        self.path, self._location = path, path.absolute()
        self._selected_ranks: tuple[int, ...] | None = None
        try:
            self.manifest = run_layout.read_manifest(path)
            self._rank_assignment = assign_ranks_to_streams(run_layout.list_stream_directories(path))
        except OSError as error:
            raise RunError(f"cannot read {path}: {error}") from error
        self._identity = repr(self.manifest | {"launchers": None})  # A node that joins adds its launcher.
        self._streams: dict[int, list[StreamReader]] = {}
        self._initialize_ranks_and_lookup_caches()

    def _initialize_ranks_and_lookup_caches(self) -> None:
        self._token = uuid.uuid4().hex
        _open_runs[self._token] = self
        self.ranks = sorted(self._rank_assignment.streams)
        self.get_rank_streams(min(self.ranks, default=0))
        self._get_row_index = lru_cache(16)(self._build_row_index)
        # The tables of three segments, at about 10 MB each.
        self._get_column_accessors = lru_cache(12)(load_column_accessors)
        self._find_tensor = lru_cache(1 << 15)(self._build_tensor_from_table_rows)
        self._find_scan = lru_cache(1 << 12)(self._read_scan_row_by_id)
        # One operator's output is the next one's input.
        self._load_cached_elements = lru_cache(1 << 10)(self._read_elements)

    def __repr__(self) -> str:
        return f"<Run {self.path}, {self.state}>"

    __str__ = __repr__

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_run, (self._token, self._location, self.path, self._identity, self._selected_ranks)

    @property
    def process_groups(self) -> list[list[int]]:
        """The ranks of each distributed job in the run. A restart is a job of its own, and a launcher is in none."""
        return [group for group in self._rank_assignment.groups if len(group) > 1]

    def get_peer_ranks(self, rank: int) -> list[int]:
        """Return the recorded ranks of the job that `rank` belongs to, itself included."""
        return next((group for group in self._rank_assignment.groups if rank in group), [rank])

    def get_stream_ranks(self, paths: list[Path]) -> list[int]:
        """Return the ranks that the streams in the directories `paths` have. An idle stream has none."""
        names = {path.name for path in paths}
        return [rank for rank in self.ranks if self._rank_assignment.streams[rank][0].name in names]

    def select_ranks(self, ranks: list[int]) -> "Run":
        """Return a view of the run that has only `ranks`. The other processes still count towards its state."""
        if ranks == self.ranks:
            return self
        view, full_assignment = copy.copy(self), self._rank_assignment
        view._selected_ranks = tuple(ranks)
        other_streams = [full_assignment.streams[rank][0] for rank in self.ranks if rank not in ranks]
        streams = {rank: full_assignment.streams[rank] for rank in ranks}
        view._rank_assignment = RankAssignment(
            streams, full_assignment.unranked_streams + other_streams, [ranks], full_assignment.notes
        )
        view._initialize_ranks_and_lookup_caches()
        return view

    def __copy__(self) -> "Run":
        duplicate = object.__new__(type(self))
        cached_names = {name for name, member in vars(Run).items() if isinstance(member, cached_property)}
        vars(duplicate).update({name: value for name, value in vars(self).items() if name not in cached_names})
        return duplicate

    def get_rank_streams(self, rank: int) -> list[StreamReader]:
        """Return the main stream of `rank`, followed by the streams of its DataLoader batches."""
        if rank not in self._streams:
            self._streams.setdefault(rank, self._open_streams(self._rank_assignment.streams.get(rank, []), rank))
        return self._streams[rank]

    def _open_streams(self, paths: list[StorageLocation], rank: int) -> list[StreamReader]:
        try:
            return [StreamReader(path, rank) for path in paths]
        except OSError as error:
            raise RunError(f"cannot read {self.path}: {error}") from error

    @cached_property
    def process_streams(self) -> list[StreamReader]:
        """The stream of each process, also of those that have no rank, such as a launcher that ran no operator."""
        ranked_streams = [stream for stream in self.streams if not stream.is_worker]
        return ranked_streams + self._open_streams(self._rank_assignment.unranked_streams, -1)

    @cached_property
    def streams(self) -> list[StreamReader]:
        return [stream for streams in map_in_threads(self.get_rank_streams, self.ranks) for stream in streams]

    @property
    def state(self) -> str:
        """complete, incomplete (recording stopped early), killed, or live."""
        states = {stream.state for stream in self.process_streams} or {"killed"}
        return next((state for state in ("live", "killed", "incomplete") if state in states), "complete")

    @property
    def metadata(self) -> RunMetadata:
        """The stream metadata of the lowest rank: framework, options and program."""
        main_streams = (stream for rank in self.ranks for stream in self.get_rank_streams(rank) if not stream.is_worker)
        stream = next(main_streams, None) or next(iter(self.process_streams), None)
        return stream.metadata if stream else {"options": {}}

    @property
    def notes(self) -> list[str]:
        return [note.text for note in self.coded_notes]

    @property
    def coded_notes(self) -> list[Note]:
        """The same notes as `notes`, each with its code."""
        reasons = (stream.metadata.get("reason") for stream in self.process_streams)
        notes = [make_early_stop_note(reason) for reason in reasons if reason is not None]
        if observation_error := self.metadata.get("observation_error"):
            is_measured = observation_error < UNDEFINED_OBSERVATION_ERROR
            change = f"by {observation_error:.1e} (relative)" if is_measured else "in shape, dtype or NaN/Inf pattern"
            text = f"Observing the model changed its outputs {change}. The run also contains the unobserved outputs."
            notes.append(Note(text, NoteCode.OBSERVATION_ERROR))
        notes += [*map(Note, self._rank_assignment.notes), *self._collect_stream_notes()]
        return list({note.text: note for note in notes}.values())

    def _collect_stream_notes(self) -> Iterator[Note]:
        """Yield the notes of all streams, except those on filters that matched in another process and on idle
        launchers.
        """
        unmatched_subjects_by_rank = [
            {note.subject for note in stream.notes if note.code in UNMATCHED_CODES}
            for stream in self.process_streams
            if stream.rank >= 0
        ]
        for stream in self.process_streams:
            if stream.rank < 0 and unmatched_subjects_by_rank:
                yield from (Note(text, NoteCode.UNOBSERVED_WORK) for text in stream.unobserved_work)
                continue
            for note in stream.notes:
                is_unmatched_in_all_ranks = all(note.subject in subjects for subjects in unmatched_subjects_by_rank)
                if note.code not in UNMATCHED_CODES or is_unmatched_in_all_ranks:
                    yield note

    def list_segments(self, rank: int | None = None) -> list[SegmentReader]:
        streams = self.streams if rank is None else self.get_rank_streams(rank)
        return [segment for stream in streams for segment in stream.segments]

    def iter_table_chunks(
        self, name: str, columns: list[str] | None = None, rank: int | None = None
    ) -> Iterator[pa.Table]:
        """Yield the stored table `name`, one segment at a time."""
        if name not in schema.TABLE_SCHEMAS:
            raise UsageError(f"there is no stored table {name!r}: choose from {', '.join(schema.TABLE_SCHEMAS)}")
        return map_in_threads(lambda segment: segment.read_table(name, columns), self.list_segments(rank))

    def read_table(self, name: str, columns: list[str] | None = None, rank: int | None = None) -> pa.Table:
        chunks = list(self.iter_table_chunks(name, columns, rank))
        empty = schema.TABLE_SCHEMAS[name].empty_table()
        return pa.concat_tables(chunks) if chunks else empty.select(columns or empty.column_names)

    @cached_property
    def ops(self) -> pa.Table:
        return self.read_table("ops")

    @cached_property
    def tensors(self) -> pa.Table:
        return self.query("select * from tensors order by rank, id")

    @cached_property
    def hits(self) -> list[hit_and_summary_events.Hit]:
        """The hits of the rules with which the run was recorded, ordered by step."""
        hits = (hit for stream in self.streams for hit in hit_and_summary_events.read_hits(stream.path, stream.rank))
        return sorted(hits, key=lambda hit: hit.step)

    @cached_property
    def summaries(self) -> list[hit_and_summary_events.Summary]:
        return [
            summary
            for stream in self.streams
            for summary in hit_and_summary_events.read_summaries(stream.path, stream.rank)
        ]

    def find_saved_file(self, tensor: Tensor) -> StorageLocation | None:
        """Return the file in which a hit saved `tensor`, or None."""
        files = (
            hit_and_summary_events.get_saved_tensor_path(stream.path, tensor.id)
            for stream in self.get_rank_streams(tensor.rank)
            if stream.has_saved_tensors
        )
        return next((file for file in files if file.exists()), None)

    def find_non_finite_scan_ids(self, rank: int | None = None) -> np.ndarray:
        """Return the ids of the scans that found a NaN or an Inf."""
        id_chunks = [np.empty(0, np.int64)]
        for scans in self.iter_table_chunks("scans", ["id", "nan", "pos_inf", "neg_inf"], rank):
            ids, *counts = (column.to_numpy() for column in scans.columns)
            id_chunks.append(ids[np.any(counts, axis=0)])
        return np.concatenate(id_chunks)

    def query(self, sql: str) -> pa.Table:
        from opscope.store.sql_query import run_query

        return run_query(self.list_segments(), sql)

    def _build_row_index(self, table_name: str, rank: int) -> RowIndex:
        return RowIndex(
            self.list_segments(rank), table_name, "value" if table_name == "marks" else "id", self._get_column_accessors
        )

    def resolve_rank(self, rank: int | None) -> int:
        """Return `rank`, or the lowest rank for None. Raise UsageError if the run has no such rank."""
        if rank is not None and rank not in self.ranks:
            raise UsageError(f"{self.path} has no rank {rank}: its ranks are {self.ranks}")
        return min(self.ranks, default=0) if rank is None else rank

    def find_op(self, id: int, rank: int | None = None) -> Op | None:
        """Return the operator with `id`, or None if it was filtered out or dropped."""
        rows = self._get_row_index("ops", self.resolve_rank(rank)).find_rows(id)
        try:
            return Op.from_row(rows[0], self.tensor) if rows else None
        except (ValueError, RecursionError) as error:
            raise RunError(f"operator {id} of {self.path} is damaged: {error}") from error

    def op(self, id: int, rank: int | None = None) -> Op:
        op = self.find_op(id, rank)
        if op is None:
            raise UsageError(f"{self.path} has no operator with id {id}")
        return op

    def find_tensor(self, id: int, rank: int | None = None) -> Tensor | None:
        """Return the tensor with `id`, or None if its step was dropped."""
        return self._find_tensor(id, self.resolve_rank(rank))

    def tensor(self, id: int, rank: int | None = None) -> Tensor:
        tensor = self.find_tensor(id, rank)
        if tensor is None:
            raise UsageError(f"{self.path} has no tensor with id {id}")
        return tensor

    def _build_tensor_from_table_rows(self, value_id: int, rank: int) -> Tensor | None:
        rows = self._get_row_index("values", rank).find_rows(value_id)
        if not rows:
            return None
        row = rows[0]
        scan = self._find_scan(row["scan"], rank)
        stats: dict[str, Any] = {name: scan[name] for name in _STATISTICS_COLUMNS} if scan else {}
        name_annotations = [
            annotation
            for annotation in self._get_row_index("marks", rank).find_rows(value_id)
            if annotation["role"] in schema.NAME_ROLES
        ]
        row["shape"], row["strides"] = tuple(row["shape"]), tuple(row["strides"])
        if stats and row["transposed"]:
            stats["hash"] = None
        return Tensor(
            **row,
            role=name_annotations[0]["role"] if name_annotations else None,
            name=name_annotations[0]["name"] if name_annotations else None,
            stats=Statistics(**stats) if stats else None,
            _load_elements=self._load_elements,
        )

    def _load_elements(self, tensor: Tensor, verify: bool) -> np.ndarray:
        if tensor.size > _MAX_CACHED_TENSOR_ELEMENTS:
            return tensor_loader.load_elements(self, tensor, verify)
        return self._load_cached_elements(tensor.id, tensor.rank, verify).view()

    def _read_elements(self, value_id: int, rank: int, verify: bool) -> np.ndarray:
        return tensor_loader.load_elements(self, self.tensor(value_id, rank), verify)

    @property
    def has_tensors(self) -> bool:
        return bool(self.metadata["options"].get("tensors"))

    @property
    def omits_weights(self) -> bool:
        """Whether the run was recorded with `weights=False`."""
        return not self.metadata["options"].get("weights", True)

    def find_scan(self, tensor: Tensor) -> dict[str, Any] | None:
        """Return the row of the table `scans` for `tensor`, or None if it was not scanned."""
        return self._find_scan(tensor.scan, tensor.rank)

    def _read_scan_row_by_id(self, scan_id: int, rank: int) -> dict[str, Any] | None:
        return next(iter(self._get_row_index("scans", rank).find_rows(scan_id)), None)

    def has_stored_elements(self, tensor: Tensor) -> bool:
        """Return whether the run stores the elements of the scanned `tensor`."""
        return bool((self.find_scan(tensor) or {}).get("data") or self.find_saved_file(tensor))

    def find_stored_scan(self, tensor: Tensor) -> tuple[dict[str, Any], StorageLocation] | None:
        """Return the scan row of `tensor` and the file that contains its bytes, or None if none are stored."""
        scan = self.find_scan(tensor)
        if scan is None or scan["position"] is None:
            return None
        segment = self._get_row_index("scans", tensor.rank).find_segment_containing_key(tensor.scan)
        return scan, _get_cached_tensor_path(segment.stream_directory, segment.index, scan["file"])
