"""What each of an op's measurements says about routing its call."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from dsl_kernels.bench.tuning.measurements import Measurement, Timing
from dsl_kernels.policy.profile import Features, is_category
from dsl_kernels.runtime.dispatch import profiles
from dsl_kernels.runtime.dispatch.checking import trials_of

_HIDES_THE_HOST_US = 200
_HOST_NOISE = 1.25
"""Host times within this factor of each other are taken to come from the same code path."""
_MOST_POOLED = 1024
"""More similar calls than this are thinned evenly, which hardly moves their median."""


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
    pools = {kind: _HostTimes(timings) for kind, timings in kinds.items()}
    for call, features, timing in timed:
        ours, stock = steady = pools[_kind(features)].steadied(timing)
        speed_up = steady.speed_up if trials.host_counts(call) else stock.device / ours.device
        saved_us = stock.end_to_end - ours.end_to_end
        gain_counts = trials.gain_counts(call) or stock.device > _HIDES_THE_HOST_US
        results.append(Finding(features, speed_up, saved_us, gain_counts))
    return results


def _kind(features: Features) -> Hashable:
    return tuple(filter(is_category, features.values()))


class _HostTimes:
    """The timings of one kind of call, on a grid by our host time and stock's.

    Host time is noisy but hardly depends on sizes, so similar calls can pool their ratios.
    """

    def __init__(self, timings: Iterable[Timing]) -> None:
        self._cells: dict[tuple[int, ...], list[tuple[float, float]]] = defaultdict(list)
        for ours, stock in sorted(timings, key=lambda each: each.ours.host / each.stock.host):
            self._cells[_cell(ours.host), _cell(stock.host)].append((ours.host, stock.host))

    def steadied(self, timing: Timing) -> Timing:
        """`timing`, with our host time smoothed by the median ratio to stock's in similar calls."""
        ours, stock = timing.ours.host, timing.stock.host
        around = (range(_cell(us) - 1, _cell(us) + 2) for us in (ours, stock))
        near = [self._cells.get(place, []) for place in itertools.product(*around)]
        step = math.ceil(sum(map(len, near)) / _MOST_POOLED)
        least, most = 1 / _HOST_NOISE, _HOST_NOISE
        ratios = [
            a / b
            for cell in near
            for a, b in cell[step // 2 :: step]
            if least <= ours / a <= most and least <= stock / b <= most
        ]
        ratio = statistics.median(ratios or [ours / stock])
        return timing._replace(ours=timing.ours._replace(host=ratio * stock))


def _cell(us: float) -> int:
    return math.floor(math.log(us, _HOST_NOISE))
