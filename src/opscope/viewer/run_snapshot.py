"""Snapshots of the viewed runs, with cached results. A live run gets a new snapshot as it grows."""

import os
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from opscope.errors import RunError, UsageError
from opscope.formats.importer.api import open_run
from opscope.store.local_and_remote_paths import StorageLocation
from opscope.store.run_layout import LEASE_FILE_NAME, MANIFEST_FILE_NAME, is_stream_locked, list_stream_directories
from opscope.store.run_reader import Run

_RunOrPath = Run | str | os.PathLike[str]
_SNAPSHOT_LIFETIME_FACTOR = 2.0
"""A snapshot is kept for this multiple of the time its results took to compute, to leave most of the CPU to a live
job.
"""


class RunSnapshot:
    """The viewed run and its optional reference at one point in time, with a cache of derived results."""

    def __init__(self, run: Run, reference: Run | None, options: dict[str, Any], version: int = 0) -> None:
        self.run, self.reference, self.options, self.version = run, reference, options, version
        self.earliest_refresh_time = time.monotonic()
        self._cache: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def get_run(self, side: str | None) -> Run:
        if side == "reference" and self.reference is None:
            raise UsageError("only one run is being viewed, so there is no reference")
        return self.reference if side == "reference" and self.reference else self.run

    def get_or_compute[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Return the cached result for `key`, calling `compute` once. Concurrent requests for the same key wait for
        that call.
        """
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._cache:
                start = time.monotonic()
                self._cache[key] = compute()
                self.earliest_refresh_time = max(
                    self.earliest_refresh_time,
                    time.monotonic() + _SNAPSHOT_LIFETIME_FACTOR * (time.monotonic() - start),
                )
        result: Result = self._cache[key]
        return result


def _reject_external_symlinks(directory: Path) -> None:
    """Raise RunError if a symlink leads out of `directory`. An untrusted run could otherwise expose any file as a
    tensor.
    """
    root, pending = directory.resolve(), [directory] if directory.is_dir() else []
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_symlink() and not Path(entry.path).resolve().is_relative_to(root):
                    raise RunError(
                        f"{entry.path} is a link that leads out of {directory}, and the viewer serves nothing outside"
                    )
                pending += [Path(entry.path)] if entry.is_dir(follow_symlinks=False) else []


def _open_run_without_external_symlinks(location: _RunOrPath | StorageLocation) -> Run:
    run = open_run(location)
    if isinstance(run.path, Path):
        _reject_external_symlinks(run.path)
    return run


def _list_file_mtimes_and_sizes(stream: Path) -> list[tuple[str, int, int]]:
    """Return the name, mtime and size of each file of `stream` except the lease, which is renewed even without
    writes.
    """
    files = (file for file in os.scandir(stream) if file.name != LEASE_FILE_NAME)
    return [(file.name, file.stat().st_mtime_ns, file.stat().st_size) for file in files]


def _compute_run_fingerprint(run: Run) -> Hashable:
    """Return a value that changes whenever `run` does. A dump or a run in object storage is assumed to be complete."""
    if not isinstance(run.path, Path) or not (run.path / MANIFEST_FILE_NAME).exists():
        return None
    try:
        streams = list_stream_directories(run.path)
        return [(is_stream_locked(stream), sorted(_list_file_mtimes_and_sizes(stream))) for stream in streams]  # type: ignore[return-value]
    except OSError:
        return time.monotonic()  # A segment was sealed or deleted during the listing.


class SnapshotSource:
    """Open the viewed runs, and replace `snapshot` when they change."""

    def __init__(self, run: _RunOrPath, other: _RunOrPath | None = None, **options: Any) -> None:
        """With two runs, `run` is the reference, as on the command line. `options` are those of `compare`."""
        runs = [
            _open_run_without_external_symlinks(viewed_run) for viewed_run in (other, run) if viewed_run is not None
        ]
        if other is None and any(value is not None for value in options.values()):
            raise UsageError("a mapping or a tolerance requires two runs")
        self._lock = threading.Lock()
        self._fingerprints: list[Hashable] = [
            object() if viewed_run.state != "complete" else _compute_run_fingerprint(viewed_run) for viewed_run in runs
        ]
        self.snapshot = RunSnapshot(runs[0], runs[1] if other is not None else None, options)

    def refresh_snapshot(self, immediately: bool = False) -> RunSnapshot:
        """Return the snapshot, renewed if a run has changed and either `immediately` is set or its lifetime has
        passed.
        """
        with self._lock:
            old_snapshot = self.snapshot
            runs = [run for run in (old_snapshot.run, old_snapshot.reference) if run]
            fingerprints = list(map(_compute_run_fingerprint, runs))
            if fingerprints != self._fingerprints and (
                immediately or time.monotonic() >= old_snapshot.earliest_refresh_time
            ):
                try:
                    new_runs = [
                        run if new_fingerprint == old_fingerprint else _open_run_without_external_symlinks(run.path)
                        for run, new_fingerprint, old_fingerprint in zip(
                            runs, fingerprints, self._fingerprints, strict=True
                        )
                    ]
                except (RunError, OSError):
                    if old_snapshot.run.state == "live":
                        return old_snapshot  # Files were renamed during the read. The next request retries.
                    raise
                self.snapshot, self._fingerprints = (
                    RunSnapshot(
                        new_runs[0], next(iter(new_runs[1:]), None), old_snapshot.options, old_snapshot.version + 1
                    ),
                    fingerprints,
                )
            return self.snapshot
