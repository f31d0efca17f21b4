"""The RMS norm of x: inside the product's kernel, or in a kernel before it. Either rounds once."""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.launch import await_previous_kernel
from dsl_kernels.ops.device.memory import (
    as_array,
    global_pointer,
    load_vector,
    prefetch,
    store_vector,
)
from dsl_kernels.ops.device.rows.vectors import Dtype, Values, to_values, to_words
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.ops.thin_linear.kernels.block import Variant, row_address
from dsl_kernels.ops.thin_linear.kernels.stages import Stages
from dsl_kernels.policy.thin_linear.arguments import ITEM_SIZE, VECTOR, Problem

_WARPS = 16


def factor_of(squares: Float32, problem: Problem) -> Float32:
    """What normalises a row that has this sum of squares."""
    return cute.math.rsqrt(squares * cute.arch.rcp_approx(Float32(problem.k)) + problem.eps)


def team_sum(value: Float32, lanes: int) -> Float32:
    for bit in range(lanes.bit_length() - 1):
        value += warp.from_partner(value, 1 << bit)
    return value


@dataclass(frozen=True)
class Weighting:
    """Multiplies each stage's x by the norm's weight, in place. A thread takes what it copied."""

    stages: Stages
    squares: cute.Tensor
    """The thread's part of the sum of squares, for each of its rows."""

    @classmethod
    def start(cls, stages: Stages) -> "Weighting":
        squares = cute.make_rmem_tensor(len(stages.own_rows(stages.tiling.rows)), Float32)
        squares.fill(0.0)
        return cls(stages, squares)

    @cute.jit
    def apply(self, step: Int32) -> None:
        if self.stages.block.has_row(self.stages.team):
            self._apply_to_rows(step)

    def _apply_to_rows(self, step: Int32) -> None:
        stages, block = self.stages, self.stages.block
        pointers = [_in_shared(stages.of(step).norm_weight(each)) for each in stages.own_vectors]
        offset, dtype = block.problem.weight_offset, block.variant.dtype
        scales = [[offset + weight for weight in _load(each, dtype)] for each in pointers]
        for number, row in enumerate(stages.own_rows(stages.tiling.rows)):
            self._apply_if_present(step, number, row, scales)

    @cute.jit
    def _apply_if_present(
        self, step: Int32, number: cutlass.Constexpr[int], row: Int32, scales: list[Values]
    ) -> None:
        if self.stages.block.has_row(row):
            self._apply_to_row(step, number, row, scales)

    def _apply_to_row(self, step: Int32, number: int, row: Int32, scales: list[Values]) -> None:
        stages, dtype = self.stages, self.stages.block.variant.dtype
        pointers = [_in_shared(stages.of(step).x(row, each)) for each in stages.own_vectors]
        vectors = [_load(each, dtype) for each in pointers]
        for pointer, values, scale in zip(pointers, vectors, scales, strict=True):
            _store(pointer, [x * each for x, each in zip(values, scale, strict=True)], dtype)
            self.squares[number] = _add_squares(self.squares[number], values)


@dataclass(frozen=True)
class Normalize:
    """Writes the norm of x to scratch memory. A block takes a row."""

    variant: Variant

    @cute.jit
    def launch(self, problem: Problem, stream: CUstream) -> None:
        self.variant.launch(self.kernel(problem), stream, grid=problem.rows, block=_WARPS * WARP)

    @cute.kernel
    def kernel(self, problem: Problem) -> None:
        dtype, thread = self.variant.dtype, cute.arch.thread_idx()[0]
        x = row_address(problem.x, cute.arch.block_idx()[0], problem.k)
        out = row_address(problem.normalized, cute.arch.block_idx()[0], problem.k)
        first, stride = thread * VECTOR, _WARPS * WARP * VECTOR
        self.variant.await_weights(problem)
        if problem.norm_weight != 0:
            for column in cutlass.range(first, problem.k, stride, unroll=1):
                prefetch(_in_global(problem.norm_weight, column))
        await_previous_kernel(self.variant.starts_early)

        squares = Float32(0)
        for column in cutlass.range(first, problem.k, stride, unroll=1):
            squares = _add_squares(squares, _load(_in_global(x, column), dtype))
        factor = factor_of(_block_sum(squares), problem)
        for column in cutlass.range(first, problem.k, stride, unroll=1):
            values, weights = _load(_in_global(x, column), dtype), [Float32(0)] * VECTOR
            if problem.norm_weight != 0:
                weights = _load(_in_global(problem.norm_weight, column), dtype)
            pairs = zip(values, weights, strict=True)
            normal = [value * factor * (problem.weight_offset + weight) for value, weight in pairs]
            _store(_in_global(out, column), normal, dtype)


@cute.jit
def _block_sum(value: Float32) -> Float32:
    posts, thread = as_array(cute.arch.alloc_smem(Float32, _WARPS)), cute.arch.thread_idx()[0]
    value = team_sum(value, WARP)
    if thread % WARP == 0:
        posts[thread // WARP] = value
    cute.arch.sync_threads()
    return team_sum(Float32(posts[thread % _WARPS]), _WARPS)


def _add_squares(total: Float32, values: Values) -> Float32:
    return sum((value * value for value in values), total)


def _in_shared(address: Int32) -> cute.Pointer:
    return cute.make_ptr(Uint32, address, cute.AddressSpace.smem, assumed_align=16)


def _in_global(row: Int64, column: Int32) -> cute.Pointer:
    return global_pointer(Uint32, row + Int64(column * ITEM_SIZE))


def _load(pointer: cute.Pointer, dtype: Dtype) -> Values:
    return to_values(load_vector(pointer, VECTOR // 2), dtype)


def _store(pointer: cute.Pointer, values: Values, dtype: Dtype) -> None:
    store_vector(pointer, to_words(values, dtype))
