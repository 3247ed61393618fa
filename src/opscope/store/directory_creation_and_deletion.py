"""Create output directories, and recognize and delete the files of a stream."""

import contextlib
import re
from pathlib import Path

STREAM_NAME_PATTERN = re.compile(r"(?P<owner>rank-[0-9]+|process-[0-9a-z-]+?)(?P<batch>-batch-[0-9]+)?")
_STREAM_FILE_PATTERN = re.compile(
    r"(stream|lease)\.json|(stream|events)\.tmp|\.(stream|[0-9]{6,})\.json\.tmp|reserve|events\.(jsonl|bin)"
    r"|[0-9]{6,}\.(journal|json|tmp|[0-9]+\.bin|(ops|values|scans|marks|steps|checks)\.parquet)"
)
_SAVED_FILE_PATTERN = re.compile(r"[0-9]+\.(bin|tmp)")


def create_private_directory(directory: Path) -> None:
    """Create `directory` for its owner alone, since a run discloses data. An existing directory keeps its mode."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)


def contains_only_non_opscope_files(stream_directory: Path) -> bool:
    """Return whether `stream_directory` contains only files that opscope did not write, as after `delete_stream`."""
    if (stream_directory / "stream.json").exists():
        return False
    names = [file.name for file in stream_directory.iterdir()]
    return bool(names) and not any(map(_STREAM_FILE_PATTERN.fullmatch, names))


def _delete_matching_files(directory: Path, pattern: re.Pattern[str]) -> None:
    if directory.is_symlink() or not directory.is_dir():
        return
    for file in list(directory.iterdir()):
        if pattern.fullmatch(file.name) and not file.is_dir():
            file.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # It holds other files.
        directory.rmdir()


def delete_stream(stream_directory: Path) -> None:
    """Delete the files that opscope writes into a stream, and the directory if it is then empty."""
    if stream_directory.is_symlink():
        stream_directory.unlink()  # Its target is a stream of another run.
        return
    _delete_matching_files(stream_directory / "saved", _SAVED_FILE_PATTERN)
    _delete_matching_files(stream_directory, _STREAM_FILE_PATTERN)
