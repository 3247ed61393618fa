"""Local paths and fsspec URLs of runs, behind one `Path`-like interface."""

import io
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from opscope.errors import RunError, UsageError, require_packages

# `Path` collapses `//` to `/`, and the commands parse their arguments as paths.
_URL_PATTERN = re.compile(r"([a-z][a-z0-9+]+):(//?)(.*)", re.IGNORECASE | re.DOTALL)
_CREDENTIALS_PATTERN = re.compile(r"^[^/]*:.*@|\?", re.DOTALL)
_SECRET_NAME_PATTERN = re.compile("KEY|SECRET|TOKEN|PASSWORD")
_MIN_MMAP_BYTES = 1 << 16  # Below this, a mapping and its page faults cost more than a copy.


def _redact_secrets(message: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME_PATTERN.search(name) and len(value.strip()) > 5:
            message = message.replace(value.strip(), "***")
    return re.sub(r"(?<=://)[^/\s]*@|(?<=Credential=)[^\s,]+|(?<=Signature=)[^\s,&]+", "***", message)


class RemotePath:
    """The subset of `Path` needed to read a run from a URL. Derived paths share one cache of directory listings."""

    def __init__(self, url: str, listings: dict[str, dict[str, int | None]] | None = None) -> None:
        self._url, self.name = url, url.rpartition("/")[2]
        self.suffix = Path(self.name).suffix
        self._listings = {} if listings is None else listings

    def __str__(self) -> str:
        return self._url

    def __repr__(self) -> str:
        return f"RemotePath({self._url!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self._url == other._url

    def __hash__(self) -> int:
        return hash(self._url)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePath, (self._url,)

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self._url}/{name}", self._listings)

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self._url.rpartition("/")[0], self._listings)

    def absolute(self) -> "RemotePath":
        return self

    @contextmanager
    def open_fsspec_file_system(self, operation: str = "read") -> Iterator[tuple[Any, str]]:
        """Yield the fsspec file system and the path in it.

        Errors are converted to RunError and redacted, since they have no common base class and may quote a request.
        """
        from fsspec.core import url_to_fs

        try:
            yield url_to_fs(self._url)
        except Exception as error:
            if isinstance(error, FileNotFoundError) and operation == "read":
                raise FileNotFoundError(f"{self} does not exist") from None
            raise RunError(
                f"cannot {operation} {self}: {_redact_secrets(str(error) or type(error).__name__)}"
            ) from None

    def list_entries(self) -> dict[str, int | None]:
        """Map the name of each entry of this directory to its size in bytes, or to None for a subdirectory."""
        if self._url not in self._listings:
            try:
                with self.open_fsspec_file_system() as (file_system, path):
                    file_system.invalidate_cache(path)
                    listing = [
                        entry
                        for entry in file_system.ls(path, detail=True)
                        if entry["name"].strip("/") != path.strip("/")
                    ]
            except FileNotFoundError:
                listing = []
            sizes = {
                entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] if entry["type"] == "file" else None
                for entry in listing
            }
            self._listings[self._url] = {name: size for name, size in sizes.items() if name not in ("", ".", "..")}
        return self._listings[self._url]

    def iterdir(self) -> Iterator["RemotePath"]:
        return (self / name for name in self.list_entries())

    def exists(self) -> bool:
        return self.name in self.parent.list_entries()

    def is_file(self) -> bool:
        return self.parent.list_entries().get(self.name) is not None

    def is_dir(self) -> bool:
        return self.exists() and not self.is_file()

    def read_bytes(self) -> bytes:
        with self.open_fsspec_file_system() as (file_system, path):
            return bytes(file_system.cat_file(path))

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Fetch the `(start, end)` byte ranges concurrently."""
        with self.open_fsspec_file_system() as (file_system, path):
            contents = file_system.cat_ranges([path] * len(ranges), *map(list, zip(*ranges, strict=True)))
            for content in contents:
                if isinstance(content, Exception):
                    raise content
        return list(contents)

    def open(self, mode: str) -> io.BytesIO:
        assert mode == "rb"
        return io.BytesIO(self.read_bytes())


StorageLocation = Path | RemotePath
StorageLocationT = TypeVar("StorageLocationT", Path, RemotePath, StorageLocation)


def is_url(location: object) -> bool:
    match = _URL_PATTERN.fullmatch(str(location))
    return bool(match and (match[2] == "//" or not os.path.lexists(f"{match[1]}:")))


def parse_local_path_or_url(location: str | os.PathLike[str] | RemotePath) -> StorageLocation:
    """Return a `Path`, or for a URL a new `RemotePath` with an empty listing cache."""
    text = str(location) if isinstance(location, RemotePath) else os.fspath(location)
    if not (is_url(text) and (match := _URL_PATTERN.fullmatch(text))):
        return Path(text).expanduser()
    protocol, url_path = match[1].lower(), match[3].rstrip("/")
    if protocol == "file":
        return Path("/", url_path)
    if _CREDENTIALS_PATTERN.search(url_path):
        raise UsageError(
            f"this {protocol} URL contains a password or a query, which would show in reports. Pass credentials "
            f"through "
            "the environment or the storage's own configuration files."
        )
    require_packages(f"a URL of {protocol}", "fsspec", *["s3fs"] * (protocol == "s3"))
    return RemotePath(f"{protocol}://{url_path}")


def reject_url_output_path(output_path: object) -> None:
    if is_url(output_path):
        raise UsageError(
            "the output is written to a local directory, and not to a URL. opscope copy then uploads a run."
        )


def get_file_size(file: StorageLocation) -> int:
    if isinstance(file, Path):
        return file.stat().st_size
    if (size := file.parent.list_entries().get(file.name)) is None:
        raise FileNotFoundError(f"{file} does not exist")
    return size


def iter_files_recursively(directory: RemotePath) -> Iterator[RemotePath]:
    for name, size in directory.list_entries().items():
        yield from iter_files_recursively(directory / name) if size is None else [directory / name]


def read_byte_range(file: StorageLocation, start: int, length: int) -> memoryview:
    """Return up to `length` bytes of `file` from offset `start`. A large range of a local file is memory-mapped."""
    end = min(start + length, get_file_size(file))
    if not 0 <= start < end:
        return memoryview(b"")
    if isinstance(file, RemotePath):
        return memoryview(file.read_ranges([(start, end)])[0])
    with file.open("rb", buffering=0) as opened_file:
        if end - start < _MIN_MMAP_BYTES:
            return memoryview(os.pread(opened_file.fileno(), end - start, start))
        return memoryview(mmap.mmap(opened_file.fileno(), 0, access=mmap.ACCESS_READ))[start:end]
