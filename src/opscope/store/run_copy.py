"""Copy a run between local directories and object storage."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opscope.errors import RunError, UsageError
from opscope.store.directory_creation_and_deletion import create_private_directory
from opscope.store.local_and_remote_paths import (
    RemotePath,
    StorageLocation,
    get_file_size,
    iter_files_recursively,
    parse_local_path_or_url,
)
from opscope.store.run_layout import MANIFEST_FILE_NAME
from opscope.store.run_reader import Run
from opscope.text.warnings_and_progress import show_progress_bar

_MAX_CONCURRENT_COPIES = 8


def _iter_source_destination_file_pairs(
    source: StorageLocation, destination: StorageLocation
) -> Iterator[tuple[StorageLocation, StorageLocation]]:
    """Yield the source and destination of each file under `source`.

    A symbolic link raises RunError: in an untrusted run, it could cause any local file to be uploaded.
    """
    if isinstance(source, Path) and source.is_symlink():
        raise RunError(f"{source} is a link, and only a run's own files are copied")
    if source.is_dir():
        for entry in source.iterdir():
            yield from _iter_source_destination_file_pairs(entry, destination / entry.name)
    elif source.is_file():
        yield source, destination


def _copy_file(source: StorageLocation, destination: StorageLocation) -> None:
    if isinstance(destination, Path):
        destination.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, Path):
            shutil.copyfile(source, destination)
        else:
            with source.open_fsspec_file_system() as (file_system, path):
                file_system.get_file(path, str(destination))
    elif isinstance(source, Path):
        with destination.open_fsspec_file_system("write") as (file_system, path):
            # Asynchronous file systems are object stores, which have no directories. `makedirs` would create a bucket
            # there.
            if not file_system.async_impl:
                file_system.makedirs(path.rpartition("/")[0], exist_ok=True)
            file_system.put_file(str(source), path)
    else:
        with tempfile.TemporaryDirectory(prefix="opscope-") as temporary_directory:
            _copy_file(source, Path(temporary_directory, source.name))
            _copy_file(Path(temporary_directory, source.name), destination)


def _copy_files(files: list[tuple[StorageLocation, StorageLocation]], report_progress: Callable[[int], None]) -> None:
    pool, copied_bytes = ThreadPoolExecutor(_MAX_CONCURRENT_COPIES), 0
    try:
        for (source, _), _ in zip(files, pool.map(lambda pair: _copy_file(*pair), files), strict=True):
            report_progress(copied_bytes := copied_bytes + get_file_size(source))
    finally:
        pool.shutdown(cancel_futures=True)


def _remove_partial_copy(destination: StorageLocation) -> None:
    """Delete the copied streams from `destination`, which was empty before the copy."""
    if isinstance(destination, Path):
        shutil.rmtree(destination / "streams", ignore_errors=True)
        return
    with contextlib.suppress(RunError):
        # Remove the files individually, since a recursive removal would interpret a `*` in the URL as a glob pattern.
        for file in list(iter_files_recursively(RemotePath(f"{destination}/streams"))):
            with file.open_fsspec_file_system("remove") as (file_system, path):
                file_system.rm_file(path)


def _require_empty_destination(destination: StorageLocation) -> None:
    if isinstance(destination, RemotePath):
        with destination.open_fsspec_file_system() as (file_system, path):
            is_occupied = file_system.isfile(path)
        is_occupied = is_occupied or bool(destination.list_entries())
    else:
        is_occupied = destination.exists() and (not destination.is_dir() or any(destination.iterdir()))
    if is_occupied:
        raise UsageError(f"{destination} is not empty. Choose a new or empty destination, or remove its files.")


def copy_run(source: Run | str | os.PathLike[str], destination: str | os.PathLike[str]) -> Run:
    """Copy a run to an empty `destination`, and return the copy.

    `source` and `destination` are directories or fsspec URLs, such as `s3://bucket/runs/a`. The manifest is copied
    last, so that an interrupted copy cannot be opened.
    """
    run, destination_location = (
        Run(parse_local_path_or_url(source.path if isinstance(source, Run) else source)),
        parse_local_path_or_url(destination),
    )
    if run.state == "live":
        raise UsageError(f"{run.path} is still being recorded. Copy it once the program has ended.")
    try:
        _require_empty_destination(destination_location)
        files = list(_iter_source_destination_file_pairs(run.path / "streams", destination_location / "streams"))
        manifest = next(
            _iter_source_destination_file_pairs(
                run.path / MANIFEST_FILE_NAME, destination_location / MANIFEST_FILE_NAME
            )
        )
        if isinstance(destination_location, Path):
            create_private_directory(destination_location)
        try:
            with show_progress_bar("Copying the run", sum(get_file_size(file) for file, _ in files)) as report_progress:
                _copy_files(files, report_progress)
            _copy_file(*manifest)
        except BaseException:
            _remove_partial_copy(destination_location)
            raise
    except OSError as error:
        raise RunError(f"cannot copy {run.path} to {destination_location}: {error}") from error
    return Run(parse_local_path_or_url(destination_location))
