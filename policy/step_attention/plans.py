"""How many clusters, blocks and warps serve each key head.

The host knows the cache's capacity and not how full it is, so a plan is made for a full cache. The
kernel deals out whatever tiles there are among the plan's warps.
"""

from __future__ import annotations

from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.sizes import ceil_div
from dsl_kernels.policy.step_attention.arguments import KEYS, MOST_STAGES, MOST_WARPS, Plan

_ITEM_SIZE = 2
_BYTES_IN_FLIGHT = 64 << 10
"""What each multiprocessor must have asked for at any time, for memory to run at full speed."""
_FEWEST_WARPS = 4
_MOST_BLOCK_BITS = 3
"""Every card with clusters allows eight blocks in one."""
_FEW_CLUSTERS = 16
"""Up to this many parts of a row are merged quickly by the second kernel."""
_LAUNCH_TILES = 4
"""A second kernel takes as long as a warp does for this many tiles."""


def plan(teams: int, capacity: int, size: int, gpu: Gpu) -> Plan:
    """`teams` is how many passes over a key head the call makes."""
    tiles, tile_bytes = capacity // KEYS, 2 * KEYS * size * _ITEM_SIZE
    # The tiles that one block should hold. Teams that outnumber the multiprocessors share them.
    held = _BYTES_IN_FLIGHT // tile_bytes // ceil_div(teams, gpu.multiprocessors)
    warps = min(max(held, _FEWEST_WARPS), MOST_WARPS, tiles)
    useful = ceil_div(tiles, warps)

    def clusters_of(block_bits: int) -> int:
        """A cluster must fit within one GPC, so large ones leave some multiprocessors unused."""
        usable = gpu.multiprocessors if block_bits < 2 else gpu.multiprocessors * 7 // 8
        return min(usable // teams, useful) >> block_bits

    def turns(clusters: int, block_bits: int) -> int:
        return ceil_div(tiles, clusters * warps << block_bits)

    choices = range(1, _MOST_BLOCK_BITS + 1)
    whole = 1, max((bits for bits in choices if clusters_of(bits)), default=0)
    bits = next((bits for bits in choices if clusters_of(bits) <= _FEW_CLUSTERS), choices[-1])
    spread = max(clusters_of(bits), 1), min(bits, whole[1])
    team = spread if turns(*whole) - turns(*spread) > _LAUNCH_TILES else whole
    return Plan(*team, warps, max(min(held // warps, turns(*team), MOST_STAGES), 1))
