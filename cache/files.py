"""Reads that cannot block, and atomic writes."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

PROFILES = "profiles"
"""The folder of card profiles: in the cache, in a bundle and in the package."""


def open_regular(path: Path) -> BinaryIO:
    """Open a file to read. Raises OSError for a FIFO, on which plain `open` would block."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    return open(descriptor, "rb")


def write_whole(path: Path, data: bytes, mode: int) -> None:
    """Replace `path`, so that readers see the old file or the new one even if we are killed."""
    draft = draft_of(path)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()


def draft_of(path: Path) -> Path:
    """A unique temporary name beside `path`, since a rename is atomic only in one file system."""
    return path.with_name(f".{path.name}.{os.urandom(8).hex()}.tmp")
