"""Fills the disk cache and the remote one, many kernels at a time. It needs no GPU."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Literal

from dsl_kernels.cache import Entry
from dsl_kernels.policy.spec import Spec
from dsl_kernels.runtime import registry
from dsl_kernels.runtime.compiling import capacity, linker
from dsl_kernels.runtime.compiling.compiler import Compiler
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.reporting import stats
from dsl_kernels.runtime.resolving import jit, keys, remote

_CANCEL_SECONDS = 2.0


@dataclass(frozen=True)
class Outcome:
    spec: Spec
    status: Literal["compiled", "cached", "failed"]
    entry: Entry | None
    seconds: float
    error: str | None = None


def prewarm(specs: Iterable[Spec], jobs: int | None = None) -> Generator[Outcome, None, None]:
    """Yield each distinct spec's outcome as it comes. Closing the generator ends the workers."""
    if jobs is None:
        jobs = max(1, len(capacity.cores()))
    if jobs < 1:
        raise ValueError(f"jobs must be at least 1, not {jobs}")
    pending = list(dict.fromkeys(specs))[::-1]
    total = len(pending)
    outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()

    def work(compiler: Compiler) -> None:
        while True:
            try:
                spec = pending.pop()
            except IndexError:
                return
            outcomes.put(_build(spec, compiler))

    # Daemons, since one may be waiting for another process's lock when Ctrl-C comes.
    compilers = [Compiler() for _ in range(min(jobs, total))]
    threads = [threading.Thread(target=work, args=[each], daemon=True) for each in compilers]
    try:
        for thread in threads:
            thread.start()
        for _ in range(total):
            yield outcomes.get()
    finally:
        pending.clear()
        for compiler in compilers:
            compiler.close()
        deadline = time.monotonic() + _CANCEL_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0, deadline - time.monotonic()))


def _build(spec: Spec, compiler: Compiler) -> Outcome:
    start = time.perf_counter()
    try:
        entry, compiled = _fill_caches(registry.ops[spec.op], spec, compiler)
    except Exception as error:
        return Outcome(spec, "failed", None, time.perf_counter() - start, str(error))
    return Outcome(spec, "compiled" if compiled else "cached", entry, time.perf_counter() - start)


def _fill_caches(op: Op, spec: Spec, compiler: Compiler) -> tuple[Entry, bool]:
    """Each cache gets the kernel from the other, and it is compiled only if both lack it."""
    if (cache := remote.current()) is None:
        return jit.build(op, spec, compiler).counted()
    key = keys.key(op, spec)
    shared = cache.fetch(key)
    if shared and jit.store().peek(key) is None:
        shared = linker.link(shared)
        jit.store().put(shared)
        stats.hits["remote"].count += 1
        return shared, False
    entry, compiled = jit.build(op, spec, compiler).counted()
    if shared is None:
        cache.upload(entry)
    return entry, compiled
