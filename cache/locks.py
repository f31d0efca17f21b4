"""File locks whose waits end."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


@contextmanager
def locked(path: Path, timeout: float) -> Iterator[None]:
    """Hold the lock at `path`. Raises TimeoutError, or another OSError where locks do not work.

    The kernel frees the lock of a holder that dies. The timeout is for one that is stopped.
    """
    lock = FileLock(path)
    lock.acquire(timeout=timeout, poll_interval=0.01)
    try:
        yield
    finally:
        # The work is done by now, and an NFS handle that went stale must not undo it.
        with suppress(OSError):
            lock.release()
