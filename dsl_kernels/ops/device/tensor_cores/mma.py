"""One warp's matrix products by `mma.sync`, and the tiles in shared memory that feed them."""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.tensor_cores.fragment import ITEM_SIZE, load_matrices, store_matrices

STEP = 16
"""The rows, columns and depth of one product."""


def row_bytes(columns: int) -> int:
    """Returns a tile's row stride, padded so that `ldmatrix` has no bank conflicts."""
    return columns * ITEM_SIZE + 16


class Tile(NamedTuple):
    """Rows of 16-bit values in shared memory."""

    address: Int32
    columns: int

    def at(self, row: Int32 | int, column: Int32 | int) -> Int32:
        return self.address + row * row_bytes(self.columns) + column * ITEM_SIZE

    def from_row(self, row: Int32 | int) -> "Tile":
        return Tile(self.at(row, 0), self.columns)

    def down(self, lane: Int32, row: int, column: Int32 | int, *, transposed: bool) -> list[Uint32]:
        """Loads the four 8 x 8 matrices at (`row`, `column`), going down before going across."""
        start = self.at(lane & 15, 8 * (lane >> 4))
        return load_matrices(Tile(start, self.columns).at(row, column), transposed)

    def across(
        self, lane: Int32, row: int, column: Int32 | int, *, transposed: bool
    ) -> list[Uint32]:
        start = self.at((lane & 7) + 8 * (lane >> 4), lane & 8)
        return load_matrices(Tile(start, self.columns).at(row, column), transposed)

    def store(self, lane: Int32, words: list[Uint32]) -> None:
        """Writes a warp's 16-bit fragment to the first 16 rows. It needs sm_90."""
        start = self.at(lane & 15, 8 * (lane >> 4))
        for i in range(0, len(words), 4):
            store_matrices(start + 4 * i * ITEM_SIZE, words[i : i + 4])


def load_left(tile: Tile, lane: Int32) -> list[Uint32]:
    """Loads a tile's first 16 rows as the left operand of a product."""
    columns = range(0, tile.columns, STEP)
    return [word for i in columns for word in tile.down(lane, 0, i, transposed=False)]


def load_left_transposed(tile: Tile, lane: Int32, first: Int32, rows: int) -> list[Uint32]:
    """Loads 16 of a tile's columns, transposed, as the left operand of a product."""
    steps = range(0, rows, STEP)
    return [word for i in steps for word in tile.across(lane, i, first, transposed=True)]


def add_product(
    dtype: type[cutlass.Numeric], into: cute.Tensor, left: list[Uint32], right: Tile, lane: Int32
) -> None:
    """into += left @ right"""
    for depth in range(0, 4 * len(left), STEP):
        for column in range(0, 2 * cute.size(into), STEP):
            factor = right.down(lane, depth, column, transposed=True)
            _multiply(dtype, into, column // 2, left[depth // 4 :][:4], factor)


def add_product_with_transpose(
    dtype: type[cutlass.Numeric], into: cute.Tensor, left: list[Uint32], right: Tile, lane: Int32
) -> None:
    """into += left @ right.T"""
    for depth in range(0, 4 * len(left), STEP):
        for column in range(0, 2 * cute.size(into), STEP):
            factor = right.across(lane, column, depth, transposed=False)
            _multiply(dtype, into, column // 2, left[depth // 4 :][:4], factor)


def start_copy(into: Int32, row: Int64, column: Int32, is_inside: cutlass.Boolean) -> None:
    """Starts a `cp.async` of eight elements from `column` of a row, or else writes zeros."""
    cute.arch.inline_ptx(
        "cp.async.cg.shared.global.L2::128B [{$r0}], [{$r1}], 16, {$r2};",
        read_only_args=[
            into,
            row + Int64(Uint32(choose(is_inside, column * ITEM_SIZE, 0))),
            choose(is_inside, Int32(16), 0),
        ],
    )


def _multiply(
    dtype: type[cutlass.Numeric], into: cute.Tensor, first: int, a: list[Uint32], b: list[Uint32]
) -> None:
    """Adds the product of two 16 x 16 matrices to eight positions of a fragment."""
    kind = "bf16" if dtype is cutlass.BFloat16 else "f16"
    for half in range(2):
        positions = range(first + 4 * half, first + 4 * half + 4)
        results = cute.arch.inline_ptx(
            f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
            "{ {$w0}, {$w1}, {$w2}, {$w3} }, { {$r0}, {$r1}, {$r2}, {$r3} }, "
            "{ {$r4}, {$r5} }, { {$r6}, {$r7}, {$r8}, {$r9} };",
            write_only_types=[Float32] * 4,
            read_only_args=[*a, *b[2 * half : 2 * half + 2], *(into[i] for i in positions)],
        )
        for position, result in zip(positions, results, strict=True):
            into[position] = result
