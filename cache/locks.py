"""File locks with a timeout."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock

_POLL_SECONDS = 0.01


@contextmanager
def locked(path: Path, timeout: float) -> Iterator[None]:
    """Hold the lock at `path`. Raises TimeoutError, or another OSError where locks do not work.

    The OS releases the lock if its holder dies. The timeout covers a holder that is suspended.
    """
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=timeout, poll_interval=_POLL_SECONDS)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        # This file system has no flock. filelock's own fallback warns, which `-W error` would make
        # fatal.
        lock = SoftFileLock(path.with_name(f"{path.name}.soft"))
        lock.acquire(timeout=timeout, poll_interval=_POLL_SECONDS)
    try:
        yield
    finally:
        # The work is done by now, and an NFS handle that went stale must not undo it.
        with suppress(OSError):
            lock.release()
