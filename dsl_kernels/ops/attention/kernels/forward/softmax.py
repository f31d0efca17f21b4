"""Online softmax, which takes one tile of scores at a time and keeps a maximum and sum per row."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, cute

from dsl_kernels.ops.attention.kernels.call import LARGE_EXPONENT, LOG2_E, exp2
from dsl_kernels.ops.attention.kernels.scores import times
from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.tensor_cores import fragment

_LEAST_EXPONENT = -128.0
"""Below this, `exp2` gives exactly 0."""


class Shift(NamedTuple):
    """How a tile's maxima shift the exponents in each of a thread's two rows."""

    scale_log2: Float32
    """The factor that turns this tile's scores into arguments of `exp2`."""
    offsets: list[Float32]
    """The amounts to subtract from this tile's exponents."""
    corrections: list[Float32]
    """The factors that rescale the accumulator and the sum from earlier tiles."""
    peaks: list[Float32]
    """The greatest exponent among this thread's own scores, or NaN if any score is NaN."""

    def leaves_only_zeros(self) -> Boolean:
        """Whether all of the warp's P would be 0, which also means that no maximum has risen."""
        return cute.arch.vote_all_sync(cute.arch.fmax(*self.peaks, nan=True) < _LEAST_EXPONENT)


@dataclass(frozen=True)
class Softmax:
    scale_log2: Float32
    """The factor that turns a score into an argument of `exp2`."""
    maximum: cute.Tensor
    total: cute.Tensor
    """This thread's part of each row's sum."""

    @classmethod
    def start(cls, scale_log2: Float32) -> "Softmax":
        softmax = cls(
            scale_log2, cute.make_rmem_tensor(2, Float32), cute.make_rmem_tensor(2, Float32)
        )
        softmax.reset()
        return softmax

    def reset(self) -> None:
        self.maximum.fill(-math.inf)
        self.total.fill(0.0)

    @cute.jit
    def raise_maxima(self, scores: cute.Tensor, factor: Float32 | None = None) -> Shift:
        """Updates the row maxima, which is the first half of a tile's softmax.

        It touches neither P nor O, since the previous P @ V may still be running. `factor` is what
        the scores have yet to be multiplied by, if anything.
        """
        earlier = [self.maximum[row] for row in range(2)]
        greatest = partial(cute.arch.fmax, nan=True)
        own = [times(_fold(greatest, fragment.values_in(scores, row)), factor) for row in range(2)]
        bases = [finite_base(self._raise_maximum(own[row], row)) for row in range(2)]
        peaks = [(own[row] - bases[row]) * self.scale_log2 for row in range(2)]
        corrections = [exp2((earlier[row] - bases[row]) * self.scale_log2) for row in range(2)]
        offsets = [base * self.scale_log2 for base in bases]
        scale_log2 = times(self.scale_log2, factor)
        largest = cute.arch.fmax(*map(cute.math.absf, offsets))
        if cute.arch.vote_any_sync(largest > LARGE_EXPONENT):
            for position in cutlass.range_constexpr(cute.size(scores)):
                base = bases[fragment.row_of(position)]
                scores[position] = times(scores[position], factor) - base
            scale_log2, offsets = self.scale_log2, [Float32(0), Float32(0)]
        return Shift(scale_log2, offsets, corrections, peaks)

    def exponentiate(
        self, scores: cute.Tensor, shift: Shift, p: cute.Tensor, acc_o: cute.Tensor
    ) -> None:
        """Computes P and rescales O and the sums, which is the second half of a tile's softmax.

        It has no branch, so its other instructions can be scheduled between the slow exponentials.
        """
        fragment.scale_rows(acc_o, shift.corrections)
        for position in range(cute.size(scores)):
            offset = shift.offsets[fragment.row_of(position)]
            scores[position] = exp2(scores[position] * shift.scale_log2 - offset)
        p.store(scores.load().to(p.element_type))
        for row in range(2):
            own = _fold(operator.add, fragment.values_in(scores, row))
            self.total[row] = self.total[row] * shift.corrections[row] + own

    def row_total(self, row: int) -> Float32:
        return _across_quad(operator.add, self.total[row])

    def _raise_maximum(self, own: Float32, row: int) -> Float32:
        self.maximum[row] = _across_quad(cute.arch.fmax, cute.arch.fmax(self.maximum[row], own))
        return self.maximum[row]


def exponentiate_whole_rows(scores: cute.Tensor) -> tuple[list[Float32], list[Float32]]:
    """Exponentiates scaled scores in place, for rows that fit in one tile.

    Returns the rows' maxima and sums.
    """
    greatest = cute.arch.fmax
    own = [_fold(greatest, fragment.values_in(scores, row)) for row in range(2)]
    maxima = [_across_quad(greatest, each) for each in own]
    bases, positions = [finite_base(each) for each in maxima], range(cute.size(scores))
    for position in positions:
        scores[position] = exp2((scores[position] - bases[fragment.row_of(position)]) * LOG2_E)
    return maxima, row_sums([scores[position] for position in positions])


def row_sums(values: list[Float32]) -> list[Float32]:
    """Returns the sums of the thread's two rows, given a value for each position of a fragment."""
    rows = [[x for i, x in enumerate(values) if fragment.row_of(i) == row] for row in range(2)]
    return [_across_quad(operator.add, _fold(operator.add, row)) for row in rows]


def finite_base(maximum: Float32) -> Float32:
    """Returns the maximum, or 0 if all scores so far are masked, since -inf - -inf is NaN."""
    return choose(maximum == -math.inf, Float32(0), maximum)


def normaliser(total: Float32) -> Float32:
    """Returns 1 / total, or 0 for a fully masked row, whose output is then zeros."""
    return choose(total == 0, Float32(0), cute.arch.rcp_approx(total))


def _fold(combine: Callable[[Float32, Float32], Float32], values: list[Float32]) -> Float32:
    """Reduces in two independent chains, for instruction-level parallelism."""
    return combine(reduce(combine, values[::2]), reduce(combine, values[1::2]))


def _across_quad(combine: Callable[[Float32, Float32], Float32], value: Float32) -> Float32:
    for flip in (1, 2):
        value = combine(value, warp.from_partner(value, flip))
    return value
