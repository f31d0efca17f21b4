"""Estimates speed-ups of unmeasured calls, so that rules do not stray from the measurements."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dsl_kernels.bench.tuning.fitting import Sample
from dsl_kernels.policy.profile import Features, is_category

_NEIGHBOURS = 3
_CLOSE_OCTAVES = 3.5
NEAR, FAR = 4.0, 12.0
"""How many octaves of size a difference in category counts as.

`FAR` is for calls beyond the measured sizes, which are more like smaller calls of their own kind
than like calls of their size and another kind.
"""


def guesses(
    measured: Sequence[Sample], others: Sequence[Features], category_octaves: float = NEAR
) -> list[Sample]:
    """Gives each call in `others` the worst speed-up among its nearest measured neighbours.

    A slow neighbour counts only if it is close. Otherwise one slow call at the edge of the measured
    range would rule out every larger call.
    """
    import torch  # The command line imports this module even to show its help.

    if len(measured) < _NEIGHBOURS or not others:
        return []
    columns = _coordinates([*(each.features for each in measured), *others], category_octaves)
    places = torch.tensor(columns, dtype=torch.float64, device="cpu").T
    ranked = torch.cdist(places[len(measured) :], places[: len(measured)]).sort(stable=True)
    distances, nearest = (each[:, :_NEIGHBOURS].tolist() for each in ranked)
    found = []
    for features, neighbours, octaves in zip(others, nearest, distances, strict=True):
        pairs = zip((measured[i] for i in neighbours), octaves, strict=True)
        telling = [each for each, far in pairs if far <= _CLOSE_OCTAVES or each.speed_up >= 1]
        if telling:
            found.append(min(telling, key=lambda each: each.speed_up)._replace(features=features))
    return found


def _coordinates(calls: Sequence[Features], category_octaves: float) -> list[list[float]]:
    """A coordinate for the logarithm of each size, and one for each value of a category."""
    columns = []
    for name, example in calls[0].items():
        values = [each[name] for each in calls]
        if is_category(example):
            step = category_octaves / math.sqrt(2)
            columns += [[step * (x == word) for x in values] for word in dict.fromkeys(values)]
        else:
            columns.append([math.log2(1 + int(x)) for x in values])
    return columns
