"""Estimates speed-ups of unmeasured calls, so that rules do not stray from the measurements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from dsl_kernels.bench.tuning.fitting import Sample
from dsl_kernels.policy.profile import Features, is_category

if TYPE_CHECKING:
    from torch import Tensor

_NEIGHBOURS = 3
_DISTANCES_AT_ONCE = 1 << 21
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
    nearest = _nearest(places[len(measured) :], places[: len(measured)])
    found = []
    for features, neighbours in zip(others, nearest, strict=True):
        pairs = ((measured[i], far) for i, far in neighbours)
        telling = [each for each, far in pairs if far <= _CLOSE_OCTAVES or each.speed_up >= 1]
        if telling:
            found.append(min(telling, key=lambda each: each.speed_up)._replace(features=features))
    return found


def _nearest(points: Tensor, among: Tensor) -> Iterator[tuple[tuple[int, float], ...]]:
    """Each point's nearest neighbours, with their distances. A tie goes to the first."""
    import torch

    for some in points.split(max(_DISTANCES_AT_ONCE // len(among), 1)):
        distances, ranks = torch.cdist(some, among), []
        for _ in range(_NEIGHBOURS):
            least, where = distances.min(dim=1)
            distances.scatter_(1, where[:, None], math.inf)
            ranks.append(zip(where.tolist(), least.tolist(), strict=True))
        yield from zip(*ranks, strict=True)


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
