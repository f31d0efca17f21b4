"""Sorts rows of any length, by partitioning them on one digit of their keys after another.

The passes alternate between scratch memory and the row's own part of the outputs, and the last pass
writes to the outputs. The first pass records which digits vary within each row. A row skips the
passes for its constant digits, so its blocks exit immediately in the last launches.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, Uint32, cute

from dsl_kernels.ops.device import block, warp
from dsl_kernels.ops.device.bits import choose, lowest_bit
from dsl_kernels.ops.device.launch import WITHIN_64_REGISTERS, follow_previous_kernel
from dsl_kernels.ops.device.memory import as_array, global_pointer
from dsl_kernels.ops.device.order import Key, Order
from dsl_kernels.ops.device.sorting.partition import Pairs, count_chunk, move_chunk
from dsl_kernels.ops.device.sorting.ranking import nonzero_digits
from dsl_kernels.ops.device.strided_rows import Chunk, StridedRow
from dsl_kernels.policy.sort.arguments import (
    DIGIT_BITS,
    RADIX,
    TILE_THREADS,
    PassesPlan,
    tile_bytes,
)
from dsl_kernels.policy.strided_rows import Layout


class Addresses(NamedTuple):
    source: Int64
    source_indices: Int64
    """32-bit indices, laid out like the source. If this is 0, each index is its position."""
    values: Int64
    indices: Int64
    scratch: Int64


@dataclass(frozen=True)
class KeyDigit:
    order: Order
    descending: Int32
    shift: Int32

    @property
    def bits(self) -> int:
        return DIGIT_BITS

    def key(self, element: Any) -> Key:
        return self.order.directed_key(element, self.descending)

    def of_key(self, key: Key) -> Uint32:
        return Uint32(key >> self.order.key_type(self.shift)) & Uint32(RADIX - 1)


@dataclass(frozen=True)
class PassesSort:
    order: Order
    early: bool

    @cute.jit
    def __call__(
        self,
        source: Int64,
        values: Int64,
        indices: Int64,
        scratch: Int64,
        layout: Layout,
        plan: PassesPlan,
        stream: CUstream,
    ) -> None:
        self.launch(Addresses(source, Int64(0), values, indices, scratch), layout, plan, stream)

    @cute.jit
    def launch(self, at: Addresses, layout: Layout, plan: PassesPlan, stream: CUstream) -> None:
        for number in cutlass.range(plan.digits):
            self.count(at, layout, plan, number).launch(
                grid=layout.rows * plan.chunks.per_row,
                block=TILE_THREADS,
                stream=stream,
                use_pdl=self.early,
                **WITHIN_64_REGISTERS,
            )
            self.move(at, layout, plan, number).launch(
                grid=layout.rows * plan.chunks.per_row,
                block=TILE_THREADS,
                smem=tile_bytes(self.order.width // 8),
                stream=stream,
                use_pdl=self.early,
                **WITHIN_64_REGISTERS,
            )

    @cute.kernel
    def count(self, at: Addresses, layout: Layout, plan: PassesPlan, number: Int32) -> None:
        row = RowInPasses.own(self.order, at, layout, plan)
        posts, varying_by_chunk = cute.arch.alloc_smem(Int32, warp.WARP), row.varying_by_chunk
        follow_previous_kernel(self.early)
        # The first pass is always by the lowest digit, since nothing is known of the row yet.
        left = Uint32(1)
        if number > 0:
            left = row.digits_left(number)
        if left != 0:
            source = row.source(number, left).values
            differences = count_chunk(source, row.chunk, row.digit(left), row.counts)
            if number == 0:
                digits = nonzero_digits(differences, self.order.width // DIGIT_BITS)
                varying = block.any_bits(digits, posts)
                if cute.arch.thread_idx()[0] == 0:
                    varying_by_chunk[row.chunk.number] = varying

    @cute.kernel
    def move(self, at: Addresses, layout: Layout, plan: PassesPlan, number: Int32) -> None:
        row = RowInPasses.own(self.order, at, layout, plan)
        follow_previous_kernel(self.early)
        left = row.digits_left(number)
        if left != 0:
            source, target, is_last = row.source(number, left), row.target(left), _is_last(left)
            move_chunk(source, target, row.chunk, row.digit(left), row.counts, widens=is_last)


@dataclass(frozen=True)
class RowInPasses:
    """Locates the data of this block's row in each pass.

    `left` has a bit for each digit that the row is still to be sorted by, this pass's included.
    """

    order: Order
    at: Addresses
    layout: Layout
    plan: PassesPlan
    chunk: Chunk

    @classmethod
    def own(cls, order: Order, at: Addresses, layout: Layout, plan: PassesPlan) -> "RowInPasses":
        return cls(
            order, at, layout, plan, Chunk.own(layout.n, plan.chunks.per_row, plan.chunks.size)
        )

    @property
    def counts(self) -> cute.Pointer:
        return global_pointer(Int32, self._scratch + self.plan.counts_offset)

    @property
    def varying_by_chunk(self) -> cute.Tensor:
        return as_array(global_pointer(Uint32, self._scratch + self.plan.masks_offset))

    @cute.jit
    def digits_left(self, passes_done: Int32) -> Uint32:
        left = Uint32((1 << self.plan.digits) - 1)
        if self.plan.skips != 0:
            varying = Uint32(1)
            for chunk in cutlass.range(cute.arch.lane_idx(), self.chunk.count, warp.WARP):
                varying |= Uint32(self.varying_by_chunk[chunk])
            left &= Uint32(cute.arch.warp_redux_sync(varying, "or"))
        for _ in cutlass.range(passes_done, unroll=1):
            left &= left - Uint32(1)
        return left

    def digit(self, left: Uint32) -> KeyDigit:
        return KeyDigit(self.order, self.plan.descending, lowest_bit(left) * DIGIT_BITS)

    def source(self, number: Int32, left: Uint32) -> Pairs:
        moved = _either(
            _ends_in_outputs(left), self._in_scratch(), self._in_outputs(Boolean(False))
        )
        return _either(number == 0, self._in_input(), moved)

    def target(self, left: Uint32) -> Pairs:
        return _either(_ends_in_outputs(left), self._in_outputs(_is_last(left)), self._in_scratch())

    @property
    def _scratch(self) -> Int64:
        return self.at.scratch + Int64(self.chunk.row) * self.plan.scratch_pitch

    def _in_scratch(self) -> Pairs:
        indices = self._scratch + self.plan.indices_offset
        return Pairs.dense(self.order.storage, self._scratch, indices, self.layout.n)

    def _in_input(self) -> Pairs:
        values = StridedRow.of_input(
            self.order.storage, self.at.source, self.layout, self.chunk.row
        )
        given = StridedRow.of_input(Uint32, self.at.source_indices, self.layout, self.chunk.row)
        address = choose(self.at.source_indices != 0, given.address, 0)
        return Pairs(values, StridedRow(Uint32, address, given.length, given.step))

    def _in_outputs(self, is_last: Boolean) -> Pairs:
        """The row's part of the outputs, with the int64 indices viewed as 32-bit words.

        Before the last pass, a contiguous row packs its 32-bit indices into the first half of that
        memory.
        """
        number = self.chunk.row
        values = StridedRow.of_output(self.order.storage, self.at.values, self.layout, number)
        wide = StridedRow.of_output(Int64, self.at.indices, self.layout, number)
        step = choose(is_last | (wide.step > 1), 2 * wide.step, 1)
        return Pairs(values, StridedRow(Uint32, wide.address, wide.length, step))


def _is_last(left: Uint32) -> Boolean:
    return left & (left - Uint32(1)) == 0


def _ends_in_outputs(left: Uint32) -> Boolean:
    """Whether this pass writes to the outputs. The last pass must, and the passes alternate."""
    return Int32(cute.arch.popc(left)) & 1 != 0


def _either(condition: Boolean, first: Pairs, second: Pairs) -> Pairs:
    def row(a: StridedRow, b: StridedRow) -> StridedRow:
        address, step = choose(condition, a.address, b.address), choose(condition, a.step, b.step)
        return StridedRow(a.dtype, address, a.length, step)

    return Pairs(row(first.values, second.values), row(first.indices, second.indices))
