"""From the product of queries and keys to the scores that softmax sees."""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Uint32, cute
from cutlass._mlir.dialects import arith

from dsl_kernels.ops.attention.kernels.call import LOG2_E, Query, Variant
from dsl_kernels.ops.attention.kernels.masks.additive import AdditiveMask
from dsl_kernels.ops.attention.kernels.masks.base import Mask
from dsl_kernels.ops.attention.kernels.masks.blocks import BlockMask
from dsl_kernels.ops.attention.kernels.masks.boolean import BooleanMask
from dsl_kernels.ops.device.bits import choose, opaque
from dsl_kernels.ops.device.tensor_cores import fragment, rolled


def mask_class(variant: Variant) -> type[Mask]:
    kinds = {"none": Mask, "bool": BooleanMask, "blocks": BlockMask}
    return kinds.get(variant.rung.mask, AdditiveMask)


@dataclass(frozen=True)
class Scoring:
    variant: Variant
    call: Any
    """The arguments of the forward or the backward launch."""

    @property
    def mask(self) -> Mask:
        return mask_class(self.variant)(self.variant, self.call)

    @property
    def scales_first(self) -> bool:
        """Whether scores are scaled before softmax, as a bias or a score function requires.

        Otherwise the scale is folded into the multiplier of the `exp2` argument, at no cost.
        """
        is_biased = self.mask.adds_to_scores or self.variant.rung.family == "window"
        return is_biased or self.variant.score_function is not None

    @property
    def scale_log2(self) -> Float32:
        """The factor that turns a score into an argument of `exp2`."""
        return Float32(LOG2_E) if self.scales_first else self.call.scale * LOG2_E

    def scaled(self, score: Float32) -> Float32:
        return score if self.scales_first else score * self.call.scale

    def anticipate(self, queries: list[Query]) -> None:
        """Evaluates early the parts of the score function that depend on neither score nor key."""
        if function := self.variant.score_function:
            for batch, head, row in queries:
                function.hoist(self.call.captured, b=batch, h=head, q=row)

    def scale(self, scores: cute.Tensor) -> None:
        for position in range(cute.size(scores)):
            scores[position] = product(scores[position], self.call.scale)

    def modify(self, scores: cute.Tensor, queries: list[Query], key: Int32) -> None:
        """Applies the scale and the score function. `key` is the key of the first column."""
        if not self.scales_first:
            return
        function, call, row = self.variant.score_function, self.call, queries[0].row
        if function is None:
            self.scale(scores)
            return
        # Writing keys as distances from a query shows the compiler which scores share `kv - q`.
        distance = opaque(key - row)

        def visit(columns: list[rolled.Column], scores: cute.Tensor) -> None:
            positions = rolled.positions_of(columns)
            keys = [row + (distance + column.offset) for column in columns]
            places = [(*query, key) for key in keys for query in queries]
            points = [
                (product(scores[position], call.scale), *place)
                for position, place in zip(positions, places, strict=True)
            ]
            for position, value in zip(
                positions, function.values(call.captured, points), strict=True
            ):
                scores[position] = value

        rolled.over_columns([scores], function.group_size("kv"), visit)


def product(a: Float32, b: Float32) -> Float32:
    """Returns a * b, which the compiler may fuse with the addition of a bias into one FMA.

    The bias can then be computed separately, before the scores arrive.
    """
    return Float32(arith.mulf(a.ir_value(), b.ir_value(), fastmath=arith.FastMathFlags.contract))


def rounded_product(a: Float32, b: Float32) -> Float32:
    """Returns a * b, never fused into an FMA.

    A row's greatest score minus the row's maximum is then exactly 0.
    """
    return cute.arch.inline_ptx(
        "mul.rn.f32 {$w0}, {$r0}, {$r1};", write_only_types=[Float32], read_only_args=[a, b]
    )


def times(score: Float32, factor: Float32 | None) -> Float32:
    return score if factor is None else rounded_product(score, factor)


def hide(scores: cute.Tensor, visible: list[list[Uint32]]) -> None:
    """Sets masked scores to -inf.

    `visible` has each row's visibility bits, in words shifted down to the thread's first column.
    """
    for position in range(cute.size(scores)):
        word, bit = divmod(fragment.column_of(position), 32)
        shown = (visible[fragment.row_of(position)][word] & Uint32(1 << bit)) != 0
        scores[position] = choose(shown, scores[position], -math.inf)


def first_bits(count: Int32) -> Uint32:
    """A word whose lowest `count` bits are set, for any `count`."""
    return cute.arch.inline_ptx(
        "shf.l.clamp.b32 {$w0}, 0xFFFFFFFF, 0, {$r0};",
        write_only_types=[Uint32],
        read_only_args=[cutlass.max(count, 0)],
    )
