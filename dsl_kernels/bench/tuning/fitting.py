"""Fits a few simple rules that leave every slow call to stock, and lose the fewest speed-ups.

Leaving a call to stock has a score, its *worth*: positive if our kernel is slower, and negative if
it is faster. Rules are found one at a time, each by a beam search for the greatest total worth.
They must generalise to calls that were not measured, so three things limit overfitting: thresholds
are round numbers, a rule tests a feature only once, and each condition has a penalty.
"""

from __future__ import annotations

import functools
import heapq
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dsl_kernels.policy.profile import (
    Bound,
    Choice,
    Condition,
    Features,
    Rule,
    is_category,
    word_for,
)

SLOWER, CLEAR_GAIN = 0.97, 1.3
_SLIGHT_GAIN, _GREAT_GAIN, _GAIN_OVER_MARGIN = 1.06, 1.8, 1.15
_TRIFLING_US = 5
_CLEAR_US = 50
"""A call that saves this many microseconds is a clear gain, even if its speed-up is slight."""

_WORTHS = {
    "slow": 16.0,
    "likely slow": 1.0,
    "even": 1.5,
    "slight gain": -0.1,
    "likely gain": -0.3,
    "clear gain": -1.0,
    "great gain": -3.0,
}
"""The worth of leaving one call to stock, by the verdict on that call."""
_GUESSED = {"slow": "likely slow", "clear gain": "likely gain", "great gain": "likely gain"}
_PRICE_OF_A_CONDITION = 3.0
_MOST_CONDITIONS, _BEAM = 5, 4
_OPTIMISM = (0.03, 0.2, 1.0)
"""Weights on a partial rule's lost gains in the beam search. Later conditions may recover them."""
_URGENCIES = (1 / 16, 1 / 4, 1.0)
"""Weights on what declining saves. A search that starts low first picks rules that lose little."""
_ROUND_NUMBERS = (10, 12, 15, 20, 25, 30, 40, 50, 60, 80)

Bits = int
"""A set of samples, as a bit mask with one bit per sample."""
Conditions = tuple[Condition, ...]


class Sample(NamedTuple):
    features: Features
    speed_up: float
    saved_us: float = 0.0


def fit(
    samples: Sequence[Sample],
    margin: float,
    worthwhile: float = 1.0,
    guesses: Sequence[Sample] = (),
) -> tuple[Rule, ...]:
    """Rules that decline every clearly slow call, and those under `worthwhile` if that is cheap.

    A call is slow if its speed-up is under `SLOWER * margin`.
    """
    search = _Search(samples, guesses, margin, worthwhile)
    rules = search.completed([])
    # Retry without each rule, since early rules were chosen without knowing the later ones.
    for rule in list(rules):
        rules = min(rules, search.completed([x for x in rules if x != rule]), key=search.cost)
    return tuple(Rule(rule) for rule in rules)


class _Search:
    def __init__(
        self, samples: Sequence[Sample], guesses: Sequence[Sample], margin: float, worthwhile: float
    ) -> None:
        least_clear = max(CLEAR_GAIN, _GAIN_OVER_MARGIN * margin)

        def verdict(sample: Sample) -> str:
            is_trifling = sample.speed_up < worthwhile and sample.saved_us < _TRIFLING_US
            if sample.speed_up < _SLIGHT_GAIN * margin or is_trifling:
                return "slow" if sample.speed_up < SLOWER * margin else "even"
            if sample.speed_up >= _GREAT_GAIN * margin:
                return "great gain"
            is_clear = sample.speed_up >= least_clear or sample.saved_us >= _CLEAR_US
            return "clear gain" if is_clear else "slight gain"

        guessed = [each for each in guesses if verdict(each) in _GUESSED]
        verdicts = [*map(verdict, samples), *(_GUESSED[verdict(each)] for each in guessed)]
        having = {name: _bits(each == name for each in verdicts) for name in _WORTHS}
        self._slow = having.pop("slow")
        self._savings, self._losses = (
            [(bits, _WORTHS[name]) for name, bits in having.items() if sign * _WORTHS[name] > 0]
            for sign in (1, -1)
        )
        self._all = (1 << len(verdicts)) - 1
        self._passing = dict(_conditions([*samples, *guessed]))

    def completed(self, rules: list[Conditions]) -> list[Conditions]:
        return min((self._extended(rules, each) for each in _URGENCIES), key=self.cost)

    def _extended(self, rules: list[Conditions], urgency: float) -> list[Conditions]:
        """Adds rules while they pay, and then until no slow call is left, whatever that costs."""
        while True:
            routed = self._all & ~self._declined(rules)
            worth, rule = self._best_rule(routed, urgency)
            if worth > 0:
                rules = [*rules, rule]
            elif routed & self._slow or urgency < 1:
                urgency *= 4
            else:
                return rules

    def cost(self, rules: list[Conditions]) -> float:
        saved, lost = self._worths(self._declined(rules), urgency=1)
        return _PRICE_OF_A_CONDITION * sum(map(len, rules)) - saved - lost

    def _best_rule(self, routed: Bits, urgency: float) -> tuple[float, Conditions]:
        best: tuple[float, int, Conditions] = (0.0, 0, ())
        grown: dict[Bits, Conditions] = {routed: ()}
        for length in range(_MOST_CONDITIONS + 1):
            worths = {inside: self._worths(inside, urgency) for inside in grown}
            for inside, rule in grown.items():
                worth = sum(worths[inside]) - _PRICE_OF_A_CONDITION * length
                # On a tie, the rule that declines the most calls is the safest.
                if worth >= best[0]:
                    found = worth, self._inside(rule).bit_count(), rule
                    best = max(best, found, key=operator.itemgetter(0, 1))
            beam = {
                inside: grown[inside]
                for share in _OPTIMISM
                for inside in heapq.nlargest(
                    _BEAM, grown, key=lambda each: worths[each][0] + share * worths[each][1]
                )
            }
            grown = dict(self._narrowed(beam)) if length < _MOST_CONDITIONS else {}
        return best[0], best[2]

    def _narrowed(self, beam: dict[Bits, Conditions]) -> Iterator[tuple[Bits, Conditions]]:
        for inside, rule in beam.items():
            tested = {condition.feature for condition in rule}
            for condition, passing in self._passing.items():
                left = inside & passing
                if left not in (0, inside) and condition.feature not in tested:
                    yield left, (*rule, condition)

    def _worths(self, declined: Bits, urgency: float) -> tuple[float, float]:
        """What declining these calls saves, and what it loses."""
        saved, lost = (
            sum(worth * (declined & bits).bit_count() for bits, worth in classes)
            for classes in (self._savings, self._losses)
        )
        slow = _WORTHS["slow"] * (declined & self._slow).bit_count()
        return urgency * slow + min(urgency, 1) * saved, lost

    def _inside(self, rule: Conditions) -> Bits:
        return functools.reduce(operator.and_, map(self._passing.__getitem__, rule), self._all)

    def _declined(self, rules: Iterable[Conditions]) -> Bits:
        return functools.reduce(operator.or_, map(self._inside, rules), 0)


def _conditions(samples: Sequence[Sample]) -> list[tuple[Condition, Bits]]:
    """Every test worth trying, with the samples that pass it. The widest come last."""
    everything, found = (1 << len(samples)) - 1, list[tuple[Condition, Bits]]()
    for name, example in samples[0].features.items():
        values = [each.features[name] for each in samples]
        if is_category(example):
            for word in (words := sorted(set(map(word_for, values)))):
                having = _bits(word_for(value) == word for value in values)
                found.append((Choice(name, "=", (word,)), having))
                if len(words) > 2:
                    found.append((Choice(name, "!=", (word,)), everything & ~having))
            continue
        for limit in _round_numbers(int(min(values)), int(max(values))):
            below = _bits(int(value) <= limit for value in values)
            found.append((Bound(name, "<=", limit), below))
            found.append((Bound(name, ">", limit), everything & ~below))
    return sorted(found, key=lambda pair: (pair[1].bit_count(), _reach(pair[0])))


def _reach(condition: Condition) -> int:
    if isinstance(condition, Choice):
        return 0
    return condition.limit if condition.relation == "<=" else -condition.limit


def _round_numbers(low: int, high: int) -> list[int]:
    found = {each * 10**digits // 10 for digits in range(len(str(high))) for each in _ROUND_NUMBERS}
    return sorted(each for each in found if low <= each < high)


def _bits(truths: Iterable[bool]) -> Bits:
    return int("".join(["1" if truth else "0" for truth in truths])[::-1] or "0", 2)
