"""The tiles of the experts' products. Neighbours share an expert, whose weights stay in L2."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Int32, Int64, cute

from dsl_kernels.ops.device.bits import split_index, tile_count
from dsl_kernels.ops.device.gemm.mainloop import Tile
from dsl_kernels.ops.device.memory import global_pointer, load_vector
from dsl_kernels.ops.experts.kernels.sorting import integers
from dsl_kernels.policy.experts.arguments import Call
from dsl_kernels.policy.gemm import COLUMNS, DEPTH, ROWS


class Product(NamedTuple):
    """What every part of one GEMM is given."""

    call: Call
    columns: Int32
    """Of the result."""
    other: Int32
    """The size that is neither that nor the slots: the depth, or else the result's rows."""
    out: Int64
    extra: Int64
    """Another tensor, if the epilogue has one."""


@dataclass(frozen=True)
class OverSlots:
    """The result has a row for each slot."""

    columns: int = COLUMNS
    """How many of the result's columns a tile gives."""

    has_empty_tiles = False

    def count(self, product: Product) -> Int32:
        used = integers(product.call.tables.spans)[2 * product.call.problem.experts]
        return used // ROWS * tile_count(product.columns, self.columns)

    def tile(self, product: Product, number: Int32) -> Tile:
        column, row = split_index(number, tile_count(product.columns, self.columns))
        expert, rows = _pair(product.call.tables.tiles, row)
        return Tile(row, column, expert, Int32(0), tile_count(product.other, DEPTH), rows)


@dataclass(frozen=True)
class OverExperts:
    """The result has a matrix for each expert, which is a sum over that expert's slots."""

    has_empty_tiles = True

    def count(self, product: Product) -> Int32:
        across, down = self._sides(product)
        return product.call.problem.experts * across * down

    def tile(self, product: Product, number: Int32) -> Tile:
        column, row, expert = split_index(number, *self._sides(product))
        first, count = _pair(product.call.tables.spans, expert)
        steps = (count + (DEPTH - 1)) // DEPTH
        return Tile(row, column, expert, first // DEPTH, steps, product.other - row * ROWS)

    def _sides(self, product: Product) -> tuple[Int32, Int32]:
        return tile_count(product.columns, COLUMNS), tile_count(product.other, ROWS)


def _pair(table: Int64, number: Int32) -> list[Int32]:
    pair = load_vector(global_pointer(Int32, table) + 2 * number, 2)
    return [Int32(cute.arch.make_warp_uniform(each)) for each in pair]
