"""Moves dQ from the consumers' registers, through a float32 buffer, to the gradient tensor.

A *share* is the columns of a dQ tile that one warpgroup computes, and it passes through shared
memory in one or two *chunks*. Each share has a counter of the terms that have been added to it. The
first term is stored and the rest are added, so the buffer needs no zeroing. A chunk has the same
layout in the buffer as in shared memory.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.attention.kernels.backward.pipeline import END, Pipeline, Term
from dsl_kernels.ops.attention.kernels.backward.schedule import SHARE_COUNTER, Schedule
from dsl_kernels.ops.attention.kernels.backward.tiling import Tiling
from dsl_kernels.ops.attention.kernels.call import ITEM_SIZE, Query, offset_of
from dsl_kernels.ops.device import bulk, warp
from dsl_kernels.ops.device.bits import choose, split_index
from dsl_kernels.ops.device.memory import (
    as_array,
    discard,
    global_pointer,
    load_vector,
    store_vector,
)
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.ops.device.tensor_cores.wgmma import ROWS, WARPGROUP

_CLAIMED = 1 << 30
"""Set in a counter by the block that is to store the first term."""
_ACQUIRE = {"sem": "acquire", "scope": "gpu"}
_MOST_UNCOUNTED = 4
"""Updating a counter needs a slow fence, so up to this many terms share one fence.

That applies only to terms that no one but a finisher waits for.
"""


def swizzled(row: Int32, column: Int32 | int) -> Int32:
    """Returns a column's swizzled position in a chunk, which puts four rows in different banks."""
    return column ^ ((row & 3) << 3)


@dataclass(frozen=True)
class DqBuffer:
    schedule: Schedule

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.schedule.mask.variant)

    def counter(self, share: Int64) -> cute.Pointer:
        call = self.schedule.mask.call
        return global_pointer(Int32, call.scratch + call.plan.progress_offset) + share

    def chunk(self, share: Int64, number: int) -> cute.Pointer:
        call, tiling = self.schedule.mask.call, self.tiling
        start = global_pointer(Float32, call.scratch + call.plan.accumulator_offset)
        return start + (share * tiling.dq_chunks + number) * (ROWS * tiling.dq_columns)

    @cute.jit
    def reset(self, tile_number: Int64, thread: Int32) -> None:
        counters = as_array(self.counter(tile_number * self.tiling.dq_shares))
        if thread < self.tiling.dq_shares:
            counters[thread] = 0

    @cute.jit
    def await_terms(self, share: Int64, count: Int32, nap: cutlass.Constexpr[int]) -> None:
        while (cute.arch.load(self.counter(share), Int32, **_ACQUIRE) & (_CLAIMED - 1)) < count:
            cute.arch.inline_ptx(f"nanosleep.u32 {nap};")


@cute.jit
def hand_over(
    pipeline: Pipeline, count: Uint32, term: Term, chunk: cute.Tensor, thread: Int32
) -> None:
    """Writes a warpgroup's chunk of dQ to shared memory, and signals its adder."""
    own, columns = thread & (WARPGROUP - 1), 2 * cute.size(chunk)
    row = fragment.first_row(own)
    start = pipeline.dq.tile(count).iterator + (row * columns + fragment.first_column(own))
    pipeline.dq.await_empty(count)
    for i in cutlass.range_constexpr(0, cute.size(chunk), 2):
        run, column = divmod(fragment.column_of(i), 32)
        place = start + swizzled(row, column) + (8 * fragment.row_of(i) * columns + 32 * run)
        store_vector(place, [chunk[i], chunk[i + 1]])
    cute.arch.fence_view_async_shared()
    announce(pipeline, count, term, thread)


@cute.jit
def announce(pipeline: Pipeline, count: Uint32, term: Term, thread: Int32) -> None:
    if thread & (WARPGROUP - 1) == 0:
        pipeline.terms.write(count, term)
    pipeline.dq.mark_full(count)


@dataclass(frozen=True)
class Adder:
    """The warp that adds one warpgroup's terms to the buffer, with bulk copies."""

    buffer: DqBuffer
    pipeline: Pipeline
    group: Int32

    @cute.jit
    def run(self) -> None:
        tiling, count = self.buffer.tiling, Uint32(self.group)
        schedule, lane = self.buffer.schedule, cute.arch.lane_idx()
        # Lane i remembers the share of the i-th term that has been sent and not yet counted.
        uncounted, own_share = Int32(0), Int64(0)
        term = self.await_term(count)
        while term.key_tile != END:
            tile = schedule.tile_number(term.batch, term.head, term.query_tile)
            share = tile * tiling.dq_shares + Int64(self.group & (tiling.dq_shares - 1))
            is_first = self.await_predecessors(term, share)
            for number in cutlass.range_constexpr(tiling.dq_chunks):
                self.add_chunk(count, self.buffer.chunk(share, number), is_first)
                count += Uint32(2)
            own_share, uncounted = choose(lane == uncounted, share, own_share), uncounted + 1
            is_awaited = is_first | (schedule.mask.call.plan.deterministic != 0)
            if is_awaited | (uncounted == _MOST_UNCOUNTED):
                self.count_in(own_share, lane < uncounted)
                uncounted = Int32(0)
            term = self.await_term(count)
        self.count_in(own_share, lane < uncounted)

    @cute.jit
    def count_in(self, share: Int64, has_one: Boolean) -> None:
        cute.arch.cp_async_bulk_wait_group(0)
        cute.arch.sync_warp()
        if has_one:
            counter = self.buffer.counter(share)
            cute.arch.red(counter, Int32(1), op="add", dtype="s32", sem="release", scope="gpu")

    def await_term(self, count: Uint32) -> Term:
        self.pipeline.dq.await_full(count)
        return self.pipeline.terms.read(count)

    @cute.jit
    def await_predecessors(self, term: Term, share: Int64) -> Boolean:
        """Waits for the terms that must be added before this one. Returns whether there are none.

        In deterministic mode those are the terms of all later key tiles. Otherwise only the share's
        first term, which is stored rather than added, must come before.
        """
        schedule, needed, seen = self.buffer.schedule, Int32(0), Int32(0)
        if schedule.mask.call.plan.deterministic != 0:
            needed = schedule.count_terms(term.batch, term.head, term.query_tile, term.key_tile + 1)
        else:
            if cute.arch.lane_idx() == 0:
                seen = cute.arch.atomic_or(self.buffer.counter(share), Int32(_CLAIMED), **_ACQUIRE)
            seen = warp.from_lane(seen, 0)
            needed = Int32(seen != 0)
        if (seen & (_CLAIMED - 1)) < needed:
            self.buffer.await_terms(share, needed, nap=20)
        return needed == 0

    @cute.jit
    def add_chunk(self, count: Uint32, into: cute.Pointer, is_first: Boolean) -> None:
        ring = self.pipeline.dq
        source, size = ring.tile(count).iterator, 4 * cute.size(ring.tile(count))
        ring.await_full(count)
        if cute.arch.lane_idx() == 0:
            if is_first:
                bulk.store(into, source, size)
            else:
                bulk.add(into, source, size)
            cute.arch.cp_async_bulk_commit_group()
            cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()
        ring.release(count)


@dataclass(frozen=True)
class Finisher:
    """A warp that scales, rounds and stores each share of dQ once its last term has been added.

    One finisher runs beside the consumers. Each consumer warp becomes a finisher too when it has no
    more work.
    """

    buffer: DqBuffer
    registers: int
    """Registers per thread, which limit how many loads a thread keeps in flight."""

    @cute.jit
    def run(self) -> None:
        schedule, tiling = self.buffer.schedule, self.buffer.tiling
        heads = schedule.mask.call.problem.heads
        share = schedule.take_ticket(SHARE_COUNTER)
        while share < schedule.all_query_tiles * tiling.dq_shares:
            part, tile, head, batch = split_index(
                share, tiling.dq_shares, schedule.query_tiles, heads
            )
            terms = schedule.count_terms(batch, head, tile, Int32(0))
            self.buffer.await_terms(Int64(share), terms, nap=400)
            for number in cutlass.range_constexpr(tiling.dq_chunks):
                column = (part * tiling.dq_chunks + number) * tiling.dq_columns
                chunk = self.buffer.chunk(Int64(share), number)
                self.finish_chunk(chunk, Query(batch, head, tile * ROWS), column, terms != 0)
            share = schedule.take_ticket(SHARE_COUNTER)

    @cute.jit
    def finish_chunk(
        self, chunk: cute.Pointer, first: Query, column: Int32, has_terms: Boolean
    ) -> None:
        """Eight lanes take 32 columns of a row, so the warp covers four rows with each load."""
        call, columns = self.buffer.schedule.mask.call, self.buffer.tiling.dq_columns
        across, down = split_index(cute.arch.lane_idx(), 8)
        runs = columns // 32
        loads = (self.registers - 24) // 4
        height = min(4 << (loads // runs).bit_length() - 1, ROWS)
        places = [(row, 32 * run) for row in range(0, height, 4) for run in range(runs)]
        source = chunk + (down * columns + swizzled(down, 4 * across))
        column, strides = column + 4 * across, call.gradient_strides.query
        for top in cutlass.range(0, ROWS, height, unroll=1):
            row = first.row + top + down
            target = call.grad_query + (offset_of(strides, *first[:2], row) + column) * ITEM_SIZE
            loaded = [load_vector(source + ((top + y) * columns + x), 4) for y, x in places]
            for i in cutlass.range_constexpr(len(places)):
                y, x = places[i]
                words = self._rounded(loaded[i], has_terms)
                if (row + y < call.problem.q_len) & (column + x < call.problem.head_dim):
                    address = target + (y * strides.row + x) * ITEM_SIZE
                    store_vector(global_pointer(Uint32, address), words)
        # Nothing reads the chunk again, so L2 need not write it back.
        cute.arch.sync_warp()
        for line in cutlass.range_constexpr(0, ROWS * runs, warp.WARP):
            discard(chunk + 32 * (line + cute.arch.lane_idx()))

    def _rounded(self, values: list[Float32], has_terms: Boolean) -> list[Uint32]:
        """A tile with no terms was never written, and gives zeros."""
        mask, scaled = self.buffer.schedule.mask, cute.make_rmem_tensor(len(values), Float32)
        for i, value in enumerate(values):
            scaled[i] = value * mask.call.scale
        return [choose(has_terms, word, 0) for word in fragment.rounded(scaled, mask.variant.dtype)]
