"""Which family of kernels sorts a row, and how it is launched.

It uses only integers, so that the native hook can repeat it for new sizes.
"""

from __future__ import annotations

from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.sizes import ceil_div, round_up
from dsl_kernels.policy.sort.arguments import (
    BLOCK_ITEMS,
    MOST_THREADS,
    NETWORK_ITEMS,
    RADIX,
    TILE_ITEMS,
    BlockPlan,
    Chunks,
    NetworkPlan,
    PassesPlan,
)

FAMILIES = "network", "block", "passes"

_MOST_BLOCK_KEY_BYTES = 32 << 10
_BLOCKS_PER_MULTIPROCESSOR = 2
_MANY_ELEMENTS = 1 << 20
"""From here on, a pass takes long enough to hide the load that tells whether it is needed."""


def family(n: int, item_size: int) -> str:
    if n <= 32 * NETWORK_ITEMS:
        return "network"
    fits = n <= MOST_THREADS * BLOCK_ITEMS and n * item_size <= _MOST_BLOCK_KEY_BYTES
    return "block" if fits else "passes"


def for_network(n: int, descending: bool) -> NetworkPlan:
    return NetworkPlan(int(descending), (ceil_div(n, NETWORK_ITEMS) - 1).bit_length())


def for_block(n: int, descending: bool) -> BlockPlan:
    return BlockPlan(int(descending), round_up(ceil_div(n, BLOCK_ITEMS), 32))


def for_passes(
    rows: int, n: int, item_size: int, gpu: Gpu, *, descending: bool, is_float: bool
) -> PassesPlan:
    """The high digits of integers are often all the same, and the low ones of floats at times."""
    cut = chunks(rows, n, gpu)
    skips = not is_float or rows * n >= _MANY_ELEMENTS
    indices = round_up(n * item_size, 16)
    counts = indices + round_up(4 * n, 16)
    masks = counts + 4 * RADIX * cut.per_row
    pitch = masks + round_up(4 * cut.per_row, 16)
    return PassesPlan(int(descending), cut, item_size, int(skips), indices, counts, masks, pitch)


def chunks(rows: int, n: int, gpu: Gpu) -> Chunks:
    """Each block first adds up the counts of all its row's chunks, so a row should have few.

    A few rows fill the card once. More rows fill it four times, which evens out the last wave.
    """
    resident = gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    fills_the_card = rows * n >= gpu.multiprocessors * MOST_THREADS * TILE_ITEMS
    threads = MOST_THREADS if fills_the_card else RADIX
    wanted = resident // rows if 8 * rows <= resident else ceil_div(4 * resident, rows)
    size = round_up(ceil_div(n, wanted), threads * TILE_ITEMS)
    return Chunks(threads, ceil_div(n, size), size)
