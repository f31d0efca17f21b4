"""Radix selection of a row's k-th key, for the order statistics and for top-k with a large k.

Each round makes a histogram of the keys in a window, and narrows the window to the bin that holds
the k-th key. The search ends when the window holds one element, or only equal ones. A long row is
split among blocks, with a launch for each round, and its histograms are then summed in scratch
memory.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.histogram import Histogram, Window
from dsl_kernels.ops.device.launch import WITHIN_64_REGISTERS, follow_previous_kernel
from dsl_kernels.ops.device.memory import (
    add_to_global,
    as_array,
    count_up,
    global_pointer,
    load_vector,
    store_vector,
)
from dsl_kernels.ops.device.order import Key, Order
from dsl_kernels.ops.device.strided_rows import Chunk, StridedRow, visit
from dsl_kernels.policy.histogram import BINS_PER_THREAD, shared_bytes
from dsl_kernels.policy.selection.arguments import (
    KTH,
    MEDIAN,
    ROUND_WORDS,
    SPLIT_BINS,
    SPLIT_THREADS,
    SelectionPlan,
)
from dsl_kernels.policy.strided_rows import Layout

NOWHERE = 0xFFFFFFFF
"""Greater than any index."""

_NANS = 0
"""The number of the histogram counter that counts NaNs."""


class Search(NamedTuple):
    """The wanted key has rank `rank`, counting from 1, among the `size` keys in `[low, high]`."""

    low: Key
    high: Key
    rank: Int32
    size: Int32

    @property
    def is_open(self) -> Boolean:
        return (self.size > 1) & (self.low != self.high)

    def holds(self, key: Key) -> Boolean:
        return key - self.low <= self.high - self.low


@dataclass(frozen=True)
class _Tally:
    order: Order
    window: Window
    counts_nans: bool

    def see(self, nans: Int32, element: Any, index: Int32) -> Int32:
        key = self.order.key(self.order.key_type(element))
        self.window.tally(key)
        return nans + Int32(self.order.is_nan(key)) if self.counts_nans else nans


@dataclass(frozen=True)
class Selection:
    """A block's part in selecting from one row."""

    order: Order
    row: StridedRow
    plan: SelectionPlan
    histogram: Histogram

    @classmethod
    def of(
        cls, order: Order, source: Int64, layout: Layout, number: Int32, plan: SelectionPlan
    ) -> Any:
        row = StridedRow.of_input(order.storage, source, layout, number)
        return cls(order, row, plan, Histogram.of(plan.threads))

    @cute.jit
    def search_alone(self, few: Int32) -> Search:
        """Runs rounds in this block, over the whole row, until at most `few` keys are left."""
        search = self._whole_range()
        self.histogram.clear()
        cute.arch.sync_threads()
        for number in cutlass.range(self.plan.rounds, unroll=1):
            if search.is_open & ((number == 0) | (search.size > few)):
                self.tally(search, number, Int32(0), self.row.length)
                nans = Int32(as_array(self.histogram.counter(_NANS))[0])
                search = self._narrowed(search, number, nans)
        return search

    @cute.jit
    def replay(self, rounds: Int32, scratch: cute.Pointer) -> Search:
        """Rebuilds a split row's search from the first `rounds` histograms in scratch memory.

        The block's own histogram is left clear.
        """
        search, histogram = self._whole_range(), self.histogram
        histogram.clear()
        cute.arch.sync_threads()
        for number in cutlass.range(rounds, unroll=1):
            if search.is_open:
                counts = scratch + number * ROUND_WORDS
                own = load_vector(counts + histogram.thread * BINS_PER_THREAD, BINS_PER_THREAD)
                store_vector(histogram.own_bins, own)
                search = self._narrowed(search, number, Int32(as_array(counts)[SPLIT_BINS]))
        return search

    @cute.jit
    def tally(self, search: Search, number: Int32, start: Int32, stop: Int32) -> None:
        """Counts the elements from `start` to `stop` for round `number`. Ends in a barrier."""
        window = Window.over(search.low, search.high, self.histogram)
        order, row, nan_count = self.order, self.row, self.histogram.counter(_NANS)
        if (number == 0) & (self.plan.statistic != KTH):
            nans = visit(row, start, stop, _Tally(order, window, counts_nans=True), Int32(0))
            if nans > 0:
                count_up(nan_count, nans)
        else:
            visit(row, start, stop, _Tally(order, window, counts_nans=False), Int32(0))
        cute.arch.sync_threads()

    def _whole_range(self) -> Search:
        kind = self.order.key_type
        return Search(kind(0), kind(self.order.last_key), self.plan.k, self.row.length)

    def _narrowed(self, search: Search, number: Int32, nans: Int32) -> Search:
        """Narrows the search to the bin that holds the wanted key.

        The rank is fixed in round 0, because a median's rank depends on that round's NaN count.
        """
        rank = choose(number == 0, self._rank(nans), search.rank)
        window = Window.over(search.low, search.high, self.histogram)
        self.histogram.find_cut(rank)
        cut, before, through, _ = load_vector(self.histogram.cut, 4)
        return Search(window.start_of(cut), window.end_of(cut), rank - before, through - before)

    def _rank(self, nans: Int32) -> Int32:
        """The rank of the wanted key. A median is the lower of two middle values.

        NaNs sort last, so rank n selects a NaN when the result must be NaN.
        """
        n, statistic = self.row.length, self.plan.statistic
        is_nan = choose(statistic == MEDIAN, nans > 0, nans == n)
        return choose(statistic == KTH, self.plan.k, choose(is_nan, n, (n - nans + 1) >> 1))


def rounds_of_row(scratch: Int64, plan: SelectionPlan, number: Int32) -> cute.Pointer:
    return global_pointer(Int32, scratch + Int64(number) * Int64(plan.rounds * (4 * ROUND_WORDS)))


def launch_options(
    layout: Layout, plan: SelectionPlan, stream: CUstream, early: bool
) -> dict[str, Any]:
    """Launch options for a histogram kernel: one block per chunk, or per row if rows are whole."""
    return {
        "grid": layout.rows * cutlass.max(plan.chunks, 1),
        "block": plan.threads,
        "smem": shared_bytes(plan.threads),
        "stream": stream,
        "use_pdl": early,
        **WITHIN_64_REGISTERS,
    }


@dataclass(frozen=True)
class SplitRounds:
    """Runs the rounds for rows that are split among blocks.

    Every round's histogram is left in scratch memory, for `Selection.replay`.
    """

    order: Order
    early: bool

    @cute.jit
    def launch(
        self,
        source: Int64,
        scratch: Int64,
        indices: Int64,
        layout: Layout,
        plan: SelectionPlan,
        stream: CUstream,
    ) -> None:
        """Unless `indices` is 0, it has an int64 for each row, which is set to `NOWHERE`."""
        self.clear(scratch, indices, plan).launch(
            grid=layout.rows, block=SPLIT_THREADS, stream=stream, use_pdl=self.early
        )
        for number in cutlass.range(plan.rounds):
            self.tally(source, scratch, layout, plan, number).launch(
                **launch_options(layout, plan, stream, self.early)
            )

    @cute.kernel
    def clear(self, scratch: Int64, indices: Int64, plan: SelectionPlan) -> None:
        thread, number = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        words = as_array(rounds_of_row(scratch, plan, number))
        follow_previous_kernel(self.early)
        for i in cutlass.range(thread, plan.rounds * ROUND_WORDS, SPLIT_THREADS):
            words[i] = 0
        if (thread == 0) & (indices != 0):
            as_array(global_pointer(Int64, indices))[number] = Int64(NOWHERE)

    @cute.kernel
    def tally(
        self, source: Int64, scratch: Int64, layout: Layout, plan: SelectionPlan, number: Int32
    ) -> None:
        chunk = Chunk.own(layout.n, plan.chunks, plan.chunk_size)
        selection = Selection.of(self.order, source, layout, chunk.row, plan)
        rounds = rounds_of_row(scratch, plan, chunk.row)
        follow_previous_kernel(self.early)
        search = selection.replay(number, rounds)
        if search.is_open:
            selection.tally(search, number, chunk.start, chunk.stop)
            _add_to_row(selection.histogram, rounds + number * ROUND_WORDS)


@cute.jit
def _add_to_row(histogram: Histogram, counts: cute.Pointer) -> None:
    for i in cutlass.range_constexpr(BINS_PER_THREAD):
        number = histogram.thread + i * SPLIT_THREADS
        count = Int32(as_array(histogram.bins)[number])
        if count > 0:
            add_to_global(counts + number, count)
    if histogram.thread == 0:
        add_to_global(counts + SPLIT_BINS, Int32(as_array(histogram.counter(_NANS))[0]))
