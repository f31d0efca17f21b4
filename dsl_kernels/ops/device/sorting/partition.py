"""A stable partition of a long row by one digit, in two launches with a block for each chunk.

In the first launch, each block counts the digits in its chunk. In the second, each block adds up
those counts to learn where its own elements go, and moves them there a tile at a time. It sorts a
tile in shared memory first, so that elements with the same digit are stored together.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from dsl_kernels.ops.device import block
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.memory import (
    as_array,
    count_up,
    load_vector,
    prefetch,
    shared_pointer,
    store_vector,
)
from dsl_kernels.ops.device.order import Key
from dsl_kernels.ops.device.sorting.ranking import Ranking, own_positions
from dsl_kernels.ops.device.strided_rows import Chunk, StridedRow, visit
from dsl_kernels.policy.sort.arguments import RADIX, TILE, TILE_THREADS, ranking_bytes
from dsl_kernels.policy.sort.arguments import TILE_ITEMS as ITEMS

_COUNT_LOADS_IN_FLIGHT = 4


class Digit(Protocol):
    @property
    def bits(self) -> int: ...
    def key(self, element: Any) -> Key: ...
    def of_key(self, key: Key) -> Uint32: ...


@dataclass(frozen=True)
class Pairs:
    """A row's values, each with the 32-bit index that it had in the input."""

    values: StridedRow
    indices: StridedRow
    """If this row's address is 0, nothing is loaded, and each element's index is its position."""

    @classmethod
    def dense(cls, dtype: Any, values: Int64, indices: Int64, length: Int32) -> "Pairs":
        step = Int32(1)
        return cls(
            StridedRow(dtype, values, length, step), StridedRow(Uint32, indices, length, step)
        )

    @cute.jit
    def load_tile(self, start: Int32) -> tuple[list[Any], list[Uint32]]:
        positions = [start + position for position in own_positions(ITEMS)]
        values = [self.values.get(position) for position in positions]
        indices = [Uint32(position) for position in positions]
        if self.indices.address != 0:
            indices = [self.indices.get(position) for position in positions]
        return values, indices

    def prefetch(self, position: Int32) -> None:
        """Brings the sectors at `position` into L2.

        A run of stores usually ends inside a sector, and stalls if L2 must first read the rest.
        """
        position = cutlass.min(position, self.values.length - 1)
        prefetch(self.values.pointer(position))
        prefetch(self.indices.pointer(position))


@dataclass(frozen=True)
class _Counter:
    """Counts each element's digit, and notes the bits in which a key differs from `first_key`."""

    digit: Digit
    counts: cute.Pointer
    first_key: Key

    def see(self, differences: Key, element: Any, index: Int32) -> Key:
        key = self.digit.key(element)
        count_up(self.counts + Int32(self.digit.of_key(key)))
        return differences | key ^ self.first_key


@cute.jit
def count_chunk(row: StridedRow, chunk: Chunk, digit: Digit, counts: cute.Pointer) -> Key:
    """Writes this chunk's digit counts to `counts`, which has `RADIX` counters per chunk.

    Returns the bits in which the keys that this thread saw differ from the row's first key.
    """
    thread, own = cute.arch.thread_idx()[0], cute.arch.alloc_smem(Int32, RADIX)
    first_key = digit.key(row.get(Int32(0)))
    if thread < RADIX:
        as_array(own)[thread] = 0
    cute.arch.sync_threads()
    counter = _Counter(digit, own, first_key)
    differences = visit(row, chunk.start, chunk.stop, counter, type(first_key)(0))
    cute.arch.sync_threads()
    if thread < RADIX:
        as_array(counts)[chunk.number * RADIX + thread] = as_array(own)[thread]
    return differences


@dataclass(frozen=True)
class _Workspace:
    """The arrays that follow the `Ranking` counters in shared memory."""

    totals: cute.Pointer
    shifts: cute.Pointer
    """Per digit, the offset from an element's position in the sorted tile to that in the row."""
    indices: cute.Pointer
    values: cute.Pointer

    @classmethod
    def of(cls, dtype: Any) -> "_Workspace":
        totals = ranking_bytes(TILE_THREADS)
        indices = totals + 8 * RADIX
        return cls(
            shared_pointer(Int32, totals),
            shared_pointer(Int32, totals + 4 * RADIX),
            shared_pointer(Uint32, indices),
            shared_pointer(dtype, indices + 4 * TILE),
        )


@cute.jit
def move_chunk(
    source: Pairs, target: Pairs, chunk: Chunk, digit: Digit, counts: cute.Pointer, widens: Boolean
) -> None:
    """Moves the chunk's elements to their places in `target`, dropping any that land past its end.

    With `widens`, a zero word is stored after each index, which makes it an int64.
    """
    thread, last_digit = cute.arch.thread_idx()[0], (1 << digit.bits) - 1
    ranking, space = Ranking.of_block(TILE_THREADS), _Workspace.of(source.values.dtype)
    values, indices = source.load_tile(chunk.start)
    next_place = _first_place(chunk, counts, space, ranking.posts)

    for start in cutlass.range(chunk.start, chunk.stop, TILE, unroll=1):
        # The last tile's padding gets the highest digit, so it sorts to the end and is dropped.
        digits = [
            choose(start + position < chunk.stop, digit.of_key(digit.key(value)), last_digit)
            for position, value in zip(own_positions(ITEMS), values)  # noqa: B905
        ]
        places = ranking.places(digits, digit.bits)
        for i in cutlass.range_constexpr(ITEMS):
            as_array(space.values)[places[i]] = values[i]
            as_array(space.indices)[places[i]] = indices[i]
        if thread < RADIX:
            first = ranking.start_of(thread)
            after = ranking.start_of(cutlass.min(thread + 1, RADIX - 1))
            as_array(space.shifts)[thread] = next_place - first
            run = choose(thread < RADIX - 1, after, TILE) - first
            next_place += run
            if run > 0:
                target.prefetch(next_place)
        cute.arch.sync_threads()
        if start + TILE < chunk.stop:
            values, indices = source.load_tile(start + TILE)
        _store_tile(target, chunk.stop - start, digit, space, widens)


@cute.jit
def _first_place(
    chunk: Chunk, counts: cute.Pointer, space: _Workspace, posts: cute.Pointer
) -> Int32:
    """Thread d gets the output position of the chunk's first element whose digit is d."""
    thread = cute.arch.thread_idx()[0]
    if thread < RADIX:
        as_array(space.totals)[thread] = 0
        as_array(space.shifts)[thread] = 0
    cute.arch.sync_threads()

    # A thread sums four digits' counts over some of the chunks.
    first_digit, stride = (thread * 4) & (RADIX - 1), (TILE_THREADS * 4) // RADIX
    in_row, before = [Int32(0)] * 4, [Int32(0)] * 4
    step = stride * _COUNT_LOADS_IN_FLIGHT
    for first in cutlass.range((thread * 4) // RADIX, chunk.count, step, unroll=1):
        lines = [first + i * stride for i in range(_COUNT_LOADS_IN_FLIGHT)]
        own = counts + first_digit
        loaded = [
            load_vector(own + cutlass.min(line, chunk.count - 1) * RADIX, 4) for line in lines
        ]
        in_row = _add_lines(in_row, loaded, [line < chunk.count for line in lines])
        before = _add_lines(before, loaded, [line < chunk.number for line in lines])
    for i in cutlass.range_constexpr(4):
        count_up(space.totals + (first_digit + i), in_row[i])
        count_up(space.shifts + (first_digit + i), before[i])
    cute.arch.sync_threads()

    digit = thread & (RADIX - 1)
    in_earlier_chunks = Int32(as_array(space.shifts)[digit])
    return block.sum_before(Int32(as_array(space.totals)[digit]), posts) + in_earlier_chunks


def _add_lines(sums: list[Int32], lines: list[list[Int32]], count: list[Boolean]) -> list[Int32]:
    for line, does_count in zip(lines, count, strict=True):
        sums = [total + choose(does_count, each, 0) for total, each in zip(sums, line, strict=True)]
    return sums


@cute.jit
def _store_tile(
    target: Pairs, count: Int32, digit: Digit, space: _Workspace, widens: Boolean
) -> None:
    slots = own_positions(ITEMS)
    values = [target.values.dtype(as_array(space.values)[slot]) for slot in slots]
    for i in cutlass.range_constexpr(ITEMS):
        place = slots[i] + as_array(space.shifts)[Int32(digit.of_key(digit.key(values[i])))]
        index = Uint32(as_array(space.indices)[slots[i]])
        if (slots[i] < count) & (place < target.values.length):
            target.values.put(place, values[i])
            if widens:
                store_vector(target.indices.pointer(place), [index, Uint32(0)])
            else:
                target.indices.put(place, index)
