"""Remove temporary directories that outlive the function that creates them."""

import os
import shutil
from pathlib import Path


def remove_directory_if_owner(directory: Path, owner_pid: int) -> None:
    """Remove `directory` only in the process `owner_pid`. A forked child also runs its parent's exit handlers."""
    if os.getpid() == owner_pid:
        shutil.rmtree(directory, ignore_errors=True)
