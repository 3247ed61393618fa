"""The directory into which `compare` records its own runs: the user's, or a temporary one."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from opscope.errors import UsageError

if TYPE_CHECKING:
    from opscope.analysis.compare.result import CompareResult


class _TemporaryDirectory:
    """A directory that is deleted by `delete`, when this object is garbage-collected, or at exit."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="opscope-"))
        self.delete = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def require_empty_directory(output_directory: Path) -> None:
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise UsageError(f"{output_directory} is not empty. Pass a new or empty output directory.")


def run_in_output_directory(
    out: str | os.PathLike[str] | None, run_comparison: Callable[[Path], "CompareResult"]
) -> "CompareResult":
    """Call `run_comparison` with `out`, or with a temporary directory that lasts as long as the runs in it."""
    if out:
        return run_comparison(Path(out).expanduser())
    directory = _TemporaryDirectory()
    try:
        result = run_comparison(directory.path)
    except BaseException:
        directory.delete()
        raise
    for run in (result.reference, result.suspect):
        if isinstance(run.path, Path) and run.path.is_relative_to(directory.path):
            run.temporary_directory = directory
    return result
