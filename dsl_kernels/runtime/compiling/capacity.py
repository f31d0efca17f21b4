"""How many compiles this process has room for, within its container's or scheduler's limits."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MOST = 16
_BYTES_EACH = 1 << 30  # A worker takes up to half of this, and the job may be growing too.
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def cores() -> list[int]:
    """A core for each compile that may run at once."""
    most = min([_MOST, *_cpu_quotas(), *(free // _BYTES_EACH for free in _free_bytes())])
    return sorted(os.sched_getaffinity(0))[: max(0, most)]


def _cpu_quotas() -> Iterator[int]:
    for group in _groups("cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # With no limit it reads "max", or -1.
                quota, period = map(int, " ".join((group / x).read_text() for x in names).split())
                yield math.ceil(quota / period) if quota > 0 else _MOST


def _free_bytes() -> Iterator[int]:
    """What is left under each limit. Cached files do not count as used."""
    with suppress(OSError, ValueError):
        yield _field(_PROC / "meminfo", "MemAvailable:") * 1024
    for group in _groups("memory"):
        for limit, *used in (
            ("memory.max", "anon", "shmem"),
            ("memory.limit_in_bytes", "total_rss", "total_shmem"),
        ):
            with suppress(OSError, ValueError):
                most = int((group / limit).read_text())
                yield most - sum(_field(group / "memory.stat", each) for each in used)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and those above it, in version 1 or 2."""
    with suppress(OSError):
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / each for each in (own, *own.parents))


def _field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])
