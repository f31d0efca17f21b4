"""Gets and puts entries, which are signed on the way out and verified on the way in."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from dsl_kernels.cache.entry import Entry, Key
from dsl_kernels.cache.environment import REMOTE, REMOTE_KEY, REMOTE_TIMEOUT, starting_folder
from dsl_kernels.cache.remote import signing
from dsl_kernels.cache.remote.courier import Courier, RemoteMissing
from dsl_kernels.cache.remote.messages import Request
from dsl_kernels.cache.remote.url import anchored, hides_file_names, is_mistyped, redacted
from dsl_kernels.cache.units import parse_duration

DEFAULT_TIMEOUT = 10.0
_LONGEST_TIMEOUT = 86400.0  # A socket refuses a timeout that is far longer.


@dataclass(frozen=True)
class Remote:
    """A thread-safe client. A transfer ends within `timeout` seconds, or raises RemoteFault."""

    url: str = field(repr=False)
    secret: bytes = field(repr=False)
    label: str
    """The URL as messages show it."""
    timeout: float = DEFAULT_TIMEOUT
    _courier: Courier = field(default_factory=Courier, init=False, repr=False, compare=False)

    @classmethod
    def from_environment(cls, warn: Callable[[str], None]) -> Remote | None:
        if not (url := os.environ.get(REMOTE, "").strip()):
            return None
        if is_mistyped(url):
            warn(
                f"The remote cache is not used, since {REMOTE} is neither a URL such as "
                "s3://bucket/kernels, nor a path. Put ./ before a folder whose name has a colon."
            )
            return None
        if hides_file_names(url):
            warn(
                f"The remote cache is not used, since {REMOTE} has a #fragment, which HTTP does "
                "not send. Remove it, or write a # in a folder's name or a password as %23."
            )
            return None
        # A secret that came from a file has a newline on some hosts and not on others.
        if not (secret := os.environ.get(REMOTE_KEY, "").strip()):
            warn(f"The remote cache {redacted(url)} is not used, since {REMOTE_KEY} is not set.")
            return None
        located = anchored(url, starting_folder(REMOTE))
        return cls(located, os.fsencode(secret), redacted(url), _timeout(warn))

    def get(self, key: Key) -> Entry | None:
        """The entry, or None. Raises DamagedEntry if our secret did not sign it for `key`."""
        data = self._courier.ask(Request(self.url, self.file_name(key)), self.timeout)
        return None if data is None else signing.verify(data, key, self.secret)

    def put(self, entry: Entry) -> None:
        data = signing.sign(entry, self.secret)
        request = Request(self.url, self.file_name(entry.key), data)
        if self._courier.ask(request, self.timeout) is None:
            raise RemoteMissing("its bucket or folder does not exist")

    def close(self) -> None:
        """Abort the transfers in progress. A later transfer starts a new process."""
        self._courier.close()

    @staticmethod
    def file_name(key: Key) -> str:
        return f"{key.digest}.signed-v{signing.FORMAT_VERSION}"


def _timeout(warn: Callable[[str], None]) -> float:
    try:
        if text := os.environ.get(REMOTE_TIMEOUT):
            return min(parse_duration(text), _LONGEST_TIMEOUT)
    except ValueError as error:
        warn(f"Ignoring {REMOTE_TIMEOUT}: {error}.")
    return DEFAULT_TIMEOUT
