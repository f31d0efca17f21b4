"""Which probabilities dropout keeps: a function of the seed and of a score's position alone.

One Philox-2x32 draw covers four scores: queries q and q + 8 with keys k and k + 8. The same thread
holds all four, both in the forward pass and in the backward, whose fragments are transposed. Each
of the draw's two words belongs to one query, and each half of a word to one key.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Uint32, Uint64, cute

from dsl_kernels.ops.attention.kernels.call import Query, Variant, row_number
from dsl_kernels.ops.device.bits import high_word, permute_bytes
from dsl_kernels.ops.device.memory import global_pointer, load_vector
from dsl_kernels.policy.attention.arguments import (
    DROPOUT_LEVELS,
    PHILOX_MULTIPLIER,
    PHILOX_ROUNDS,
    PHILOX_STEP,
    Problem,
)

_BOTH_HALVES = 0x10001
# `permute_bytes` selectors that fill each half of the result with the top bit of one input word's
# lower half (the first selector) or upper half (the second).
_SPREAD_TOP_BITS = (0xDD99, 0xFFBB)


@dataclass(frozen=True)
class Dropout:
    problem: Problem
    threshold: Int32
    seed: list[Uint32]

    @classmethod
    def of(cls, variant: Variant, call: Any) -> "Dropout | None":
        if not variant.rung.dropout:
            return None
        seed = load_vector(global_pointer(Uint32, call.dropout.seed), 2)
        seed = [Uint32(cute.arch.make_warp_uniform(Int32(word))) for word in seed]
        return cls(call.problem, call.dropout.threshold, seed)

    def masks(self, query: Query, key: Int32, columns: int, *, transposed: bool) -> list[Uint32]:
        """Returns a mask for each word of a 16-bit fragment, with ones in the halves that are kept.

        `query` and `key` locate the fragment's first element.
        """
        row, masks = Int32(row_number(self.problem, query)), []
        for column in range(0, columns, 16):
            even, odd = (
                self._draw(row + offset, key) if transposed else self._draw(row, key + offset)
                for offset in (column, column + 1)
            )
            for across in range(2):
                for down in range(2):
                    word, half = (across, down) if transposed else (down, across)
                    masks.append(permute_bytes(even[word], odd[word], _SPREAD_TOP_BITS[half]))
        return masks

    def _draw(self, row: Int32, key: Int32) -> list[Uint32]:
        """Returns two words, in which the top bit of each half is set if that score is kept."""
        left, right = Uint32(row), Uint32(key) ^ self.seed[1]
        for number in range(PHILOX_ROUNDS):
            product = Uint64(left) * Uint64(PHILOX_MULTIPLIER)
            round_key = self.seed[0] + Uint32(number * PHILOX_STEP % (1 << 32))
            left, right = high_word(product) ^ right ^ round_key, Uint32(product)
        bias = Uint32(DROPOUT_LEVELS - self.threshold) * Uint32(_BOTH_HALVES)
        levels = Uint32((DROPOUT_LEVELS - 1) * _BOTH_HALVES)
        return [(word & levels) + bias for word in (left, right)]


def drop(narrow: cute.Tensor, masks: list[Uint32]) -> None:
    """Zeroes the dropped elements of a 16-bit fragment."""
    words = cute.recast_tensor(narrow, Uint32)
    for i, mask in enumerate(masks):
        words[i] = Uint32(words[i]) & mask
