"""Identify a process across machines and process id reuse. This module is imported at the start of every child."""

import os
from functools import cache
from pathlib import Path

# In /proc/PID/stat, counted from the field after the command name.
_PARENT_FIELD, _FLAGS_FIELD, _START_TIME_FIELD = 1, 6, 19
_PF_FORKNOEXEC = 0x40


@cache
def get_host_id() -> str:
    """Return a string that two processes share if and only if they are in the same PID namespace on the same host."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id}-{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return os.uname().nodename


def _read_proc_stat_field(pid: int, index: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[index])
    except (OSError, IndexError):
        return 0


def read_process_start_time(pid: int) -> int:
    """Return the clock ticks from boot to the start of process `pid`, or 0 without /proc."""
    return _read_proc_stat_field(pid, _START_TIME_FIELD)


def read_parent_pid(pid: int) -> int:
    """Return the parent of process `pid`, or 0 if the process has exited."""
    return _read_proc_stat_field(pid, _PARENT_FIELD)


def has_called_exec(pid: int) -> bool:
    return not _read_proc_stat_field(pid, _FLAGS_FIELD) & _PF_FORKNOEXEC


def list_pids() -> list[int]:
    """Return the ids of all processes, or none without /proc."""
    try:
        return [int(entry.name) for entry in os.scandir("/proc") if entry.name.isdecimal()]
    except OSError:
        return []


def get_unique_process_id(pid: int) -> str:
    """Return an identifier of process `pid` that is unique across hosts and PID reuse."""
    return f"{get_host_id()}-{pid}-{read_process_start_time(pid)}"
