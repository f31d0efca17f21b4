"""Masks that are tensors. They are read afresh on every call, and never past their ends."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint8, Uint32, cute

from dsl_kernels.ops.attention.kernels.call import Query, Variant, offset_of
from dsl_kernels.ops.attention.kernels.masks.base import (
    HIDES,
    PARTIAL,
    PREPARE_THREADS,
    SHOWS,
    Mask,
    plane_of,
    state_at,
)
from dsl_kernels.ops.device.bits import choose, split_index
from dsl_kernels.ops.device.launch import placeholder
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.attention.arguments import (
    COUNTER_BYTES,
    RUN,
    DenseArguments,
    DenseLayout,
    Grid,
)


@dataclass(frozen=True)
class DenseMask(Mask):
    """The base of boolean and additive masks, which reads runs of keys and classifies tiles."""

    @classmethod
    def placeholder(cls, variant: Variant) -> Any:
        return placeholder(DenseArguments)

    @property
    def layout(self) -> DenseLayout:
        return self.call.mask.layout

    @property
    def forward_grid(self) -> Grid:
        """In a backward, the grid of the forward's tiles, which are twice as high."""
        return self.layout.grid._replace(rows=(self.layout.grid.rows + 1) >> 1)

    @property
    def storage(self) -> type[cutlass.Numeric]:
        raise NotImplementedError

    def classify(self, words: list[Uint32]) -> tuple[Uint32, Uint32]:
        """Returns two bit sets for a run: the visible keys, and those whose score is unchanged."""
        raise NotImplementedError

    def flags(self, words: list[Uint32]) -> Int32:
        """Returns the flags above the `PARTIAL` bits that a run sets in its tile's state."""
        return Int32(0)

    def keep(
        self, queries: list[Query], key: Int32, runs: list[list[Uint32]], thread: Int32
    ) -> None:
        """Stores what later launches will need of a partial tile, given each thread's runs."""
        raise NotImplementedError

    def read_tile_runs(self, queries: list[Query], key: Int32) -> list[list[Uint32]]:
        """`read_runs`, for a tile that is being classified."""
        return self.read_runs(queries, key)

    def prepare_blocks(self) -> Int32:
        return self.layout.grid.size

    @cute.jit
    def prepare(self, block: Int32, thread: Int32) -> None:
        """Each block classifies one tile as full, empty or partial."""
        grid, state = self.layout.grid, Int32(PARTIAL)
        column, row, head, batch = split_index(block, grid.columns, grid.rows, grid.heads)
        plane = Query(batch, head, Int32(0))
        if cutlass.const_expr(self.variant.rung.is_backward):
            state = self._forward_state(plane, row, column)
        if state == PARTIAL:
            state = self._read_tile(plane, row, column, thread)
        slot = self.state_of(self.tile_number(plane, row, column))
        if thread == 0:
            slot[0] = Uint8(state)

    @cute.jit
    def _forward_state(self, plane: Query, row: Int32, column: Int32) -> Int32:
        """Returns the state of the forward's tile that contains this one."""
        state = Int32(PARTIAL)
        if self.call.forward_states != 0:
            pointer = state_at(self.call.forward_states, self.forward_grid, plane, row >> 1, column)
            state = Int32(as_array(pointer)[0]) & PARTIAL
        return state

    @cute.jit
    def _read_tile(self, plane: Query, row: Int32, column: Int32, thread: Int32) -> Int32:
        lanes = self.variant.key_tile // RUN
        key = (column * lanes + (thread & (lanes - 1))) * RUN
        height, step = self.variant.query_tile, PREPARE_THREADS // lanes
        first = row * height + Int32(Uint32(thread) // lanes)
        queries = [plane._replace(row=first + i) for i in range(0, height, step)]
        runs = self.read_tile_runs(queries, key)

        state = Int32(0)
        for i in cutlass.range_constexpr(len(runs)):
            visible, plain = self.classify(runs[i])
            state |= choose(visible != 0, Int32(SHOWS), 0) | self.flags(runs[i])
            state |= choose(plain != 0xFFFF, Int32(HIDES), 0)
        state = or_across_block(state, thread)
        if (state & PARTIAL) == PARTIAL:
            self.keep(queries, key, runs, thread)
        return state

    def tile_state(self, first: Query, tile: Int32) -> Int32:
        return Int32(self.state_of(self.number_at(first, tile))[0])

    def number_at(self, query: Query, tile: Int32) -> Int64:
        """Returns the table index of the tile for a query's row and key tile `tile`."""
        return self.tile_number(query, Int32(Uint32(query.row) // self.variant.query_tile), tile)

    def tile_number(self, query: Query, row: Int32, column: Int32) -> Int64:
        """Returns a tile's index in the table of states.

        The table is row-major in the forward and column-major in the backward, so that each pass
        reads consecutive entries.
        """
        grid = self.layout.grid
        plane, row = plane_of(grid, query), cutlass.min(row, grid.rows - 1)
        if self.variant.rung.is_backward:
            return (plane * Int64(grid.columns) + Int64(column)) * Int64(grid.rows) + Int64(row)
        return (plane * Int64(grid.rows) + Int64(row)) * Int64(grid.columns) + Int64(column)

    def state_of(self, number: Int64) -> cute.Tensor:
        return as_array(global_pointer(Uint8, self.call.scratch + COUNTER_BYTES + number))

    def is_shared_by_batch(self) -> cutlass.Boolean:
        return self.layout.strides.batch == 0

    def is_one_row(self) -> cutlass.Boolean:
        return (self.layout.queries == 1) & (self.layout.strides.head == 0)

    def run_bits(self, query: Query, key: Int32) -> Uint32:
        return self.classify(self.read_runs([query], key)[0])[0]

    def row_pointer(self, query: Query) -> cute.Pointer:
        row = cutlass.min(query.row, self.layout.queries - 1)
        offset = offset_of(self.layout.strides, query.batch, query.head, row)
        return global_pointer(self.storage, self.call.mask.address) + offset

    def adjacent_and_aligned(self, rows: list[cute.Pointer], size: int) -> cutlass.Boolean:
        low_bits = Int32(0)
        for row in rows:
            low_bits |= Int32(row.toint())
        return (self.layout.key_stride == 1) & ((low_bits & (size - 1)) == 0)

    def element(self, row: cute.Pointer, key: Int32) -> cutlass.Numeric:
        return self.storage(as_array(self.element_pointer(row, key))[0])

    def element_pointer(self, row: cute.Pointer, key: Int32) -> cute.Pointer:
        """Keys past the end are clamped to the last key, which changes no tile's state."""
        key = cutlass.min(key, self.call.problem.kv_len - 1)
        return row + Int64(Uint32(key)) * self.layout.key_stride

    @cute.jit
    def read_runs(self, queries: list[Query], key: Int32) -> list[list[Uint32]]:
        """The words of a run from each query's row."""
        rows = [self.row_pointer(query) for query in queries]
        count = RUN * self.storage.width // 32
        words = [[Uint32(0)] * count for _ in rows]
        if self.adjacent_and_aligned(rows, 16) & (key + RUN <= self.call.problem.kv_len):
            words = [self._read_vectors(row + key, count) for row in rows]
        else:
            words = [self._read_singly(row, key, RUN) for row in rows]
        return words

    def _read_vectors(self, start: cute.Pointer, count: int) -> list[Uint32]:
        words = global_pointer(Uint32, start.toint())
        return [word for i in range(0, count, 4) for word in load_vector(words + i, 4)]

    def _read_singly(self, row: cute.Pointer, key: Int32, count: int) -> list[Uint32]:
        width = self.storage.width
        words = [Uint32(0)] * (count * width // 32)
        for i in range(count):
            words[i * width // 32] |= Uint32(self.element(row, key + i)) << Uint32(i * width % 32)
        return words


@cute.jit
def or_across_block(value: Int32, thread: Int32) -> Int32:
    warps = PREPARE_THREADS // WARP
    posted = as_array(cute.arch.alloc_smem(Int32, warps))
    value = cute.arch.warp_redux_sync(value, "or")
    if thread & (WARP - 1) == 0:
        posted[thread >> 5] = value
    cute.arch.sync_threads()
    return cute.arch.warp_redux_sync(posted[thread & (warps - 1)], "or")
