"""Checks kernels ahead of time, for `prewarm` and `doctor`, on cards that we have never run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from dsl_kernels.cache import maintenance
from dsl_kernels.cache.store import Store
from dsl_kernels.cli.output import counted, tracked
from dsl_kernels.cli.selection import Selection
from dsl_kernels.policy import arch
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime import registry
from dsl_kernels.runtime.dispatch import checking
from dsl_kernels.runtime.dispatch.checking import verdicts
from dsl_kernels.runtime.dispatch.checking.verdicts import Subject, Verdict
from dsl_kernels.runtime.resolving import aot, keys, layers
from dsl_kernels.runtime.settings import Environment


@dataclass(frozen=True)
class Report:
    card: Card
    verdicts: Mapping[Spec, Verdict]

    @property
    def objections(self) -> list[str]:
        found = (verdict.objection(spec) for spec, verdict in self.verdicts.items())
        return [why.reason for why in found if why]

    def as_data(self) -> list[dict[str, Any]]:
        return [
            {"kernel": str(spec), "card": self.card.name, **verdict._asdict()}
            for spec, verdict in self.verdicts.items()
        ]

    def __str__(self) -> str:
        counts = Counter(verdict.outcome for verdict in self.verdicts.values())
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
        kernels = counted(len(self.verdicts), "kernel")
        return f"{kernels} to compare with stock on {self.card.name}: {outcomes}"


def of_selection(selection: Selection) -> list[Report]:
    """For the selected kernels that this machine's cards would use."""

    def wanted(card: Card) -> dict[Spec, Any]:
        if not selection.calls:
            ops = {registry.ops[spec.op] for spec in selection.specs if spec.arch == card}
            return {spec: None for op in ops if op.grid for spec in op.grid(card)}
        calls = (x for x in selection.calls if x.op.target(card.arch) == card)
        needs = ((x.op.kernels(x.fields, card), x.fields) for x in calls)
        return {
            spec: call for each, call in needs if not isinstance(each, Decline) for _, spec in each
        }

    reports = []
    for card, device in _unproven(spec.arch for spec in selection.specs):
        calls = wanted(card)
        reports.append(_report(card, device, {x: calls[x] for x in selection.specs if x in calls}))
    return [each for each in reports if each.verdicts]


def of_built_kernels(environment: Environment) -> list[Report]:
    """For the kernels in the cache and in the bundles."""
    bundles = filter(None, map(aot.open_bundle, environment.bundles if environment.aot else ()))
    found = [kernel.key for bundle in bundles for kernel in bundle.kernels.values()]
    with suppress(OSError):  # `doctor` reports that by itself.
        stored = maintenance.contents(Store.from_environment()) if environment.jit else []
        found += [each.key for each in stored if each.key and each.kind == maintenance.KERNEL]
    found = [key for key in found if key.facts.get("op") in registry.ops and "rung" in key.facts]
    reports = []
    for card, device in _unproven(key.facts["arch"] for key in found):
        specs = map(keys.spec_of, found)
        usable = (replace(x, arch=card) for x in specs if x.arch in arch.compatible(card.arch))
        reports.append(_report(card, device, dict.fromkeys(usable)))
    return [each for each in reports if each.verdicts]


def _unproven(archs: Iterable[str]) -> Iterator[tuple[Card, Any]]:
    """Each kind of card here that needs checks, with a device. It asks CUDA only if it must."""
    if set(archs) - set(arch.PROVEN):
        import torch

        from dsl_kernels.runtime.dispatch import devices

        kinds = {Card(arch.HOST, arch.HOST): torch.device("cpu"), **devices.one_of_each_kind()}
        yield from (each for each in kinds.items() if each[0].arch not in arch.PROVEN)


def _report(card: Card, device: Any, calls: Mapping[Spec, Any]) -> Report:
    # With JIT on, a verdict is stored. Jobs with JIT off read it too.
    environment = Environment.read()._replace(jit=True)

    def is_due(spec: Spec) -> bool:
        op, built = registry.ops[spec.op], layers.ordered(environment, "never")
        is_needed = checking.is_needed(op, spec, environment)
        return is_needed and not isinstance(layers.look(built, op, spec), Decline)

    due = list(filter(is_due, calls))
    found = {
        spec: verdicts.obtain(
            Subject(spec, card, environment), calls[spec], device, may_compile=True
        )
        for spec in (tracked(due, "Checking", len(due), "kernel") if due else ())
    }
    return Report(card, found)
