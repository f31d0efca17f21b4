"""Rows that run along any dimension of a tensor. See `policy.strided_rows`."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from dsl_kernels.ops.device.bits import choose, split_index
from dsl_kernels.ops.device.elements import unpack
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector, store_vector
from dsl_kernels.policy.strided import VECTOR_BYTES
from dsl_kernels.policy.strided_rows import Layout

State = TypeVar("State")

_LOADS_IN_FLIGHT = 4


@cute.jit
def input_offset(layout: Layout, number: Int32) -> Int64:
    offset = Int64(number) * layout.stride0
    if layout.size0 < layout.rows:
        offset = _offset_in_four_dimensions(layout, number)
    return offset


def _offset_in_four_dimensions(layout: Layout, number: Int32) -> Int64:
    digits = split_index(number, layout.size0, layout.size1, layout.size2)
    strides = layout.stride0, layout.stride1, layout.stride2, layout.stride3
    return sum(Int64(digit) * stride for digit, stride in zip(digits, strides, strict=True))


@cute.jit
def output_offset(layout: Layout, number: Int32) -> Int64:
    offset = Int64(number) * Int64(layout.k)
    if layout.inner > 1:
        column = Int32(Uint32(number) % Uint32(layout.inner))
        offset = Int64(number - column) * Int64(layout.k) + Int64(column)
    return offset


@dataclass(frozen=True)
class StridedRow:
    dtype: type[cutlass.Numeric]
    address: Int64
    length: Int32
    step: Int32
    """The stride in elements. Up to `MOST_STEP`, the stride in bytes fits in 32 bits."""

    @classmethod
    def of_input(cls, dtype: Any, base: Int64, layout: Layout, number: Int32) -> "StridedRow":
        address = base + input_offset(layout, number) * (dtype.width // 8)
        return cls(dtype, address, layout.n, Int32(layout.step))

    @classmethod
    def of_output(cls, dtype: Any, base: Int64, layout: Layout, number: Int32) -> "StridedRow":
        address = base + output_offset(layout, number) * (dtype.width // 8)
        return cls(dtype, address, layout.k, layout.inner)

    @property
    def item_size(self) -> int:
        return self.dtype.width // 8

    def pointer(self, index: Int32) -> cute.Pointer:
        offset = cute.arch.mul_wide(Uint32(index), Uint32(self.step * self.item_size))
        return global_pointer(self.dtype, self.address + Int64(offset))

    def get(self, index: Int32) -> Any:
        """An index past the end reads the last element."""
        return self.dtype(as_array(self.pointer(cutlass.min(index, self.length - 1)))[0])

    def put(self, index: Int32, value: cutlass.Numeric) -> None:
        as_array(self.pointer(index))[0] = self.dtype(value)

    @cute.jit
    def load_runs(self, starts: list[Int32], width: cutlass.Constexpr) -> list[list[Any]]:
        """Loads a run of `width` consecutive elements from each start.

        The starts must be ascending multiples of `width`. Positions past the end of the row are
        filled with other elements of the row.
        """
        runs = [[self.dtype(0)] * width for _ in starts]
        if self._has_vectors(starts, width):
            last = self.length - width
            runs = [load_vector(self.pointer(cutlass.min(start, last)), width) for start in starts]
        else:
            runs = [[self.get(start + i) for i in range(width)] for start in starts]
        return runs

    @cute.jit
    def store_runs(self, starts: list[Int32], runs: list[list[Any]]) -> None:
        """The counterpart of `load_runs`. What lies past the end is dropped."""
        width = len(runs[0])
        if self._has_vectors(starts, width):
            for j in cutlass.range_constexpr(len(runs)):
                if starts[j] < self.length:
                    store_vector(self.pointer(starts[j]), [self.dtype(each) for each in runs[j]])
        else:
            for j in cutlass.range_constexpr(len(runs)):
                for i in cutlass.range_constexpr(width):
                    if starts[j] + i < self.length:
                        self.put(starts[j] + i, runs[j][i])

    def _has_vectors(self, starts: list[Int32], width: int) -> Boolean:
        """Whether every run is one aligned vector, wholly inside the row or wholly past its end."""
        is_aligned = (Int32(self.address) & (width * self.item_size - 1)) == 0
        is_cut = ((self.length & (width - 1)) != 0) & (starts[-1] + width > self.length)
        return (self.step == 1) & is_aligned & ~is_cut


class Visitor(Protocol[State]):
    def see(self, state: State, bits: Any, index: Int32) -> State: ...


@cute.jit
def visit(row: StridedRow, start: Int32, stop: Int32, visitor: Visitor[State], state: Any) -> Any:
    """Divides the elements from `start` to `stop` among the block's threads.

    Each thread folds its elements into `state` with `visitor.see`, and returns the result. The
    row's dtype must be unsigned. A contiguous row is read as aligned vectors.
    """
    thread, threads = cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
    width = VECTOR_BYTES // row.item_size
    to_boundary = -Int32(row.pointer(start).toint()) & (VECTOR_BYTES - 1)
    head = cutlass.min(Int32(Uint32(to_boundary) // row.item_size), stop - start)
    vectors = choose(row.step == 1, Int32(Uint32(stop - start - head) // width), 0)
    body = global_pointer(Uint32, row.pointer(start + head).toint())

    for first in cutlass.range(thread, vectors, _LOADS_IN_FLIGHT * threads, unroll=1):
        numbers = [first + i * threads for i in range(_LOADS_IN_FLIGHT)]
        loaded = [load_vector(body + cutlass.min(each, vectors - 1) * 4, 4) for each in numbers]
        for i in cutlass.range_constexpr(_LOADS_IN_FLIGHT):
            if numbers[i] < vectors:
                elements = unpack(loaded[i], row.dtype.width)
                for j in cutlass.range_constexpr(width):
                    state = visitor.see(state, elements[j], start + head + numbers[i] * width + j)

    singles = stop - start - vectors * width
    for first in cutlass.range(thread, singles, _LOADS_IN_FLIGHT * threads, unroll=1):
        places = [first + i * threads for i in range(_LOADS_IN_FLIGHT)]
        indices = [start + each + choose(each >= head, vectors * width, 0) for each in places]
        read = [row.get(index) for index in indices]
        for i in cutlass.range_constexpr(_LOADS_IN_FLIGHT):
            if places[i] < singles:
                state = visitor.see(state, read[i], indices[i])
    return state


@dataclass(frozen=True)
class Chunk:
    """The part of a long row that this block of the grid works on."""

    row: Int32
    number: Int32
    count: Int32
    """How many chunks the row has."""
    start: Int32
    stop: Int32

    @classmethod
    def own(cls, n: Int32, count: Int32, size: Int32) -> "Chunk":
        number, row = split_index(cute.arch.block_idx()[0], count)
        return cls(row, number, count, number * size, cutlass.min(number * size + size, n))
