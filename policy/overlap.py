"""Whether strided tensors share memory.

Comparing address ranges is not enough: those of `x[::2]` and `x[1::2]` overlap, but the tensors
share no element. The exact question is whether a sum of bounded multiples of the strides can equal
the distance between the tensors. That search is quick for any layout made by slicing and permuting.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# The problem is NP-hard. After this many tries, the search gives up and reports an overlap.
_MOST_TRIES = 20_000


class Footprint(NamedTuple):
    """The bytes that a tensor covers, from its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int

    def terms(self) -> list[tuple[int, int]]:
        """For each dimension longer than 1, its stride in bytes and its largest index."""
        pairs = zip(self.strides, self.shape, strict=True)
        return [(stride * self.item_size, size - 1) for stride, size in pairs if size > 1]

    def span(self) -> int:
        return self.item_size + sum(stride * most for stride, most in self.terms())


@functools.lru_cache(maxsize=1024)
def overlaps_itself(tensor: Footprint) -> bool:
    if 0 in tensor.shape:
        return False
    terms = sorted(tensor.terms())
    reach = 0
    for i, (stride, most) in enumerate(terms):
        # Do some steps forward along this dimension equal steps either way along the faster ones?
        either_way = [(other, 2 * count) for other, count in terms[:i]]
        if stride <= reach and _can_sum([(stride, most - 1), *either_way], reach - stride):
            return True
        reach += stride * most
    return False


@functools.lru_cache(maxsize=1024)
def overlap(first: Footprint, second: Footprint, distance: int) -> bool:
    """Whether the tensors may share a byte. `distance` is `second`'s address minus `first`'s."""
    if 0 in first.shape or 0 in second.shape:
        return False
    within_items = (1, first.item_size + second.item_size - 2)
    # Counting back from the last byte of `second` makes every multiple positive.
    return _can_sum([*first.terms(), *second.terms(), within_items], distance + second.span() - 1)


def _can_sum(terms: Iterable[tuple[int, int]], total: int) -> bool:
    """Whether `total` is a sum of `count * stride` over `terms`, with each count in 0..most."""
    mosts: Counter[int] = Counter()
    for stride, most in terms:
        mosts[stride] += most
    tries = 0

    def search(remaining: Sequence[tuple[int, int]], total: int) -> bool:
        nonlocal tries
        if not remaining:
            return total == 0
        if (tries := tries + 1) > _MOST_TRIES:
            return True
        if total % math.gcd(*(stride for stride, _ in remaining)):
            return False
        (stride, most), *rest = remaining
        reach = sum(other * count for other, count in rest)
        fewest, most = max(0, -((reach - total) // stride)), min(most, total // stride)
        return any(search(rest, total - count * stride) for count in range(fewest, most + 1))

    return search(sorted((term for term in mosts.items() if all(term)), reverse=True), total)
