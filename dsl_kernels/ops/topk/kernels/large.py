"""The `large` family, for a k that does not fit in a block's shared memory.

Radix selection finds the k-th key. A stable partition then moves the better elements, followed by
the ties, to scratch memory, and drops everything past the first k. Those k elements are then sorted
into the outputs.
"""

from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, Uint32, cute

from dsl_kernels.ops.device.launch import WITHIN_64_REGISTERS, follow_previous_kernel
from dsl_kernels.ops.device.memory import global_pointer, load_vector, store_vector
from dsl_kernels.ops.device.order import Order
from dsl_kernels.ops.device.selection import Selection, SplitRounds, launch_options, rounds_of_row
from dsl_kernels.ops.device.sorting.partition import Pairs, count_chunk, move_chunk
from dsl_kernels.ops.device.sorting.passes import Addresses, PassesSort
from dsl_kernels.ops.device.strided_rows import Chunk, StridedRow
from dsl_kernels.policy.sort.arguments import RADIX, TILE_THREADS, tile_bytes
from dsl_kernels.policy.strided_rows import Layout
from dsl_kernels.policy.topk.large_arguments import LargePlan


@dataclass(frozen=True)
class Side:
    """The partition's digit: 0 before the window that holds the k-th key, 1 in it, 2 after it."""

    order: Order
    low: Uint32
    high: Uint32

    @property
    def bits(self) -> int:
        return 2

    def key(self, element: Any) -> Uint32:
        return self.order.key(Uint32(element))

    def of_key(self, key: Uint32) -> Uint32:
        return Uint32(Int32(key >= self.low) + Int32(key > self.high))


@dataclass(frozen=True)
class LargeTopK:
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
        plan: LargePlan,
        stream: CUstream,
    ) -> None:
        shared = scratch + plan.shared_offset
        rounds = SplitRounds(self.order, self.early)
        rounds.launch(source, shared, Int64(0), layout, plan.selection, stream)
        by_row = launch_options(layout, plan.selection, stream, self.early) | {"grid": layout.rows}
        self.settle(source, scratch, layout, plan).launch(**by_row)

        by_chunk = {
            "grid": layout.rows * plan.partition.per_row,
            "block": TILE_THREADS,
            "stream": stream,
            "use_pdl": self.early,
            **WITHIN_64_REGISTERS,
        }
        self.count(source, scratch, layout, plan).launch(**by_chunk)
        self.choose(source, scratch, layout, plan).launch(
            **by_chunk, smem=tile_bytes(self.order.width // 8)
        )
        at = Addresses(scratch, scratch + plan.indices_offset, values, indices, shared)
        PassesSort(self.order, self.early).launch(at, plan.chosen, plan.sort, stream)

    @cute.kernel
    def settle(self, source: Int64, scratch: Int64, layout: Layout, plan: LargePlan) -> None:
        """Replays the selection rounds, and stores the final window around each row's k-th key."""
        number = cute.arch.block_idx()[0]
        selection = Selection.of(self.order, source, layout, number, plan.selection)
        rounds = rounds_of_row(scratch + plan.shared_offset, plan.selection, number)
        follow_previous_kernel(self.early)
        search = selection.replay(plan.selection.rounds, rounds)
        if cute.arch.thread_idx()[0] == 0:
            store_vector(_window(scratch, plan, number), [search.low, search.high])

    @cute.kernel
    def count(self, source: Int64, scratch: Int64, layout: Layout, plan: LargePlan) -> None:
        chunk = Chunk.own(layout.n, plan.partition.per_row, plan.partition.size)
        row = StridedRow.of_input(self.order.storage, source, layout, chunk.row)
        follow_previous_kernel(self.early)
        count_chunk(row, chunk, self.side(scratch, plan, chunk), _counts(scratch, plan, chunk))

    @cute.kernel
    def choose(self, source: Int64, scratch: Int64, layout: Layout, plan: LargePlan) -> None:
        storage = self.order.storage
        chunk = Chunk.own(layout.n, plan.partition.per_row, plan.partition.size)
        row = StridedRow.of_input(storage, source, layout, chunk.row)
        numbered = Pairs(row, StridedRow(Uint32, Int64(0), row.length, row.step))
        chosen = Pairs(
            StridedRow.of_input(storage, scratch, plan.chosen, chunk.row),
            StridedRow.of_input(Uint32, scratch + plan.indices_offset, plan.chosen, chunk.row),
        )
        follow_previous_kernel(self.early)
        side, counts = self.side(scratch, plan, chunk), _counts(scratch, plan, chunk)
        move_chunk(numbered, chosen, chunk, side, counts, widens=Boolean(False))

    def side(self, scratch: Int64, plan: LargePlan, chunk: Chunk) -> Side:
        return Side(self.order, *load_vector(_window(scratch, plan, chunk.row), 2))


def _window(scratch: Int64, plan: LargePlan, number: Int32) -> cute.Pointer:
    return global_pointer(Uint32, scratch + plan.windows_offset + Int64(number) * 8)


def _counts(scratch: Int64, plan: LargePlan, chunk: Chunk) -> cute.Pointer:
    offset = Int64(chunk.row) * Int64(chunk.count) * (4 * RADIX)
    return global_pointer(Int32, scratch + plan.counts_offset + offset)
