"""Which calls to measure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from random import Random
from typing import Any, NamedTuple

from dsl_kernels.policy.arch import HOST
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime.dispatch.checking import trials_of
from dsl_kernels.runtime.op import Op

MOST_KERNELS = 64
"""The most kernels to compile per op. Compiling would otherwise take far longer than measuring."""

_DRAWS_A_CALL = 4


class Trial(NamedTuple):
    op: str
    call: Any
    specs: tuple[Spec, ...]
    seed: int
    """Seeds whatever the call does not specify, such as its data."""


def drawn(op: Op, card: Card, seed: int, count: int | None) -> list[Trial]:
    """Random calls, leaving out those that need one of the op's rarest kernels."""
    trials, rng = trials_of(op), Random(f"{op.name} {seed}")
    count = count or trials.calls
    found = servable(op, [trials.draw(rng) for _ in range(_DRAWS_A_CALL * count)], card, seed)
    uses = Counter(spec for trial in found for spec in trial.specs)
    common = {spec for spec, _ in uses.most_common(MOST_KERNELS)}
    return [trial for trial in found if common.issuperset(trial.specs)][:count]


def servable(op: Op, calls: Iterable[Any], card: Card, seed: int) -> list[Trial]:
    """The distinct calls that a kernel can serve, and that a rule could leave to stock."""
    assert op.features
    rng, found = Random(seed), []
    card = card if op.device == "cuda" else Card(HOST)
    for call in dict.fromkeys(calls):
        kernels = op.kernels(call, card)
        if not isinstance(kernels, Decline) and op.features(call) is not None:
            specs = tuple(spec for _, spec in kernels)
            found.append(Trial(op.name, call, specs, rng.getrandbits(32)))
    return found


def interleaved(lists: Iterable[list[Trial]]) -> list[Trial]:
    """Merges the lists evenly, so that a run that is cut short covers the same share of each."""
    placed = [(i / len(each), trial) for each in lists for i, trial in enumerate(each)]
    return [trial for _, trial in sorted(placed, key=lambda pair: pair[0])]
