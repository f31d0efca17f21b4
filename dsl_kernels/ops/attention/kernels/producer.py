"""The warp that chooses a block's work, skips empty tiles, and loads the rest with TMA."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, Uint32, cute
from cutlass.cute.nvgpu import cpasync

from dsl_kernels.ops.attention.kernels.call import ITEM_SIZE, Call, Query, keys_in_reach
from dsl_kernels.ops.attention.kernels.masks.base import HIDES, SHOWS, Mask
from dsl_kernels.ops.attention.kernels.pipeline import (
    CUT,
    END,
    FIRST,
    FLAG_BITS,
    Pipeline,
    Ring,
    Step,
)
from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, lowest_bit, split_index
from dsl_kernels.ops.device.memory import global_pointer
from dsl_kernels.policy.attention_launch import QUERY_TILE


@dataclass(frozen=True)
class Loader:
    """Copies tiles of one of q, k and v into a ring. TMA fills what is out of bounds with zeros."""

    atom: cute.CopyAtom
    source: cute.Tensor
    ring: Ring

    def load(self, turn: Uint32, tile: Int32, head: Int32, batch: Int32) -> None:
        """The slot must be empty."""
        shape = cute.product_each(self.ring.tiles.shape)[:2]
        tiles = cute.local_tile(self.source, shape, (None, 0, None, None))
        into, out_of = cpasync.tma_partition(
            self.atom,
            0,
            cute.make_layout(1),
            cute.group_modes(self.ring.tiles, 0, 2),
            cute.group_modes(tiles, 0, 2),
        )
        full = self.ring.full(turn)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, cute.size(shape) * ITEM_SIZE)
        slot = self.ring.slot(turn)
        cute.copy(self.atom, out_of[None, tile, head, batch], into[None, slot], tma_bar_ptr=full)


class Progress(NamedTuple):
    steps: Uint32
    query_tiles: Uint32
    tile: Int32
    key_head: Int32
    batch: Int32
    """These three locate the last step's values, which go out with the next."""


@dataclass(frozen=True)
class Producer:
    call: Call
    mask: Mask
    pipeline: Pipeline
    queries: Loader
    keys: Loader
    values: Loader

    @cute.jit
    def run(self) -> None:
        problem = self.call.problem
        query_tiles = Int32(Uint32(problem.q_len - 1) // QUERY_TILE) + 1
        progress = Progress(Uint32(0), Uint32(0), Int32(0), Int32(0), Int32(0))
        ticket = cute.arch.block_idx()[0]
        while ticket < problem.batch * problem.heads * query_tiles:
            progress = self.send_query_tile(self.locate(ticket, query_tiles), progress)
            ticket = self.next_ticket(ticket)
        origin = Query(Int32(0), Int32(0), Int32(0))
        self.send(origin, Int32(0), Int32(FIRST | END | SHOWS), progress)

    def locate(self, ticket: Int32, query_tiles: Int32) -> Query:
        """Within a sweep of heads the last queries come first: causal masks make them longest."""
        problem, sweep = self.call.problem, self.call.plan.sweep
        within, sweeps = split_index(ticket, sweep * query_tiles)
        size = cutlass.min(sweep, problem.batch * problem.heads - sweeps * sweep)
        member, from_end = split_index(within, size)
        head, batch = split_index(sweeps * sweep + member, problem.heads)
        return Query(batch, head, (query_tiles - 1 - from_end) * QUERY_TILE)

    @cute.jit
    def next_ticket(self, ticket: Int32) -> Int32:
        """Without a counter, blocks take tickets in turn."""
        taken = ticket
        if (cute.arch.lane_idx() == 0) & (self.call.plan.prepares != 0):
            taken = cute.arch.atomic_add(global_pointer(Int32, self.call.scratch), Int32(1))
        return warp.from_lane(taken, 0) + self.call.plan.blocks

    @cute.jit
    def send_query_tile(self, first: Query, progress: Progress) -> Progress:
        """Each lane looks at one key tile, and the warp sends those that show anything.

        The last keys go first, which is about 1% faster for causal and window masks.
        """
        reach = keys_in_reach(self.call.problem, first.row + QUERY_TILE - 1)
        tiles = Int32(Uint32(reach - 1) // self.mask.variant.key_tile) + 1
        key_head = split_index(first.head, self.call.problem.group)[1]
        flags = Int32(FIRST)
        for done in cutlass.range(0, tiles, warp.WARP, unroll=1):
            own = tiles - 1 - done - cute.arch.lane_idx()
            word = self.word_for(first, cutlass.max(own, 0))
            live = Uint32(cute.arch.vote_ballot_sync((own >= 0) & ((word & SHOWS) != 0)))
            # With everything masked, one empty tile is sent all the same, to get zeros written.
            live |= Uint32((live == 0) & (flags != 0) & (done + warp.WARP >= tiles))
            while live != 0:
                chosen = warp.from_lane(word, lowest_bit(live))
                live &= live - Uint32(1)
                progress = self.send(first, key_head, chosen | flags, progress)
                flags = Int32(0)
        return progress

    def word_for(self, first: Query, tile: Int32) -> Int32:
        state, end = self.mask.tile_state(first, tile), (tile + 1) * self.mask.variant.key_tile
        cut = (end > keys_in_reach(self.call.problem, first.row)) | (state == HIDES)
        return tile << FLAG_BITS | choose(cut, Int32(CUT), 0) | state

    @cute.jit
    def send(self, first: Query, key_head: Int32, word: Int32, progress: Progress) -> Progress:
        pipeline, turn, query_tiles = self.pipeline, progress.steps, progress.query_tiles
        pipeline.keys.await_empty(turn)
        with cute.arch.elect_one():
            pipeline.write_step(turn, Step(word, *first))
        self.keys.load(turn, word >> FLAG_BITS, key_head, first.batch)
        if (word & FIRST) != 0:
            pipeline.queries.await_empty(query_tiles)
            tile = Int32(Uint32(first.row) // QUERY_TILE)
            self.queries.load(query_tiles, tile, first.head, first.batch)
            query_tiles += Uint32(1)
        pipeline.values.await_empty(turn)
        self.values.load(turn, progress.tile, progress.key_head, progress.batch)
        return Progress(turn + Uint32(1), query_tiles, word >> FLAG_BITS, key_head, first.batch)
