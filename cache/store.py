"""The disk cache. A fault in it costs a compile and one warning, and never reaches the caller."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from dsl_kernels.cache.entry import FORMAT_VERSION, DamagedEntry, Entry, Key
from dsl_kernels.cache.files import open_regular, write_whole
from dsl_kernels.cache.folder import (
    create_private,
    default_folder,
    network_file_system,
    require_trusted,
)
from dsl_kernels.cache.index import WAIT, Index
from dsl_kernels.cache.locks import locked
from dsl_kernels.cache.units import parse_duration, parse_size

DEFAULT_SIZE_LIMIT = 2**30
DEFAULT_LOCK_TIMEOUT = 60.0
_WAIT_TO_NOTE_A_HIT = 0.1  # Seconds. A timeout only makes the LRU order less exact.
_ENTRY_FILE = re.compile(r"([0-9a-f]{64})\.kernel")

_log = logging.getLogger("dsl_kernels")
T = TypeVar("T")


class Store:
    """Entries in a folder that any number of threads, processes and hosts may share.

    Nothing stays open between calls, so a store survives `fork` and the removal of its folder.
    `get`, `peek`, `put`, `discard` and `get_or_build` report faults through `warn`, once for each
    kind. The other methods serve maintenance too, and raise OSError.
    """

    def __init__(
        self,
        root: Path | None,
        *,
        size_limit: int = DEFAULT_SIZE_LIMIT,
        lock_timeout: float = DEFAULT_LOCK_TIMEOUT,
        warn: Callable[[str], None] = _log.warning,
    ) -> None:
        # diskcache expands `~` and variables in its path. Doing so here keeps both in one folder.
        self.root = root and Path(os.path.abspath(os.path.expandvars(os.path.expanduser(root))))
        self.size_limit = size_limit
        self.lock_timeout = lock_timeout
        self._warn = warn
        self._warned: set[str] = set()

    @classmethod
    def from_environment(cls, warn: Callable[[str], None] = _log.warning) -> Store:
        def setting(name: str, parse: Callable[[str], T], default: T) -> T:
            try:
                return parse(text) if (text := os.environ.get(name)) else default
            except ValueError as error:
                warn(f"Ignoring {name}: {error}.")
                return default

        return cls(
            default_folder(),
            size_limit=setting("DSL_KERNELS_CACHE_SIZE", parse_size, DEFAULT_SIZE_LIMIT),
            lock_timeout=setting("DSL_KERNELS_LOCK_TIMEOUT", parse_duration, DEFAULT_LOCK_TIMEOUT),
            warn=warn,
        )

    def get(self, key: Key) -> Entry | None:
        """The verified entry for `key`, which now counts as the most recently used."""
        entry = self.peek(key)
        if entry is not None:
            with suppress(OSError):  # A folder that is read-only or full still serves what it has.
                self.index().touch(key.digest, len(entry.payload), _WAIT_TO_NOTE_A_HIT)
        return entry

    def peek(self, key: Key) -> Entry | None:
        """The verified entry for `key`. Writes nothing."""
        with self._tolerating_faults():
            try:
                self.require_trusted()
                return self.read(key.digest)
            except FileNotFoundError:
                pass
            except DamagedEntry as damage:
                self._warn_once("entry", f"The cached {key.name} needs compiling again: {damage}.")
        return None

    def put(self, entry: Entry) -> None:
        with self._tolerating_faults():
            self.create()
            write_whole(self.path(entry.key.digest), entry.to_bytes(), mode=0o600)
            self.trim(self.size_limit)

    def discard(self, key: Key) -> None:
        with self._tolerating_faults():
            self.require_trusted()
            self.remove(key.digest)

    def get_or_build(self, key: Key, build: Callable[[], Entry]) -> Entry:
        """The entry for `key`, built by only one concurrent caller. Raises what `build` raises."""
        if entry := self.get(key):
            return entry
        with self._turn_to_build(key):
            if entry := self.peek(key):
                return entry
            entry = build()
            self.put(entry)
            return entry

    @property
    def folder(self) -> Path:
        """The subfolder with our files. The root may be any folder, so the rest is left alone."""
        if self.root is None:
            raise OSError("this user has no home folder")
        return self.root / f"kernels-v{FORMAT_VERSION}"

    def create(self) -> None:
        create_private(self.folder.parent)
        create_private(self.folder)

    def require_trusted(self) -> None:
        for folder in self.folder.parent, self.folder:
            require_trusted(folder, folder.stat())

    def path(self, digest: str) -> Path:
        return self.folder / f"{digest}.kernel"

    def read(self, digest: str) -> Entry:
        path = self.path(digest)
        with open_regular(path) as file:
            # Checked on the open file, which nobody can swap by renaming a folder above it.
            require_trusted(path, os.fstat(file.fileno()))
            entry = Entry.from_bytes(file.read())
        if entry.key.digest != digest:
            raise DamagedEntry("its file holds another kernel")
        return entry

    def remove(self, digest: str) -> None:
        self.path(digest).unlink(missing_ok=True)

    def scan(self) -> dict[str, os.stat_result]:
        """The `stat` of each entry's file by digest, oldest first. A folder is never an entry."""
        found = {}
        with os.scandir(self.folder) as files:
            for file in files:
                match = _ENTRY_FILE.fullmatch(file.name)
                if match and not file.is_dir(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        found[match[1]] = file.stat(follow_symlinks=False)
        return dict(sorted(found.items(), key=lambda item: item[1].st_mtime_ns))

    def trim(self, limit: int) -> None:
        """Evict the least recently used entries until the store fits in `limit` bytes."""
        self.index().trim(self.scan, self.remove, limit, min(self.lock_timeout, WAIT))

    def index(self) -> Index:
        folder = self.folder
        if network_file_system(folder):
            # SQLite is not safe across hosts, so each host keeps its own index. The host's name is
            # in the hash because some clusters share the temporary folder too.
            name = hashlib.sha256(os.fsencode(f"{os.uname().nodename}:{folder}")).hexdigest()[:16]
            folder = Path(tempfile.gettempdir(), f"dsl-kernels-index-{os.geteuid()}-{name}")
            create_private(folder)
        return Index(folder, on_damage=lambda message: self._warn_once("index", message))

    @contextmanager
    def _turn_to_build(self, key: Key) -> Iterator[None]:
        """Holds the key's lock if it can. The lock only avoids duplicate builds, so is optional."""
        with ExitStack() as held:
            with self._tolerating_faults():
                self.create()
                path = self.path(key.digest).with_suffix(".lock")
                try:
                    held.enter_context(locked(path, self.lock_timeout))
                    held.callback(self._remove_lock, path)
                except TimeoutError:
                    self._warn_once(
                        "lock",
                        f"Waited {self.lock_timeout:g} s (DSL_KERNELS_LOCK_TIMEOUT) for another "
                        f"process to compile {key.name}, and gave up waiting.",
                    )
            yield

    @staticmethod
    def _remove_lock(path: Path) -> None:
        # Two waiters may then lock different files of one name, which at worst repeats a build.
        with suppress(OSError):
            path.unlink()

    @contextmanager
    def _tolerating_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._warn_once(
                "folder",
                f"The kernel cache is not working: {error}. Kernels still run, but later processes "
                "may compile them again. DSL_KERNELS_CACHE_DIR chooses another folder.",
            )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self._warn(message)
