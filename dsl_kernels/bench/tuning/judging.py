"""Turns an op's measurements into its part of a profile, and scores a profile against them."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from dsl_kernels.bench.tuning import choosing, fitting, guessing
from dsl_kernels.bench.tuning.choosing import Trial
from dsl_kernels.bench.tuning.findings import findings
from dsl_kernels.bench.tuning.fitting import CLEAR_GAIN as CLEAR_GAIN
from dsl_kernels.bench.tuning.fitting import SLOWER as SLOWER
from dsl_kernels.bench.tuning.fitting import Sample
from dsl_kernels.bench.tuning.measurements import Measurement
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.profile import Choice, Edges, Rule
from dsl_kernels.runtime.dispatch import profiles
from dsl_kernels.runtime.dispatch.checking import trials_of
from dsl_kernels.runtime.dispatch.profiles import Source
from dsl_kernels.runtime.op import Op

MOST_MISSED = 0.05

_GUESSING_SEED, _GUESSES_A_SAMPLE = -1, 2
_MOST_GUESSED_FOR = 8192
"""Further samples get no more guesses, since each guess is compared with every sample."""
_ALWAYS = Rule(())
_IF_COMPILED = Choice(profiles.COMPILED, "=", ("true",))


@dataclass(frozen=True)
class Summary:
    op: str
    routed: int
    least: float | None
    mean: float | None
    slower: int
    saved_us: float
    declined: int
    missed: int
    fault: str | None

    @property
    def meets_the_standard(self) -> bool:
        return not self.slower and self.missed <= MOST_MISSED * self.declined


def fitted(found: Sequence[Measurement], card: Card, margin: float) -> Edges:
    if fault := _fault(found):
        return Edges(off=fault)
    op = found[0].op
    trials, timed = trials_of(op), findings(found)
    telling = [each for each in timed if each.gain_counts or each.speed_up < margin]
    samples = [Sample(each.features, each.speed_up, each.saved_us) for each in telling or timed]
    rules = fitting.fit(samples, margin, trials.worthwhile, _guesses(op, card, samples))
    if trials.compiled:
        rules = tuple(Rule((_IF_COMPILED, *rule.conditions)) for rule in rules)
    return Edges(rules, calls=len(timed))


def _guesses(op: Op, card: Card, samples: Sequence[Sample]) -> list[Sample]:
    trials, rng = trials_of(op), Random(_GUESSING_SEED)

    def guess(others: list[Trial], category_octaves: float) -> list[Sample]:
        features = (profiles.features_of(op, x.call, compiled=trials.compiled) for x in others)
        return guessing.guesses(samples, list(filter(None, features)), category_octaves)

    count = min(len(samples), _MOST_GUESSED_FOR)
    alike = choosing.drawn(op, card, _GUESSING_SEED, _GUESSES_A_SAMPLE * count)
    large = [trials.draw_large(rng) for _ in range(count)] if trials.draw_large else []
    beyond = choosing.servable(op, large, card, _GUESSING_SEED)
    return guess(alike, guessing.NEAR) + guess(beyond, guessing.FAR)


def amended(found: Sequence[Measurement], sources: Sequence[Source], margin: float) -> Edges:
    """The rules in use, with an exception for each measured call that they get wrong.

    A single job's calls are too few to fit general rules to.
    """
    if fault := _fault(found):
        return Edges(off=fault)
    timed = findings(found)
    _, edges = profiles.speaker(found[0].op.public_name, timed[0].features, sources) or (None, None)
    if edges is None or edges.off:
        edges = Edges((_ALWAYS,))
    slow = {Rule.exactly(each.features) for each in timed if each.speed_up < margin}
    for features, *_ in timed:
        rule, stock, ours = Rule.exactly(features), edges.stock_where, edges.ours_where
        if rule in slow:
            ours = tuple(each for each in ours if not each.holds(features))
            stock += () if Edges(stock).rule_for(features) else (rule,)
        elif edges.rule_for(features):
            ours += (rule,)
        edges = dataclasses.replace(edges, stock_where=stock, ours_where=ours)
    return edges


def summary(found: Sequence[Measurement], sources: Sequence[Source]) -> Summary:
    name = found[0].op.public_name
    routed, declined = [], []
    for each in findings(found):
        if not (sources and profiles.objection(name, each.features, sources)):
            routed.append(each)
        elif each.gain_counts:
            declined.append(each)
    gains = [each.speed_up for each in routed]
    return Summary(
        op=name,
        routed=len(routed),
        least=min(gains, default=None),
        mean=statistics.geometric_mean(gains) if gains else None,
        slower=sum(gain < SLOWER for gain in gains),
        saved_us=sum(each.saved_us for each in routed),
        declined=len(declined),
        missed=sum(each.speed_up >= CLEAR_GAIN for each in declined),
        fault=_fault(found),
    )


def _fault(found: Sequence[Measurement]) -> str | None:
    return next((f"{each.fault}, for {each.call}" for each in found if each.fault), None)
