"""The layout of a run directory: its manifest, its stream directories and their metadata files."""

import errno
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opscope.errors import RunError
from opscope.store import leases
from opscope.store.directory_creation_and_deletion import STREAM_NAME_PATTERN, contains_only_non_opscope_files
from opscope.store.local_and_remote_paths import StorageLocation, StorageLocationT
from opscope.store.process_identity import get_host_id
from opscope.store.stream_metadata_schema import RunMetadata, parse_run_metadata

FORMAT_VERSION = 1
MANIFEST_FILE_NAME = "opscope.json"
METADATA_FILE_NAME = "stream.json"
LEASE_FILE_NAME = "lease.json"
NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def read_json(path: StorageLocation) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise RunError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict):
        raise RunError(f"{path} is damaged: it holds no JSON object")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Replace `path` atomically with `content` as JSON."""
    temporary_path = path.with_name(f".{path.name}.tmp")
    temporary_path.write_text(json.dumps(content, indent=1))
    temporary_path.replace(path)


def read_manifest(run_directory: StorageLocation) -> dict[str, Any]:
    if not (run_directory.exists() if isinstance(run_directory, Path) else run_directory.list_entries()):
        raise RunError(f"{run_directory} does not exist")
    if not (run_directory / MANIFEST_FILE_NAME).is_file():
        raise RunError(
            f"{run_directory} is not an opscope run: a run is a directory that contains {MANIFEST_FILE_NAME}"
        )
    manifest = read_json(run_directory / MANIFEST_FILE_NAME)
    version = manifest.get("version")
    if manifest.get("format") != "opscope-run" or type(version) is not int or version < 1:
        raise RunError(f"{run_directory} is not an opscope run: its {MANIFEST_FILE_NAME} names no run format")
    if version > FORMAT_VERSION:
        raise RunError(
            f"{run_directory} has format version {version}, which is newer than this opscope reads ({FORMAT_VERSION}). "
            "Upgrade opscope to open it."
        )
    return manifest


def list_stream_directories(run_directory: StorageLocationT) -> list[StorageLocationT]:
    streams_directory = run_directory / "streams"
    entries = streams_directory.iterdir() if streams_directory.is_dir() else ()
    directories = [entry for entry in entries if STREAM_NAME_PATTERN.fullmatch(entry.name) and entry.is_dir()]
    return sorted((path for path in directories if not _is_deleted_stream(path)), key=str)


def _is_deleted_stream(stream_directory: StorageLocation) -> bool:
    try:
        return isinstance(stream_directory, Path) and contains_only_non_opscope_files(stream_directory)
    except FileNotFoundError:  # It was deleted after the listing.
        return True


def read_metadata_file(path: StorageLocation) -> RunMetadata:
    return parse_run_metadata(read_json(path), path)


def read_stream_metadata(stream_directory: StorageLocation) -> RunMetadata:
    """Return the contents of the stream's `stream.json`, or {} if its process has not written that file yet."""
    path = stream_directory / METADATA_FILE_NAME
    return read_metadata_file(path) if path.exists() else {}


def get_descendant_stream_name_prefix(root_id: str) -> str:
    """Return the stream name prefix of all processes that descend from the recording `root_id`."""
    return f"process-{root_id}-"


def list_process_tree_streams(root: Path) -> list[Path]:
    """Return the stream `root`, those of its descendant processes, and the batch streams of both."""
    prefixes = [f"{root.name}-batch-"]
    if root_id := read_stream_metadata(root).get("process", {}).get("root"):
        prefixes.append(get_descendant_stream_name_prefix(root_id))
    return [
        root,
        *sorted(
            stream_directory
            for stream_directory in root.parent.iterdir()
            if stream_directory.name.startswith(tuple(prefixes))
        ),
    ]


def create_stream_directory_with_lease(stream_directory: Path, **attributes: Any) -> int:
    """Create `stream_directory`, and return a lease descriptor that marks it as being written until it is closed."""
    stream_directory.parent.mkdir(exist_ok=True)
    stream_directory.mkdir(exist_ok=True)
    return leases.create_exclusive_lease_file(stream_directory / LEASE_FILE_NAME, **attributes)


def list_local_writer_pids(run_directory: Path) -> set[int]:
    """Return the processes on this host that have, or have had, a stream in `run`."""
    owners = (
        leases.read_lease_owner_attributes(stream_directory / LEASE_FILE_NAME)
        for stream_directory in list_stream_directories(run_directory)
    )
    return {owner["pid"] for owner in owners if owner.get("host") == get_host_id()}


def is_stream_locked(stream_directory: StorageLocation) -> bool:
    """Return whether a running process holds the stream's lease and has not closed the stream."""
    if not isinstance(stream_directory, Path) or not leases.is_lease_active(stream_directory / LEASE_FILE_NAME):
        return False
    try:  # Another host cannot see that the descriptor was closed.
        return read_stream_metadata(stream_directory).get("state", "open") == "open"
    except RunError:
        return False
