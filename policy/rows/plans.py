"""The teams that serve a launch's rows. A plan is an argument, so no kernel depends on it."""

from __future__ import annotations

from typing import NamedTuple

from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.rows.arguments import (
    PERSISTENT_DEPTH,
    PERSISTENT_THREADS,
    Plan,
    has_clusters,
)
from dsl_kernels.policy.sizes import ceil_div
from dsl_kernels.policy.strided import VECTOR_BYTES

_STATIC_SHARED_BYTES = 3 << 10
_CLUSTER_BITS = 3
"""Every card that has clusters takes eight blocks in one."""


class Work(NamedTuple):
    rows: int
    n: int
    item_sizes: tuple[int, ...]
    """Of the tensors that are staged. The first sets the columns in a vector."""
    may_lead: bool = False
    """Whether a row's first vector may start before it."""

    @property
    def width(self) -> int:
        return VECTOR_BYTES // self.item_sizes[0]

    @property
    def vectors(self) -> int:
        return ceil_div(self.n + (self.width - 1 if self.may_lead else 0), self.width)

    def by_dense_result(self) -> Work:
        """For a kernel that aligns its vectors in a new tensor whose rows follow each other."""
        return self._replace(may_lead=self.n % self.width != 0)

    def slot_bytes(self, *item_sizes: int) -> int:
        return sum(max(self.width * size, VECTOR_BYTES) for size in item_sizes or self.item_sizes)


class Team(NamedTuple):
    lane_bits: int
    block_bits: int
    most_depth: int
    """A power of two."""


def for_two_passes(work: Work, gpu: Gpu, arch: str) -> Plan:
    """A row stays in shared memory between them, if a cluster can hold it."""
    lane_bits = min(_lane_bits(work.vectors, 4), 8)
    block_bits = _bits(ceil_div(work.vectors * work.slot_bytes(), 48 << 10))
    block_bits = min(block_bits, _CLUSTER_BITS if has_clusters(arch) else 0)
    held = ceil_div(work.vectors, 1 << block_bits) * work.slot_bytes()
    if held > 48 << 10:
        lane_bits = 9
    room = gpu.shared_bytes // 2 - 16 * 1024
    most = 32 if held <= room else (64 << 10) // (work.slot_bytes() << lane_bits)
    return _plan(work, Team(lane_bits, block_bits, 1 << most.bit_length() - 1))


def for_reducing(work: Work, gpu: Gpu, arch: str) -> Plan:
    """One pass, which only reads."""
    lane_bits = min(_lane_bits(work.vectors, 8), 8)
    block_bits = min(
        _bits(ceil_div(work.vectors, 32 << 8)), _CLUSTER_BITS if has_clusters(arch) else 0
    )
    most = 128 // work.slot_bytes()
    return _plan(work, Team(lane_bits, block_bits, most))


def for_mapping(work: Work) -> Plan:
    """One pass with no reduction, so a team may have any number of blocks."""
    lane_bits = min(_lane_bits(work.vectors, 4), 8)
    return _plan(work, Team(lane_bits, _bits(ceil_div(work.vectors, 8 << 8)), 8))


def most_persistent_n(item_size: int, arch: str) -> int:
    """Half the threads of a block hold two rows and the weights on every card."""
    threads = PERSISTENT_THREADS // 2 << _CLUSTER_BITS if has_clusters(arch) else 128
    return threads * PERSISTENT_DEPTH * VECTOR_BYTES // item_size


def for_staying(work: Work, weight_size: int, gpu: Gpu) -> Plan:
    """For a norm's backward: as many blocks as run at once, each with its share of the rows."""
    slot_bytes = 2 * work.slot_bytes() + work.slot_bytes(weight_size)
    fitting = (gpu.shared_bytes - _STATIC_SHARED_BYTES) // (PERSISTENT_DEPTH * slot_bytes)
    most_bits = min(fitting, PERSISTENT_THREADS).bit_length() - 1
    bits = _lane_bits(work.vectors, PERSISTENT_DEPTH)
    lane_bits = min(bits, most_bits)
    threads = 1 << max(lane_bits, min(most_bits, 8))
    plan = _plan(work, Team(lane_bits, bits - lane_bits, PERSISTENT_DEPTH), threads)
    clusters = gpu.multiprocessors * ((1 << most_bits) // threads) >> plan.block_bits
    grid = min(plan.grid, clusters << plan.block_bits)
    return plan._replace(grid=grid, shared_bytes=threads * plan.depth * slot_bytes)


def _plan(work: Work, team: Team, least_threads: int = 128) -> Plan:
    lane_bits, block_bits, most_depth = team
    depth = min(ceil_div(work.vectors, 1 << lane_bits + block_bits), most_depth)
    threads = max(1 << lane_bits, least_threads)
    grid = ceil_div(work.rows, threads >> lane_bits) << block_bits
    shared_bytes = threads * depth * work.slot_bytes()
    return Plan(work.rows, work.n, lane_bits, block_bits, depth, threads, grid, shared_bytes)


def _lane_bits(vectors: int, each: int) -> int:
    """At least four lanes side by side, so that each access uses whole sectors."""
    return max(_bits(ceil_div(vectors, each)), min(_bits(vectors), 2))


def _bits(count: int) -> int:
    """The exponent of the least power of two that is at least `count`."""
    return (count - 1).bit_length()
