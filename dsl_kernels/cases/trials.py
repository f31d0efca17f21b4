"""The calls that `dsl-kernels tune` tries an op on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from dsl_kernels.cases.case import Case


@dataclass(frozen=True, kw_only=True)
class Trials:
    """An op's `trials` field names one of these."""

    draw: Callable[[Random], Any]
    """`draw(rng)`: a random call, as plain data. One that no kernel can serve is passed over."""

    case: Callable[[Any, Random], Case | Sequence[Case]]
    """`case(call, rng)`: how to make, run and check a call, which may come from a workload file.

    If the call needs gradients, the case runs the backward too. Where speed depends on the data,
    give a case for each kind of data. The case with the lowest speed-up then counts.
    """

    calls: int = 1000
    """How many calls to measure, unless the user says otherwise."""

    worthwhile: float = 1.0
    """Calls with a speed-up below this are left to stock too, where a simple rule can do that."""

    gain_counts: Callable[[Any], bool] = lambda call: True
    """Whether a speed-up on this call is a reason to route it.

    Return False for a call that must take the same route as one with more host time, usually the
    same call in training. Its speed-up is then ignored, unless its device time is long enough to
    hide the host time.
    """

    host_counts: Callable[[Any], bool] = lambda call: True
    """False for a call that is judged by device time alone."""

    compiled: bool = False
    """Whether the cases run under `torch.compile`. The rules then hold for compiled code only."""

    draw_large: Callable[[Random], Any] | None = None
    """Like `draw`, for calls that jobs make but that are too large to time.

    They are judged by the nearest calls that were timed. Without this, a rule for a few slow calls
    near the largest size may take in every larger call too.
    """


def log_uniform(rng: Random, low: int, high: int) -> int:
    """A size from `low` to `high`, as likely to lie in one octave as in another."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def enlarged(draw: Callable[[Random], Any], most_elements: int) -> Callable[[Random], Any]:
    """A `draw_large` for calls with a `shape`, where `draw` stops at `most_elements`.

    It lengthens the first dimension of a drawn call, to between 1 and 16 times that limit.
    """

    def draw_large(rng: Random) -> Any:
        call, elements = draw(rng), log_uniform(rng, most_elements, 16 * most_elements)
        _, *others = call.shape
        return replace(call, shape=(max(elements // math.prod(others), 1), *others))

    return draw_large
