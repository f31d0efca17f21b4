"""Listing, checking and emptying a store. All of it is safe while jobs use that store."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dsl_kernels.cache.entry import HOOK_NAME, VERDICT_NAME, DamagedEntry, Key
from dsl_kernels.cache.index import DamagedIndex
from dsl_kernels.cache.locks import locked
from dsl_kernels.cache.store import Store

KERNEL, HOOK, VERDICT = "kernel", "native hook", "verdict"
_KINDS = {HOOK_NAME: HOOK, VERDICT_NAME: VERDICT}

_LOCK_FILE = re.compile(r"[0-9a-f]{64}\.lock")
_DRAFT_FILE = re.compile(r"\.[0-9a-f]{64}\.kernel\.[0-9a-f]+\.tmp")
_DRAFT_LIFETIME = 60.0  # Seconds. A newer temporary file may still be being written.


@dataclass(frozen=True)
class Stored:
    """One entry's file. `key` is set if the file is intact, and `damage` if it is not."""

    digest: str
    size: int
    last_used: float
    key: Key | None = None
    linked: bool = False
    damage: str | None = None

    @property
    def kind(self) -> str:
        """A damaged entry counts as a kernel."""
        return _KINDS.get(self.key.name.partition("[")[0], KERNEL) if self.key else KERNEL


@dataclass(frozen=True)
class Removed:
    entries: int = 0
    size: int = 0
    kinds: tuple[str, ...] = ()
    """The kind of each entry."""


def contents(store: Store) -> list[Stored]:
    """Every entry, read and checked, the most recently used first."""
    if not _exists(store):
        return []
    return sorted(_read_all(store), key=lambda stored: stored.last_used, reverse=True)


def verify(store: Store) -> tuple[int, dict[Path, str]]:
    """The number of entries, and what is wrong with each damaged file. Mends nothing."""
    found, problems = audit(store)
    return len(found), problems


def audit(store: Store) -> tuple[list[Stored], dict[Path, str]]:
    """Like `verify`, but gives the entries themselves."""
    if not _exists(store):
        return [], {}
    found = list(_read_all(store))
    problems = {store.path(stored.digest): stored.damage for stored in found if stored.damage}
    index = store.index()
    try:
        index.check()
    except DamagedIndex as damage:
        problems[index.path] = damage.cause
    return found, problems


def prune(store: Store, *, unused_for: float | None = None, size: int | None = None) -> Removed:
    """Remove damaged entries, those unused for `unused_for` seconds, then evict down to `size`."""
    if not _exists(store):
        return Removed()
    before = list(_read_all(store))
    for stored in before:
        is_old = unused_for is not None and stored.last_used <= time.time() - unused_for
        if stored.damage or is_old:
            store.remove(stored.digest)
    _remove_leftovers(store)
    try:
        store.index().check()
    except DamagedIndex:
        store.index().reset()
    store.trim(store.size_limit if size is None else size)
    left = store.scan()
    gone = [stored for stored in before if stored.digest not in left]
    return Removed(len(gone), sum(each.size for each in gone), tuple(each.kind for each in gone))


def clear(store: Store) -> Removed:
    """Remove every entry. Files are matched by name, since the root may be a home folder."""
    if not _exists(store):
        return Removed()
    kinds = {stored.digest: stored.kind for stored in _read_all(store)}
    files = store.scan()
    for digest in files:
        store.remove(digest)
    _remove_leftovers(store)
    store.index().reset()
    size = sum(file.st_size for file in files.values())
    return Removed(len(files), size, tuple(kinds.get(digest, KERNEL) for digest in files))


def _exists(store: Store) -> bool:
    try:
        store.require_trusted()
    except FileNotFoundError:
        return False
    return True


def _read_all(store: Store) -> Iterator[Stored]:
    noted: dict[str, float] = {}
    with suppress(OSError):
        noted = store.index().last_used()
    for digest, file in store.scan().items():
        used = max(file.st_mtime, noted.get(digest, 0))
        try:
            entry = store.read(digest)
        except FileNotFoundError:
            continue  # evicted since the scan
        except (DamagedEntry, OSError) as error:
            yield Stored(digest, file.st_size, used, damage=str(error))
        else:
            yield Stored(digest, file.st_size, used, entry.key, entry.linked)


def _remove_leftovers(store: Store) -> None:
    """Remove the temporary files and lock files that killed processes left behind."""
    abandoned = time.time() - _DRAFT_LIFETIME
    for path in store.folder.iterdir():
        if os.path.isdir(path):
            continue
        with suppress(FileNotFoundError, TimeoutError):
            if _LOCK_FILE.fullmatch(path.name):
                with locked(path, timeout=0):
                    path.unlink()
            elif _DRAFT_FILE.fullmatch(path.name) and path.stat().st_mtime < abandoned:
                path.unlink()
