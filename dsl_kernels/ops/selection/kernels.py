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
from dsl_kernels.ops.device.memory import as_array, global_pointer
from dsl_kernels.ops.device.order import Order
from dsl_kernels.ops.device.selection import (
    Search,
    Selection,
    SplitRounds,
    launch_options,
    rounds_of_row,
)
from dsl_kernels.ops.device.strided_rows import Chunk, visit
from dsl_kernels.policy.selection.arguments import Plan
from dsl_kernels.policy.spec import Spec
from dsl_kernels.policy.strided_rows import Layout

_NOWHERE = 0xFFFFFFFF
_MARKING_THREADS = 128


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    for kernel, name in (
        (OrderStatistic.select, "block"),
        (OrderStatistic.mark_unfound, "mark"),
        (OrderStatistic.find, "find"),
        (SplitRounds.clear, "clear"),
        (SplitRounds.tally, "tally"),
    ):
        name_kernel(kernel, "Select", name, spec.dtype)
    arguments = *[Int64(0)] * 4, placeholder(Layout), placeholder(Plan)
    function = OrderStatistic(Order(spec.dtype), can_start_early(spec.arch))
    return function, (*arguments, cute.runtime.make_fake_stream())


@dataclass(frozen=True)
class _FirstInWindow:
    order: Order
    search: Search

    def see(self, first: Uint32, element: Any, index: Int32) -> Uint32:
        key, (low, high, *_) = self.order.key(self.order.key_type(element)), self.search
        return choose(key - low <= high - low, cutlass.min(first, Uint32(index)), first)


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
        plan: Plan,
        stream: CUstream,
    ) -> None:
        if plan.chunks == 0:
            self.select(source, values, indices, layout, plan).launch(
                **launch_options(layout, plan, stream, self.early)
            )
        else:
            self.mark_unfound(indices, layout.rows).launch(
                grid=1, block=_MARKING_THREADS, stream=stream, use_pdl=self.early
            )
            SplitRounds(self.order, self.early).launch(source, scratch, layout, plan, stream)
            self.find(source, values, indices, scratch, layout, plan).launch(
                **launch_options(layout, plan, stream, self.early)
            )

    @cute.kernel
    def select(
        self, source: Int64, values: Int64, indices: Int64, layout: Layout, plan: Plan
    ) -> None:
        number = cute.arch.block_idx()[0]
        selection = Selection.of(self.order, source, layout, number, plan)
        await_previous_kernel(self.early)
        first = _first_index(selection, selection.search_alone(), Int32(0), layout.n)
        if selection.histogram.thread == 0:
            _store_value(selection, first, values, number)
            as_array(global_pointer(Int64, indices))[Int64(number)] = Int64(first)

    @cute.kernel
    def mark_unfound(self, indices: Int64, rows: Int32) -> None:
        follow_previous_kernel(self.early)
        for number in cutlass.range(cute.arch.thread_idx()[0], rows, _MARKING_THREADS):
            as_array(global_pointer(Int64, indices))[number] = Int64(_NOWHERE)

    @cute.kernel
    def find(
        self,
        source: Int64,
        values: Int64,
        indices: Int64,
        scratch: Int64,
        layout: Layout,
        plan: Plan,
    ) -> None:
        """Every block that finds the key stores the same value."""
        chunk = Chunk.own(layout.n, plan.chunks, plan.chunk_size)
        selection = Selection.of(self.order, source, layout, chunk.row, plan)
        follow_previous_kernel(self.early)
        search = selection.replay(plan.rounds, rounds_of_row(scratch, plan, chunk.row))
        first = _first_index(selection, search, chunk.start, chunk.stop)
        if (selection.histogram.thread == 0) & (first != Uint32(_NOWHERE)):
            _store_value(selection, first, values, chunk.row)
            index = global_pointer(Int64, indices) + chunk.row
            cute.arch.atomic_min(index, Int64(first), sem="relaxed", scope="gpu")


def _first_index(selection: Selection, search: Search, start: Int32, stop: Int32) -> Uint32:
    """The lowest index in `[start, stop)` whose key is in the search's window, or `_NOWHERE`."""
    visitor = _FirstInWindow(selection.order, search)
    own = visit(selection.row, start, stop, visitor, Uint32(_NOWHERE))
    return selection.histogram.key_range(own, own)[0]


def _store_value(selection: Selection, index: Uint32, values: Int64, number: Int32) -> None:
    """Stores the element at `index`. The round trip through a key gives all NaNs the same bits."""
    order = selection.order
    key = order.key(order.key_type(selection.row.get(Int32(index))))
    as_array(global_pointer(order.storage, values))[Int64(number)] = order.storage(order.bits(key))
