"""The first launch. Each block prepares a tile of queries, and then classifies a few mask tiles.

For every row it stores three terms, with which a step computes

    P = exp2((scale * S - base) * log2(e) - offset)      dS = P * (dP - delta)

`base` is 0 unless the row's scores are so large that `offset` could not hold them precisely.
"""

import math
from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint8, cute

from dsl_kernels.ops.attention.kernels import rows
from dsl_kernels.ops.attention.kernels.backward.dq import DqBuffer
from dsl_kernels.ops.attention.kernels.backward.schedule import Schedule
from dsl_kernels.ops.attention.kernels.call import (
    LARGE_EXPONENT,
    LOG2_E,
    Query,
    Variant,
    row_number,
)
from dsl_kernels.ops.attention.kernels.masks.base import PREPARE_THREADS
from dsl_kernels.ops.attention.kernels.scores import Scoring
from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, split_index, tile_count
from dsl_kernels.ops.device.launch import follow_previous_kernel
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector, store_vector
from dsl_kernels.policy.attention.arguments import BACKWARD_QUERY_TILE, COUNTER_BYTES
from dsl_kernels.policy.attention.backward_arguments import ROW_TERM_FLOATS, BackwardCall

# The offset of each array of terms. The flags are one byte per warp, set if any of that warp's rows
# has a nonzero base.
OFFSETS, DELTAS, BASES, FLAGS = range(0, ROW_TERM_FLOATS, BACKWARD_QUERY_TILE)

_MASK_TILES_A_BLOCK = 4


def row_terms_at(call: BackwardCall, tile_number: Int64) -> cute.Pointer:
    start = global_pointer(Float32, call.scratch + call.plan.row_terms_offset)
    return start + tile_number * ROW_TERM_FLOATS


@dataclass(frozen=True)
class PrepareBackward:
    variant: Variant

    @cute.jit
    def launch(self, call: BackwardCall, stream: CUstream) -> None:
        mask = Scoring(self.variant, call).mask
        mask.launch_first(stream)
        blocks = Schedule(mask).all_query_tiles
        if call.plan.prepares != 0:
            blocks = cutlass.max(blocks, tile_count(mask.prepare_blocks(), _MASK_TILES_A_BLOCK))
        self.kernel(call).launch(grid=blocks, block=PREPARE_THREADS, stream=stream, use_pdl=True)
        if call.plan.prepares != 0:
            mask.launch_after_prepare(stream)

    @cute.kernel
    def kernel(self, call: BackwardCall) -> None:
        schedule = Schedule(Scoring(self.variant, call).mask)
        block, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        follow_previous_kernel()
        if (block == 0) & (thread == 0):
            store_vector(global_pointer(Int32, call.scratch), [Int32(0)] * (COUNTER_BYTES // 4))
        if block < schedule.all_query_tiles:
            self.write_row_terms(call, schedule, block, thread)
            if cutlass.const_expr("q" in self.variant.rung.gradients):
                DqBuffer(schedule).reset(Int64(block), thread)
        if call.plan.prepares != 0:
            blocks = cute.arch.grid_dim()[0]
            for number in cutlass.range(block, schedule.mask.prepare_blocks(), blocks, unroll=1):
                schedule.mask.prepare(number, thread)
                cute.arch.sync_threads()

    @cute.jit
    def write_row_terms(
        self, call: BackwardCall, schedule: Schedule, tile_number: Int32, thread: Int32
    ) -> None:
        tile, head, batch = split_index(tile_number, schedule.query_tiles, call.problem.heads)
        lane, own = split_index(thread, rows.LANES)
        row = tile * BACKWARD_QUERY_TILE + own
        query = Query(batch, head, cutlass.min(row, call.problem.q_len - 1))
        number = row_number(call.problem, query)
        maximum, log_total = load_vector(global_pointer(Float32, call.statistics) + 2 * number, 2)
        delta = self.delta(call, query, lane)
        if call.grad_lse != 0:
            delta -= as_array(global_pointer(Float32, call.grad_lse) + number)[0]

        is_hidden = maximum == -math.inf
        is_large = (cute.math.absf(maximum) > LARGE_EXPONENT / LOG2_E) & ~is_hidden
        base = choose(is_large, maximum, 0)
        offset = choose(is_hidden, Float32(math.inf), (maximum - base + log_total) * LOG2_E)
        any_large = cute.arch.vote_any_sync(is_large)
        start = row_terms_at(call, Int64(tile_number))
        terms, flags = as_array(start), as_array(cute.recast_ptr(start + FLAGS, dtype=Uint8))
        if lane == 0:
            terms[OFFSETS + own] = offset
            terms[DELTAS + own] = choose(is_hidden, Float32(0), delta)
            terms[BASES + own] = base
        if thread & (warp.WARP - 1) == 0:
            flags[thread >> 5] = Uint8(any_large)

    def delta(self, call: BackwardCall, query: Query, lane: Int32) -> Float32:
        """D = rowsum(dO * O)"""
        size = call.problem.value_dim
        out = rows.read(self.variant, call.out, call.problem.out, query, size, lane)
        grad = rows.read(self.variant, call.grad_out, call.gradient_strides.out, query, size, lane)
        return rows.dot(out, grad)
