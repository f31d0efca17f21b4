"""Softmax over one tile of scores after another, keeping only a base and a sum for each row.

A weight is the exponential of a score less its row's base. Any base near the maximum will do,
so most tiles keep the one they find and never look for their maximum.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import cutlass
from cutlass import Boolean, Float32, cute

from dsl_kernels.ops.attention.kernels import fragment
from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose

LOG2_E = math.log2(math.e)

# What a thread's weights in one tile may add up to. A score that dwarfs all others must become the
# base, so that its weight is exactly 1 and its value comes through unrounded.
_MOST_WEIGHT = 2.0**8
# Scores that have just risen by this factor are likely to rise past that limit next.
_STEEP = 2.0**6
# Past this exponent, the rounding in `score * unit - maximum * unit` is no longer negligible.
_LARGE_EXPONENT = 1024.0


@dataclass(frozen=True)
class Softmax:
    unit: Float32
    """What turns a score into an exponent of 2."""
    maximum: cute.Tensor
    """Each row's base: its greatest score in the tiles that went through `absorb`."""
    total: cute.Tensor
    """This thread's part of each row's sum."""

    @classmethod
    def start(cls, unit: Float32) -> "Softmax":
        softmax = cls(unit, cute.make_rmem_tensor(2, Float32), cute.make_rmem_tensor(2, Float32))
        softmax.reset()
        return softmax

    def reset(self) -> None:
        self.maximum.fill(-math.inf)
        self.total.fill(0.0)

    def absorb(self, scores: cute.Tensor, weights: cute.Tensor, sums: cute.Tensor) -> Boolean:
        """Raises the bases to cover these scores, shrinks `sums` to match, and fills `weights`.

        Returns whether this thread's bases are fit for `try_absorb`.
        """
        earlier = [self.maximum[row] for row in range(2)]
        bases = [finite_base(self._raise_maximum(scores, row)) for row in range(2)]
        shrinkage = [exp2((earlier[row] - bases[row]) * self.unit) for row in range(2)]
        fragment.scale_rows(sums, shrinkage)
        totals = _weigh(scores, weights, lambda score, row: (score - bases[row]) * self.unit)

        settled = Boolean(True)
        for row in range(2):
            self.total[row] = self.total[row] * shrinkage[row] + totals[row]
            settled &= cute.math.absf(self.maximum[row] * self.unit) <= _LARGE_EXPONENT
            settled &= (earlier[row] == -math.inf) | (shrinkage[row] >= 1 / _STEEP)
        return settled

    def try_absorb(self, scores: cute.Tensor, weights: cute.Tensor) -> Boolean:
        """Fills `weights` with the bases as they are, and returns whether the warp's all fit.

        If they do not, or one is NaN, the tile has not been counted and must go through `absorb`.
        """
        offsets = [self.maximum[row] * self.unit for row in range(2)]
        totals = _weigh(scores, weights, lambda score, row: score * self.unit - offsets[row])
        fits = cute.arch.vote_all_sync(totals[0] + totals[1] <= _MOST_WEIGHT)
        for row in range(2):
            self.total[row] += choose(fits, totals[row], 0)
        return fits

    def row_total(self, row: int) -> Float32:
        return _across_quad(operator.add, self.total[row])

    def _raise_maximum(self, scores: cute.Tensor, row: int) -> Float32:
        own = _fold(cute.arch.fmax, [self.maximum[row], *fragment.values_in(scores, row)])
        self.maximum[row] = _across_quad(cute.arch.fmax, own)
        return self.maximum[row]


def finite_base(maximum: Float32) -> Float32:
    """What to subtract from scores. While all are masked, their maximum would make them NaN."""
    return choose(maximum == -math.inf, Float32(0), maximum)


def normaliser(total: Float32) -> Float32:
    """A row with every key masked comes out as zeros."""
    return choose(total == 0, Float32(0), cute.arch.rcp_approx(total))


def log_sum(maximum: Float32, total: Float32, unit: Float32) -> Float32:
    return maximum * (unit * math.log(2)) + cute.math.log(total, fastmath=True)


def exp2(exponent: Float32) -> Float32:
    return cute.math.exp2(exponent, fastmath=True)


def _weigh(
    scores: cute.Tensor, weights: cute.Tensor, exponent: Callable[[Float32, int], Float32]
) -> list[Float32]:
    """Fills `weights`, and returns this thread's sum for each row. `scores` stay as they are."""
    exact = cute.make_fragment_like(scores)
    for position in range(cute.size(scores)):
        exact[position] = exp2(exponent(scores[position], fragment.row_of(position)))
    weights.store(exact.load().to(weights.element_type))
    return [_fold(operator.add, fragment.values_in(exact, row)) for row in range(2)]


def _fold(combine: Callable[[Float32, Float32], Float32], values: list[Float32]) -> Float32:
    """In two chains, so that each step need not wait for the one before."""
    return combine(reduce(combine, values[::2]), reduce(combine, values[1::2]))


def _across_quad(combine: Callable[[Float32, Float32], Float32], value: Float32) -> Float32:
    for flip in (1, 2):
        value = combine(value, warp.from_partner(value, flip))
    return value
