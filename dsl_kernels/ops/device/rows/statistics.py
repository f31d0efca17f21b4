"""Row statistics: each thread accumulates one over its vectors, and lanes then merge theirs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import cutlass
from cutlass import Float32, Int32, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.rows.vectors import Values
from dsl_kernels.ops.device.warp import from_lane, from_partner

S = TypeVar("S")

MOST_FIELDS = 4
LOWEST = -3.4028234663852886e38
"""The least finite float32."""


def exp(exponent: Float32, *, exactly: bool = False) -> Float32:
    """A fast approximate exponential, or the accurate one with `exactly`.

    The approximation's error grows with the exponent, but is visible only in a float32 result.
    """
    if exactly:
        return cute.math.exp(exponent)
    return cute.math.exp2(exponent * math.log2(math.e), fastmath=True)


def greater(first: Float32, second: Float32) -> Float32:
    """The greater of the two values, or NaN if either is NaN."""
    return cute.arch.fmax(first, second, nan=True)


def pairwise(values: Sequence[Float32], join: Callable[..., Float32] = Float32.__add__) -> Float32:
    """Reduces the values as a balanced tree with `join`, which defaults to addition."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return join(pairwise(values[:half], join), pairwise(values[half:], join))


def dot(first: Values, second: Values) -> Float32:
    products = [a * b for a, b in zip(first, second, strict=True)]
    return sum(products[1:], products[0])


class Lanes(NamedTuple):
    """Reductions within aligned groups of `size` lanes, where `size` is a power of two.

    The whole warp must call each method.
    """

    size: Int32

    def sums(self, *values: Float32) -> Values:
        return _butterfly(list(values), self.size, Float32.__add__)

    def maximum(self, value: Float32) -> Float32:
        return _butterfly([value], self.size, greater)[0]

    def first(self, value: Float32) -> Float32:
        return from_lane(value, cute.arch.lane_idx() & -self.size)


@cute.jit
def _butterfly(values: Values, size: Int32, join: cutlass.Constexpr) -> Values:
    flip = size >> 1
    while flip > 0:
        values = _exchange(values, flip, join)
        flip >>= 1
    return values


@cute.jit
def _cleared_from(first: Int32, values: Values) -> Values:
    if first < len(values):
        values = [choose(first > j, value, 0) for j, value in enumerate(values)]
    return values


def _exchange(values: Values, flip: Int32, join: Callable[..., Float32]) -> Values:
    return [join(value, from_partner(value, flip)) for value in values]


class Statistic(Protocol):
    """A named tuple of up to `MOST_FIELDS` float32s."""

    def merged(self: S, lanes: Lanes) -> S: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __len__(self) -> int: ...


class Sum(NamedTuple):
    total: Float32

    def merged(self, lanes: Lanes) -> "Sum":
        return Sum(*lanes.sums(self.total))


class Sums(NamedTuple):
    first: Float32
    second: Float32

    def merged(self, lanes: Lanes) -> "Sums":
        return Sums(*lanes.sums(*self))


class Exponentials(NamedTuple):
    """A softmax's denominator: the sum of `exp(x - maximum)`. Padding must be -inf."""

    maximum: Float32
    total: Float32

    @classmethod
    def none(cls) -> "Exponentials":
        """The empty statistic.

        Its maximum is finite, so that inputs of -inf add zero and not `exp(-inf + inf)`, a NaN.
        """
        return cls(Float32(LOWEST), Float32(0))

    def plus(self, values: Values) -> "Exponentials":
        maximum = greater(self.maximum, pairwise(values, greater))
        added = pairwise([exp(value - maximum) for value in values])
        return Exponentials(maximum, self._under(maximum) + added)

    def merged(self, lanes: Lanes) -> "Exponentials":
        maximum = lanes.maximum(self.maximum)
        return Exponentials(maximum, *lanes.sums(self._under(maximum)))

    def _under(self, maximum: Float32) -> Float32:
        return self.total * exp(self.maximum - maximum)


class Moments(NamedTuple):
    """Welford's running mean and variance, which stay accurate for values far from zero."""

    size: Float32
    mean: Float32
    squares: Float32
    """The sum of `(x - mean) ** 2`."""

    @classmethod
    def none(cls) -> "Moments":
        return cls(Float32(0), Float32(0), Float32(0))

    def plus(self, values: Values, left: Int32) -> "Moments":
        """Adds a vector. `left` counts the columns from `values[0]` to the end of the row.

        Any values past the end of the row are padding, and are ignored.
        """
        pivot = choose(self.size > 0, self.mean, values[0])
        offsets = _cleared_from(left, [value - pivot for value in values])
        size, total = self.size + Float32(cutlass.min(left, len(values))), pairwise(offsets)
        step = total * cute.arch.rcp_approx(size)
        return Moments(size, pivot + step, self.squares + (dot(offsets, offsets) - total * step))

    def joined(self, other: "Moments") -> "Moments":
        size, gap = self.size + other.size, other.mean - self.mean
        step = gap * choose(self.size > 0, other.size * cute.arch.rcp_approx(size), 1)
        return Moments(
            size, self.mean + step, self.squares + other.squares + self.size * gap * step
        )

    def merged(self, lanes: Lanes) -> "Moments":
        """Merges the lanes' moments around the first lane's mean. Empty lanes must come last."""
        pivot = lanes.first(self.mean)
        size, total = lanes.sums(self.size, self.size * (self.mean - pivot))
        mean = pivot + total * cute.arch.rcp_approx(cute.arch.fmax(size, 1.0))
        gap = self.mean - mean
        return Moments(size, mean, *lanes.sums(self.squares + self.size * gap * gap))

    def rstd(self, eps: Float32) -> Float32:
        return cute.math.rsqrt(self.squares / self.size + eps)
