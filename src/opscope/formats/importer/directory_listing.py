"""List the files below a directory once, for use by all dump readers."""

import os
from pathlib import Path

from opscope.errors import DumpError

_MAX_FILES = 20_000_000

DirectoryListing = dict[Path, list[str]]
"""Maps each directory to the names of its files, both sorted. A single file is listed as the only one in its parent."""


def list_files(path: Path) -> DirectoryListing:
    """List `path` recursively, without following directory symlinks.

    Only regular files are listed, because reading a pipe could block forever.
    """
    if not path.is_dir():
        return {path.parent: [path.name]} if path.is_file() else {}
    listing: DirectoryListing = {}
    pending_directories, entry_count = [path], 0
    while pending_directories:
        directory = pending_directories.pop()
        with os.scandir(directory) as scanned_entries:
            entries = [entry for entry in scanned_entries if not entry.name.startswith(("._", "__MACOSX"))]
        listing[directory] = sorted(entry.name for entry in entries if entry.is_file())
        pending_directories += [Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False)]
        if (entry_count := entry_count + len(entries)) > _MAX_FILES:
            raise DumpError(f"{path} contains over {_MAX_FILES:,} files. Specify a subdirectory.")
    return dict(sorted(listing.items()))
