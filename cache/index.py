"""The diskcache database that keeps the store within its size limit, by LRU eviction.

It holds each entry's size and time of last use. The entries themselves are files that can be read
without it, so no kernel is lost if the database is busy, read-only or damaged.
"""

from __future__ import annotations

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import diskcache
from diskcache.core import DBNAME, MODE_RAW

from dsl_kernels.cache.locks import locked

WAIT = 5.0
"""Seconds to wait for the database. A process that is not stopped holds it for milliseconds."""

_SETTINGS = {
    "eviction_policy": "least-recently-used",
    "cull_limit": 0,  # diskcache would evict ten rows at a time, even the newest.
    "sqlite_journal_mode": "truncate",  # WAL gains nothing for connections as brief as ours.
    "sqlite_synchronous": 0,  # After a power cut, the index is rebuilt from the files.
    "sqlite_mmap_size": 0,  # Reading a mapped file that was truncated is a SIGBUS.
}
# Parts of the SQLite messages that do not mean damage. Python has the error codes only from 3.11.
# "readonly" does count as damage: we write only in a folder where we could take the lock, and a
# flipped header bit gives that message too.
_NOT_DAMAGE = ("locked", "is full", "I/O error", "unable to open", "locking protocol")
_FOREIGN_ROWS = "it has rows that dsl-kernels did not write"

# A child forked while another thread is inside SQLite would inherit locks that nobody will free.
_in_sqlite = threading.RLock()
os.register_at_fork(
    before=_in_sqlite.acquire,
    after_in_parent=_in_sqlite.release,
    after_in_child=_in_sqlite._at_fork_reinit,  # type: ignore[attr-defined]
)


class DamagedIndex(OSError):
    """The database holds something other than what was written to it."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is damaged: {cause}")
        self.cause = cause


class _Sizes(diskcache.Disk):
    """Makes each row record only a file's size and no value, so nothing is ever unpickled."""

    def store(self, value: int, read: bool, key: str = "") -> tuple[int, int, None, None]:
        return value, MODE_RAW, None, None

    def get(self, key: Any, raw: bool) -> NoReturn:
        raise ValueError("keys are read only as text")

    def fetch(self, mode: int, filename: Any, value: Any, read: bool) -> NoReturn:
        raise ValueError("rows hold no values")

    def remove(self, file_path: str) -> None:
        """Does nothing. Our rows name no file, and a forged row must not get a file deleted."""


class Index:
    """Every method raises OSError if the database cannot be used at present."""

    def __init__(self, folder: Path, on_damage: Callable[[str], None]) -> None:
        self.path = folder / DBNAME
        self._on_damage = on_damage

    def touch(self, digest: str, size: int, timeout: float) -> None:
        """Note that an entry was used just now."""
        self._update(lambda cache: cache.set(digest, size), timeout)

    def trim(
        self,
        scan: Callable[[], Mapping[str, os.stat_result]],
        evict: Callable[[str], None],
        limit: int,
        timeout: float,
    ) -> None:
        """Sync the index with the files that `scan` finds, then evict down to `limit` bytes."""

        def change(cache: diskcache.Cache) -> None:
            files, known = scan(), self.last_used()
            with cache.transact():
                for digest in known.keys() - files.keys():
                    cache.delete(digest)
                for digest, file in files.items():
                    if file.st_mtime > known.get(digest, 0):  # new, or written again
                        cache.set(digest, file.st_size)
            oldest_first = self.last_used()
            if oldest_first.keys() != files.keys():
                raise sqlite3.DatabaseError(_FOREIGN_ROWS)
            with cache.transact():
                excess = self.path.stat().st_size + sum(f.st_size for f in files.values()) - limit
                for digest in oldest_first:
                    if excess <= 0:
                        break
                    evict(digest)
                    cache.delete(digest)
                    excess -= files[digest].st_size

        self._update(change, timeout)

    def last_used(self) -> dict[str, float]:
        """When each entry was last used, oldest first."""
        with self._connect(WAIT) as database:
            rows = database.execute("SELECT key, access_time FROM Cache ORDER BY access_time")
            return {digest: float(time) for digest, time in rows}

    def check(self) -> None:
        """Raise DamagedIndex unless the database is sound or does not exist yet."""
        if not self.path.exists():
            return
        with self._connect(WAIT) as database:
            [verdict] = database.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                raise sqlite3.DatabaseError(verdict.splitlines()[-1])
            foreign = f"raw IS NOT 1 OR mode IS NOT {MODE_RAW} OR value IS NOT NULL"
            if database.execute(f"SELECT 1 FROM Cache WHERE {foreign}").fetchone():
                raise sqlite3.DatabaseError(_FOREIGN_ROWS)

    def reset(self) -> None:
        with self._exclusive(WAIT):
            self._create()

    def _update(self, change: Callable[[diskcache.Cache], object], timeout: float) -> None:
        with self._exclusive(timeout):
            if not self.path.exists():
                self._create()
            try:
                self._apply(change, timeout)
            except DamagedIndex as damage:
                self._on_damage(f"{damage}. It was rebuilt, and no kernel was lost.")
                self._create()
                self._apply(change, timeout)

    def _apply(self, change: Callable[[diskcache.Cache], object], timeout: float) -> None:
        # Fail within `timeout` if a program that does not use our lock holds the database.
        # diskcache itself would wait a minute.
        with self._connect(timeout) as database:
            database.executescript("BEGIN EXCLUSIVE; SELECT 1 FROM Cache LIMIT 1; ROLLBACK")
        with self._classified(), _open(self.path.parent, timeout) as cache:
            change(cache)

    def _create(self) -> None:
        """Create an empty database atomically, so that one with no tables can only be damaged."""
        draft = self.path.with_name("new-index")
        draft.mkdir(mode=0o700, exist_ok=True)
        for leftover in (*draft.glob(f"{DBNAME}*"), *self.path.parent.glob(f"{DBNAME}-*")):
            leftover.unlink()
        with self._classified():
            _open(draft, timeout=0).close()
        os.replace(draft / DBNAME, self.path)
        (draft / f"{DBNAME}-journal").unlink(missing_ok=True)
        draft.rmdir()

    @contextmanager
    def _exclusive(self, timeout: float) -> Iterator[None]:
        # SQLite's own lock is not enough: it is on the file, which is replaced when damaged.
        with locked(self.path.with_name("index.lock"), timeout), _in_sqlite:
            yield

    @contextmanager
    def _connect(self, timeout: float) -> Iterator[sqlite3.Connection]:
        for suffix in "", "-journal", "-wal", "-shm":
            # SQLite opens each of these if it is there, and would wait for ever on a pipe.
            if (file := self.path.with_name(DBNAME + suffix)).exists() and not file.is_file():
                raise DamagedIndex(self.path, f"{file.name} is not a regular file")
        uri = f"{self.path.as_uri()}?mode=rw"  # mode=rw never creates the file.
        with (
            _in_sqlite,
            self._classified(),
            closing(sqlite3.connect(uri, timeout=timeout, uri=True)) as database,
        ):
            yield database

    @contextmanager
    def _classified(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            raise
        except Exception as error:  # Garbage in its settings makes diskcache raise anything at all.
            if isinstance(error, diskcache.Timeout) or any(w in str(error) for w in _NOT_DAMAGE):
                raise OSError(f"{self.path}: {str(error) or 'database is locked'}") from error
            raise DamagedIndex(self.path, str(error)) from error


def _open(folder: Path, timeout: float) -> diskcache.Cache:
    return diskcache.Cache(str(folder), timeout=timeout, disk=_Sizes, **_SETTINGS)
