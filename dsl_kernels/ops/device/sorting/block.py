"""Sorts rows of a few thousand elements. A block holds one row, with 16 elements per thread.

The keys stay in place in shared memory, and the passes move one word per element. The word's low
half is the element's index. Its high half is the 16 key bits that the next two passes sort by.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint16, Uint32, cute

from dsl_kernels.ops.device import block
from dsl_kernels.ops.device.bits import choose, opaque
from dsl_kernels.ops.device.launch import WITHIN_64_REGISTERS, await_previous_kernel
from dsl_kernels.ops.device.memory import as_array, shared_pointer
from dsl_kernels.ops.device.order import Order
from dsl_kernels.ops.device.sorting.ranking import Ranking, nonzero_digits, own_positions
from dsl_kernels.ops.device.strided_rows import StridedRow
from dsl_kernels.policy.sort.arguments import BLOCK_ITEMS as ITEMS
from dsl_kernels.policy.sort.arguments import (
    DIGIT_BITS,
    RADIX,
    BlockPlan,
    block_bytes,
    ranking_bytes,
)
from dsl_kernels.policy.strided_rows import Layout


@dataclass(frozen=True)
class Workspace:
    """The arrays that follow the `Ranking` counters in shared memory."""

    posts: cute.Pointer
    words: cute.Pointer
    keys: cute.Pointer
    """Once the order is known, this array is reused for the elements themselves."""

    @classmethod
    def of(cls, order: Order, threads: Int32) -> "Workspace":
        posts = ranking_bytes(threads)
        words = posts + 128
        keys = shared_pointer(order.storage, words + threads * (4 * ITEMS))
        return cls(shared_pointer(Int32, posts), shared_pointer(Uint32, words), keys)


@dataclass(frozen=True)
class BlockSort:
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
        plan: BlockPlan,
        stream: CUstream,
    ) -> None:
        self.kernel(source, values, indices, layout, plan).launch(
            grid=layout.rows,
            block=plan.threads,
            smem=block_bytes(plan.threads, self.order.width // 8),
            stream=stream,
            use_pdl=self.early,
            **WITHIN_64_REGISTERS,
        )

    @cute.kernel
    def kernel(
        self, source: Int64, values: Int64, indices: Int64, layout: Layout, plan: BlockPlan
    ) -> None:
        storage, number = self.order.storage, cute.arch.block_idx()[0]
        row = StridedRow.of_input(storage, source, layout, number)
        space, positions = Workspace.of(self.order, plan.threads), own_positions(ITEMS)
        await_previous_kernel(self.early)

        varying = self.stage_keys(row, space, plan)
        chosen = self.sorted_indices(varying, space)

        # A key does not keep a zero's sign or a NaN's payload, so the row is read again.
        staged = as_array(space.keys)
        # `opaque` hides that these are the addresses of the first read. Otherwise the compiler
        # would keep them live across the sort, and spill registers.
        again = StridedRow(storage, row.address, opaque(row.length), row.step)
        elements = [again.get(position) for position in positions]
        for i in cutlass.range_constexpr(ITEMS):
            staged[positions[i]] = elements[i]
        cute.arch.sync_threads()
        value_row = StridedRow.of_output(storage, values, layout, number)
        index_row = StridedRow.of_output(Int64, indices, layout, number)
        for i in cutlass.range_constexpr(ITEMS):
            if positions[i] < layout.n:
                value_row.put(positions[i], staged[chosen[i]])
                index_row.put(positions[i], chosen[i])

    def stage_keys(self, row: StridedRow, space: Workspace, plan: BlockPlan) -> Uint32:
        """Stores the keys in shared memory. Returns a mask of the digits in which they differ."""
        order, positions = self.order, own_positions(ITEMS)
        first, *elements = [row.get(position) for position in (Int32(0), *positions)]
        first_key, differences = order.directed_key(first, plan.descending), order.key_type(0)
        for position, element in zip(positions, elements, strict=True):
            key = order.directed_key(element, plan.descending)
            differences |= key ^ first_key
            padded = choose(position < row.length, key, order.last_key)
            as_array(space.keys)[position] = order.storage(padded)
        return block.any_bits(nonzero_digits(differences, order.width // DIGIT_BITS), space.posts)

    @cute.jit
    def sorted_indices(self, varying: Uint32, space: Workspace) -> list[Int32]:
        """The index of the element that belongs at each of this thread's positions."""
        parts, ranking = self.order.width // 16, Ranking.of_block(cute.arch.block_dim()[0])
        key_parts = as_array(cute.recast_ptr(space.keys, dtype=Uint16))
        words = [Uint32(position) for position in own_positions(ITEMS)]
        for part in cutlass.range(parts, unroll=1):
            if varying & 3 != 0:
                indices = [_index_in(word) for word in words]
                words = [
                    Uint32(Uint16(key_parts[index * parts + part])) << Uint32(16) | Uint32(index)
                    for index in indices
                ]
            for digit in cutlass.range(2, unroll=1):
                if varying & 1 != 0:
                    words = _sort_by_digit(words, Uint32(16 + digit * DIGIT_BITS), ranking, space)
                varying >>= Uint32(1)
        return [_index_in(word) for word in words]


def _index_in(word: Uint32) -> Int32:
    return Int32(word & Uint32(0xFFFF))


def _sort_by_digit(
    words: list[Uint32], shift: Uint32, ranking: Ranking, space: Workspace
) -> list[Uint32]:
    places = ranking.places([word >> shift & Uint32(RADIX - 1) for word in words])
    staged = as_array(space.words)
    for place, word in zip(places, words, strict=True):
        staged[place] = word
    cute.arch.sync_threads()
    return [Uint32(staged[position]) for position in own_positions(ITEMS)]
