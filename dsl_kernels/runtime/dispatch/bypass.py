"""Lets one thread's calls pass through every hook to stock, while other threads are routed.

Such calls are not counted or recorded, and no switch or remembered route changes.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dsl_kernels.runtime.native import supply


class _Thread(threading.local):
    is_bypassed = False


thread = _Thread()


@contextmanager
def hooks_bypassed() -> Iterator[None]:
    before = thread.is_bypassed
    try:
        _set(True)
        yield
    finally:
        _set(before)


def _set(is_bypassed: bool) -> None:
    thread.is_bypassed = is_bypassed
    if supply.library:
        supply.library.bypass_this_thread(is_bypassed)
