"""Sums the slices of each piece and of each segment. A thread takes a few neighbouring elements."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from dsl_kernels.ops.device.bits import choose, split_index, tile_count
from dsl_kernels.ops.device.launch import follow_previous_kernel
from dsl_kernels.ops.device.memory import global_pointer, load_vector, store_vector
from dsl_kernels.ops.scatter.kernels.segments import Scratch, Segment
from dsl_kernels.policy.scatter.arguments import THREADS, Problem, ScatterPlan, Slices

_LOADS_IN_FLIGHT = 4


class Addresses(NamedTuple):
    base: Int64
    """If this is 0, the result starts from zeros. It equals `out` for an in-place call."""
    source: Int64
    out: Int64
    scratch: Int64


@dataclass(frozen=True)
class Column:
    """This thread's elements in each slice of a tensor."""

    dtype: Any
    width: int
    address: Int64
    slice_stride: Int64

    def load(self, number: Int32 | Int64) -> list[Any]:
        pointers = self._pointers(number)
        return [each for at in pointers for each in load_vector(at, self.width // len(pointers))]

    def store(self, number: Int32, values: list[Any]) -> None:
        pointers = self._pointers(number)
        step = self.width // len(pointers)
        for i, pointer in enumerate(pointers):
            store_vector(pointer, [self.dtype(each) for each in values[i * step : (i + 1) * step]])

    def _pointers(self, number: Int32 | Int64) -> list[cute.Pointer]:
        size = self.dtype.width // 8
        start = self.address + Int64(number) * (self.slice_stride * size)
        return [global_pointer(self.dtype, start + i) for i in range(0, self.width * size, 16)]


class Terms(Protocol):
    def load(self, number: Int32) -> list[Any]: ...


@dataclass(frozen=True)
class _Gathered:
    """The source's slices in sorted order."""

    source: Column
    scratch: Scratch

    def load(self, number: Int32) -> list[Any]:
        return self.source.load(Int64(self.scratch.positions[number]))


@dataclass(frozen=True)
class _Skipping:
    """Terms without the `gap` that start at `gap_start`."""

    terms: Terms
    gap_start: Int32
    gap: Int32

    def load(self, number: Int32) -> list[Any]:
        return self.terms.load(number + choose(number >= self.gap_start, self.gap, 0))


@cute.jit
def _add_terms(sums: list[Float32], terms: Terms, start: Int32, stop: Int32) -> list[Float32]:
    for first in cutlass.range(start, stop, _LOADS_IN_FLIGHT, unroll=1):
        loaded = [terms.load(cutlass.min(first + i, stop - 1)) for i in range(_LOADS_IN_FLIGHT)]
        for i in cutlass.range_constexpr(_LOADS_IN_FLIGHT):
            sums = _add_if(first + i < stop, sums, loaded[i])
    return sums


def _add_ends(
    sums: list[Float32], terms: Terms, start: Int32, stop: Int32, piece_bits: Int32
) -> tuple[list[Float32], Int32, Int32]:
    """Adds the terms at both ends of a range. Also returns the range of whole pieces between."""
    first_piece = ((start - 1) >> piece_bits) + 1
    end_piece = cutlass.max(stop >> piece_bits, first_piece)
    in_pieces = (end_piece - first_piece) << piece_bits
    ends = _Skipping(terms, first_piece << piece_bits, in_pieces)
    return _add_terms(sums, ends, start, stop - in_pieces), first_piece, end_piece


def _add_if(condition: cutlass.Boolean, sums: list[Float32], terms: list[Any]) -> list[Float32]:
    pairs = zip(sums, terms, strict=True)
    return [choose(condition, total + Float32(term), total) for total, term in pairs]


@dataclass(frozen=True)
class Summing:
    dtype: Any
    width: int
    """Elements per thread: a whole vector, or 1 if vectors would be unaligned."""
    early: bool

    @cute.jit
    def launch(self, at: Addresses, problem: Problem, plan: ScatterPlan, stream: CUstream) -> None:
        columns, below, first = self.columns(problem), Int32(0), Int32(0)
        for level in cutlass.range(1, plan.levels + 1):
            pieces = problem.terms >> (level * plan.piece_bits)
            self.sum_pieces(at, problem, plan, level, below, first).launch(
                grid=tile_count(pieces * columns, THREADS),
                block=THREADS,
                stream=stream,
                use_pdl=self.early,
            )
            below, first = first, first + pieces
        self.sum_segments(at, problem, plan).launch(
            grid=tile_count(plan.item_stride * columns, THREADS),
            block=THREADS,
            stream=stream,
            use_pdl=self.early,
        )

    @cute.kernel
    def sum_pieces(
        self,
        at: Addresses,
        problem: Problem,
        plan: ScatterPlan,
        level: Int32,
        below: Int32,
        first: Int32,
    ) -> None:
        """The sums of this level start at number `first`, and those of the one below at `below`."""
        scratch, bits = Scratch(at.scratch, plan), level * plan.piece_bits
        column, piece = self.own_column_and_item(problem)
        follow_previous_kernel(self.early)
        if piece < problem.terms >> bits:
            key = scratch.sorted_keys[piece << bits]
            if (key == scratch.sorted_keys[((piece + 1) << bits) - 1]) & (key < problem.slices):
                sums = [Float32(0)] * self.width
                start, stop = piece << plan.piece_bits, (piece + 1) << plan.piece_bits
                if level == 1:
                    sums = _add_terms(sums, self.slices(at, problem, scratch, column), start, stop)
                else:
                    sums = _add_terms(sums, self.pieces(at, problem, column, below), start, stop)
                self.pieces(at, problem, column, first).store(piece, sums)

    @cute.kernel
    def sum_segments(self, at: Addresses, problem: Problem, plan: ScatterPlan) -> None:
        """A thread takes items that lie far apart, because long segments are often adjacent."""
        scratch, stride = Scratch(at.scratch, plan), plan.item_stride
        column, first = self.own_column_and_item(problem)
        follow_previous_kernel(self.early)
        if first < stride:
            segment = scratch.segment(first)
            for item in cutlass.range(first, plan.items, stride, unroll=1):
                following = scratch.segment(cutlass.min(item + stride, plan.items - 1))
                if (segment.start < segment.stop) | (at.base != at.out):
                    self.write_slice(segment, at, problem, scratch, column)
                segment = following

    @cute.jit
    def write_slice(
        self, segment: Segment, at: Addresses, problem: Problem, scratch: Scratch, column: Int32
    ) -> None:
        """Writes one slice of the result. With an empty segment, the base is copied bit for bit."""
        values = [self.dtype(0)] * self.width
        if at.base != 0:
            values = self.column_of(at.base, problem.base, problem, column).load(segment.slice)
        if segment.start < segment.stop:
            count = choose(problem.takes_mean != 0, segment.stop - segment.start, 1)
            scale = problem.alpha / Float32(count)
            sums = self.segment_sums(segment, at, problem, scratch, column)
            values = [self.dtype(Float32(values[i]) + scale * sums[i]) for i in range(self.width)]
        self.column_of(at.out, problem.out, problem, column).store(segment.slice, values)

    @cute.jit
    def segment_sums(
        self, segment: Segment, at: Addresses, problem: Problem, scratch: Scratch, column: Int32
    ) -> list[Float32]:
        bits, (_, start, stop) = scratch.plan.piece_bits, segment
        slices = self.slices(at, problem, scratch, column)
        sums, start, stop = _add_ends([Float32(0)] * self.width, slices, start, stop, bits)
        first, in_level = Int32(0), problem.terms >> bits
        while start < stop:
            pieces = self.pieces(at, problem, column, first)
            sums, start, stop = _add_ends(sums, pieces, start, stop, bits)
            first, in_level = first + in_level, in_level >> bits
        return sums

    def columns(self, problem: Problem) -> Int32:
        return problem.batches * (problem.width // self.width)

    def own_column_and_item(self, problem: Problem) -> list[Int32]:
        thread = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        return split_index(thread, self.columns(problem))

    def column_of(self, address: Int64, slices: Slices, problem: Problem, column: Int32) -> Column:
        within, batch = split_index(column * self.width, problem.width)
        offset = Int64(batch) * slices.batch_stride + Int64(within)
        start = address + offset * (self.dtype.width // 8)
        return Column(self.dtype, self.width, start, slices.slice_stride)

    def slices(self, at: Addresses, problem: Problem, scratch: Scratch, column: Int32) -> Terms:
        return _Gathered(self.column_of(at.source, problem.source, problem, column), scratch)

    def pieces(self, at: Addresses, problem: Problem, column: Int32, first: Int32) -> Column:
        """The sums of one level's pieces. The levels lie one after another in scratch memory."""
        stride = Int64(problem.batches * problem.width)
        start = at.scratch + 4 * (Int64(first) * stride + Int64(column) * self.width)
        return Column(Float32, self.width, start, stride)
