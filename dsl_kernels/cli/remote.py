"""What `doctor` and `prewarm` say about the remote cache."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from dsl_kernels.cache import Entry, Key
from dsl_kernels.cache.entry import DamagedEntry
from dsl_kernels.cache.environment import REMOTE_KEY
from dsl_kernels.cache.remote import Remote, RemoteFault, RemoteMissing
from dsl_kernels.runtime.reporting import stats
from dsl_kernels.runtime.resolving import remote

Finding = tuple[Literal["ok", "warning", "error"], str]

# The probe entry stays in the remote, so that the next host can check that it has the same secret.
_PROBE = Entry(Key("doctor", {}), b"", linked=False)
_SHORTEST_GOOD_SECRET = 16


def diagnose() -> Iterator[Finding]:
    """Checks the remote cache for `doctor`. Yields nothing if no remote is configured."""
    warnings: list[str] = []
    named = Remote.from_environment(warnings.append)
    yield from (("warning" if named else "error", warning) for warning in warnings)
    if named is None:
        return
    if len(named.secret) < _SHORTEST_GOOD_SECRET:
        yield "warning", f"{REMOTE_KEY} is short enough to guess; `openssl rand -hex 32` makes one"
    with closing(named):
        yield _probe(named)


def _probe(named: Remote) -> Finding:
    try:
        named.get(_PROBE.key)
        try:
            named.put(_PROBE)
        except RemoteMissing:
            raise
        except RemoteFault as fault:
            return "warning", f"{named.label} answers reads, but takes no uploads: {fault}"
        if named.get(_PROBE.key) is None:
            return "error", f"{named.label} takes uploads, but does not give them back"
    except RemoteFault as fault:
        return "error", f"{named.label} is not working: {fault}"
    except DamagedEntry:
        return "error", (
            f"{named.label} was last checked with another {REMOTE_KEY}; if this host's is the "
            f"right one, delete {named.file_name(_PROBE.key)} there"
        )
    return "ok", f"{named.label} can be read and written"


@dataclass(frozen=True)
class Traffic:
    """What this process has exchanged with the remote."""

    url: str
    fetched: int
    uploaded: int
    fault: str | None

    def __str__(self) -> str:
        text = f"Remote cache {self.url}: {self.fetched} fetched, {self.uploaded} uploaded"
        return f"{text}, and a fault: {self.fault}" if self.fault else text


def traffic() -> Traffic | None:
    if (cache := remote.current()) is None:
        return None
    fetched, uploaded = stats.hits["remote"].count, stats.remote["uploads"].count
    return Traffic(cache.label, fetched, uploaded, cache.fault)
