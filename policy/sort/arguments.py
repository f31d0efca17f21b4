"""What the sorting kernels take, and how they lay out their memory."""

from __future__ import annotations

from typing import Any, NamedTuple

from dsl_kernels.policy.sizes import Wide

DIGIT_BITS = 8
RADIX = 1 << DIGIT_BITS

NETWORK_THREADS = 128
NETWORK_ITEMS = 8
BLOCK_ITEMS = 16
TILE_ITEMS = 8
"""The elements that a thread holds, in a sorting network, a block's sort and a pass's tile."""
MOST_THREADS = 512


class NetworkPlan(NamedTuple):
    descending: int
    lane_bits: int
    """A team of 2 to this power of lanes sorts a row."""


class BlockPlan(NamedTuple):
    descending: int
    threads: int


class Chunks(NamedTuple):
    """How one pass shares out a row among blocks."""

    threads: int
    """At least `RADIX`, and a power of two."""
    per_row: int
    size: int
    """In elements. It is a whole number of tiles."""


class PassesPlan(NamedTuple):
    descending: int
    chunks: Chunks
    digits: int
    """How many of a key's low digits can differ between elements."""
    skips: int
    """Whether to look for digits that are the same throughout a row, and leave out their passes."""
    indices_offset: Wide
    counts_offset: Wide
    masks_offset: Wide
    """A row's scratch holds values, and at these offsets in bytes, the rest."""
    scratch_pitch: Wide


def ranking_bytes(threads: Any) -> Any:
    """A word for each warp, and a counter for each warp and digit, with a 33rd for padding."""
    return 128 + threads * (RADIX // 32 * 33 // 8)


def block_bytes(threads: Any, item_size: int) -> Any:
    """After those for ranking come a word for each warp, the order so far, and the keys."""
    return ranking_bytes(threads) + 128 + threads * BLOCK_ITEMS * (4 + item_size)


def tile_bytes(threads: Any, item_size: int) -> Any:
    """After those for ranking come two words for each digit, a tile's indices, and its values."""
    return ranking_bytes(threads) + 8 * RADIX + threads * TILE_ITEMS * (4 + item_size)
