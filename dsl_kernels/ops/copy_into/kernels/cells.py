"""Transposes a square of elements in one thread's registers."""

from cutlass import Uint32, cute

from dsl_kernels.ops.device.walk import Words

# By element size: the byte selectors that interleave two words' low halves, and their high halves.
_INTERLEAVE = {1: (0x5140, 0x7362), 2: (0x5410, 0x7632)}


def transpose(rows: list[Words], item_size: int) -> list[Words]:
    side = len(rows)
    if side == 1:
        return rows
    per_word = 4 // item_size
    groups = [rows[first : first + per_word] for first in range(0, side, per_word)]
    return [
        [_column([row[x // per_word] for row in group], x % per_word) for group in groups]
        for x in range(side)
    ]


def _column(words: Words, x: int) -> Uint32:
    """Packs element `x` of each of n words into one word. A word has n elements: 1, 2 or 4."""
    if len(words) == 4:
        words = [_interleave(*pair, size=1, half=x // 2) for pair in (words[:2], words[2:])]
    return _interleave(*words, size=2, half=x % 2) if len(words) == 2 else words[0]


def _interleave(*pair: Uint32, size: int, half: int) -> Uint32:
    return Uint32(cute.arch.prmt(*pair, _INTERLEAVE[size][half]))
