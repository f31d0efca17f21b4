"""The remote cache as a job uses it. A fault never raises, and costs one warning and one wait."""

from __future__ import annotations

import threading
from contextlib import suppress

from dsl_kernels.cache import Entry, Key
from dsl_kernels.cache.entry import DamagedEntry
from dsl_kernels.cache.remote import Remote, RemoteFault, RemoteSilent
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.reporting import stats

UPLOADER = "dsl-kernels-upload"


class RemoteCache:
    def __init__(self, remote: Remote) -> None:
        self.label = remote.label
        self.fault: str | None = None
        """The first fault that this process met."""
        self._remote = remote
        self._reads = self._writes = True
        # Keys known to be missing. A job whose shapes never repeat would otherwise ask for them
        # again on every call.
        self._lacks: set[Key] = set()

    def has(self, key: Key) -> bool:
        """Whether `fetch` would give an entry. It counts no miss, and remembers none."""
        try:
            return self._would_ask(key) and self._get(key) is not None
        except DamagedEntry:
            return False

    def fetch(self, key: Key) -> Entry | None:
        if not self._would_ask(key):
            return None
        try:
            if entry := self._get(key):
                return entry
        except DamagedEntry as damage:
            self.reject(key, str(damage))
            return None
        if self._reads:
            self._lacks.add(key)
            stats.remote["misses"].count += 1
        return None

    def reject(self, key: Key, cause: str) -> None:
        self._lacks.add(key)
        stats.remote["rejected"].count += 1
        message = f"Ignoring {key.name} in the remote cache {self.label}: {cause}."
        warn_once(("remote entry", self.label), message)

    def upload(self, entry: Entry) -> None:
        if not self._writes:
            return
        try:
            self._remote.put(entry)
        except RemoteSilent as fault:
            self._give_up(fault)
        except RemoteFault as fault:
            self._writes = False  # A full or read-only cache still serves reads.
            self._report(fault, "takes no uploads", "This process will try no more of them")
        else:
            self._lacks.discard(entry.key)
            stats.remote["uploads"].count += 1

    def upload_meanwhile(self, entry: Entry) -> None:
        """Upload on another thread.

        The thread is not a daemon, or a short job would exit before the upload ended. The remote
        cache's timeout bounds the wait at exit.
        """
        with suppress(RuntimeError):  # No thread can start, as when Python is exiting.
            threading.Thread(target=self.upload, args=[entry], name=UPLOADER, daemon=False).start()

    def _would_ask(self, key: Key) -> bool:
        return self._reads and key not in self._lacks

    def _get(self, key: Key) -> Entry | None:
        try:
            return self._remote.get(key)
        except RemoteFault as fault:
            self._give_up(fault)
            return None

    def _give_up(self, fault: RemoteFault) -> None:
        self._reads = self._writes = False
        self._report(fault, "is not working", "This process goes on without it")
        self._remote.close()  # This also ends the other threads' waits.

    def _report(self, fault: RemoteFault, state: str, outcome: str) -> None:
        self.fault = self.fault or str(fault)
        stats.remote["faults"].count += 1
        message = f"The remote cache {self.label} {state}: {fault}. {outcome}."
        warn_once(("remote", self.label), message)


_caches: dict[Remote, RemoteCache] = {}


def current() -> RemoteCache | None:
    """The remote cache that the environment names, if any."""
    remote = Remote.from_environment(warn=lambda message: warn_once(message, message))
    return _caches.setdefault(remote, RemoteCache(remote)) if remote else None
