"""Sorts rows of up to 256 elements. A team of 1 to 32 lanes holds a row, 8 elements per lane."""

from dataclasses import dataclass
from typing import TypeAlias

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float64, Int32, Int64, Uint8, Uint32, Uint64, cute

from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, high_word, join
from dsl_kernels.ops.device.launch import await_previous_kernel
from dsl_kernels.ops.device.memory import as_array, store_vector
from dsl_kernels.ops.device.order import Key, Order
from dsl_kernels.ops.device.strided_rows import StridedRow
from dsl_kernels.policy.sort.arguments import NETWORK_ITEMS as ITEMS
from dsl_kernels.policy.sort.arguments import NETWORK_THREADS as THREADS
from dsl_kernels.policy.sort.arguments import NetworkPlan
from dsl_kernels.policy.strided_rows import Layout

Entry: TypeAlias = list[Uint32]
"""A key in the high bits and an index in the low bits, least significant word first.

No two entries are equal, and ties between keys go by index, so the sort is stable.
"""


@dataclass(frozen=True)
class NetworkSort:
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
        plan: NetworkPlan,
        stream: CUstream,
    ) -> None:
        blocks = (layout.rows - 1) // (THREADS >> plan.lane_bits) + 1
        self.kernel(source, values, indices, layout, plan).launch(
            grid=blocks, block=THREADS, stream=stream, use_pdl=self.early
        )

    @cute.kernel
    def kernel(
        self, source: Int64, values: Int64, indices: Int64, layout: Layout, plan: NetworkPlan
    ) -> None:
        thread, lanes, storage = cute.arch.thread_idx()[0], 1 << plan.lane_bits, self.order.storage
        lane = thread & (lanes - 1)
        wanted = cute.arch.block_idx()[0] * (THREADS >> plan.lane_bits) + (thread >> plan.lane_bits)
        # A team past the last row repeats that row, because the whole warp must run the shuffles.
        number = cutlass.min(wanted, layout.rows - 1)
        row = StridedRow.of_input(storage, source, layout, number)
        places = [lane + i * lanes for i in range(ITEMS)]
        await_previous_kernel(self.early)

        entries = _sort([self.entry(row, place, plan) for place in places], lane, plan.lane_bits)

        # Each lane holds consecutive results. Transpose them through shared memory, so that the
        # stores are coalesced.
        sorted_indices = cute.arch.alloc_smem(Uint8, THREADS * ITEMS, alignment=ITEMS)
        store_vector(sorted_indices + thread * ITEMS, [Uint8(entry[0]) for entry in entries])
        cute.arch.sync_warp()
        of_team = as_array(sorted_indices + (thread - lane) * ITEMS)
        chosen = [Int32(Uint8(of_team[place])) for place in places]
        elements = [row.get(index) for index in chosen]
        value_row = StridedRow.of_output(storage, values, layout, number)
        index_row = StridedRow.of_output(Int64, indices, layout, number)
        length = choose(wanted == number, layout.n, 0)
        for i in cutlass.range_constexpr(ITEMS):
            if places[i] < length:
                value_row.put(places[i], elements[i])
                index_row.put(places[i], chosen[i])

    def entry(self, row: StridedRow, index: Int32, plan: NetworkPlan) -> Entry:
        """The entry for `index`. Past the row's end, it is padding that sorts after all others."""
        key = self.order.directed_key(row.get(index), plan.descending)
        return _pack(choose(index < row.length, key, self.order.last_key), index, self.order.width)


def _pack(key: Key, index: Int32, width: int) -> Entry:
    if width == 64:
        return [Uint32(index), Uint32(key), high_word(key)]
    low = key << Uint32(16) | Uint32(index)
    return [low] if width == 16 else [low, key >> Uint32(16)]


@cute.jit
def _sort(entries: list[Entry], lane: Int32, lane_bits: Int32) -> list[Entry]:
    """Bitonic-sorts the team's entries, so that they ascend by lane and then within each lane."""
    entries = _sort_in_lane(entries)
    for level in cutlass.range(lane_bits, unroll=1):
        # Merge two sorted runs. Compare each entry with its mirror image in the other run, and then
        # with entries at half the distance each time.
        distance = 1 << level
        entries = _exchange_with_lane(entries, entries[::-1], 2 * distance - 1, lane & distance)
        for _ in cutlass.range(level, unroll=1):
            distance >>= 1
            entries = _exchange_with_lane(entries, entries, distance, lane & distance)
        entries = _merge_in_lane(entries, ITEMS)
    return entries


def _sort_in_lane(entries: list[Entry]) -> list[Entry]:
    for level in range(ITEMS.bit_length() - 1):
        entries = _merge_in_lane(_exchange_in_lane(entries, (2 << level) - 1), 1 << level)
    return entries


def _merge_in_lane(entries: list[Entry], length: int) -> list[Entry]:
    """Sorts each bitonic run of that length."""
    for level in reversed(range(length.bit_length() - 1)):
        entries = _exchange_in_lane(entries, 1 << level)
    return entries


def _exchange_in_lane(entries: list[Entry], flip: int) -> list[Entry]:
    """Compare-exchanges each pair of entries whose indices differ in the bits of `flip`."""
    result = list(entries)
    for i in (i for i in range(ITEMS) if i < i ^ flip):
        first, second = entries[i], entries[i ^ flip]
        swaps = _precedes(second, first)
        result[i], result[i ^ flip] = _pick(swaps, second, first), _pick(swaps, first, second)
    return result


def _exchange_with_lane(
    entries: list[Entry], offered: list[Entry], flip: Int32, is_upper: Int32
) -> list[Entry]:
    """Compare-exchanges with lane `lane ^ flip`. The upper lane keeps each pair's later entry."""
    others = [[warp.from_partner(word, flip) for word in entry] for entry in offered]
    return [
        _pick(_precedes(other, own) ^ (is_upper != 0), other, own)
        for own, other in zip(entries, others, strict=True)
    ]


def _precedes(first: Entry, second: Entry) -> Boolean:
    if len(first) == 1:
        return first[0] < second[0]
    key, other_key = (join(entry[-1], entry[-2]) for entry in (first, second))
    if len(first) == 2:
        # These 48-bit integers have the same order when read as doubles. A double comparison is one
        # instruction instead of two, and leaves the integer units free for the selects, which are
        # this kernel's bottleneck.
        return key.bitcast(Float64) < other_key.bitcast(Float64)
    return (key < Uint64(other_key)) | (key == other_key) & (first[0] < second[0])


def _pick(condition: Boolean, if_true: Entry, if_false: Entry) -> Entry:
    return [choose(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]
