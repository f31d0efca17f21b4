"""Kernels from memory, the disk cache, the remote cache or a compile. `layers.py` orders them."""

from __future__ import annotations

import os
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dsl_kernels.cache import Entry
from dsl_kernels.policy.spec import Spec
from dsl_kernels.runtime.compiling import linker
from dsl_kernels.runtime.compiling.compiler import Compiler
from dsl_kernels.runtime.log import logger, warn_once
from dsl_kernels.runtime.op import Kernel, Op
from dsl_kernels.runtime.reporting import stats
from dsl_kernels.runtime.resolving import keys, loader, remote

if TYPE_CHECKING:
    from dsl_kernels.cache.store import Store

_loaded: dict[Spec, Kernel] = {}
_stores: dict[Path | None, Store] = {}
_turns: dict[Spec, threading.RLock] = {}
os.register_at_fork(after_in_child=_turns.clear)  # A forked child lacks the threads that hold them.


class Built(NamedTuple):
    entry: Entry
    seconds: float | None
    """How long its compile took. None if the cache had it."""

    def counted(self) -> tuple[Entry, bool]:
        """The entry, and whether it was compiled, which `stats()` now shows."""
        if self.seconds is not None:
            stats.compile_seconds.append(self.seconds)
        return self.entry, self.seconds is not None


def store() -> Store:
    """The disk cache. Each folder keeps one store, which remembers the faults it has reported."""
    from dsl_kernels.cache.store import Store  # A job served by bundles alone never imports it.

    current = Store.from_environment(warn=lambda message: warn_once(message, message))
    return _stores.setdefault(current.root, current)


def quiet_store() -> Store:
    """The disk cache, with its faults logged as info, for work that a job may never need."""
    from dsl_kernels.cache.store import Store

    return Store.from_environment(warn=logger.info)


def is_loaded(spec: Spec) -> bool:
    return spec in _loaded


def is_built(op: Op, spec: Spec) -> bool:
    return spec in _loaded or store().peek(keys.key(op, spec)) is not None


def built_kernel(op: Op, spec: Spec) -> Kernel | None:
    """The kernel from memory or the disk cache, or None if neither has it."""
    if loaded := _loaded.get(spec):
        stats.hits["memory"].count += 1
        return loaded
    if (entry := store().get(keys.key(op, spec))) is None:
        return None
    try:
        loaded = _loaded.setdefault(spec, loader.load(_linked(entry, store())))
    except OSError as error:  # It may come from a host with a newer C library.
        warn_once("unloadable", f"The cached {spec} does not load and needs compiling: {error}.")
        store().discard(entry.key)
        return None
    stats.hits["disk"].count += 1
    return loaded


def fetched_kernel(op: Op, spec: Spec) -> Kernel | None:
    """The kernel from the remote cache, or None. A hit is also stored in the disk cache."""
    if (cache := remote.current()) is None or (entry := cache.fetch(keys.key(op, spec))) is None:
        return None
    entry = linker.link(entry)
    try:
        loaded = _loaded.setdefault(spec, loader.load(entry))
    except OSError as error:  # It may come from a host with a newer C library.
        cache.reject(entry.key, f"it does not load on this host: {error}")
        return None
    store().put(entry)
    stats.hits["remote"].count += 1
    return loaded


def turn(spec: Spec) -> threading.RLock:
    """The spec's thread lock, so that threads compile it once even if file locks do not work."""
    return _turns.setdefault(spec, threading.RLock())


def compile_kernel(op: Op, spec: Spec, built: Built | None = None) -> Kernel:
    """The kernel, compiled by this process or by the one that holds its lock, unless `built`."""
    if loaded := _loaded.get(spec):
        stats.hits["memory"].count += 1
        return loaded
    built = built or build(op, spec, Compiler(meanwhile=loader.load_libraries))
    entry, compiled = built.counted()
    loaded = _loaded.setdefault(spec, loader.load(entry))
    if not compiled:
        stats.hits["disk"].count += 1
    elif cache := remote.current():
        cache.upload_meanwhile(entry)
    return loaded


def build(op: Op, spec: Spec, compiler: Compiler, cache: Store | None = None) -> Built:
    """Get or build the entry for `spec`, in `cache` or else in `store()`."""
    key, cache, seconds = keys.key(op, spec), cache or store(), None

    def compile_entry() -> Entry:
        nonlocal seconds
        start = time.perf_counter()
        entry = linker.link(Entry(key, compiler.compile(op.builder, spec), linked=False))
        seconds = time.perf_counter() - start
        return entry

    entry = cache.get_or_build(key, compile_entry)
    return Built(_linked(entry, cache) if seconds is None else entry, seconds)


def _linked(entry: Entry, cache: Store) -> Entry:
    """Link an entry that a host with no linker stored, and store the result.

    Later processes can then load it without importing the compiler.
    """
    linked = linker.link(entry)
    if linked is not entry:
        cache.put(linked)
    return linked
