"""Kernels from memory, the disk cache, the remote cache or a compile. `layers.py` orders them."""

from __future__ import annotations

import os
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from dsl_kernels.cache import Entry
from dsl_kernels.policy.spec import Spec
from dsl_kernels.runtime.compiling import linker
from dsl_kernels.runtime.compiling.compiler import Compiler
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.op import Kernel, Op
from dsl_kernels.runtime.reporting import stats
from dsl_kernels.runtime.resolving import keys, loader, remote

if TYPE_CHECKING:
    from dsl_kernels.cache.store import Store

_loaded: dict[Spec, Kernel] = {}
_stores: dict[Path | None, Store] = {}
_turns: dict[Spec, threading.RLock] = {}
os.register_at_fork(after_in_child=_turns.clear)  # A forked child lacks the threads that hold them.


def store() -> Store:
    """The disk cache. Each folder keeps one store, which remembers the faults it has reported."""
    from dsl_kernels.cache.store import Store  # A job served by bundles alone never imports it.

    current = Store.from_environment(warn=lambda message: warn_once(message, message))
    return _stores.setdefault(current.root, current)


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
        loaded = _loaded.setdefault(spec, loader.load(_linked(entry)))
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


def compile_kernel(op: Op, spec: Spec) -> Kernel:
    """The kernel, compiled by this process or by the one that holds its lock."""
    if loaded := _loaded.get(spec):
        stats.hits["memory"].count += 1
        return loaded
    with closing(Compiler(meanwhile=loader.load_libraries)) as compiler:
        entry, compiled = build(op, spec, compiler)
    loaded = _loaded.setdefault(spec, loader.load(entry))
    if not compiled:
        stats.hits["disk"].count += 1
    elif cache := remote.current():
        cache.upload_meanwhile(entry)
    return loaded


def build(op: Op, spec: Spec, compiler: Compiler) -> tuple[Entry, bool]:
    """Get or build the cache's entry for `spec`. Also returns whether it had to be compiled."""
    key, compiled = keys.key(op, spec), False

    def compile_entry() -> Entry:
        nonlocal compiled
        start = time.perf_counter()
        entry = linker.link(Entry(key, compiler.compile(op.builder, spec), linked=False))
        stats.compile_seconds.append(time.perf_counter() - start)
        compiled = True
        return entry

    entry = store().get_or_build(key, compile_entry)
    return entry if compiled else _linked(entry), compiled


def _linked(entry: Entry) -> Entry:
    """Link an entry that a host with no linker stored, and store the result.

    Later processes can then load it without importing the compiler.
    """
    linked = linker.link(entry)
    if linked is not entry:
        store().put(linked)
    return linked
