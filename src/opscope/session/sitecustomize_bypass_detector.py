"""Report a Python process that loads a framework without having run the startup file. Detection requires /proc.

That happens with Python's options -E, -I and -S, and when a shell or another program replaces PYTHONPATH.
"""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from opscope.recording.recording_control_signals import start_untraced_thread
from opscope.session.inherited_state import STARTUP_DIRECTORY, InheritedState
from opscope.session.unrecorded_processes import has_loaded_framework, report_unrecorded_process
from opscope.store.process_identity import has_called_exec, list_pids, read_parent_pid

_ISOLATION_FLAG = re.compile(r"-[bBdiOPqsuvx]*[EIS].*")
_POLL_SECONDS = 0.1


def _is_python_command(arguments: Sequence[str]) -> bool:
    return bool(arguments) and Path(arguments[0]).name.startswith("python")


def _find_python_isolation_flag(arguments: Sequence[str]) -> str | None:
    remaining_arguments = iter(arguments[1:])
    for argument in remaining_arguments:
        if _ISOLATION_FLAG.fullmatch(argument):
            return argument
        if argument in ("-X", "-W"):
            next(remaining_arguments, None)
        elif not argument.startswith("-") or argument.startswith(("-c", "-m")):
            break
    return None


def may_bypass_sitecustomize(command: object) -> bool:
    """Whether `command`, the `args` of a `subprocess.Popen`, is anything but a plain call of Python."""
    arguments = list(map(os.fsdecode, command)) if isinstance(command, list | tuple) else []
    return not _is_python_command(arguments) or _find_python_isolation_flag(arguments) is not None


def _read_proc_strings(pid: int, file_name: str) -> list[str]:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{file_name}").read_bytes()).split("\0")[:-1]
    except OSError:
        return []


def _explain_sitecustomize_bypass(pid: int, arguments: list[str]) -> str | None:
    if flag := _find_python_isolation_flag(arguments):
        return f"Python's option {flag} prevents opscope from loading"
    environment = _read_proc_strings(pid, "environ")
    search_path = next((entry for entry in environment if entry.startswith("PYTHONPATH=")), "")
    if environment and str(STARTUP_DIRECTORY) not in search_path:
        return "its PYTHONPATH was replaced. Extend the variable instead, as in PYTHONPATH=$PYTHONPATH:src"
    return None


def _find_python_descendants(ignored_pids: set[int]) -> Iterator[tuple[int, list[str]]]:
    """Yield the pid and arguments of the nearest descendants that run Python. A recorded process monitors its own
    children.
    """
    children = defaultdict(list)
    for pid in set(list_pids()) - ignored_pids:
        children[read_parent_pid(pid)].append(pid)
    pending = children[os.getpid()]
    while pending:
        pid = pending.pop()
        if not _is_python_command(arguments := _read_proc_strings(pid, "cmdline")):
            pending += children[pid]
        elif has_called_exec(pid):
            yield pid, arguments


class StartupBypassDetector:
    """Polls this process's descendants while a command runs that may start Python without the startup file."""

    def __init__(self, inheritance: InheritedState) -> None:
        self._inheritance, self._pid = inheritance, os.getpid()
        # A process that started before the recording has none of its environment variables.
        self._preexisting_pids = set(list_pids())
        self._liveness_checks: list[Callable[[], bool]] = []
        self._lock = threading.Lock()
        self._has_reported = False

    def monitor_command_for_startup_bypass(self, is_running: Callable[[], bool]) -> None:
        if self._pid != os.getpid():  # A forked child has neither the thread nor the commands.
            self._pid, self._liveness_checks, self._lock = os.getpid(), [], threading.Lock()
        with self._lock:
            self._liveness_checks.append(is_running)
            if len(self._liveness_checks) == 1:
                start_untraced_thread(self._poll_for_unrecorded_descendants)

    def _poll_for_unrecorded_descendants(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            is_needed = not self._has_reported and self._inheritance.is_recording_active()
            with self._lock:
                self._liveness_checks = [
                    is_running for is_running in self._liveness_checks if is_needed and is_running()
                ]
                if not self._liveness_checks:
                    return
            self._report_unrecorded_python_descendant()

    def _report_unrecorded_python_descendant(self) -> None:
        for pid, arguments in _find_python_descendants(self._preexisting_pids):
            if (reason := _explain_sitecustomize_bypass(pid, arguments)) and has_loaded_framework(pid):
                report_unrecorded_process(self._inheritance, reason)
                self._has_reported = True
                return
