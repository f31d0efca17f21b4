"""The small sizes that stand for a layer's in a trial."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from dsl_kernels.runtime import compat

LITERAL = 2
"""Sizes up to this stay as they are. Code may spell them out, as in `chunk(2)` and `range(2)`."""


class Miniature(NamedTuple):
    """Equal sizes stay equal, and so does one that is twice another. No others become so."""

    sizes: Mapping[int, int]
    tokens: tuple[int, ...]
    """The leading dimensions of the call's tensors. Each is 1, or a prime above all other sizes."""

    @classmethod
    def of(cls, real: Iterable[int], leading: Iterable[int], least: int) -> Miniature:
        sizes: dict[int, int] = {}
        for size in sorted({each for each in real if each > LITERAL}):
            half, odd = divmod(size, 2)
            if not odd and (half in sizes or half == LITERAL):
                sizes[size] = 2 * sizes.get(half, half)
            else:
                sizes[size] = _prime_above(max([least - 1, *sizes.values()]))
        tokens, last = [], max([least, *sizes.values()]) + 1
        for size in leading:
            last = _prime_above(last)
            tokens.append(last if size > 1 else size)
        return cls(sizes, tuple(tokens))

    def size(self, real: int) -> int:
        return self.sizes.get(real, real)

    def is_of_tokens(self, size: int) -> bool:
        return any(size and n > 1 and size % n == 0 for n in self.tokens)

    def is_reached(self, size: int) -> bool:
        """Whether a bound of this size would show in a trial, if it could in a real call."""
        return abs(size) <= max([LITERAL, *self.sizes.values()]) + 1 or self.is_of_tokens(size)

    def factors(self, size: int) -> tuple[int, tuple[int, ...]] | None:
        """The real size and the leading dimensions whose product this one stands for."""
        dims = tuple(dim for dim, n in enumerate(self.tokens) if n > 1 and size and size % n == 0)
        rest = size // math.prod(self.tokens[dim] for dim in dims)
        real = {small: each for each, small in self.sizes.items()}
        return (real.get(rest, rest), dims) if rest in real or abs(rest) <= LITERAL else None

    def of_call(self, tensor: Tensor) -> tuple[int, ...]:
        return *self.tokens, self.size(tensor.shape[-1])


def stacked(module: nn.Module) -> list[Tensor]:
    """The module's own tensors that have a matrix for each expert. FSDP makes them attributes."""
    stores = vars(module), *(vars(module)[name] for name in compat.MODULE_STORES)
    found = (each for store in stores for each in store.values() if isinstance(each, Tensor))
    return [each for each in found if each.ndim == 3 and each.is_floating_point()]


def _prime_above(number: int) -> int:
    candidates = itertools.count(max(number, LITERAL) + 1)
    return next(n for n in candidates if all(n % each for each in range(2, math.isqrt(n) + 1)))
