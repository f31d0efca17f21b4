"""Merges partial results in a fixed order: a block's warps, a cluster's blocks, a team's clusters.

In memory a part holds its unnormalised values, then its maximum score and its sum of P. At each
level a thread merges one run of a row's columns.
"""

import math
from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.attention.kernels.forward.parts import Part, merged
from dsl_kernels.ops.attention.kernels.forward.softmax import Softmax, normaliser
from dsl_kernels.ops.device.bits import choose, split_index
from dsl_kernels.ops.device.launch import await_previous_kernel, release_next_kernel
from dsl_kernels.ops.device.memory import global_pointer, load_vector, store_vector
from dsl_kernels.ops.device.rows.vectors import to_words
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.ops.step_attention.kernels.share import Share, Variant, scale_log2
from dsl_kernels.policy.step_attention.arguments import Call

RUN = 4
"""The columns that one thread merges."""
_AT_ONCE = 8
"""How many parts a thread loads before it waits for any."""


@dataclass(frozen=True)
class Parts:
    """What any level does with a row's parts."""

    variant: Variant
    call: Call

    @cute.jit
    def merge(self, first: cute.Pointer, step: Int32 | int, count: Int32, column: Int32) -> Part:
        """Merges `count` parts that lie `step` floats apart."""
        part = Part(Float32(-math.inf), Float32(0), [Float32(0)] * RUN)
        for number in cutlass.range(0, count, _AT_ONCE, unroll=1):
            loaded = [self._read(first, step, number + i, count, column) for i in range(_AT_ONCE)]
            for i in cutlass.range_constexpr(_AT_ONCE):
                part = merged(part, loaded[i], scale_log2(self.call))
        return part

    def in_scratch(self, head: Int64, cluster: Int32 | int) -> cute.Pointer:
        number = head * Int64(self.call.plan.clusters) + Int64(cluster)
        return global_pointer(Float32, self.call.scratch) + number * self.variant.part_floats

    def write_result(self, head: Int64, column: Int32, part: Part) -> None:
        """Normalises and stores a part that covers all of a row's keys."""
        factor, offset = normaliser(part.total), head * self.variant.size + Int64(column)
        words = to_words([value * factor for value in part.values], self.variant.dtype)
        store_vector(global_pointer(Uint32, self.call.out + offset * fragment.ITEM_SIZE), words)

    def _read(
        self, first: cute.Pointer, step: Int32 | int, number: Int32, count: Int32, column: Int32
    ) -> Part:
        """A part past the last has no weight."""
        start = first + cutlass.min(number, count - 1) * step
        maximum, total = load_vector(start + self.variant.size, 2)
        maximum = choose(number < count, maximum, -math.inf)
        return Part(maximum, total, load_vector(start + column, RUN))


@dataclass(frozen=True)
class Cluster:
    """Merges within a cluster. Its blocks take the rows in turn, and send each other parts."""

    share: Share
    arrivals: cute.Pointer
    """An mbarrier that counts the bytes in this block's inbox."""

    @classmethod
    def of(cls, share: Share) -> "Cluster":
        return cls(share, cute.arch.alloc_smem(Int64, 1))

    @cute.jit
    def open_inbox(self) -> None:
        if self._blocks > 1:
            if cute.arch.thread_idx()[0] == 0:
                size = self._own_rows * self._blocks * 4 * (self.share.variant.size + 2)
                cute.arch.mbarrier_init(self.arrivals, 1)
                cute.arch.mbarrier_arrive_and_expect_tx(self.arrivals, size)
            cute.arch.mbarrier_init_fence()
            cute.arch.cluster_arrive_relaxed()

    @cute.jit
    def await_inboxes(self) -> None:
        """Waits until every block of the cluster has started, and has opened its inbox."""
        if self._blocks > 1:
            cute.arch.cluster_wait()

    @cute.jit
    def post(self, acc_o: cute.Tensor, softmax: Softmax) -> None:
        """Each warp leaves its part of each row in its own stages, which it has finished with."""
        share, column = self.share, fragment.first_column(self.share.lane)
        for half in cutlass.range_constexpr(2):
            row, total = (share.lane >> 2) + 8 * half, softmax.row_total(half)
            start = self._part(share.stages, row)
            if row < share.rows:
                for i in cutlass.range_constexpr(2 * half, cute.size(acc_o), 4):
                    store_vector(start + column + fragment.column_of(i), [acc_o[i], acc_o[i + 1]])
                if column == 0:
                    store_vector(start + share.variant.size, [softmax.maximum[half], total])

    @cute.jit
    def merge(self) -> None:
        """Merges the parts that the block's warps have posted, and then those in its inbox."""
        share, warps, blocks = self.share, self.share.call.plan.warps, self._blocks
        parts, runs = Parts(share.variant, share.call), share.variant.size // RUN
        thread, step = cute.arch.thread_idx()[0], share.layout.warp_bytes >> 2
        for item in cutlass.range(thread, share.rows * runs, warps * WARP, unroll=1):
            run, row = split_index(item, runs)
            part = parts.merge(self._part(share.shared, row), step, warps, run * RUN)
            if blocks > 1:
                self._send(row, run * RUN, part)
            else:
                self._deliver(row, run * RUN, part)
        if blocks > 1:
            for item in cutlass.range(thread, self._own_rows * runs, warps * WARP, unroll=1):
                run, turn = split_index(item, runs)
                first = self._part(self._inbox, turn * blocks)
                cute.arch.mbarrier_wait(self.arrivals, 0)
                part = parts.merge(first, share.variant.part_floats, blocks, run * RUN)
                self._deliver(turn * blocks + self._rank, run * RUN, part)

    @cute.jit
    def _send(self, row: Int32, column: Int32, part: Part) -> None:
        owner = row & (self._blocks - 1)
        start = self._part(self._inbox, row - owner + self._rank)
        _store_in(owner, start + column, self.arrivals, part.values)
        if column == 0:
            statistics = [part.maximum, part.total]
            _store_in(owner, start + self.share.variant.size, self.arrivals, statistics)

    @cute.jit
    def _deliver(self, row: Int32, column: Int32, part: Part) -> None:
        """Stores the cluster's part of a row, which is the result if the team has one cluster."""
        share, plan = self.share, self.share.call.plan
        parts, head = Parts(share.variant, share.call), share.head_number(row)
        if plan.clusters == 1:
            parts.write_result(head, column, part)
        else:
            start = parts.in_scratch(head, share.split >> plan.block_bits)
            store_vector(start + column, part.values)
            if column == 0:
                store_vector(start + share.variant.size, [part.maximum, part.total])

    @property
    def _blocks(self) -> Int32:
        return Int32(1) << self.share.call.plan.block_bits

    @property
    def _rank(self) -> Int32:
        return self.share.split & (self._blocks - 1)

    @property
    def _own_rows(self) -> Int32:
        return (self.share.rows - self._rank + self._blocks - 1) >> self.share.call.plan.block_bits

    @property
    def _inbox(self) -> Int32:
        return self.share.shared + self.share.layout.inbox

    def _part(self, address: Int32, number: Int32) -> cute.Pointer:
        start = cute.make_ptr(Float32, address, cute.AddressSpace.smem)
        return start + number * self.share.variant.part_floats


@dataclass(frozen=True)
class Merge:
    """The kernel that merges the parts of a team's clusters. Each block takes one query head."""

    variant: Variant

    @cute.jit
    def launch(self, call: Call, stream: CUstream) -> None:
        grid, threads = (call.key_heads * call.group, call.batch, 1), self.variant.size // RUN
        self.kernel(call).launch(grid=grid, block=threads, stream=stream, use_pdl=True)

    @cute.kernel
    def kernel(self, call: Call) -> None:
        parts, (own, batch, _) = Parts(self.variant, call), cute.arch.block_idx()
        head = Int64(batch) * Int64(cute.arch.grid_dim()[0]) + Int64(own)
        column, first = cute.arch.thread_idx()[0] * RUN, parts.in_scratch(head, 0)
        release_next_kernel()
        await_previous_kernel()
        part = parts.merge(first, self.variant.part_floats, call.plan.clusters, column)
        parts.write_result(head, column, part)


def _store_in(
    block: Int32, place: cute.Pointer, barrier: cute.Pointer, values: list[Float32]
) -> None:
    """Stores a vector in another block of the cluster, whose barrier counts the bytes."""
    vector = ", ".join(f"{{$r{3 + i}}}" for i in range(len(values)))
    cute.arch.inline_ptx(
        "{ .reg .b32 place, barrier; mapa.shared::cluster.u32 place, {$r0}, {$r2};"
        "mapa.shared::cluster.u32 barrier, {$r1}, {$r2};"
        f"st.async.shared::cluster.mbarrier::complete_tx::bytes.v{len(values)}.f32"
        f" [place], {{ {vector} }}, [barrier]; }}",
        read_only_args=[Int32(place.toint()), Int32(barrier.toint()), block, *values],
    )
