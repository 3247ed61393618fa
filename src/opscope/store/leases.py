"""A lease is a file that one process creates exclusively and keeps open.

File locks are local to a node on many NFS and Lustre mounts, so none is used. On the owner's host, a lease is active
while the owner has the file open. On any other host, it is active while the owner renews its modification time.
"""

import contextlib
import json
import os
import random
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opscope.store.process_identity import get_host_id, get_unique_process_id

RENEWAL_SECONDS = 2.0
TIMEOUT_SECONDS = 30.0


def create_exclusive_lease_file(path: Path, **attributes: Any) -> int:
    """Return the descriptor that holds the lease until it is closed. Raises FileExistsError if `path` exists."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    pid = os.getpid()
    owner = {"host": get_host_id(), "pid": pid, "process": get_unique_process_id(pid), "descriptor": descriptor}
    try:
        os.write(descriptor, json.dumps(owner | attributes).encode())
        os.close(os.dup(descriptor))  # NFS sends the data to the server on close.
    except OSError:
        os.close(descriptor)
        path.unlink()
        raise
    return descriptor


def renew_lease(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.utime(descriptor)


def read_lease_owner_attributes(path: Path) -> dict[str, Any]:
    """Return the owner's attributes, which are empty if the file is missing, damaged or not yet written."""
    try:
        owner = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return owner if isinstance(owner, dict) else {}


def _is_open_by_local_owner(path: Path) -> bool | None:
    """Return whether the owner has `path` open, or None if that cannot be determined on this host."""
    owner = read_lease_owner_attributes(path)
    pid, descriptor = owner.get("pid"), owner.get("descriptor")
    if owner.get("host") != get_host_id() or type(pid) is not int or type(descriptor) is not int or pid <= 0:
        return None
    try:
        os.kill(pid, 0)
        return path.samefile(f"/proc/{pid}/fd/{descriptor}") if Path("/proc/self/fd").exists() else None
    except PermissionError:
        return None
    except (OSError, OverflowError):
        return False


def _read_lease_modification_time(path: Path) -> float:
    try:
        with path.open("rb") as file:  # NFS revalidates its cached attributes on open.
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return 0.0


def is_lease_active(path: Path) -> bool:
    is_open = _is_open_by_local_owner(path)
    return time.time() - _read_lease_modification_time(path) < TIMEOUT_SECONDS if is_open is None else is_open


def wait_for_lease_renewal(path: Path, mutex_descriptor: int) -> bool:
    """Return whether the owner is running. If it is on another host, wait until the lease is renewed or expires."""
    if (is_open := _is_open_by_local_owner(path)) is not None:
        return is_open
    renewal_time, deadline = _read_lease_modification_time(path), time.monotonic() + TIMEOUT_SECONDS
    while is_lease_active(path) and time.monotonic() < deadline:
        if _read_lease_modification_time(path) != renewal_time:
            return True
        renew_lease(mutex_descriptor)
        time.sleep(0.2)
    return False


def _delete_expired_mutex_file(path: Path) -> None:
    """Of all processes that find the same mutex expired, only the one that creates the guard file removes it."""
    token = read_lease_owner_attributes(path).get("token")
    if is_lease_active(path):
        return
    guard = path.with_name(f"{path.name}-guard")
    try:
        descriptor = create_exclusive_lease_file(guard)
    except FileExistsError:
        if 0 < _read_lease_modification_time(guard) < time.time() - TIMEOUT_SECONDS:
            guard.unlink(missing_ok=True)
        return
    try:
        if (
            _read_lease_modification_time(path)
            and not is_lease_active(path)
            and read_lease_owner_attributes(path).get("token") == token
        ):
            path.unlink(missing_ok=True)
    finally:
        guard.unlink(missing_ok=True)
        os.close(descriptor)


@contextlib.contextmanager
def acquire_cross_host_file_mutex(path: Path) -> Iterator[int]:
    """Exclude other processes on all hosts. Yields the lease's descriptor, which a slow holder must renew."""
    delay_seconds = 0.002
    jitter = random.Random()  # The global generator belongs to the recorded program.
    while True:
        try:
            descriptor = create_exclusive_lease_file(path, token=uuid.uuid4().hex)
            break
        except FileExistsError:
            _delete_expired_mutex_file(path)
            time.sleep(jitter.uniform(0, delay_seconds))
            delay_seconds = min(2 * delay_seconds, 1.0)
    try:
        yield descriptor
    finally:
        path.unlink(missing_ok=True)
        os.close(descriptor)
