"""Finds a few rules that leave every slow call to stock, and as few others as they can.

Rules are found one at a time. Each starts as `always`, and gains the condition that best parts the
slow calls that have no rule yet from the calls that gain, until none of those is left in it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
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

# A set of samples, with a bit for each.
Bits = int


class Sample(NamedTuple):
    features: Features
    speed_up: float


def fit(samples: Sequence[Sample], margin: float) -> tuple[Rule, ...]:
    tests = dict(_conditions(samples))
    slow = _bits(sample.speed_up < margin for sample in samples)
    fast = _bits(sample.speed_up >= margin * 1.15 for sample in samples)
    rules, left = [], slow
    while left:
        conditions, inside = [], -1
        while inside & fast:
            p, n = (inside & left).bit_count(), (inside & fast).bit_count()

            def gain(c: Condition) -> float:
                a, b = (
                    (inside & tests[c] & left).bit_count(),
                    (inside & tests[c] & fast).bit_count(),
                )
                return a * math.log(a / (a + b) * (p + n) / p) if a else 0

            if gain(best := max(tests, key=gain)) <= 1e-9:
                break
            conditions.append(best)
            inside &= tests[best]
        rules.append(Rule(tuple(conditions)))
        left &= ~inside
    return tuple(rules)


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
            yield Bound(name, "<=", low), below
            yield Bound(name, ">", low), everything & ~below


def _bits(truths: Iterator[bool]) -> Bits:
    return sum(truth << place for place, truth in enumerate(truths))
