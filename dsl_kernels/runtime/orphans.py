"""Ties a helper process to its parent, so that it neither outlives the job nor ends it."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def die_with(parent: int) -> None:
    """Have Linux kill this process when the thread of `parent` that started it ends.

    Python cannot do that itself, since native code that hangs may never return to it.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit("The process that started this one has ended.")


def die_first() -> None:
    """If memory runs out, have Linux kill this process and not the job."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
