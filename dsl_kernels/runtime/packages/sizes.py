"""The numbers that tell one run of a call from another, and the values that they may take."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

from dsl_kernels.runtime.graphs.sites import Site, SiteNumber, SiteTensor

_LARGEST_SIZE = 1 << 27
_LARGEST_TENSOR = 1 << 36  # elements; no card holds more
_MOST_LISTED = 1 << 14


class Sizes:
    """A call's numbers, in the order in which `serve.h` reads them.

    Each tensor gives its sizes, its strides and its misalignment. Dynamic integers follow.
    """

    def __init__(self, site: Site, ranges: Mapping[Any, Any]) -> None:
        arguments = [*site.args, *site.kwargs.values()]
        self.tensors = [each for each in arguments if isinstance(each, SiteTensor)]
        self.integers = [each for each in arguments if isinstance(each, SiteNumber)]
        layouts = (number for x in self.tensors for number in (*x.shape, *x.strides))
        self._dynamic = {n for n in (*layouts, *self.integers) if isinstance(n, SiteNumber)}
        symbols = {symbol for each in self._dynamic for symbol in each.expression.free_symbols}
        self._ranges = {each: _values(ranges.get(each)) for each in sorted(symbols, key=str)}
        self.can_be_listed = math.prod(map(len, self._ranges.values())) <= _MOST_LISTED

    def example(self) -> list[int]:
        """Those of the run that was exported."""
        return self._numbers({each: each.hint for each in self._dynamic})

    def others(self) -> Iterator[list[int] | None]:
        """All runs if they can be listed, or else random ones without end. None is no run."""
        for values in self._choices():
            bindings = dict(zip(self._ranges, values, strict=True))
            try:
                known = {each: int(each.expression.xreplace(bindings)) for each in self._dynamic}
            except ArithmeticError:
                yield None
                continue
            counts = (math.prod(known.get(n, n) for n in x.shape) for x in self.tensors)
            yield self._numbers(known) if max(counts) <= _LARGEST_TENSOR else None

    def _choices(self) -> Iterator[tuple[int, ...]]:
        if self.can_be_listed:
            return itertools.product(*self._ranges.values())
        rng = random.Random(0)
        return (tuple(_draw(rng, r) for r in self._ranges.values()) for _ in itertools.count())

    def _numbers(self, known: Mapping[Any, int]) -> list[int]:
        numbers = []
        for tensor in self.tensors:
            shape, strides = ([known.get(n, n) for n in ns] for ns in (tensor.shape, tensor.strides))
            # Inductor gives a dimension of size 1 any stride.
            steps = (1 if size == 1 else step for size, step in zip(shape, strides, strict=True))
            numbers += [*shape, *steps, 0]
        return numbers + [known[each] for each in self.integers]


def _values(bounds: Any) -> range:
    """Export assumes that a dynamic size is at least 2, and the package still runs at 1."""
    if bounds is None:
        return range(1, _LARGEST_SIZE + 1)
    least = int(bounds.lower) if bounds.lower > 2 else 1
    return range(least, max(least, int(min(bounds.upper, _LARGEST_SIZE))) + 1)


def _draw(rng: random.Random, values: range) -> int:
    """Each order of magnitude is as likely, and round sizes are favoured, as jobs favour them."""
    size = int(math.exp(rng.uniform(math.log(values.start), math.log(values.stop))))
    if rng.random() < 0.3:
        spare_bits = rng.randrange(size.bit_length())
        size = size >> spare_bits << spare_bits
    return min(max(size, values[0]), values[-1])
