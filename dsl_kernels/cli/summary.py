"""A job's `stats()` in plain words: what we served, what stock kept and why, and the compiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from dsl_kernels.cli.output import counted
from dsl_kernels.policy.wording import listed
from dsl_kernels.runtime.reporting.stats import Stats

MootReasons = Mapping[str, Collection[str]]

_REASONS_SHOWN = 3
_NOUNS = {"generate": "decoding step"}


def lines(stats: Stats, moot: MootReasons) -> list[str]:
    """Calls for which `moot` has the reason were never candidates, and are in no count."""
    kept = {op: _candidates(stats, moot, op) for op in stats["calls"]}
    served = {op: routes["aot"] + routes["jit"] for op, routes in stats["calls"].items()}
    found = []
    if any(served.values()):
        found.append("Our kernels served:")
        for op, count in (+Counter(served)).most_common():
            found.append(
                f"  {op}: {_share(op, count, kept[op].total(), stats['calls'][op]['aot'])}"
            )
    elif any(kept.values()):
        found.append("Our kernels served no call.")
    else:
        found.append("Nothing was routed, since the job made no call that we could speed up.")
    if any(kept.values()):
        found.append("Stock PyTorch kept:")
        for op in sorted(kept, key=lambda op: -kept[op].total()):
            found += (f"  {op}: {line}" for line in _reasons(op, kept[op]))
    if any(served.values()) or stats["compiles"] or stats["failures"]:
        found.append(_kernels(stats))
    if early := stats["compiled_too_early"]:
        found.append(f"We could not route {counted(early, 'function')} compiled before our import.")
    if any((remote := {"hits": stats["hits"]["remote"], **stats["remote"]}).values()):
        found.append(f"remote cache: {', '.join(f'{name} {n:,}' for name, n in remote.items())}")
    return found


def _candidates(stats: Stats, moot: MootReasons, op: str) -> Counter[str]:
    reasons = stats["reasons"].get(op, {})
    return Counter({why: n for why, n in reasons.items() if why not in moot.get(op, ())})


def _calls(op: str, count: int) -> str:
    return counted(count, _NOUNS.get(op, "call"))


def _share(op: str, served: int, kept: int, from_bundles: int) -> str:
    text = f"{served:,} of {_calls(op, served + kept)}" if kept else _calls(op, served)
    if from_bundles == served:
        return f"{text}, from a bundle"
    return f"{text}, {from_bundles:,} of them from a bundle" if from_bundles else text


def _reasons(op: str, reasons: Counter[str]) -> Iterator[str]:
    commonest = reasons.most_common(_REASONS_SHOWN)
    for why, count in commonest:
        yield f"{_calls(op, count)}, because {why}."
    if others := reasons.total() - sum(count for _, count in commonest):
        yield f"{_calls(op, others)}, for other reasons that --json lists."


def _kernels(stats: Stats) -> str:
    compiles, cached = stats["compiles"], stats["hits"]["disk"]
    clauses = [f"compiled {counted(compiles, 'kernel')} in {stats['compile_seconds']:.1f} s"]
    if not compiles:
        clauses = ["compiled nothing"]
    if cached:
        clauses.append(f"loaded {counted(cached, 'kernel')} from the cache")
    if stats["failures"]:
        clauses.append(f"gave up on {counted(stats['failures'], 'kernel')}")
    return f"The job {listed(clauses)}."
