"""A tensor of booleans, which are true for the keys that a query sees."""

import math
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64, Uint8, Uint16, Uint32, cute

from dsl_kernels.ops.attention.kernels.backward.tiling import Tiling
from dsl_kernels.ops.attention.kernels.call import Query
from dsl_kernels.ops.attention.kernels.masks.base import PREPARE_THREADS, Place, plane_of
from dsl_kernels.ops.attention.kernels.masks.dense import DenseMask
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.policy.attention.arguments import BACKWARD_BIT_BYTES, COUNTER_BYTES, RUN


@dataclass(frozen=True)
class BooleanMask(DenseMask):
    """Partial tiles are packed into bits, which every head that shares the mask then reads."""

    @property
    def storage(self) -> type[cutlass.Numeric]:
        return Uint8

    def classify(self, words: list[Uint32]) -> tuple[Uint32, Uint32]:
        visible = Uint32(0)
        for i, word in enumerate(words):
            low = Uint32(0x7F7F7F7F)
            nonzero = ((word & low) + low | word) & Uint32(0x80808080)
            # The multiplication gathers the four bytes' top bits into the word's top four bits.
            visible |= (nonzero * Uint32(0x00204081)) >> Uint32(28) << Uint32(4 * i)
        return visible, visible

    @cute.jit
    def read_tile_runs(self, queries: list[Query], key: Int32) -> list[list[Uint32]]:
        """A backward reads the forward's bits if it has them, since the mask may have changed."""
        runs = [[Uint32(0)] * (RUN // 4) for _ in queries]
        if cutlass.const_expr(self.variant.rung.is_backward):
            if self.call.forward_states != 0:
                runs = [self._forward_run(query, key) for query in queries]
            else:
                runs = self.read_runs(queries, key)
        else:
            runs = self.read_runs(queries, key)
        return runs

    def _forward_run(self, query: Query, key: Int32) -> list[Uint32]:
        states = Int64(self.forward_grid.size + 15) & Int64(-16)
        start = self.call.forward_states + COUNTER_BYTES + states + self._bits_offset(query, key)
        bits = Uint32(as_array(global_pointer(Uint16, start))[0])
        # The multiplication spreads four bits over the word's four bytes.
        fours = (bits >> Uint32(first) & Uint32(15) for first in range(0, RUN, 4))
        return [each * Uint32(0x00204081) & Uint32(0x01010101) for each in fours]

    def bias(self, query: Query, key: Int32) -> Float32:
        return choose(self.element(self.row_pointer(query), key) != 0, Float32(0), -math.inf)

    def keep(
        self, queries: list[Query], key: Int32, runs: list[list[Uint32]], thread: Int32
    ) -> None:
        visible = [self.classify(words)[0] for words in runs]
        if self.variant.rung.is_backward:
            self._keep_transposed(queries[0], key, visible, thread)
        else:
            for query, bits in zip(queries, visible, strict=True):
                self._keep_run(query, key, bits)

    def _keep_transposed(
        self, query: Query, key: Int32, visible: list[Uint32], thread: Int32
    ) -> None:
        """Each thread packs the word of bits that the consumer thread with the same index reads."""
        variant, tiling = self.variant, Tiling(self.variant)
        runs = as_array(cute.arch.alloc_smem(Uint16, len(visible) * PREPARE_THREADS))
        for i, bits in enumerate(visible):
            runs[i * PREPARE_THREADS + thread] = Uint16(bits)
        cute.arch.sync_threads()
        corner, word = tiling.corner(thread), Uint32(0)
        for position in range(tiling.score_columns // 2):
            row = corner.query + fragment.column_of(position)
            run = Uint32(runs[row * (variant.key_tile // RUN) + (corner.key >> 4)])
            bit = run >> Uint32((corner.key & 7) + 8 * fragment.row_of(position)) & Uint32(1)
            word |= bit << Uint32(tiling.bit_of(position))
        tiles = Uint32(query.row) // variant.query_tile, Uint32(key) // variant.key_tile
        as_array(self._words_of(query, *map(Int32, tiles)))[thread] = word

    def read_ahead(self, place: Place) -> Uint32:
        words = self._words_of(place.query, place.query_tile, place.key_tile)
        return Uint32(as_array(words)[place.thread])

    def transposed_bits(self, place: Place, ahead: Uint32) -> Uint32:
        return ahead

    def _words_of(self, query: Query, query_tile: Int32, key_tile: Int32) -> cute.Pointer:
        number = self.tile_number(query, query_tile, key_tile)
        start = self.call.scratch + self.call.plan.data_offset + number * BACKWARD_BIT_BYTES
        return global_pointer(Uint32, start)

    @cute.jit
    def _keep_run(self, query: Query, key: Int32, visible: Uint32) -> None:
        slot = as_array(global_pointer(Uint16, self._bits_address(query, key)))
        if query.row < self.layout.queries:
            slot[0] = Uint16(visible)

    def tile_bits(self, query: Query, tile: Int32, first_column: Int32) -> list[Uint32]:
        start = global_pointer(Uint32, self._bits_address(query, tile * self.variant.key_tile))
        words = load_vector(start, self.variant.key_tile // 32)
        return [word >> Uint32(first_column) for word in words]

    def _bits_address(self, query: Query, key: Int32) -> Int64:
        return self.call.scratch + self.call.plan.data_offset + self._bits_offset(query, key)

    def _bits_offset(self, query: Query, key: Int32) -> Int64:
        grid, queries = self.layout.grid, self.layout.queries
        row = plane_of(grid, query) * Int64(queries) + Int64(cutlass.min(query.row, queries - 1))
        return row * Int64(grid.columns * (self.variant.key_tile // 8)) + Int64(key >> 3)
