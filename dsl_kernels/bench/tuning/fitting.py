"""Finds a few rules that leave every slow call to stock, and as few gains as they can.

Rules are found one at a time. Each starts as `always`, and takes on the condition that best parts
the slow calls that have no rule yet from the calls that gain, until it gives up almost no gain.
Calls that were not measured lie just outside it, so it is then made as wide as that allows.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from dsl_kernels.policy.profile import (
    Bound,
    Choice,
    Condition,
    Features,
    Rule,
    is_category,
    word_for,
)

CLEAR_GAIN = 1.3
_SLIGHT_GAIN = 1.03
_SLIGHT_WORTH = 0.2
"""What a slight gain is worth, where a clear one is worth 1."""
_ALLOWANCE, _ALLOWANCE_A_CALL = 0.5, 0.03
"""The worth that a rule may give up: so much, and more for each slow call that it covers."""

Bits = int
"""A set of samples, with a bit for each."""


class Sample(NamedTuple):
    features: Features
    speed_up: float


def fit(samples: Sequence[Sample], margin: float) -> tuple[Rule, ...]:
    search = _Search(samples, margin)
    slow = _bits(sample.speed_up < margin for sample in samples)
    rules: list[list[Condition]] = []
    while uncovered := slow & search.routed:
        rule = search.widened(search.grown(uncovered), uncovered)
        search.routed &= ~search.inside(rule)
        rules.append(rule)
    return tuple(Rule(tuple(rule)) for rule in rules)


class _Search:
    def __init__(self, samples: Sequence[Sample], margin: float) -> None:
        self._passing = dict(_conditions(samples))
        self._clear = _bits(each.speed_up >= margin * CLEAR_GAIN for each in samples)
        self._slight = _bits(each.speed_up >= margin * _SLIGHT_GAIN for each in samples)
        self._slight &= ~self._clear
        self.routed = self._all = (1 << len(samples)) - 1

    def inside(self, rule: Iterable[Condition]) -> Bits:
        return functools.reduce(operator.and_, map(self._passing.__getitem__, rule), self._all)

    def grown(self, slow: Bits) -> list[Condition]:
        rule: list[Condition] = []
        while self._loss(inside := self.inside(rule)) > _allowance(inside & slow):
            gains = {
                condition: self._information_gain(inside, inside & passing, slow)
                for condition, passing in self._passing.items()
            }
            best = max(gains, key=gains.__getitem__, default=None)
            if best is None or gains[best] <= 0:  # No feature tells these calls apart.
                break
            rule.append(best)
        return rule

    def widened(self, rule: list[Condition], slow: Bits) -> list[Condition]:
        """Drops the conditions that it can spare, and then moves each bound outward."""
        inside = self.inside(rule)
        most = max(self._loss(inside), _allowance(inside & slow))
        for condition in list(rule):
            if self._loss(self.inside(rest := [x for x in rule if x != condition])) <= most:
                rule = rest
        for place, condition in enumerate(rule):
            if isinstance(condition, Bound):
                rest = rule[:place] + rule[place + 1 :]
                rule[place] = self._widest(condition, self.inside(rest), most)
        return rule

    def _widest(self, bound: Bound, others: Bits, most: float) -> Bound:
        fitting = [
            each
            for each, passing in self._passing.items()
            if isinstance(each, Bound)
            and each[:2] == bound[:2]
            and self._loss(others & passing) <= most
        ]
        return max(fitting, key=lambda each: self._passing[each].bit_count())

    def _loss(self, declined: Bits) -> float:
        declined &= self.routed
        slight = (declined & self._slight).bit_count()
        return (declined & self._clear).bit_count() + _SLIGHT_WORTH * slight

    def _information_gain(self, before: Bits, after: Bits, slow: Bits) -> float:
        """As in Quinlan's FOIL."""

        def purity(inside: Bits) -> float:
            count = (inside & slow).bit_count()
            return count / (count + self._loss(inside))

        kept = (after & slow).bit_count()
        return kept * math.log(purity(after) / purity(before)) if kept else 0.0


def _allowance(slow: Bits) -> float:
    return _ALLOWANCE + _ALLOWANCE_A_CALL * slow.bit_count()


def _conditions(samples: Sequence[Sample]) -> Iterator[tuple[Condition, Bits]]:
    """Every test worth trying, with the samples that pass it."""
    everything = (1 << len(samples)) - 1
    for name, example in samples[0].features.items():
        having: dict[Any, Bits] = {}
        for place, sample in enumerate(samples):
            having[sample.features[name]] = having.get(sample.features[name], 0) | 1 << place
        values = sorted(having)
        if is_category(example):
            for value in values:
                yield Choice(name, "=", (word_for(value),)), having[value]
                if len(values) > 2:
                    yield Choice(name, "!=", (word_for(value),)), everything & ~having[value]
            continue
        below = 0
        for low, high in itertools.pairwise(values):
            below |= having[low]
            yield Bound(name, "<=", limit := _roundest(low, high)), below
            yield Bound(name, ">", limit), everything & ~below


def _roundest(low: int, high: int) -> int:
    """Of the numbers from `low` to under `high`, the one that ends in the most zeros."""
    steps = (10**digits for digits in reversed(range(len(str(high)))))
    return next(limit for step in steps if (limit := (high - 1) // step * step) >= low)


def _bits(truths: Iterable[bool]) -> Bits:
    return sum(truth << place for place, truth in enumerate(truths))
