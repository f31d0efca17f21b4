"""How many clusters, blocks and warps serve each key head.

The host knows the cache's capacity and not how full it is, so a plan is made for a full cache. The
kernel deals out whatever tiles there are among the plan's warps.
"""

from __future__ import annotations

from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.sizes import ceil_div
from dsl_kernels.policy.step_attention.arguments import KEYS, MOST_STAGES, MOST_WARPS, Plan

_ITEM_SIZE = 2
_MOST_BLOCK_BITS = 3
"""Every card with clusters allows eight blocks in one."""
_BYTES_IN_FLIGHT = 64 << 10
"""What each multiprocessor must have asked for at any time, for memory to run at full speed."""
_FEW_TILES = 4
"""Up to this many tiles for each warp take less time than a second kernel does."""


def plan(teams: int, capacity: int, size: int, gpu: Gpu) -> Plan:
    """`teams` is how many passes over a key head the call makes."""
    tiles, tile_bytes = capacity // KEYS, 2 * KEYS * size * _ITEM_SIZE
    held = max(_BYTES_IN_FLIGHT // tile_bytes, 1)
    if teams > gpu.multiprocessors:
        wanted = ceil_div(held * gpu.multiprocessors, teams)
        warps = 2 if wanted <= 2 else 4
        return Plan(1, 0, warps, min(ceil_div(wanted, warps), MOST_STAGES))

    warps = min(held, MOST_WARPS, tiles)
    blocks = min(gpu.multiprocessors // teams, ceil_div(tiles, warps))
    block_bits = min(blocks.bit_length() - 1, _MOST_BLOCK_BITS)
    in_turn = ceil_div(tiles, warps << block_bits)
    clusters = blocks >> block_bits if in_turn > _FEW_TILES else 1
    return Plan(clusters, block_bits, warps, min(held // warps, in_turn, MOST_STAGES))
