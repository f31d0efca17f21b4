"""Compiles kernels on spare cores, before the calls that need them come.

When a job has to wait, the `seers` are asked what else it will need. That changes no route: a call
still waits for its kernel, and only finds it under way or done. Until a call takes a kernel, its
compile counts nowhere, warns of nothing, and holds up neither the job nor its exit.
"""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dsl_kernels.policy.spec import Spec
from dsl_kernels.runtime import progress, registry, settings, signals
from dsl_kernels.runtime.claims import claim
from dsl_kernels.runtime.compiling import capacity
from dsl_kernels.runtime.compiling.compiler import Compiler
from dsl_kernels.runtime.log import logger
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.resolving import jit

if TYPE_CHECKING:
    from dsl_kernels.cache.store import Store

THREAD = "dsl-kernels-ahead"

Needed = tuple[Op, Spec]
Seer = Callable[[Spec | None], Iterable[Needed]]
"""It is told the kernel that a call is waiting for, or None if a switch is waiting."""

seers: list[Seer] = []
"""Each gives kernels, those needed soonest first. It runs on the thread that is about to wait."""

_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 60.0  # A kernel that has found no core by then is left to its call.


@dataclass(eq=False)
class _Job:
    op: Op
    spec: Spec
    store: Store
    deadline: float
    compiler: Compiler = field(default_factory=Compiler)
    ended: threading.Event = field(default_factory=threading.Event)
    outcome: jit.Built | Exception | None = None
    """None if it was left to its call, or to another process."""


class _Schedule:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.jobs: dict[Spec, _Job] = {}
        """Those that no call has taken."""
        self.queue: list[_Job] = []
        self.awaited: list[_Job] = []
        self.is_served = False
        """Whether a thread is starting the jobs in the queue."""


_schedule = _Schedule()


@contextmanager
def consulting(seer: Seer) -> Iterator[None]:
    """Has `seer` asked too, after the others, inside a block."""
    seers.append(seer)
    try:
        yield
    finally:
        seers.remove(seer)


def foreseen(awaited: Spec | None) -> list[Needed]:
    found: dict[Needed, None] = {}
    for seer in list(seers):
        with tolerating_faults():
            for each in seer(awaited):
                found[each] = None
    return list(found)


@contextmanager
def tolerating_faults() -> Iterator[None]:
    """A call that needs the kernel will meet the fault for itself, and report it."""
    try:
        yield
    except Exception as error:
        signals.reraise_if_from_handler(error)
        logger.debug("Cannot compile ahead", exc_info=error)


def task_of(op: Op, spec: Spec) -> progress.Task:
    return progress.Task(registry.forward_of(op).public_name, spec)


def has(spec: Spec) -> bool:
    return spec in _schedule.jobs


def start(kernels: Sequence[Needed], *, is_urgent: bool = False) -> None:
    """Queue these kernels. Urgent ones go first, even if they were queued before."""
    if not kernels:
        return
    schedule, store = _schedule, jit.quiet_store()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with schedule.lock:
        for op, spec in kernels:
            if spec not in schedule.jobs:
                schedule.jobs[spec] = job = _Job(op, spec, store, deadline)
                schedule.queue.append(job)
                progress.expect(task_of(op, spec))
        if is_urgent:
            schedule.queue.sort(key=lambda job: (job.op, job.spec) not in kernels)
        if not schedule.is_served:
            threading.Thread(target=_serve, args=[schedule], name=THREAD, daemon=True).start()
            schedule.is_served = True


def take(spec: Spec) -> jit.Built | None:
    """The kernel if its compile has begun, which this waits for. Otherwise it is the caller's.

    A compile that failed before it was needed is the caller's to repeat, since it may only have run
    short of memory.
    """
    schedule = _schedule
    with schedule.lock:
        if (job := schedule.jobs.pop(spec, None)) is None:
            return None
        if job in schedule.queue:
            schedule.queue.remove(job)
            return None
        if job.ended.is_set():
            return None if isinstance(job.outcome, Exception) else job.outcome
        schedule.awaited.append(job)
    # The compile has its own limits. This one is for its thread, which a `fork` can leave stuck.
    deadline = time.monotonic() + job.store.lock_timeout + settings.compile_timeout()
    try:
        while not job.ended.wait(_POLL_SECONDS) and time.monotonic() < deadline:
            signals.stop_if_abandoned()
    finally:
        job.compiler.close()
        schedule.awaited.remove(job)
    if isinstance(job.outcome, Exception):
        raise job.outcome
    return job.outcome


def cancel() -> None:
    """Stop every compile that no call is waiting for."""
    with _schedule.lock:
        for job in _schedule.jobs.values():
            job.compiler.close()
        _schedule.jobs.clear()
        _schedule.queue.clear()


def _serve(schedule: _Schedule) -> None:
    while True:
        with schedule.lock:
            try:
                while schedule.queue and _begin(schedule.queue[0], schedule):
                    del schedule.queue[0]
            except Exception as error:  # The process is out of threads or descriptors, say.
                logger.debug("Cannot compile ahead", exc_info=error)
                for job in schedule.queue:
                    _end(job)
                schedule.queue.clear()
            if not schedule.queue:
                schedule.is_served = False
                return
        time.sleep(_POLL_SECONDS)


def _begin(job: _Job, schedule: _Schedule) -> bool:
    """Whether the job can leave the queue. It stays there while no core is free.

    The host's processes share its cores. The first is the job's own, to run on or to compile what
    it waits for, and so is spare only while the job waits for one of these compiles.
    """
    if time.monotonic() > job.deadline:
        _end(job)
        return True
    cores = capacity.cores()[0 if schedule.awaited else 1 :]
    if (core := next(filter(None, (claim("core", each) for each in cores[::-1])), None)) is None:
        return False
    threading.Thread(target=_run, args=[job, core], name=THREAD, daemon=True).start()
    return True


def _run(job: _Job, core: socket.socket) -> None:
    try:
        with core:
            # Ranks foresee the same kernels, and must not hold cores to wait for each other.
            if turn := claim("kernel", job.store.root, job.spec):
                with turn:
                    job.outcome = jit.build(job.op, job.spec, job.compiler, job.store)
    except Exception as error:
        logger.debug("Cannot compile %s ahead: %s", job.spec, error)
        job.outcome = error
    finally:
        _end(job)


def _end(job: _Job) -> None:
    job.ended.set()
    progress.finish(task_of(job.op, job.spec))


def _forget_after_fork() -> None:
    global _schedule
    _schedule = _Schedule()


os.register_at_fork(after_in_child=_forget_after_fork)
