"""Keep part of the file system free for the recorded job, whose checkpoints usually go to the same disk."""

import errno
import os
import time
from pathlib import Path

_MIN_RESERVE_BYTES = 64 << 20
_MAX_RESERVE_BYTES = 256 << 30
# Between two queries of the free space, a writer takes at most this share of what is left above the reserve. That
# bounds what concurrent writers can take from the reserve.
_GRANT_DIVISOR = 64
_MIN_GRANT_BYTES = 4 << 10
_MAX_GRANT_BYTES = 16 << 20
_GRANT_TIMEOUT_SECONDS = 1.0


def compute_disk_reserve_bytes(directory: Path) -> int:
    """Return how many bytes must stay free: half of those that are free now, within fixed bounds."""
    usage = os.statvfs(directory)
    min_reserve = min(_MIN_RESERVE_BYTES, usage.f_blocks * usage.f_frsize // 4)
    return max(min_reserve, min(usage.f_bavail * usage.f_frsize // 2, _MAX_RESERVE_BYTES))


class DiskSpaceGuard:
    """Raises OSError(ENOSPC) before a write that would leave less than `reserve_bytes` free."""

    def __init__(self, directory: Path, reserve_bytes: int = 0) -> None:
        self._directory, self.reserve_bytes = directory, reserve_bytes
        self._granted_bytes, self._expiry_time = 0, 0.0

    def require_free_disk_space(self, byte_count: int) -> int:
        """Raise OSError unless `byte_count` bytes fit above the reserve, and return the number of available bytes."""
        if not self.reserve_bytes:
            return _MAX_GRANT_BYTES * _GRANT_DIVISOR
        usage = os.statvfs(self._directory)
        available_bytes = usage.f_bavail * usage.f_frsize - self.reserve_bytes
        if available_bytes < byte_count:
            reason = f"No space left on device beyond the {self.reserve_bytes:,} bytes that are kept free for the job"
            raise OSError(errno.ENOSPC, reason)
        return available_bytes

    def grant_disk_write_quota(self, byte_count: int) -> int:
        """Return how many of `byte_count` bytes may be written now: at least one."""
        granted_bytes = self._granted_bytes
        if granted_bytes <= 0 or time.monotonic() > self._expiry_time:
            granted_bytes = min(
                max(self.require_free_disk_space(1) // _GRANT_DIVISOR, _MIN_GRANT_BYTES), _MAX_GRANT_BYTES
            )
            self._expiry_time = time.monotonic() + _GRANT_TIMEOUT_SECONDS
        self._granted_bytes = granted_bytes - byte_count
        return min(byte_count, granted_bytes)
