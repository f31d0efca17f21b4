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
"""Elements per thread in a sorting network, a block sort and a radix pass's tile, respectively."""
MOST_THREADS = 512
"""In a block sort."""
TILE_THREADS = 512
TILE = TILE_THREADS * TILE_ITEMS


class NetworkPlan(NamedTuple):
    descending: int
    lane_bits: int
    """log2 of the lanes that sort one row."""


class BlockPlan(NamedTuple):
    descending: int
    threads: int


class Chunks(NamedTuple):
    """How one radix pass divides a row into chunks, one per block."""

    per_row: int
    size: int
    """Elements per chunk, which is a whole number of tiles."""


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
    """A row's scratch starts with values. Indices, counts and masks are at these byte offsets."""
    scratch_pitch: Wide


def ranking_bytes(threads: Any) -> Any:
    """Shared memory for ranking: a word per warp, and a counter per warp and digit.

    Every 32 words of counters are padded to 33.
    """
    return 128 + threads * (RADIX // 32 * 33 // 8)


def block_bytes(threads: Any, item_size: int) -> Any:
    """A block sort's shared memory: ranking, a word per warp, the order so far, and the keys."""
    return ranking_bytes(threads) + 128 + threads * BLOCK_ITEMS * (4 + item_size)


def tile_bytes(item_size: int) -> Any:
    """A radix pass's shared memory: ranking, two words per digit, a tile's indices and values."""
    return ranking_bytes(TILE_THREADS) + 8 * RADIX + TILE * (4 + item_size)
