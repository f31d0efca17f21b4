"""The warp that chooses a block's work, skips empty tiles, and loads the rest with TMA."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, Uint32, cute

from dsl_kernels.ops.attention.kernels.call import Query, keys_in_reach
from dsl_kernels.ops.attention.kernels.forward.bias_tiles import BiasTiles, is_aligned
from dsl_kernels.ops.attention.kernels.forward.pipeline import (
    CUT,
    END,
    FIRST,
    FLAG_BITS,
    KeyStep,
    Pipeline,
)
from dsl_kernels.ops.attention.kernels.masks.base import HIDES, PARTIAL, SHOWS, Mask
from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, lowest_bit, split_index, tile_count
from dsl_kernels.ops.device.memory import global_pointer
from dsl_kernels.ops.device.tensor_cores.tma import TensorMap
from dsl_kernels.policy.attention.arguments import QUERY_TILE, Call


class Progress(NamedTuple):
    steps: Uint32
    query_tiles: Uint32
    partial_tiles: Uint32
    tile: Int32
    key_head: Int32
    batch: Int32
    """These three locate the previous step's values, which are loaded with the next step's keys."""


@dataclass(frozen=True)
class Producer:
    call: Call
    mask: Mask
    pipeline: Pipeline
    queries: TensorMap
    keys: TensorMap
    values: TensorMap
    biases: TensorMap | None

    @cute.jit
    def run(self) -> None:
        problem = self.call.problem
        query_tiles = tile_count(problem.q_len, QUERY_TILE)
        progress = Progress(Uint32(0), Uint32(0), Uint32(0), Int32(0), Int32(0), Int32(0))
        ticket = cute.arch.block_idx()[0]
        while ticket < problem.batch * problem.heads * query_tiles:
            progress = self.send_query_tile(self.locate(ticket, query_tiles), progress)
            ticket = self.next_ticket(ticket)
        origin = Query(Int32(0), Int32(0), Int32(0))
        self.send(origin, Int32(0), Int32(FIRST | END | SHOWS), progress)

    def locate(self, ticket: Int32, query_tiles: Int32) -> Query:
        """Returns the first query of a ticket's tile.

        Within a section of heads the last query tiles come first, since they have the most steps
        under a causal mask.
        """
        problem, section = self.call.problem, self.call.plan.section
        within, sections = split_index(ticket, section * query_tiles)
        size = cutlass.min(section, problem.batch * problem.heads - sections * section)
        member, from_end = split_index(within, size)
        head, batch = split_index(sections * section + member, problem.heads)
        return Query(batch, head, (query_tiles - 1 - from_end) * QUERY_TILE)

    @cute.jit
    def next_ticket(self, ticket: Int32) -> Int32:
        """Takes the next ticket from the global counter, or round-robin if there is no counter."""
        taken = ticket
        if (cute.arch.lane_idx() == 0) & (self.call.plan.prepares != 0):
            taken = cute.arch.atomic_add(global_pointer(Int32, self.call.scratch), Int32(1))
        return warp.from_lane(taken, 0) + self.call.plan.blocks

    @cute.jit
    def send_query_tile(self, first: Query, progress: Progress) -> Progress:
        """Sends a query tile's visible key tiles to the consumers. Each lane examines one key tile.

        The last keys go first, which is about 1% faster for causal and window masks.
        """
        reach = keys_in_reach(self.call.problem, first.row + QUERY_TILE - 1)
        tiles = tile_count(reach, self.mask.variant.key_tile)
        key_head = split_index(first.head, self.call.problem.group)[1]
        flags = Int32(FIRST)
        for done in cutlass.range(0, tiles, warp.WARP, unroll=1):
            own = tiles - 1 - done - cute.arch.lane_idx()
            word = self.word_for(first, cutlass.max(own, 0))
            live = Uint32(cute.arch.vote_ballot_sync((own >= 0) & ((word & SHOWS) != 0)))
            # If every tile is masked, one is sent anyway, so that the output is written as zeros.
            live |= Uint32((live == 0) & (flags != 0) & (done + warp.WARP >= tiles))
            while live != 0:
                chosen = warp.from_lane(word, lowest_bit(live))
                live &= live - Uint32(1)
                if (chosen & PARTIAL) == PARTIAL:
                    self.prefetch_mask(first, chosen >> FLAG_BITS)
                progress = self.send(first, key_head, chosen | flags, progress)
                flags = Int32(0)
        return progress

    @cute.jit
    def prefetch_mask(self, first: Query, tile: Int32) -> None:
        if cutlass.const_expr(self.biases is None) or not is_aligned(self.call):
            self.mask.prefetch_tile(first, tile)

    def word_for(self, first: Query, tile: Int32) -> Int32:
        state, end = self.mask.tile_state(first, tile), (tile + 1) * self.mask.variant.key_tile
        cut = (end > keys_in_reach(self.call.problem, first.row)) | (state == HIDES)
        return tile << FLAG_BITS | choose(cut, Int32(CUT), 0) | state

    @cute.jit
    def send(self, first: Query, key_head: Int32, word: Int32, progress: Progress) -> Progress:
        pipeline, count, query_tiles = self.pipeline, progress.steps, progress.query_tiles
        pipeline.keys.await_empty(count)
        with cute.arch.elect_one():
            pipeline.write_step(count, KeyStep(word, *first))
        self.keys.load(pipeline.keys, count, (word >> FLAG_BITS, 0, key_head, first.batch))
        if (word & FIRST) != 0:
            pipeline.queries.await_empty(query_tiles)
            tile = Int32(Uint32(first.row) // QUERY_TILE)
            self.queries.load(pipeline.queries, query_tiles, (tile, 0, first.head, first.batch))
            query_tiles += Uint32(1)
        pipeline.values.await_empty(count)
        values_at = progress.tile, 0, progress.key_head, progress.batch
        self.values.load(pipeline.values, count, values_at)
        partial_tiles, tile = progress.partial_tiles, word >> FLAG_BITS
        if cutlass.const_expr(self.biases is not None):  # noqa: SIM102 (one is compile-time)
            if ((word & PARTIAL) == PARTIAL) & is_aligned(self.call):
                BiasTiles(self.call, pipeline.biases).send(self.biases, first, tile, partial_tiles)
                partial_tiles += Uint32(1)
        return Progress(count + Uint32(1), query_tiles, partial_tiles, tile, key_head, first.batch)
