"""What the sweeps share: drawing a size, and timing one call."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

from dsl_kernels import cutedsl
from dsl_kernels.bench import timing

CLOSE, TIMINGS = 1.25, 4


def log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def side_by_side(run: Callable[..., Any], sets: Sequence[timing.Arguments]) -> tuple[float, float]:
    """Our time and stock's. Where they are close, each is the least of several timings.

    Among thousands of timings of a few microseconds, some take in a pause of the host's.
    """
    ours, stock = [], []
    while len(ours) < (TIMINGS if ours and stock[0] < CLOSE * ours[0] else 1):
        with cutedsl.enabled(strict=True):
            ours.append(timing.device_us(run, sets, replays=3))
        with cutedsl.disabled():
            stock.append(timing.device_us(run, sets, replays=3))
    return min(ours), min(stock)
