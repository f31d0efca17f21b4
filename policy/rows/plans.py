"""Chooses how many threads and blocks (a *team*) serve each row of a row-wise kernel.

A plan is a run-time argument, so changing one recompiles no kernel.
"""

from __future__ import annotations

from typing import NamedTuple

from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.rows.arguments import (
    LINE_BYTES,
    MOST_CLUSTER_BLOCKS,
    PERSISTENT_DEPTH,
    PERSISTENT_THREADS,
    SCALED_VECTORS,
    RowPlan,
    has_clusters,
)
from dsl_kernels.policy.sizes import ceil_div
from dsl_kernels.policy.strided import VECTOR_BYTES

_STATIC_SHARED_BYTES = 3 << 10
_PORTABLE_CLUSTER_BITS = 3
"""log2 of the portable cluster size: every card with clusters supports 8 blocks per cluster."""
_THREADS = 256
"""The usual block size. Smaller blocks finish faster than the GPU can launch them."""
_HELD_BYTES = 48 << 10
"""The most bytes of a row that a block stages, as long as the cluster can still grow."""


class Work(NamedTuple):
    rows: int
    n: int
    item_sizes: tuple[int, ...]
    """The item size of each tensor staged in shared memory. The first sets the vector width."""
    may_lead: bool = False
    """Whether a row's first vector may start before the row, at an aligned address."""

    @property
    def width(self) -> int:
        return VECTOR_BYTES // self.item_sizes[0]

    @property
    def is_aligned(self) -> bool:
        """Whether dense rows load as whole vectors. If not, a thread waits for each in turn."""
        return self.may_lead or self.n % self.width == 0

    @property
    def alignment(self) -> int:
        """In elements. A long row aligns to a cache line, since the extra vectors cost little."""
        is_long = self.n * self.item_sizes[0] > 64 * LINE_BYTES
        return LINE_BYTES // self.item_sizes[0] if self.may_lead and is_long else self.width

    @property
    def vectors(self) -> int:
        return ceil_div(self.n + (self.alignment - 1 if self.may_lead else 0), self.width)

    def by_dense_result(self) -> Work:
        """This work, for a kernel that aligns its vectors to the rows of a new dense result."""
        return self._replace(may_lead=self.n % self._replace(may_lead=True).alignment != 0)

    def slot_bytes(self, *item_sizes: int) -> int:
        return sum(max(self.width * size, VECTOR_BYTES) for size in item_sizes or self.item_sizes)


class Team(NamedTuple):
    lane_bits: int
    block_bits: int


def for_two_passes(work: Work, gpu: Gpu, arch: str) -> RowPlan:
    """Plans two passes. A row stays in shared memory between them, if a cluster can hold it."""
    most_bits, row_bytes = _cluster_bits(gpu, arch), work.vectors * work.slot_bytes()
    block_bits = min(_bits(ceil_div(row_bytes, _HELD_BYTES)), most_bits)
    held = ceil_div(row_bytes, 1 << block_bits)
    lane_bits = 9 if held > _HELD_BYTES else _lane_bits(work, 3 if work.is_aligned else 1)
    team = _spread(Team(lane_bits, block_bits), work, gpu, most_bits)
    room = gpu.shared_bytes // 2 - (16 << 10)
    tile_depth = (64 << 10) // (work.slot_bytes() << team.lane_bits)
    return _plan(work, team, 32 if held <= room else 1 << tile_depth.bit_length() - 1)


def for_reducing(work: Work, gpu: Gpu, arch: str) -> RowPlan:
    """Plans a one-pass reduction, which only reads its rows."""
    most_bits = _cluster_bits(gpu, arch)
    block_bits = min(_bits(ceil_div(work.vectors, 24 * _THREADS)), most_bits)
    team = _spread(Team(_lane_bits(work, 5, least=0), block_bits), work, gpu, most_bits)
    return _plan(work, team, 128 // work.slot_bytes())


def for_mapping(work: Work, gpu: Gpu) -> RowPlan:
    """Plans one elementwise pass. With no reduction, a team may have any number of blocks."""
    team = Team(_lane_bits(work, 3), _bits(ceil_div(work.vectors, 5 * _THREADS)))
    return _plan(work, _spread(team, work, gpu, team.block_bits + 2), 8)


def for_scaling(work: Work, gpu: Gpu) -> RowPlan:
    """Plans one wave of blocks over dense rows, which ends at once if there is nothing to do."""
    blocks = ceil_div(work.rows * work.n, _THREADS * SCALED_VECTORS * work.width)
    grid = min(blocks, 8 * gpu.multiprocessors)
    return RowPlan(work.rows, work.n, 8, 0, SCALED_VECTORS, work.width, _THREADS, grid, 0)


def most_persistent_n(item_size: int, arch: str) -> int:
    """The longest row that a norm's backward serves.

    Two rows and the weights, of any dtypes, must fit in the shared memory of the arch's smallest
    card.
    """
    threads = 256 if arch.startswith(("sm_9", "sm_10")) else 128
    threads <<= _PORTABLE_CLUSTER_BITS if has_clusters(arch) else 0
    return threads * PERSISTENT_DEPTH * VECTOR_BYTES // item_size


def for_staying(work: Work, weight_size: int, gpu: Gpu) -> RowPlan:
    """Plans a norm's persistent backward: one wave of blocks, each looping over its rows."""
    slot_bytes = 2 * work.slot_bytes() + work.slot_bytes(weight_size)
    fitting = (gpu.shared_bytes - _STATIC_SHARED_BYTES) // (PERSISTENT_DEPTH * slot_bytes)
    most_bits = min(fitting, PERSISTENT_THREADS).bit_length() - 1
    bits = max(
        _bits(ceil_div(work.vectors, PERSISTENT_DEPTH)),
        min(_lane_bits(work, 2), 4),
        min(_idle_bits(work, gpu), most_bits),
    )
    lane_bits = min(bits, most_bits)
    plan = _plan(work, Team(lane_bits, bits - lane_bits), PERSISTENT_DEPTH, 1 << most_bits)
    # A cluster must fit within one GPC, so large clusters leave some SMs unused.
    usable = gpu.multiprocessors if plan.block_bits < 2 else gpu.multiprocessors * 7 // 8
    grid = min(plan.grid, max(usable >> plan.block_bits, 1) << plan.block_bits)
    return plan._replace(grid=grid, shared_bytes=plan.threads * plan.depth * slot_bytes)


def _plan(work: Work, team: Team, most_depth: int, least_threads: int = _THREADS) -> RowPlan:
    """`most_depth` is a power of two."""
    depth = min(ceil_div(work.vectors, 1 << team.lane_bits + team.block_bits), most_depth)
    threads = max(1 << team.lane_bits, least_threads)
    grid = ceil_div(work.rows, threads >> team.lane_bits) << team.block_bits
    shared_bytes = threads * depth * work.slot_bytes()
    return RowPlan(work.rows, work.n, *team, depth, work.alignment, threads, grid, shared_bytes)


def _lane_bits(work: Work, each: int, least: int = 2) -> int:
    """log2 of the most lanes per row that still get `each` vectors per lane.

    A row gets at least `1 << least` lanes if it has the vectors for them. The default is four
    lanes, whose adjacent vectors use whole sectors.
    """
    bits = max((work.vectors // each).bit_length() - 1, min(_bits(work.vectors), least))
    return min(bits, _bits(_THREADS))


def _spread(team: Team, work: Work, gpu: Gpu, most_block_bits: int) -> Team:
    """Widens the team where there are too few rows to fill the GPU."""
    bits = _idle_bits(work, gpu)
    if bits <= team.lane_bits + team.block_bits:
        return team
    return Team(min(bits, 9), min(max(bits - 9, team.block_bits), most_block_bits))


def _idle_bits(work: Work, gpu: Gpu) -> int:
    """log2 of the threads in the widest useful team with which all rows still run in one wave."""
    return min((gpu.multiprocessors * 512 // work.rows).bit_length() - 1, _bits(work.vectors))


def _cluster_bits(gpu: Gpu, arch: str) -> int:
    """log2 of the largest cluster. A whole Hopper card allows 16 blocks; a MIG slice may not."""
    if arch == "sm_90a" and gpu.multiprocessors >= 128:
        return _bits(MOST_CLUSTER_BLOCKS)
    return _PORTABLE_CLUSTER_BITS if has_clusters(arch) else 0


def _bits(count: int) -> int:
    """The exponent of the least power of two that is at least `count`."""
    return (count - 1).bit_length()
