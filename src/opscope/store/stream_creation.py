"""Decide whether a process joins or replaces the run in a directory, and create the process's stream."""

import itertools
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from opscope.errors import RunError, UsageError
from opscope.store import leases, run_layout
from opscope.store.directory_creation_and_deletion import create_private_directory, delete_stream
from opscope.store.disk_space_guard import compute_disk_reserve_bytes
from opscope.store.distributed_job_detection import JobLaunch
from opscope.store.process_identity import get_unique_process_id

_MUTEX_FILE_NAME = ".opscope-claim"
_RELEASE_TIMEOUT_SECONDS = 15.0


class StreamClaim(NamedTuple):
    """A newly created stream directory, and the lease that reserves it for this process."""

    stream_directory: Path
    rank: int
    lease_descriptor: int
    """Holds the stream's lease until it is closed."""
    attempt: int = 0
    reserve_bytes: int = 0


def create_stream(run_directory: Path, overwrite: bool, launch: JobLaunch) -> StreamClaim:
    """Create or join the run in `run_directory`, and create a stream for this process.

    The mutex is held only during this call, so no rank waits for a rank that starts later.
    """
    try:
        create_private_directory(run_directory)
        with leases.acquire_cross_host_file_mutex(run_directory / _MUTEX_FILE_NAME) as mutex_descriptor:
            return _StreamCreator(run_directory, overwrite, launch, mutex_descriptor).create_stream()
    except (FileExistsError, NotADirectoryError) as error:
        raise UsageError(
            f"cannot record into {run_directory}: the path or one of its parents is not a directory"
        ) from error


def _read_existing_manifest(run_directory: Path) -> dict[str, Any] | None:
    """Return the manifest, or None for an empty directory. Raise UsageError if there are files but no valid
    manifest.
    """
    try:
        return run_layout.read_manifest(run_directory)
    except RunError as error:
        if any(
            not file.name.startswith((_MUTEX_FILE_NAME, f".{run_layout.MANIFEST_FILE_NAME}"))
            for file in run_directory.iterdir()
        ):
            reason = (
                f", since its {run_layout.MANIFEST_FILE_NAME} is not a manifest that this version can read"
                * (run_directory / run_layout.MANIFEST_FILE_NAME).exists()
            )
            raise UsageError(
                f"{run_directory} holds other files and is not a run{reason}. Choose a new or empty directory."
            ) from error
    return None


def _raise_if_run_not_overwritable(run_directory: Path, overwrite: bool, is_live: bool) -> None:
    if is_live:
        raise UsageError(f"another process is recording into {run_directory}. Choose another directory.")
    if not overwrite:
        raise UsageError(
            f"{run_directory} already holds a run. Choose another directory, or pass --overwrite (overwrite=True)."
        )


def require_replaceable_run_directory(run_directory: Path, overwrite: bool) -> None:
    """Raise UsageError unless `run_directory` is empty, or contains a finished run and `overwrite` is set."""
    if _read_existing_manifest(run_directory) is not None:
        _raise_if_run_not_overwritable(
            run_directory,
            overwrite,
            any(map(run_layout.is_stream_locked, run_layout.list_stream_directories(run_directory))),
        )


class _StreamCreator:
    """Creates the stream of one process while the mutex of the run directory is held."""

    def __init__(self, run_directory: Path, overwrite: bool, launch: JobLaunch, mutex_descriptor: int) -> None:
        self._run_directory, self._overwrite, self._launch, self._mutex_descriptor = (
            run_directory,
            overwrite,
            launch,
            mutex_descriptor,
        )
        # Only the first name is known to readers of 0.4.0, which would merge two streams of one rank.
        self._first_stream_directory = run_directory / "streams" / f"rank-{launch.rank}"

    def create_stream(self) -> StreamClaim:
        launch, manifest = self._launch, _read_existing_manifest(self._run_directory)
        earlier_leases = list(itertools.takewhile(bool, map(self._read_lease, itertools.count())))
        is_restart = False
        if manifest is None:
            manifest = self._create_manifest()
        elif earlier_leases and earlier_leases[-1].get("process") == get_unique_process_id(os.getpid()):
            manifest = self._delete_own_previous_streams(manifest, len(earlier_leases) - 1)
            is_restart = launch.is_elastic
        elif not (
            is_restart := self._is_restart_of_recorded_job(manifest, earlier_leases)
        ) and not self._is_peer_rank_of_recorded_job(manifest):
            manifest = self._replace_run(manifest)
        if launch.launcher and self._get_manifest_launchers_by_node(manifest).get(launch.node) != launch.launcher:
            manifest["launchers"] = self._get_manifest_launchers_by_node(manifest) | {launch.node: launch.launcher}
            run_layout.write_json(self._run_directory / run_layout.MANIFEST_FILE_NAME, manifest)
        index = next(index for index in itertools.count() if not self._is_stream_in_use(index))
        stream_directory, reserve_bytes = self._get_stream_directory(index), manifest.get("reserve_bytes")
        lease_descriptor = run_layout.create_stream_directory_with_lease(
            stream_directory, node=launch.node, requeue_count=launch.requeue_count
        )
        return StreamClaim(stream_directory, launch.rank, lease_descriptor, index * is_restart, reserve_bytes or 0)

    def _get_stream_directory(self, index: int) -> Path:
        return (
            self._first_stream_directory.with_name(f"process-rank{self._launch.rank}-{index}")
            if index
            else self._first_stream_directory
        )

    def _read_lease(self, index: int) -> dict[str, Any]:
        return leases.read_lease_owner_attributes(self._get_stream_directory(index) / run_layout.LEASE_FILE_NAME)

    def _is_stream_in_use(self, index: int) -> bool:
        return any(
            (self._get_stream_directory(index) / name).exists()
            for name in (run_layout.LEASE_FILE_NAME, run_layout.METADATA_FILE_NAME)
        )

    @staticmethod
    def _get_manifest_launchers_by_node(manifest: dict[str, Any]) -> dict[str, str]:
        launchers = manifest.get("launchers")
        return launchers if isinstance(launchers, dict) else {}

    def _is_restart_of_recorded_job(self, manifest: dict[str, Any], earlier_leases: list[dict[str, Any]]) -> bool:
        launch = self._launch
        earlier_launcher = self._get_manifest_launchers_by_node(manifest).get(launch.node)
        if launch.is_elastic and earlier_launcher == launch.launcher:
            return True
        if launch.job is None or manifest.get("job") != launch.job:
            return False
        if launch.requeue_count and all(lease.get("requeue_count") != launch.requeue_count for lease in earlier_leases):
            return True
        # A node that joins an elastic job has another port and world size than the attempt that created the run.
        return launch.is_elastic and earlier_launcher is None and (not self._overwrite or self._has_live_stream())

    def _is_peer_rank_of_recorded_job(self, manifest: dict[str, Any]) -> bool:
        launch = self._launch
        earlier_launcher = self._get_manifest_launchers_by_node(manifest).get(launch.node)
        if launch.rank_source and launch.launcher and earlier_launcher and manifest.get("job") == launch.job:
            return earlier_launcher == launch.launcher
        if manifest.get("launch") != launch.id:
            return False
        if not self._is_stream_in_use(0) or self._is_writer_running(self._first_stream_directory):
            return True
        # A node-local index is not a global rank: the workers of the other nodes have the same indices.
        return launch.rank_source == "local" and self._read_lease(0).get("node", launch.node) != launch.node

    def _is_writer_running(self, stream_directory: Path) -> bool:
        return run_layout.is_stream_locked(stream_directory) and leases.wait_for_lease_renewal(
            stream_directory / run_layout.LEASE_FILE_NAME, self._mutex_descriptor
        )

    def _has_live_stream(self) -> bool:
        return any(map(self._is_writer_running, run_layout.list_stream_directories(self._run_directory)))

    def _delete_own_previous_streams(self, manifest: dict[str, Any], index: int) -> dict[str, Any]:
        """Replace the streams that this process recorded earlier. Each other rank replaces its streams when it
        starts.
        """
        if manifest.get("launch") != self._launch.id:
            return self._replace_run(manifest)
        _raise_if_run_not_overwritable(self._run_directory, self._overwrite, is_live=False)
        self._delete_streams(run_layout.list_process_tree_streams(self._get_stream_directory(index)))
        return manifest

    def _replace_run(self, manifest: dict[str, Any]) -> dict[str, Any]:
        stream_directories = run_layout.list_stream_directories(self._run_directory)
        live_streams = list(filter(self._is_writer_running, stream_directories))
        if live_streams and self._launch.rank_source and manifest.get("launch") == self._launch.id:
            # The live streams belong to peers that found no stream of their rank, and therefore joined the old run.
            if self._overwrite:
                self._delete_streams(
                    [
                        stream_directory
                        for stream_directory in stream_directories
                        if stream_directory not in live_streams
                    ]
                )
            return manifest
        # The ranks of a job end a recording at different times, and this rank may already be starting the next one.
        deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS * (self._launch.rank_source == "process_group")
        while (live_streams := list(filter(run_layout.is_stream_locked, live_streams))) and time.monotonic() < deadline:
            leases.renew_lease(self._mutex_descriptor)
            time.sleep(0.05)
        _raise_if_run_not_overwritable(self._run_directory, self._overwrite, bool(live_streams))
        self._delete_streams(stream_directories)
        return self._create_manifest()

    def _delete_streams(self, stream_directories: list[Path]) -> None:
        for stream_directory in stream_directories:
            delete_stream(stream_directory)
            leases.renew_lease(self._mutex_descriptor)

    def _create_manifest(self) -> dict[str, Any]:
        manifest = {
            "format": "opscope-run",
            "version": run_layout.FORMAT_VERSION,
            "launch": self._launch.id,
            "created": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "job": self._launch.job,
            "reserve_bytes": compute_disk_reserve_bytes(self._run_directory),
        }
        run_layout.write_json(self._run_directory / run_layout.MANIFEST_FILE_NAME, manifest)
        return manifest
