"""A kernel's constants, and the part of the problem that a block has."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, Uint32, cute

from dsl_kernels.ops.device.bits import choose, split_index, tile_count
from dsl_kernels.ops.device.launch import await_previous_kernel, release_next_kernel
from dsl_kernels.policy.thin_linear.arguments import ITEM_SIZE, Layer, Norm, Problem, Tiling


@dataclass(frozen=True)
class Variant:
    dtype: type[cutlass.Numeric]
    tiling: Tiling
    norm: Norm
    starts_early: bool

    def launch(self, kernel: Any, stream: CUstream, **options: Any) -> None:
        """Kernels can share a multiprocessor only if they divide its cache in the same way."""
        kernel.launch(
            **options, stream=stream, use_pdl=self.starts_early, preferred_smem_carveout=100
        )

    @cute.jit
    def await_weights(self, problem: Problem) -> None:
        """Waits until the parameters may be read, and then lets the next kernel start."""
        if problem.are_weights_constant == 0:
            await_previous_kernel(self.starts_early)
        release_next_kernel(self.starts_early)


@dataclass(frozen=True)
class Block:
    variant: Variant
    problem: Problem
    layer: Layer
    width_bits: Int32
    """The log of the result's columns in a tile. A gated tile has as many again of `second`."""
    first_column: Int32
    split: Int32
    first_depth: Int32
    steps: Int32
    """This is not positive if the other splits leave nothing."""
    thread: Int32
    shared: Int32

    @classmethod
    def of(cls, variant: Variant, problem: Problem) -> "Block":
        tiling, layer = variant.tiling, problem.first
        width_bits = tiling.columns.bit_length() - 1 - problem.is_gated
        split, tile = split_index(cute.arch.block_idx()[0], tiling.splits)
        for following in problem.second, problem.third:
            tiles = ((layer.n - 1) >> width_bits) + 1
            is_later = tile >= tiles
            tile = choose(is_later, tile - tiles, tile)
            layer = Layer(*(choose(is_later, *pair) for pair in zip(following, layer, strict=True)))
        steps = tile_count(problem.k, tiling.depth)
        share = tile_count(steps, tiling.splits)
        return cls(
            variant,
            problem,
            layer,
            width_bits,
            tile << width_bits,
            split,
            split * share * tiling.depth,
            cutlass.min(share, steps - split * share),
            cute.arch.thread_idx()[0],
            Int32(cute.arch.get_dyn_smem(Int32, alignment=128).toint()),
        )

    @property
    def width(self) -> Int32:
        return Int32(1) << self.width_bits

    @property
    def lane(self) -> Int32:
        return self.thread & 31

    @property
    def warp(self) -> list[Int32]:
        """Which share of the tile's columns the warp has, and which of a step's depth."""
        return split_index(self.thread >> 5, self.variant.tiling.column_warps)

    def column_of(self, slot: Int32) -> Int32:
        """The result's column that one of the tile's columns belongs to. It may be past the end."""
        return self.first_column + (slot & (self.width - 1))

    def weight_row(self, slot: Int32) -> Int64:
        """The address of the weights for one of the tile's columns. The last row pads a tile."""
        weight = choose(slot < self.width, self.layer.weight, self.problem.second.weight)
        return row_address(weight, cutlass.min(self.column_of(slot), self.layer.n - 1), self.k)

    def x_row(self, row: Int32) -> Int64:
        x = self.problem.normalized if self.variant.norm == "before" else self.problem.x
        return row_address(x, row, self.k)

    def has_row(self, row: Int32) -> Boolean:
        return row < self.problem.rows

    @property
    def k(self) -> Int32:
        return self.problem.k


def row_address(matrix: Int64, row: Int32, length: Int32) -> Int64:
    return matrix + Int64(Uint32(row)) * Int64(Uint32(length * ITEM_SIZE))
