"""The order statistics: `device/selection.py` finds the key, and one more pass finds its index."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint32, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.launch import (
    await_previous_kernel,
    can_start_early,
    follow_previous_kernel,
    name_kernel,
    placeholder,
)
from dsl_kernels.ops.device.memory import as_array, count_up, global_pointer
from dsl_kernels.ops.device.order import Order
from dsl_kernels.ops.device.selection import (
    NOWHERE,
    Search,
    Selection,
    SplitRounds,
    launch_options,
    rounds_of_row,
)
from dsl_kernels.ops.device.strided_rows import Chunk, visit
from dsl_kernels.policy.selection.arguments import SelectionPlan
from dsl_kernels.policy.spec import Spec
from dsl_kernels.policy.strided_rows import Layout

_LONGEST_SHORTLIST = 128
_LISTED = 1
"""The number of the histogram counter that counts a shortlist's entries."""


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    for kernel, name in (
        (OrderStatistic.select, "block"),
        (OrderStatistic.find, "find"),
        (SplitRounds.clear, "clear"),
        (SplitRounds.tally, "tally"),
    ):
        name_kernel(kernel, "Select", name, spec.dtype)
    arguments = *[Int64(0)] * 4, placeholder(Layout), placeholder(SelectionPlan)
    function = OrderStatistic(Order(spec.dtype), can_start_early(spec.arch))
    return function, (*arguments, cute.runtime.make_fake_stream())


@dataclass(frozen=True)
class _FirstInWindow:
    order: Order
    search: Search

    def see(self, first: Uint32, element: Any, index: Int32) -> Uint32:
        key = self.order.key(self.order.key_type(element))
        return choose(self.search.holds(key), cutlass.min(first, Uint32(index)), first)


@dataclass(frozen=True)
class _Shortlist:
    """The few elements that a search has left, copied into the histogram's bins.

    Ranking them against each other takes the place of the remaining rounds.
    """

    selection: Selection
    search: Search

    @property
    def keys(self) -> cute.Tensor:
        bins = self.selection.histogram.bins
        return as_array(cute.recast_ptr(bins, dtype=self.selection.order.key_type))

    @property
    def indices(self) -> cute.Tensor:
        histogram = self.selection.histogram
        return as_array(histogram.bins + 2 * histogram.threads)

    @cute.jit
    def see(self, state: Int32, element: Any, index: Int32) -> Int32:
        order, keys, indices = self.selection.order, self.keys, self.indices
        key, listed = order.key(order.key_type(element)), self.selection.histogram.counter(_LISTED)
        if self.search.holds(key):
            slot = count_up(listed)
            keys[slot], indices[slot] = key, index
        return state

    @cute.jit
    def first_index(self) -> Uint32:
        """The lowest index of an element whose key has the wanted rank."""
        row, histogram = self.selection.row, self.selection.histogram
        kind, keys, (*_, rank, size) = self.selection.order.key_type, self.keys, self.search
        visit(row, Int32(0), row.length, self, Int32(0))
        cute.arch.sync_threads()
        found = Uint32(NOWHERE)
        if histogram.thread < size:
            own, below, up_to = kind(keys[histogram.thread]), Int32(0), Int32(0)
            for slot in cutlass.range(size, unroll=4):
                below += Int32(kind(keys[slot]) < own)
                up_to += Int32(kind(keys[slot]) <= own)
            if (below < rank) & (rank <= up_to):
                found = Uint32(self.indices[histogram.thread])
        return histogram.key_range(found, found)[0]


@dataclass(frozen=True)
class OrderStatistic:
    """Both outputs are contiguous. If several elements tie, the lowest index is returned."""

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
        plan: SelectionPlan,
        stream: CUstream,
    ) -> None:
        if plan.chunks == 0:
            self.select(source, values, indices, layout, plan).launch(
                **launch_options(layout, plan, stream, self.early)
            )
        else:
            rounds = SplitRounds(self.order, self.early)
            rounds.launch(source, scratch, indices, layout, plan, stream)
            self.find(source, values, indices, scratch, layout, plan).launch(
                **launch_options(layout, plan, stream, self.early)
            )

    @cute.kernel
    def select(
        self, source: Int64, values: Int64, indices: Int64, layout: Layout, plan: SelectionPlan
    ) -> None:
        number = cute.arch.block_idx()[0]
        selection = Selection.of(self.order, source, layout, number, plan)
        await_previous_kernel(self.early)
        few, first = cutlass.min(plan.threads, _LONGEST_SHORTLIST), Uint32(NOWHERE)
        search = selection.search_alone(few)
        if search.is_open:
            first = _Shortlist(selection, search).first_index()
        else:
            first = _first_index(selection, search, Int32(0), layout.n)
        if selection.histogram.thread == 0:
            _store_value(selection, first, values, number)
            as_array(global_pointer(Int64, indices))[Int64(number)] = Int64(first)

    @cute.kernel
    def find(
        self,
        source: Int64,
        values: Int64,
        indices: Int64,
        scratch: Int64,
        layout: Layout,
        plan: SelectionPlan,
    ) -> None:
        """Every block that finds the key stores the same value."""
        chunk = Chunk.own(layout.n, plan.chunks, plan.chunk_size)
        selection = Selection.of(self.order, source, layout, chunk.row, plan)
        follow_previous_kernel(self.early)
        search = selection.replay(plan.rounds, rounds_of_row(scratch, plan, chunk.row))
        first = _first_index(selection, search, chunk.start, chunk.stop)
        if (selection.histogram.thread == 0) & (first != Uint32(NOWHERE)):
            _store_value(selection, first, values, chunk.row)
            index = global_pointer(Int64, indices) + chunk.row
            cute.arch.atomic_min(index, Int64(first), sem="relaxed", scope="gpu")


def _first_index(selection: Selection, search: Search, start: Int32, stop: Int32) -> Uint32:
    """The lowest index in `[start, stop)` whose key is in the search's window, or `NOWHERE`."""
    visitor = _FirstInWindow(selection.order, search)
    own = visit(selection.row, start, stop, visitor, Uint32(NOWHERE))
    return selection.histogram.key_range(own, own)[0]


def _store_value(selection: Selection, index: Uint32, values: Int64, number: Int32) -> None:
    """Stores the element at `index`. The round trip through a key gives all NaNs the same bits."""
    order = selection.order
    key = order.key(order.key_type(selection.row.get(Int32(index))))
    as_array(global_pointer(order.storage, values))[Int64(number)] = order.storage(order.bits(key))
