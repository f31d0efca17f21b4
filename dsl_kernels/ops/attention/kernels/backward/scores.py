"""A thread's part in one step, from S to P and from dP to dS, in transposed fragments."""

import math
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Uint32, cute

from dsl_kernels.ops.attention.kernels.backward.capture_gradients import points_of
from dsl_kernels.ops.attention.kernels.backward.pipeline import CUT, QueryStep
from dsl_kernels.ops.attention.kernels.backward.prepare import BASES, DELTAS, FLAGS, OFFSETS
from dsl_kernels.ops.attention.kernels.backward.tiling import Corner, Tiling
from dsl_kernels.ops.attention.kernels.call import LOG2_E, exp2
from dsl_kernels.ops.attention.kernels.masks.base import HIDES, PARTIAL, Place
from dsl_kernels.ops.attention.kernels.scores import Scoring, first_bits, product, times
from dsl_kernels.ops.device.bits import choose, permute_bytes
from dsl_kernels.ops.device.memory import load_vector
from dsl_kernels.ops.device.tensor_cores import fragment, rolled

_OWN_COLUMNS = 0x03030303
_EVERYTHING = 0xFFFFFFFF


@dataclass(frozen=True)
class StepScores:
    scoring: Scoring
    step: QueryStep
    place: Place
    corner: Corner
    row_terms: cute.Pointer

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.scoring.variant)

    @property
    def hides(self) -> cutlass.Boolean:
        return self.step.has(CUT if self.scoring.mask.adds_to_scores else CUT | HIDES)

    @property
    def is_partial(self) -> cutlass.Boolean:
        return (self.step.word & PARTIAL) == PARTIAL

    @cute.jit
    def visible_bits(self, ahead: Uint32) -> Uint32:
        bits = Uint32(_EVERYTHING)
        if self.step.has(HIDES):
            bits = self.scoring.mask.transposed_bits(self.place, ahead)
        if self.step.has(CUT):
            bits &= self._bits_in_reach()
        return bits

    @cute.jit
    def addends(self) -> list[Uint32]:
        mask = self.scoring.mask
        addends = [Uint32(0)] * mask.addend_words(self.tiling.score_columns)
        if self.is_partial:
            addends = mask.transposed_addends(self.place)
        return addends

    def modify(
        self, scores: cute.Tensor, addends: list[Uint32]
    ) -> tuple[Float32 | None, list[Float32]]:
        """Applies the additive mask or the score function to S, as the forward did.

        Returns any factor that S has yet to be multiplied by, and any slopes of the score function,
        by which P is multiplied to compute dS.
        """
        if self.scoring.variant.score_function:
            return None, self._apply_function(scores)
        if self.scoring.mask.adds_to_scores:
            return self._add_mask(scores, addends), []
        return self.scoring.call.scale, []

    @cute.jit
    def _add_mask(self, scores: cute.Tensor, addends: list[Uint32]) -> Float32:
        """Adds the mask, and returns the factor still to apply.

        As in the forward, scores are left unscaled where the mask's tile is all zeros.
        """
        if self.is_partial:
            self.scoring.scale(scores)
            self.scoring.mask.add_to(scores, addends)
        return choose(self.is_partial, Float32(1), self.scoring.call.scale)

    def _apply_function(self, scores: cute.Tensor) -> list[Float32]:
        """Applies the score function in place, and returns its slopes unless they are all 1.

        With learned tensors it returns none: `CaptureGradients` needs dS without the slopes, and
        applies them itself afterwards.
        """
        call, function = self.scoring.call, self.scoring.variant.score_function
        slopes = cute.make_fragment_like(scores)
        has_slopes = not (function.has_unit_slope or function.learned)

        def visit(columns: list[rolled.Column], scores: cute.Tensor, *slopes: cute.Tensor) -> None:
            positions = rolled.positions_of(columns)
            scaled = [product(scores[position], call.scale) for position in positions]
            points = points_of(self.place, columns, scaled)
            results = function.values, function.slopes
            for into, result in zip((scores, *slopes), results, strict=False):
                for position, value in zip(positions, result(call.captured, points), strict=True):
                    into[position] = value

        rolled.over_columns([scores, slopes][: 1 + has_slopes], function.group_size("q"), visit)
        return [slopes[position] for position in range(cute.size(slopes) * has_slopes)]

    @cute.jit
    def to_probabilities(
        self, scores: cute.Tensor, factor: Float32 | None, visible: Uint32
    ) -> None:
        """P = exp(S - LSE)"""
        if self.hides:
            for position in cutlass.range_constexpr(cute.size(scores)):
                shown = (visible & Uint32(1 << self.tiling.bit_of(position))) != 0
                scores[position] = choose(shown, scores[position], -math.inf)
        scale_log2 = times(Float32(LOG2_E), factor)
        flags = load_vector(cute.recast_ptr(self.row_terms + FLAGS, dtype=Uint32), 2)
        if (flags[0] | flags[1]) != 0:
            bases, scale_log2 = self._row_term(BASES), Float32(LOG2_E)
            for position in cutlass.range_constexpr(cute.size(scores)):
                scores[position] = times(scores[position], factor) - bases[position]
        offsets = self._row_term(OFFSETS)
        for position in cutlass.range_constexpr(cute.size(scores)):
            scores[position] = exp2(scores[position] * scale_log2 - offsets[position])

    def to_score_gradients(self, dp: cute.Tensor, p: cute.Tensor, kept: list[Uint32]) -> None:
        """dS = P * (dP - D), in place of dP. `kept` has dropout's masks, if there is dropout."""
        for position, delta in enumerate(self._row_term(DELTAS)):
            value = Float32(dp[position])
            if kept:
                mask = permute_bytes(kept[position >> 1], Uint32(0), 0x3333 * (position & 1))
                value = (value.bitcast(Uint32) & mask).bitcast(Float32)
                value *= self.scoring.call.dropout.gain
            dp[position] = p[position] * (value - delta)

    def _row_term(self, start: int) -> list[Float32]:
        """Returns, for each position of a fragment, the row term of that position's query."""
        own = self.row_terms + (start + self.corner.query)
        pairs = [load_vector(own + column, 2) for column in range(0, self.tiling.score_columns, 8)]
        return [term for pair in pairs for term in pair * 2]

    def _bits_in_reach(self) -> Uint32:
        """Returns a bit for each score that is within both lengths and that `is_causal` allows."""
        problem, bits = self.scoring.call.problem, Uint32(0)
        for position in range(self.tiling.score_columns // 2):
            if fragment.column_of(position) % 32 == 0:
                query, key = self.place.element(position)
                first = choose(problem.causal != 0, key, 0)
                run = first_bits(problem.q_len - query.row) & ~first_bits(first - query.row)
                run = choose(key < problem.kv_len, run & Uint32(_OWN_COLUMNS), 0)
                bits |= run << Uint32(self.tiling.bit_of(position))
        return bits
