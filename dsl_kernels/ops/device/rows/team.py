"""The team of threads that serves one row: how they divide the row and merge their statistics."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.launch import (
    can_start_early,
    follow_previous_kernel,
)
from dsl_kernels.ops.device.memory import as_array
from dsl_kernels.ops.device.rows.statistics import MOST_FIELDS, Lanes, Statistic
from dsl_kernels.ops.device.rows.vectors import Row
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.rows.arguments import (
    MOST_CLUSTER_BLOCKS,
    MOST_THREADS,
    RowPlan,
    has_clusters,
)

S = TypeVar("S", bound=Statistic)

_POSTS = WARP + MOST_CLUSTER_BLOCKS
"""The slots in a set of `Team.posts`: one per warp of a block, then one per block of a cluster."""


class Share(NamedTuple):
    """The vectors of a row that one thread takes."""

    first: Int32
    step: Int32
    count: Int32

    def column(self, index: Int32 | int) -> Int32:
        return self.first + index * self.step


@dataclass(frozen=True)
class Teams:
    """Launches a kernel whose threads form teams, and gives each thread its `Team`."""

    arch: str
    reduces: bool = True
    """Whether a team reduces across its blocks, which must then be launched as a cluster."""
    most_threads: int = MOST_THREADS

    @property
    def in_clusters(self) -> bool:
        return self.reduces and has_clusters(self.arch)

    def launch(self, kernel: Any, plan: RowPlan, stream: CUstream) -> None:
        kernel.launch(
            grid=plan.grid,
            block=plan.threads,
            cluster=(Int32(1) << plan.block_bits, 1, 1) if self.in_clusters else None,
            max_number_threads=(self.most_threads, 1, 1),
            min_blocks_per_mp=1,
            smem=plan.shared_bytes,
            stream=stream,
            use_pdl=can_start_early(self.arch),
        )

    @cute.jit
    def join(self, plan: RowPlan) -> "Team":
        """Sets up this thread's team and waits for the previous kernel. Call it first."""
        posts = cute.arch.alloc_smem(Float32, 2 * _POSTS * MOST_FIELDS, alignment=16)
        arrivals = cute.arch.alloc_smem(Int64, 2)
        if cutlass.const_expr(self.in_clusters):  # noqa: SIM102 (one is compile-time)
            if plan.block_bits > 0:
                if cute.arch.thread_idx()[0] < 2:
                    cute.arch.mbarrier_init(arrivals + cute.arch.thread_idx()[0], 1)
                cute.arch.mbarrier_init_fence()
                cute.arch.cluster_arrive_relaxed()
                cute.arch.cluster_wait()
        follow_previous_kernel(can_start_early(self.arch))
        return Team(plan, self.in_clusters, posts, arrivals)


@dataclass(frozen=True)
class Team:
    plan: RowPlan
    in_cluster: bool
    posts: cute.Pointer
    """Shared memory through which warps and blocks exchange their statistics.

    It has two sets of slots, and successive reductions alternate between them.
    """
    arrivals: cute.Pointer
    """One mbarrier per set of slots, which counts the bytes sent by the cluster's blocks."""

    @property
    def thread(self) -> Int32:
        return cute.arch.thread_idx()[0]

    @property
    def lanes(self) -> Int32:
        """The number of the team's threads that are in this block."""
        return Int32(1) << self.plan.lane_bits

    @property
    def lane(self) -> Int32:
        return self.thread & (self.lanes - 1)

    @property
    def block(self) -> Int32:
        """This block's index among the team's blocks."""
        return cute.arch.block_idx()[0] & ((Int32(1) << self.plan.block_bits) - 1)

    @property
    def member(self) -> Int32:
        """This thread's index in the team."""
        return self.block << self.plan.lane_bits | self.lane

    @property
    def per_block(self) -> Int32:
        return self.plan.threads >> self.plan.lane_bits

    @property
    def number(self) -> Int32:
        """The team's index in the launch. It is also the team's row, if that row exists."""
        cluster = cute.arch.block_idx()[0] >> self.plan.block_bits
        return cluster * self.per_block + (self.thread >> self.plan.lane_bits)

    @property
    def row(self) -> Int32:
        """The team's row, clamped to the last one.

        A team past the last row must still take part in barriers, so it needs a row that is safe to
        read.
        """
        return cutlass.min(self.number, self.plan.rows - 1)

    @property
    def dense_offset(self) -> Int64:
        """The offset of the team's row in a contiguous tensor, in elements."""
        return Int64(self.row) * Int64(self.plan.n)

    @property
    def is_leader(self) -> Boolean:
        """True for one thread of each row."""
        return (self.member == 0) & (self.number < self.plan.rows)

    def share(self, row: Row, number: Int32 | None = None) -> Share:
        """This thread's share of `row`. It is empty if row `number` does not exist.

        `number` defaults to the team's own.
        """
        bits = self.plan.lane_bits + self.plan.block_bits + (row.width.bit_length() - 1)
        first, step = self.member * row.width - row.lead, Int32(1) << bits
        exists = (self.number if number is None else number) < self.plan.rows
        return Share(first, step, choose(exists, (row.length - first + step - 1) >> bits, 0))

    @cute.jit
    def reduce(self, statistic: S, turn: Int32 | int = 0) -> S:
        """Merges the statistic over the whole team. Every thread gets a bit-identical result.

        `turn` is the number of reductions that the team has already done.
        """
        statistic = self.reduce_in_block(statistic, turn)
        if cutlass.const_expr(self.in_cluster):  # noqa: SIM102 (one is compile-time)
            if self.plan.block_bits > 0:
                blocks = Int32(1) << self.plan.block_bits
                barrier = self.arrivals + (turn & 1)
                if self.thread == 0:
                    cute.arch.mbarrier_arrive_and_expect_tx(barrier, blocks * 4 * len(statistic))
                if self.thread < blocks:
                    _send(self.thread, self._post(turn, WARP + self.block), barrier, statistic)
                cute.arch.mbarrier_wait(barrier, turn >> 1 & 1)
                statistic = self._merge_posts(statistic, turn, WARP, blocks)
        return statistic

    @cute.jit
    def reduce_in_block(self, statistic: S, turn: Int32 | int = 0) -> S:
        statistic = statistic.merged(Lanes(cutlass.min(self.lanes, WARP)))
        if self.lanes > WARP:
            warp, warps = self.thread >> 5, self.lanes >> 5
            if cute.arch.lane_idx() == 0:
                _post(self._post(turn, warp), statistic)
            cute.arch.sync_threads()
            statistic = self._merge_posts(statistic, turn, warp & -warps, warps)
        return statistic

    def _post(self, turn: Int32 | int, number: Int32) -> cute.Pointer:
        return self.posts + ((turn & 1) * _POSTS + number) * MOST_FIELDS

    def _merge_posts(self, like: S, turn: Int32 | int, first: Int32 | int, count: Int32) -> S:
        post = as_array(self._post(turn, first + (self.thread & (count - 1))))
        return type(like)(*(post[i] for i in range(len(like)))).merged(Lanes(count))


def _post(post: cute.Pointer, statistic: Statistic) -> None:
    for i, value in enumerate(statistic):
        as_array(post)[i] = value


def _send(block: Int32, post: cute.Pointer, barrier: cute.Pointer, statistic: Statistic) -> None:
    """Stores the statistic in slot `post` of another block of the cluster, using `st.async`.

    Unlike a cluster-wide barrier, this needs no memory fence.
    """
    for i, value in enumerate(statistic):
        cute.arch.inline_ptx(
            "{ .reg .b32 post, barrier; mapa.shared::cluster.u32 post, {$r0}, {$r2};"
            "mapa.shared::cluster.u32 barrier, {$r1}, {$r2};"
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32"
            f" [post+{4 * i}], {{$r3}}, [barrier]; }}",
            read_only_args=[Int32(post.toint()), Int32(barrier.toint()), block, value],
        )
