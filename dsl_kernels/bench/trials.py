"""The calls that `dsl-kernels tune` tries an op on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from dsl_kernels.bench.case import Case


@dataclass(frozen=True, kw_only=True)
class Trials:
    """An op's `trials` field names one of these."""

    draw: Callable[[Random], Any]
    """`draw(rng)`: a random call, as plain data. One that no kernel can serve is passed over."""

    case: Callable[[Any, Random], Case | Sequence[Case]]
    """`case(call, rng)`: how to make, run and check a call, which may come from a workload file.

    If the call needs gradients, the case runs the backward too. Where speed depends on the data,
    give a case for each kind. The one that suits our kernel least then counts.
    """

    calls: int = 1000
    """How many to measure, unless the user says otherwise."""

    worthwhile: float = 1.0
    """A lesser speed-up is left to stock too, where a simple rule can do that."""

    gain_counts: Callable[[Any], bool] = lambda call: True
    """False for a call that shares its route with one that keeps the host longer.

    That is usually the same call in training. If it is short, its gain is then no reason to route.
    """

    host_counts: Callable[[Any], bool] = lambda call: True
    """False for a call that is judged by device time alone."""

    compiled: bool = False
    """Whether the cases run under `torch.compile`. The rules then hold for compiled code only."""


def log_uniform(rng: Random, low: int, high: int) -> int:
    """A size from `low` to `high`, as likely to lie in one octave as in another."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))
