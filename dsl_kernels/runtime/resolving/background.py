"""The threads behind `compile="background"`. They never delay a call, or the process's exit."""

from __future__ import annotations

import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Hashable

_THREADS = 2  # The other cores belong to the job.
# A delay that lets the call that missed finish, without competing with a compile for the GIL.
_HEAD_START_SECONDS = 0.02

Task = tuple[Hashable, Callable[[], object], Callable[[], None]]

pending: dict[Hashable, Task] = {}


def submit(key: Hashable, work: Callable[[], object], then: Callable[[], None]) -> None:
    """Queue `work`, which must not raise, unless its key, such as a spec, is pending already."""
    tasks, task = start(), (key, work, then)
    if pending.setdefault(key, task) is task:
        tasks.put(task)


@functools.cache
def start() -> queue.SimpleQueue[Task]:
    """Start the threads, once. Call it early: on a busy host, a thread takes milliseconds."""
    tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
    for _ in range(_THREADS):
        threading.Thread(target=_serve, args=[tasks], name="dsl-kernels", daemon=True).start()
    return tasks


def _serve(tasks: queue.SimpleQueue[Task]) -> None:
    while True:
        key, work, then = tasks.get()
        time.sleep(_HEAD_START_SECONDS)
        work()
        del pending[key]
        then()


# A forked child has none of the threads.
os.register_at_fork(after_in_child=start.cache_clear)
os.register_at_fork(after_in_child=pending.clear)
