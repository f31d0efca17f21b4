"""A tensor of booleans, which are true for the keys that a query sees."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64, Uint8, Uint16, Uint32, cute

from dsl_kernels.ops.attention.kernels.call import Query
from dsl_kernels.ops.attention.kernels.masks.base import (
    plane_of,
)
from dsl_kernels.ops.attention.kernels.masks.dense import DenseMask
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector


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
            # The product gathers the four bytes' top bits in the top four.
            visible |= (nonzero * Uint32(0x00204081)) >> Uint32(28) << Uint32(4 * i)
        return visible, visible

    @cute.jit
    def keep(self, query: Query, key: Int32, visible: Uint32) -> None:
        slot = as_array(global_pointer(Uint16, self._bits_address(query, key)))
        if query.row < self.layout.queries:
            slot[0] = Uint16(visible)

    def tile_bits(self, query: Query, tile: Int32, first_column: Int32) -> list[Uint32]:
        start = global_pointer(Uint32, self._bits_address(query, tile * self.variant.key_tile))
        words = load_vector(start, self.variant.key_tile // 32)
        return [word >> Uint32(first_column) for word in words]

    def _bits_address(self, query: Query, key: Int32) -> Int64:
        grid, queries = self.layout.grid, self.layout.queries
        row = plane_of(grid, query) * Int64(queries) + Int64(cutlass.min(query.row, queries - 1))
        offset = row * Int64(grid.columns * (self.variant.key_tile // 8)) + Int64(key >> 3)
        return self.call.scratch + self.call.plan.data_offset + offset
