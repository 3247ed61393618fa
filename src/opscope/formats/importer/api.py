"""The public `open_run` and `import_dump` functions, which accept the dumps of other tools."""

import os
from pathlib import Path

from opscope.formats.dump_reader_options_and_result import ImportOptions
from opscope.store.local_and_remote_paths import RemotePath, parse_local_path_or_url, reject_url_output_path
from opscope.store.run_layout import MANIFEST_FILE_NAME
from opscope.store.run_reader import Run

_PathArgument = str | os.PathLike[str]


def open_run(
    path: _PathArgument | RemotePath | Run,
    *,
    ieb_numbering: str | None = None,
    device_layout: bool = False,
    skip_damaged: bool = False,
) -> Run:
    """Open a run by directory or URL, or another tool's dump in place. The keyword arguments are as in
    `import_dump`.
    """
    if isinstance(path, Run):
        return path
    directory = parse_local_path_or_url(path)
    if (
        isinstance(directory, RemotePath)
        or os.path.lexists(directory / MANIFEST_FILE_NAME)
        or not os.path.lexists(directory)
    ):
        return Run(directory)
    from opscope.formats.importer.dump_to_run_conversion import IndexedDump

    return IndexedDump(directory, ImportOptions(ieb_numbering, device_layout, skip_damaged))


def import_dump(
    dump: _PathArgument,
    out: _PathArgument,
    *,
    tensors: bool = True,
    overwrite: bool = False,
    ieb_numbering: str | None = None,
    device_layout: bool = False,
    skip_damaged: bool = False,
) -> Run:
    """Convert another tool's `dump` into a self-contained run in the directory `out`."""
    from opscope.formats.importer.dump_to_run_conversion import convert_dump_to_run

    reject_url_output_path(out)
    import_options = ImportOptions(ieb_numbering, device_layout, skip_damaged)
    return convert_dump_to_run(Path(dump).expanduser(), Path(out).expanduser(), import_options, tensors, overwrite)
