"""Starts a process from a thread of ours, while the job may be forking on another."""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Sequence
from typing import Any

# `Popen` reads a pipe to its end. A child forked meanwhile, such as a data loader's worker, would
# hold that pipe open for as long as it lived.
_starting = threading.RLock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


def spawn(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    with _starting:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)
