"""A stable counting sort of the entries by expert, in three kernels."""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, tile_count
from dsl_kernels.ops.device.launch import follow_previous_kernel
from dsl_kernels.ops.device.memory import as_array, global_pointer, shared_pointer
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.experts.arguments import MOST_EXPERTS, Call, Choices
from dsl_kernels.policy.gemm import ROWS

_THREADS, _CHUNKS_AT_ONCE = 256, 16


def integers(address: Int64) -> cute.Tensor:
    return as_array(global_pointer(Int32, address))


def floats(address: Int64) -> cute.Tensor:
    return as_array(global_pointer(Float32, address))


@dataclass(frozen=True)
class Sorter:
    @cute.jit
    def launch(self, call: Call, choices: Choices, stream: CUstream) -> None:
        entries = call.problem.tokens * call.problem.chosen
        chunks, smem = (entries + choices.chunk - 1) // choices.chunk, 4 * (MOST_EXPERTS + 1)
        self.count(call, choices).launch(
            grid=chunks, block=WARP, smem=smem, stream=stream, use_pdl=True
        )
        self.lay_out(call, choices, chunks).launch(
            grid=1, block=MOST_EXPERTS, smem=4 * WARP, stream=stream, use_pdl=True
        )
        self.place(call, choices).launch(
            grid=tile_count(entries, _THREADS), block=_THREADS, stream=stream, use_pdl=True
        )

    @cute.kernel
    def count(self, call: Call, choices: Choices) -> None:
        """A warp counts a chunk. Meanwhile `slot_of` holds an entry's rank among its equals."""
        problem, lane, chunk = call.problem, cute.arch.lane_idx(), cute.arch.block_idx()[0]
        counts, ranks = as_array(shared_pointer(Int32)), integers(call.tables.slot_of)
        end = cutlass.min((chunk + 1) * choices.chunk, problem.tokens * problem.chosen)
        for expert in cutlass.range(lane, problem.experts + 1, WARP, unroll=1):
            counts[expert] = Int32(0)
        follow_previous_kernel()
        for first in cutlass.range(chunk * choices.chunk, end, WARP, unroll=1):
            entry = first + lane
            own = _expert(call, choices, cutlass.min(entry, end - 1))
            own = choose(entry < end, own, problem.experts)
            equals = _lanes_with(own)
            cute.arch.sync_warp()
            earlier = Int32(counts[own])
            rank = earlier + Int32(cute.arch.popc(equals & Uint32(cute.arch.lanemask_lt())))
            cute.arch.sync_warp()
            if rank == earlier:
                counts[own] = earlier + Int32(cute.arch.popc(equals))
            if entry < end:
                ranks[entry] = rank
        cute.arch.sync_warp()
        table = integers(choices.counts)
        for expert in cutlass.range(lane, problem.experts, WARP, unroll=1):
            table[chunk * problem.experts + expert] = counts[expert]

    @cute.kernel
    def lay_out(self, call: Call, choices: Choices, chunks: Int32) -> None:
        """A thread takes an expert. Each count becomes the sum of those in the chunks before it."""
        experts, tables, expert = call.problem.experts, call.tables, cute.arch.thread_idx()[0]
        table, spans, total = integers(choices.counts), integers(tables.spans), Int32(0)
        follow_previous_kernel()
        if expert < experts:
            for first in cutlass.range(0, chunks, _CHUNKS_AT_ONCE, unroll=1):
                total = _accumulate(table, first, chunks, experts, total)
        padded = (total + (ROWS - 1)) // ROWS * ROWS
        start = _sum_before(padded)
        if expert < experts:
            spans[2 * expert], spans[2 * expert + 1] = start, total
            tiles = integers(tables.tiles)
            for tile in cutlass.range(start // ROWS, (start + padded) // ROWS, unroll=1):
                tiles[2 * tile], tiles[2 * tile + 1] = expert, start + total - tile * ROWS
        if expert == experts - 1:
            spans[2 * experts] = start + padded
        cute.arch.sync_threads()
        tokens, weights = integers(tables.token_of), floats(tables.weight_of)
        for each in cutlass.range(expert >> 5, experts, MOST_EXPERTS // WARP, unroll=1):
            used = spans[2 * each] + spans[2 * each + 1]
            for slot in cutlass.range(used + (expert & 31), spans[2 * each + 2], WARP, unroll=1):
                tokens[slot], weights[slot] = Int32(-1), Float32(0.0)

    @cute.kernel
    def place(self, call: Call, choices: Choices) -> None:
        problem, tables = call.problem, call.tables
        entry = cute.arch.block_idx()[0] * _THREADS + cute.arch.thread_idx()[0]
        slots, tokens, weights = (
            integers(tables.slot_of),
            integers(tables.token_of),
            floats(tables.weight_of),
        )
        follow_previous_kernel()
        if entry < problem.tokens * problem.chosen:
            expert, slot = _expert(call, choices, entry), Int32(-1)
            if expert < problem.experts:
                earlier = integers(choices.counts)[
                    entry // choices.chunk * problem.experts + expert
                ]
                slot = integers(tables.spans)[2 * expert] + earlier + slots[entry]
                tokens[slot], weights[slot] = (
                    entry // problem.chosen,
                    floats(choices.weights)[entry],
                )
            slots[entry] = slot


def _accumulate(
    table: cute.Tensor, first: Int32, chunks: Int32, experts: Int32, total: Int32
) -> Int32:
    """The loads come first, so that they wait together."""
    numbers = [first + i for i in range(_CHUNKS_AT_ONCE)]
    places = [
        cutlass.min(each, chunks - 1) * experts + cute.arch.thread_idx()[0] for each in numbers
    ]
    counts = [Int32(table[place]) for place in places]
    for number, place, count in zip(numbers, places, counts, strict=True):
        _store_if(number < chunks, table, place, total)
        total += choose(number < chunks, count, 0)
    return total


@cute.jit
def _store_if(condition: cutlass.Boolean, table: cute.Tensor, place: Int32, value: Int32) -> None:
    if condition:
        table[place] = value


def _sum_before(value: Int32) -> Int32:
    """Over the threads before this one, in a block of 32 warps."""
    lane, own, totals = (
        cute.arch.lane_idx(),
        warp.running_sum(value),
        as_array(shared_pointer(Int32)),
    )
    _store_if(lane == WARP - 1, totals, cute.arch.warp_idx(), own)
    cute.arch.sync_threads()
    earlier = choose(lane < cute.arch.warp_idx(), Int32(totals[lane]), 0)
    return warp.from_lane(warp.running_sum(earlier), WARP - 1) + own - value


def _expert(call: Call, choices: Choices, entry: Int32) -> Int32:
    """Any id that is out of range becomes the number of experts."""
    given, experts = (
        Int64(as_array(global_pointer(Int64, choices.ids))[entry]),
        call.problem.experts,
    )
    return choose((given >= 0) & (given < Int64(experts)), Int32(given), experts)


def _lanes_with(value: Int32) -> Uint32:
    return cute.arch.inline_ptx(
        "match.any.sync.b32 {$w0}, {$r0}, -1;", write_only_types=[Uint32], read_only_args=[value]
    )
