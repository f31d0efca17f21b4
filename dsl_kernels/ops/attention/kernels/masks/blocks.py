"""FlexAttention's `BlockMask`: lists of partial and full blocks, and a function for the partial."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint8, Uint32, cute

from dsl_kernels.ops.attention.kernels.call import Query, Variant, offset_of
from dsl_kernels.ops.attention.kernels.masks.base import (
    HIDES,
    PARTIAL,
    PREPARE_THREADS,
    RUN,
    SHOWS,
    Mask,
    state_at,
)
from dsl_kernels.ops.device.bits import choose, split_index
from dsl_kernels.ops.device.launch import placeholder
from dsl_kernels.ops.device.memory import as_array, global_pointer
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.attention.arguments import BlockArguments, BlockLayout, ListLayout


@dataclass(frozen=True)
class BlockMask(Mask):
    """Its lists are spread into a table of states, which both kernels look up."""

    @classmethod
    def placeholder(cls, variant: Variant) -> Any:
        return placeholder(BlockArguments, captured=variant.mask_function.fake_arguments())

    @property
    def layout(self) -> BlockLayout:
        return self.call.mask.layout

    def prepare_blocks(self) -> Int32:
        grid = self.layout.grid
        return (grid.batches * grid.heads * grid.rows - 1) // (PREPARE_THREADS // WARP) + 1

    @cute.jit
    def prepare(self, block: Int32, thread: Int32) -> None:
        """A warp fills one row of the table."""
        grid, lane = self.layout.grid, thread & (WARP - 1)
        number = block * (PREPARE_THREADS // WARP) + (thread >> 5)
        row, head, batch = split_index(number, grid.rows, grid.heads)
        if batch < grid.batches:
            at = Query(batch, head, row)
            states = as_array(state_at(self.call.scratch, grid, at, row, Int32(0)))
            for column in cutlass.range(lane, grid.columns, WARP, unroll=1):
                states[column] = Uint8(HIDES)
            mask = self.call.mask
            partial = mask.partial_counts, mask.partial_indices
            full = mask.full_counts, mask.full_indices
            self._mark(states, PARTIAL, partial, self.layout.partial, at, lane)
            self._mark(states, SHOWS, full, self.layout.full, at, lane)

    @cute.jit
    def _mark(
        self,
        states: cute.Tensor,
        state: cutlass.Constexpr[int],
        addresses: tuple[Int64, Int64],
        layout: ListLayout,
        at: Query,
        lane: Int32,
    ) -> None:
        cute.arch.sync_warp()
        if layout.room > 0:
            count = as_array(global_pointer(Int32, addresses[0]) + offset_of(layout.counts, *at))[0]
            indices = global_pointer(Int32, addresses[1]) + offset_of(layout.indices, *at)
            for i in cutlass.range(lane, cutlass.min(count, layout.room), WARP, unroll=1):
                column = as_array(indices + Int64(i) * layout.index_stride)[0]
                if Uint32(column) < Uint32(self.layout.grid.columns):
                    states[column] = Uint8(state)

    @cute.jit
    def tile_state(self, first: Query, tile: Int32) -> Int32:
        layout, key = self.layout, tile * self.variant.key_tile
        last_row = (first.row + self.variant.query_tile - 1) >> layout.row_bits
        last_column = (key + self.variant.key_tile - 1) >> layout.column_bits
        state = Int32(0)
        for row in cutlass.range(first.row >> layout.row_bits, last_row + 1, unroll=1):
            for column in cutlass.range(key >> layout.column_bits, last_column + 1, unroll=1):
                state |= self._state(first, row, column)
        return state

    def tile_bits(self, query: Query, tile: Int32, first_column: Int32) -> list[Uint32]:
        words = [Uint32(0)] * (self.variant.key_tile // 32)
        start = tile * self.variant.key_tile + first_column
        for run in range(0, self.variant.key_tile, RUN):
            words[run // 32] |= self._bits(query, start + run, (0, 1, 8, 9)) << Uint32(run % 32)
        return words

    def run_bits(self, query: Query, key: Int32) -> Uint32:
        return self._bits(query, key, tuple(range(RUN)))

    def _bits(self, query: Query, key: Int32, offsets: tuple[int, ...]) -> Uint32:
        """For keys of one block."""
        state = self._state(
            query, query.row >> self.layout.row_bits, key >> self.layout.column_bits
        )
        bits = Uint32(0)
        for offset in offsets:
            shown = self.variant.mask_function(self.call.mask.captured, *query, key + offset)
            bits |= choose(shown, Uint32(1 << offset), 0)
        return choose(state == PARTIAL, bits, choose(state == SHOWS, Uint32(0xFFFF), 0))

    def _state(self, query: Query, row: Int32, column: Int32) -> Int32:
        grid = self.layout.grid
        column = cutlass.min(column, grid.columns - 1)
        return Int32(as_array(state_at(self.call.scratch, grid, query, row, column))[0])
