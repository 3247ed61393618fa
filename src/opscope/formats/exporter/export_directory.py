"""The output directory of an export. A manifest lists the files that opscope wrote there; no other file is replaced."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from opscope.errors import UsageError
from opscope.formats.exporter.export_options import ExportOptions
from opscope.store.directory_creation_and_deletion import create_private_directory


def _get_export_manifest_path(directory: Path, rank: int | str) -> Path:
    return directory / f".opscope-export-{rank}"


def _list_files_in_export_manifest(manifest: Path) -> set[Path]:
    """Return the existing files that `manifest` lists, ignoring paths that leave its directory through `..` or a
    symlink.
    """
    directory = manifest.parent.resolve()
    lines = manifest.read_bytes().splitlines() if manifest.is_file() else []
    files = {directory / os.fsdecode(line) for line in lines if line and b"\0" not in line}
    contained_directories = {
        path for path in {file.parent for file in files} if path.resolve() == path and path.is_relative_to(directory)
    }
    return {file for file in files if file.parent in contained_directories and file.is_file()}


def list_exported_ranks(directory: Path) -> list[int]:
    suffixes = (path.name.rpartition("-")[2] for path in directory.glob(_get_export_manifest_path(directory, "*").name))
    return [int(suffix) for suffix in suffixes if suffix.isdecimal()]


def _list_export_conflict_globs(export_options: ExportOptions, ranks: Sequence[int]) -> list[str]:
    """Return glob patterns for the paths that a reader would treat as part of the new export."""
    if export_options.format == "mindspore":
        return [f"rank_{rank}" for rank in ranks]
    patterns = [f"step_*/rank_{rank}" for rank in ranks]
    if export_options.format.startswith("ieb"):
        return patterns + [f"rank_{rank}" if rank else "*.ieb" for rank in ranks]
    return patterns + [f"rank_{rank}.csv" for rank in ranks if export_options.format == "csv"]


def check_export_directory(export_options: ExportOptions, ranks: Sequence[int]) -> None:
    """Raise UsageError unless the output directory is writable and has no files that conflict with an export of
    `ranks`.
    """
    directory = export_options.output_directory
    if not os.access(
        existing_ancestor := next(path for path in (directory, *directory.parents) if os.path.lexists(path)), os.W_OK
    ):
        raise UsageError(f"cannot export into {directory}: {existing_ancestor} is not writable")
    if not existing_ancestor.is_dir():
        raise UsageError(f"cannot export into {directory}: {existing_ancestor} is not a directory")
    exported_files = set().union(
        *(_list_files_in_export_manifest(_get_export_manifest_path(directory, rank)) for rank in ranks)
    )
    if exported_files and not export_options.overwrite:
        raise UsageError(f"{directory} already contains an export. Choose another directory, or pass --overwrite.")
    for pattern in _list_export_conflict_globs(export_options, ranks):
        for matched_path in directory.resolve().glob(pattern):
            files = (
                matched_path.rglob("*") if matched_path.is_dir() and not matched_path.is_symlink() else [matched_path]
            )
            if foreign_file := next(
                (file for file in files if file not in exported_files and (file.is_symlink() or not file.is_dir())),
                None,
            ):
                raise UsageError(
                    f"{directory} contains {foreign_file.relative_to(directory.resolve())}, which this export "
                    f"would be mixed with. "
                    "opscope replaces only its own exports. Move that file, or choose another directory."
                )


def remove_rank_export(directory: Path, rank: int) -> None:
    """Delete the files in the manifest of `rank`, the directories that become empty, and the manifest."""
    files, root = _list_files_in_export_manifest(_get_export_manifest_path(directory, rank)), directory.resolve()
    for file in files:
        file.unlink()
    parents = {path for parent in {file.parent for file in files} for path in (parent, *parent.parents)}
    for parent in sorted((path for path in parents if root in path.parents), reverse=True):
        with contextlib.suppress(OSError):  # The directory contains other files.
            parent.rmdir()
    _get_export_manifest_path(directory, rank).unlink(missing_ok=True)


class ExportDirectory:
    """Creates the files of one rank's export and lists each in the manifest."""

    def __init__(self, directory: Path, rank: int) -> None:
        create_private_directory(directory)
        self._directory, self._manifest = directory, _get_export_manifest_path(directory, rank).open("xb", buffering=0)
        self._created_subdirectories = {""}
        self.file_count = 0

    def create_file(self, subdirectory: str, name: str) -> BinaryIO:
        """Create and open a new file. `subdirectory` is trusted; `name` may come from the run and must be one path
        component.
        """
        if "/" in name or "\n" in name or name in (".", ".."):
            raise UsageError(f"{name!r} is not a valid file name")
        if subdirectory not in self._created_subdirectories:
            (self._directory / subdirectory).mkdir(parents=True, exist_ok=True)
            self._created_subdirectories.add(subdirectory)
        relative_path = f"{subdirectory}/{name}" if subdirectory else name
        file = open(f"{self._directory}/{relative_path}", "xb")  # noqa: PTH123, SIM115
        self._manifest.write(os.fsencode(relative_path) + b"\n")
        self.file_count += 1
        return file

    def write_text_file(self, subdirectory: str, name: str, text: str) -> None:
        with self.create_file(subdirectory, name) as file:
            file.write(text.encode(errors="replace"))

    def close(self) -> None:
        self._manifest.close()
