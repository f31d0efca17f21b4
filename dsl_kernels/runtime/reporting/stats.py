"""Counts what served each call, and where each kernel came from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from dsl_kernels.policy.spec import Moot

RouteName = Literal["aot", "jit", "stock"]

_MAX_REASONS = 100
_OTHER_REASONS = "other reasons"


class Stats(TypedDict):
    calls: dict[str, dict[str, int]]
    reasons: dict[str, dict[str, int]]
    hits: dict[str, int]
    remote: dict[str, int]
    compiles: int
    compile_seconds: float
    failures: int
    compiled_too_early: int


@dataclass(slots=True)
class Tally:
    """A counter. Each cached route holds its tally, so counting a call takes no lookup."""

    count: int = 0
    native: list[Any] = field(default_factory=list)
    """The native hook's counters, which `int` reads."""

    def total(self) -> int:
        return self.count + sum(map(int, self.native))


hits = {"memory": Tally(), "aot": Tally(), "disk": Tally(), "remote": Tally()}
remote = {"misses": Tally(), "rejected": Tally(), "uploads": Tally(), "faults": Tally()}
failures = Tally()
compile_seconds: list[float] = []
_calls: dict[str, dict[tuple[RouteName, str], Tally]] = {}


def tally(op: str, route: RouteName, reason: str = "") -> Tally:
    tallies = _calls.setdefault(op, {})
    if reason and len(tallies) >= _MAX_REASONS and (route, reason) not in tallies:
        # A reason may include a size, so there is no bound on distinct reasons.
        reason = _OTHER_REASONS
    return tallies.get((route, reason)) or tallies.setdefault((route, reason), Tally())


def snapshot(*, compiled_too_early: int = 0) -> Stats:
    calls: dict[str, dict[str, int]] = {}
    reasons: dict[str, dict[str, int]] = {}
    for op, tallies in _calls.copy().items():
        for (route, reason), counted in tallies.copy().items():
            if count := counted.total():
                calls.setdefault(op, {"aot": 0, "jit": 0, "stock": 0})[route] += count
                if reason:
                    reasons.setdefault(op, {})[str(reason)] = count
    return Stats(
        calls=calls,
        reasons=reasons,
        hits={source: counted.count for source, counted in hits.items()},
        remote={event: counted.count for event, counted in remote.items()},
        compiles=len(compile_seconds),
        compile_seconds=float(sum(compile_seconds)),
        failures=failures.count,
        compiled_too_early=compiled_too_early,
    )


def moot_reasons() -> dict[str, list[str]]:
    """For each op, those of a snapshot's reasons whose calls were never candidates."""
    return {
        op: [str(reason) for _, reason in tallies.copy() if isinstance(reason, Moot)]
        for op, tallies in _calls.copy().items()
    }


def reset() -> None:
    """Zero all counts. The caller must then forget cached routes, which hold the old tallies."""
    _calls.clear()
    compile_seconds.clear()
    for counted in (failures, *hits.values(), *remote.values()):
        counted.count = 0
