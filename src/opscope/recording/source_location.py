"""Classify source files as user, library or framework code, and build the source location of an operator."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from opscope.store.schema import AnnotationRow, CallSite

INTERNAL_CODE, USER_CODE, LIBRARY_CODE = range(3)
_MAX_CACHED_SITES = 1 << 14
_MAX_SOURCE_LENGTH = 400

SourceLine = tuple[str, int] | tuple[None, None]
"""A file name and a line number. A plain tuple, since two are built and hashed for each operator."""
NO_SOURCE_LINE: SourceLine = (None, None)


@cache
def _list_installed_package_names(directory: Path) -> frozenset[str]:
    """Return the top-level names that an installer such as `pip install --target` wrote to `directory`."""
    lines = (line for record in directory.glob("*.dist-info/RECORD") for line in linecache.getlines(str(record)))
    return frozenset(line.partition(",")[0].partition("/")[0] for line in lines)


def _is_file_in_installed_package(file: Path) -> bool:
    if {"site-packages", "dist-packages"} & set(file.parts):
        return True
    directories = {Path(entry) for entry in sys.path if isinstance(entry, str)}.intersection(file.parents)
    return any(
        file.relative_to(directory).parts[0] in _list_installed_package_names(directory) for directory in directories
    )


def format_location(site: CallSite | AnnotationRow) -> str:
    return f" at {site.file.rpartition(os.sep)[2]}:{site.line}" if site.file else ""


class SourceFileClassifier(dict[str, int]):
    """Maps a file name to its code kind. `INTERNAL_CODE` is the framework, the standard library and opscope."""

    def __init__(self, framework_directory: Path, user_paths: Iterable[Path] = ()) -> None:
        self._internal_prefixes = (f"{framework_directory}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}", "<frozen ")
        self._user_prefixes = tuple(map(str, user_paths))
        self._stdlib_prefix = sysconfig.get_path("stdlib") + os.sep

    def __missing__(self, file: str) -> int:
        if file.startswith(self._internal_prefixes):
            kind = INTERNAL_CODE
        elif file.startswith(self._user_prefixes):
            kind = USER_CODE
        elif _is_file_in_installed_package(Path(file)) or file.startswith("<eval_with_key>"):
            kind = LIBRARY_CODE
        else:
            kind = INTERNAL_CODE if file.startswith(self._stdlib_prefix) else USER_CODE
        self[file] = kind
        return kind


def _read_source_text(file: str | None, line: int | None) -> str | None:
    return (linecache.getline(file, line).strip()[:_MAX_SOURCE_LENGTH] or None) if file and line else None


class SourceSiteCache(dict[tuple[str | None, str | None, SourceLine, SourceLine], CallSite]):
    """Maps model, module, user line and library line to a site. The source text is stored, since the file may
    change.
    """

    def __missing__(self, key: tuple[str | None, str | None, SourceLine, SourceLine]) -> CallSite:
        if len(self) > _MAX_CACHED_SITES:
            self.clear()
        model, module, user_line, library_line = key
        file, line = library_line if user_line == NO_SOURCE_LINE else user_line
        source = _read_source_text(file, line)
        if file and not file.startswith("<"):
            file = str(Path(file).absolute())
        library_source = _read_source_text(*library_line)
        self[key] = site = CallSite(model, module, file, line, source, library_line[0], library_line[1], library_source)
        return site
