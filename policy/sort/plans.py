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
    TILE,
    BlockPlan,
    Chunks,
    NetworkPlan,
    PassesPlan,
)

FAMILIES = "network", "block", "passes"

_MOST_BLOCK_KEY_BYTES = 32 << 10
_BLOCKS_PER_MULTIPROCESSOR = 2
_MANY_ELEMENTS = 1 << 20
"""From this size up, a pass is long enough to hide the load that checks if it can be skipped."""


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
    """Plans a multi-pass radix sort.

    A pass can be skipped if its digit is the same throughout a row. That is common for the high
    digits of integers, and occasional for the low digits of floats.
    """
    cut = chunks(rows, n, gpu)
    skips = not is_float or rows * n >= _MANY_ELEMENTS
    indices = round_up(n * item_size, 16)
    counts = indices + round_up(4 * n, 16)
    masks = counts + 4 * RADIX * cut.per_row
    pitch = masks + round_up(4 * cut.per_row, 16)
    return PassesPlan(int(descending), cut, item_size, int(skips), indices, counts, masks, pitch)


def chunks(rows: int, n: int, gpu: Gpu) -> Chunks:
    """Divides each row into chunks, one per block.

    Each block starts by summing the digit counts of all chunks in its row, so a row should have few
    chunks. With few rows the grid is one wave. With more it is four, which evens out the tail.
    """
    resident = gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    wanted = max(resident // rows, 1) if rows < 8 else ceil_div(4 * resident, rows)
    size = round_up(ceil_div(n, wanted), TILE)
    return Chunks(ceil_div(n, size), size)
