"""The stages of shared memory: copies into them, and products from them.

A stage has one step's depth of the tile's weights, of the norm's weight, and of x.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute
from cutlass.cute.nvgpu.warp import MmaF16BF16Op

from dsl_kernels.ops.device.bits import choose, split_index
from dsl_kernels.ops.device.tensor_cores import mma
from dsl_kernels.ops.device.tensor_cores.fragment import load_matrices
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.ops.thin_linear.kernels.block import Block
from dsl_kernels.policy.thin_linear.arguments import GROUP, ITEM_SIZE, VECTOR, Tiling


class Stage(NamedTuple):
    """Rows of 16-byte vectors, which a row's number swizzles so that no two share a bank."""

    address: Int32
    tiling: Tiling
    has_norm_weight: bool

    def weights(self, slot: Int32, vector: Int32) -> Int32:
        return self._at(0, slot, vector)

    def norm_weight(self, vector: Int32) -> Int32:
        return self._at(self.tiling.columns, 0, vector)

    def x(self, row: Int32, vector: Int32) -> Int32:
        return self._at(self.tiling.columns + self.has_norm_weight, row, vector)

    def _at(self, top: int, row: Int32 | int, vector: Int32) -> Int32:
        offset = (top + row) * self.tiling.depth + (vector ^ (row & 7)) * VECTOR
        return self.address + offset * ITEM_SIZE


@dataclass(frozen=True)
class Stages:
    """A *team* of lanes copies each row, and the block's teams take the rows in turn."""

    block: Block

    @property
    def tiling(self) -> Tiling:
        return self.block.variant.tiling

    @property
    def team_lanes(self) -> int:
        return min(self.tiling.depth // VECTOR, WARP)

    @property
    def team(self) -> Int32:
        return split_index(self.block.thread, self.team_lanes)[1]

    @property
    def own_vectors(self) -> list[Int32]:
        member = self.block.thread & (self.team_lanes - 1)
        return [member + each for each in range(0, self.tiling.depth // VECTOR, self.team_lanes)]

    def own_rows(self, count: int) -> list[Int32]:
        return [
            self.team + each for each in range(0, count, self.tiling.threads // self.team_lanes)
        ]

    def of(self, step: Int32) -> Stage:
        block, norm = self.block, self.block.variant.norm
        size = self.tiling.stage_bytes(block.problem.rows, norm)
        address = block.shared + split_index(step, self.tiling.stages)[0] * size
        return Stage(address, self.tiling, norm == "inside")

    @cute.jit
    def load_weights(self, step: Int32) -> None:
        block, stage = self.block, self.of(step)
        for slot in self.own_rows(self.tiling.columns):
            for vector in self.own_vectors:
                self._copy(stage.weights(slot, vector), block.weight_row(slot), step, vector)
        if cutlass.const_expr(stage.has_norm_weight):  # noqa: SIM102 (one is compile-time)
            if self.team == 0:
                self._load_norm_weight(step)

    @cute.jit
    def load_x(self, step: Int32) -> None:
        for row in self.own_rows(self.tiling.rows):
            if self.block.has_row(row):
                self._load_row(step, row)

    def zeros(self) -> cute.Tensor:
        """A warp's sums: a fragment for each 16 of its columns and each group of rows."""
        columns = self.tiling.columns // self.tiling.column_warps
        sums = cute.make_rmem_tensor((4, columns // mma.STEP, self.tiling.rows // GROUP), Float32)
        sums.fill(0.0)
        return sums

    def multiply(self, sums: cute.Tensor, step: Int32) -> None:
        """sums += weights @ x.T, over the warp's columns and its share of the step."""
        block, stage, lane = self.block, self.of(step), self.block.lane
        _, strips, groups = sums.shape
        vectors = self.tiling.depth // self.tiling.depth_warps // VECTOR
        column_warp, depth_warp = block.warp
        slot = column_warp * strips * mma.STEP + (lane & 15)
        # What stands in for a row that x lacks reaches only that row's sums, which go unused.
        row = cutlass.min(lane & (GROUP - 1), block.problem.rows - 1)
        dtype, first = block.variant.dtype, depth_warp * vectors
        atom = cute.make_mma_atom(MmaF16BF16Op(dtype, Float32, (mma.STEP, GROUP, mma.STEP)))
        for offset in range(0, vectors, 4):
            x = self._load_down(stage.x(row, (first + (lane >> 3)) ^ offset), groups, GROUP)
            for half in 0, 2:
                address = stage.weights(slot, (first + (lane >> 4)) ^ (offset + half))
                left = _operand(self._load_down(address, strips, mma.STEP), dtype)
                right = _operand([words[half : half + 2] for words in x], dtype)
                cute.gemm(atom, sums, left, right, sums)

    def _load_down(self, address: Int32, count: int, rows: int) -> list[list[Uint32]]:
        """Four matrices from each of `count` places that are `rows` apart, and swizzled alike."""
        distance = rows * self.tiling.row_bytes
        return [load_matrices(address + i * distance, transposed=False) for i in range(count)]

    def _load_norm_weight(self, step: Int32) -> None:
        """An absent weight reads as zeros."""
        problem = self.block.problem
        exists = problem.norm_weight != 0
        row = choose(exists, problem.norm_weight, problem.first.weight)
        for vector in self.own_vectors:
            self._copy(self.of(step).norm_weight(vector), row, step, vector, exists)

    def _load_row(self, step: Int32, row: Int32) -> None:
        for vector in self.own_vectors:
            self._copy(self.of(step).x(row, vector), self.block.x_row(row), step, vector)

    def _copy(
        self, into: Int32, row: Int64, step: Int32, vector: Int32, exists: Boolean | bool = True
    ) -> None:
        depth = self.block.first_depth + step * self.tiling.depth + vector * VECTOR
        mma.start_copy(into, row, depth, (depth < self.block.k) & exists)


def _operand(fragments: list[list[Uint32]], dtype: type[cutlass.Numeric]) -> cute.Tensor:
    registers = cute.make_rmem_tensor((len(fragments[0]), len(fragments), 1), Uint32)
    for i, word in enumerate(itertools.chain(*fragments)):
        registers[i] = word
    return cute.recast_tensor(registers, dtype)
