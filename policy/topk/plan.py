"""How top-k's block kernel is launched. All of it is decided at run time, and compiles nothing.

It uses only integers, so that the native hook can repeat it for new sizes.
"""

from __future__ import annotations

from typing import NamedTuple

from dsl_kernels.policy import histogram
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.histogram import MOST_THREADS
from dsl_kernels.policy.sizes import ceil_div, next_power_of_two, round_up
from dsl_kernels.policy.strided_rows import Layout

RANK_STEP = 4
"""How many surviving candidates are compared at once. Their list is padded by this many."""
SPLIT_THREADS = 128
LOADS = 8
"""16-byte loads in flight per lane. A group is at most what one warp loads at once."""

_MOST_GROUP_BITS = 8
_MOST_SHARED_GROUPS = 16384
_FREE_SCRATCH = 4 << 20


class TopKPlan(NamedTuple):
    """A kernel argument."""

    threads: int
    group_bits: int
    """log2 of the 16-byte vectors per group. The first pass keeps each group's best key."""
    group_room: int
    """The most groups that may be chosen."""
    room: int
    """The most elements that may survive to be ranked."""
    shared_bytes: int
    splits: int
    """Blocks per row in a separate launch that reads the row, or 0 if one block does everything."""
    scratch_pitch: int
    """Bytes of scratch for each row."""


def plan(layout: Layout, item_size: int, gpu: Gpu) -> TopKPlan:
    """The constants here are fitted to timings of every choice over a grid of sizes on an H100."""
    vectors, k, rows = layout.n * item_size // 16, layout.k, layout.rows
    # A third of the SMs can saturate memory bandwidth. With fewer rows than that, an extra launch
    # that spreads the reads over all SMs pays for itself once rows are long enough.
    idle = gpu.multiprocessors - 3 * rows
    pays = vectors * idle > (5000 + 3 * k) * gpu.multiprocessors
    split = pays or vectors > _MOST_SHARED_GROUPS << _MOST_GROUP_BITS

    # Larger groups leave fewer keys to select from, but more elements to read again. The two costs
    # balance where the group size is the square root of the ratio below. Its two 16s allow for the
    # spare groups that a small k chooses, and for strided elements, which cost a load each.
    ratio_bits = (vectors // ((k + 16) * (1 if layout.step == 1 else 16))).bit_length() - 1
    if split:
        group_bits = min(max(ratio_bits // 2, 0), _MOST_GROUP_BITS)
        if rows * _group_bytes(vectors, group_bits) > _FREE_SCRATCH:
            group_bits = max(group_bits, 2)  # Scratch is then a 16th of the input.
        threads = max((vectors >> group_bits) // 4, k << group_bits >> 1)
    else:
        fitting = (ceil_div(vectors, _MOST_SHARED_GROUPS) - 1).bit_length()
        group_bits = max(min((ratio_bits - 1) // 2, 5), fitting)
        # More threads finish a row sooner, and fewer do less wasted work. Go beyond the frugal
        # count only with threads that would otherwise be idle.
        frugal, quickest = (
            max(vectors // 12, k // (2 if 2 * k > layout.n else 4 if 8 * k > layout.n else 3)),
            max(vectors // 8, k, min(vectors // 2, 128)),
        )
        threads = max(frugal, min(quickest, gpu.multiprocessors * MOST_THREADS * 3 // 4 // rows))

    # A block of 1024 threads has an SM to itself, so no other block hides its stalls.
    alone = rows <= gpu.multiprocessors or k > 3000
    most = MOST_THREADS if alone and gpu.shared_bytes > 128 << 10 else MOST_THREADS // 2
    threads = min(max(next_power_of_two(threads), 32), most)
    return sized(layout, item_size, gpu, threads, group_bits, split)


def sized(
    layout: Layout, item_size: int, gpu: Gpu, threads: int, group_bits: int, split: bool
) -> TopKPlan:
    """Lays out shared and scratch memory for these choices.

    Any `room` of at least k gives correct results. Spare room saves rounds of selection.
    """
    vectors, k = layout.n * item_size // 16, layout.k
    group_bytes = _group_bytes(vectors, group_bits)
    group_room = round_up(k + k // 4 + 32, 4)
    fixed = histogram.shared_bytes(threads) + 4 * group_room
    room = min(layout.n, k + k * 5 // 8 + 64, (gpu.shared_bytes - fixed) // 16 - RANK_STEP)
    shared_bytes = fixed + max(16 * room + 8 * RANK_STEP, 0 if split else group_bytes)
    splits = ceil_div(vectors, SPLIT_THREADS * LOADS) if split else 0
    return TopKPlan(
        threads, group_bits, group_room, room, shared_bytes, splits, group_bytes * split
    )


def _group_bytes(vectors: int, group_bits: int) -> int:
    return 4 * round_up(ceil_div(vectors, 1 << group_bits), 4)
