"""What each of an op's measurements says about routing its call."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from dsl_kernels.bench.tuning.choosing import trials_of
from dsl_kernels.bench.tuning.measurements import Measurement, Timing
from dsl_kernels.policy.profile import Features, is_category
from dsl_kernels.runtime.dispatch import profiles

_HIDES_THE_HOST_US = 200
_HOST_NOISE = 1.25
"""Host times within this factor of each other are taken to come from the same code path."""


class Finding(NamedTuple):
    features: Features
    speed_up: float
    saved_us: float
    gain_counts: bool


def findings(found: Sequence[Measurement]) -> list[Finding]:
    op, results = found[0].op, []
    trials = trials_of(op)
    timed = [
        (each.call, features, each.timing)
        for each in found
        if each.timing
        and (features := profiles.features_of(op, each.call, compiled=trials.compiled))
    ]
    kinds: dict[Hashable, list[Timing]] = defaultdict(list)
    for _, features, timing in timed:
        kinds[_kind(features)].append(timing)
    for call, features, timing in timed:
        ours, stock = steady = _steadied(timing, kinds[_kind(features)])
        speed_up = steady.speed_up if trials.host_counts(call) else stock.device / ours.device
        saved_us = stock.end_to_end - ours.end_to_end
        gain_counts = trials.gain_counts(call) or stock.device > _HIDES_THE_HOST_US
        results.append(Finding(features, speed_up, saved_us, gain_counts))
    return results


def _kind(features: Features) -> Hashable:
    return tuple(filter(is_category, features.values()))


def _steadied(timing: Timing, of_its_kind: Sequence[Timing]) -> Timing:
    """`timing`, with our host time smoothed by the median ratio to stock's among similar calls.

    Host time is noisy but hardly depends on sizes, so similar calls can pool their ratios.
    """

    def is_alike(other: Timing) -> bool:
        sides = zip(timing, other, strict=True)
        return all(1 / _HOST_NOISE <= a.host / b.host <= _HOST_NOISE for a, b in sides)

    ratio = statistics.median(
        each.ours.host / each.stock.host for each in of_its_kind if is_alike(each)
    )
    return timing._replace(ours=timing.ours._replace(host=ratio * timing.stock.host))
