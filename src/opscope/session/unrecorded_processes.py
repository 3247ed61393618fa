"""Report the child processes that use a framework and cannot be recorded. Detection requires /proc."""

import contextlib
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from opscope.session.inherited_state import InheritedState, is_helper_process_command
from opscope.store.coded_user_notes import NoteCode
from opscope.store.process_identity import list_pids, read_parent_pid

if TYPE_CHECKING:
    from opscope.store.stream_metadata_schema import RunMetadata

_FRAMEWORK_LIBRARY = re.compile(rb"libtorch_python|onnxruntime_pybind|_pyopenvino|libmindspore")
_IDLE_CPU_SECONDS = 2e-4
_IDLE_CPU_FRACTION = 2e-3  # The CPU usage of a process that only polls a queue.


def make_unique_child_stream_path(inheritance: InheritedState) -> Path:
    name = f"process-{inheritance.root_id}-{os.getpid()}-{os.urandom(4).hex()}"
    return Path(inheritance.root_stream).with_name(name)


def _write_stream_metadata(stream: Path, metadata: "RunMetadata") -> None:
    (stream / "stream.tmp").write_text(json.dumps(metadata, indent=1))
    (stream / "stream.tmp").replace(stream / "stream.json")


def report_unrecorded_process(inheritance: InheritedState, reason: str) -> None:
    """Add a stream without operators that reports unrecorded work, so that no analysis gives the run a passing
    verdict.
    """
    note = f"A child process was left unrecorded: {reason}."
    stream = make_unique_child_stream_path(inheritance)
    if inheritance.is_recording_active():
        with contextlib.suppress(OSError):
            stream.mkdir()
            _write_stream_metadata(
                stream,
                {
                    "rank": 0,
                    "state": "complete",
                    "notes": [note],
                    "note_codes": [NoteCode.UNOBSERVED_WORK],
                    "unobserved_work": [note],
                },
            )


def mark_failed_process(pid: int, inheritance: InheritedState) -> None:
    """Set `failed` in the streams of the child `pid`, which has exited with a non-zero status."""
    with contextlib.suppress(OSError, ValueError):
        for stream in Path(inheritance.root_stream).parent.glob(f"process-{inheritance.root_id}-{pid}-????????"):
            _write_stream_metadata(stream, json.loads((stream / "stream.json").read_bytes()) | {"failed": True})


def has_loaded_framework(pid: int) -> bool:
    try:
        return bool(_FRAMEWORK_LIBRARY.search(Path(f"/proc/{pid}/maps").read_bytes()))
    except OSError:
        return False


def _list_child_pids() -> set[int]:
    process_module = sys.modules.get("multiprocessing.process")
    processes = process_module.active_children() if process_module else []
    pids = {process.pid for process in processes}
    with contextlib.suppress(OSError, AttributeError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # Raises if there is no child.
        pids |= {pid for pid in list_pids() if read_parent_pid(pid) == os.getpid()}
    # The server of `multiprocessing.Manager()` runs none of the program's code.
    return pids - {process.pid for process in processes if process.name.startswith("SyncManager-")}


def _read_cpu_seconds(pid: int) -> float:
    try:
        return time.clock_gettime(~pid << 3 | 2)  # The clock that clock_getcpuclockid(3) returns on Linux.
    except OSError:
        return 0.0


def _is_framework_worker(pid: int) -> bool:
    try:
        name, command = (Path(f"/proc/{pid}/{file}").read_text(errors="replace") for file in ("comm", "cmdline"))
    except OSError:
        return False
    # The children of a fork server have its command line.
    is_helper = read_parent_pid(pid) == os.getpid() and is_helper_process_command([command])
    return name.strip() != "pt_data_worker" and not is_helper and has_loaded_framework(pid)


class PreexistingChildren:
    """The child processes with a framework that were started before a `with` block, and so cannot be recorded."""

    def __init__(self) -> None:
        self._start_time = time.monotonic()
        self._cpu_seconds = {pid: _read_cpu_seconds(pid) for pid in _list_child_pids() if _is_framework_worker(pid)}

    def list_pids_with_cpu_activity(self) -> set[int]:
        """Return the pids of the children that have used the CPU since the block began."""
        idle_seconds = _IDLE_CPU_SECONDS + _IDLE_CPU_FRACTION * (time.monotonic() - self._start_time)
        # The clock of a process that has exited meanwhile reads 0, and what it ran is unknown.
        return {
            pid
            for pid, initial_cpu_seconds in self._cpu_seconds.items()
            if not 0 <= _read_cpu_seconds(pid) - initial_cpu_seconds <= idle_seconds
        }
