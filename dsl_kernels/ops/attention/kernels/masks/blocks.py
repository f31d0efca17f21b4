"""FlexAttention's `BlockMask`: lists of full and partial blocks, and a mask_mod for the latter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint8, Uint32, Uint64, cute

from dsl_kernels.ops.attention.kernels.backward.tiling import Tiling
from dsl_kernels.ops.attention.kernels.call import Query, Variant, offset_of
from dsl_kernels.ops.attention.kernels.masks.base import (
    HIDES,
    PARTIAL,
    PREPARE_THREADS,
    SHOWS,
    Mask,
    Place,
    state_at,
)
from dsl_kernels.ops.device.bits import choose, high_word, split_index
from dsl_kernels.ops.device.launch import placeholder
from dsl_kernels.ops.device.memory import as_array, global_pointer
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.attention.arguments import (
    RUN,
    BlockArguments,
    BlockLayout,
    Divisor,
    ListLayout,
)


class Element(NamedTuple):
    """One of a thread's scores: its offsets from the first score, and its bit in a word."""

    query: Any
    key: Any
    bit: Any


Walk = Callable[[Any], Element]
"""Maps an index to an element. If i and j share no bit, `walk(i + j)` is `walk(i) + walk(j)`."""


@dataclass(frozen=True)
class BlockMask(Mask):
    """`prepare` expands the block lists into a table of states, which the main kernels look up."""

    @classmethod
    def placeholder(cls, variant: Variant) -> Any:
        return placeholder(BlockArguments, captured=variant.mask_function.fake_arguments())

    @property
    def layout(self) -> BlockLayout:
        return self.call.mask.layout

    def is_one_row(self) -> cutlass.Boolean:
        return cutlass.Boolean(False)

    def prepare_blocks(self) -> Int32:
        grid = self.layout.grid
        return (grid.batches * grid.heads * grid.rows - 1) // (PREPARE_THREADS // WARP) + 1

    @cute.jit
    def prepare(self, block: Int32, thread: Int32) -> None:
        """A warp fills one row of the table."""
        grid, lane = self.layout.grid, thread & (WARP - 1)
        number = block * (PREPARE_THREADS // WARP) + (thread >> 5)
        row, head, batch = split_index(number, grid.rows, grid.heads)
        if batch < grid.batches:
            at = Query(batch, head, row)
            states = as_array(state_at(self.call.scratch, grid, at, row, Int32(0)))
            for column in cutlass.range(lane, grid.columns, WARP, unroll=1):
                states[column] = Uint8(HIDES)
            mask = self.call.mask
            partial = mask.partial_counts, mask.partial_indices
            full = mask.full_counts, mask.full_indices
            self._mark(states, PARTIAL, partial, self.layout.partial, at, lane)
            self._mark(states, SHOWS, full, self.layout.full, at, lane)

    @cute.jit
    def _mark(
        self,
        states: cute.Tensor,
        state: cutlass.Constexpr[int],
        addresses: tuple[Int64, Int64],
        layout: ListLayout,
        at: Query,
        lane: Int32,
    ) -> None:
        cute.arch.sync_warp()
        if layout.room > 0:
            count = as_array(global_pointer(Int32, addresses[0]) + offset_of(layout.counts, *at))[0]
            indices = global_pointer(Int32, addresses[1]) + offset_of(layout.indices, *at)
            for i in cutlass.range(lane, cutlass.min(count, layout.room), WARP, unroll=1):
                column = as_array(indices + Int64(i) * layout.index_stride)[0]
                if Uint32(column) < Uint32(self.layout.grid.columns):
                    states[column] = Uint8(state)

    @cute.jit
    def tile_state(self, first: Query, tile: Int32) -> Int32:
        key = tile * self.variant.key_tile
        first_row, first_column = self._block_of(first.row, key)
        last_row, last_column = self._block_of(
            first.row + self.variant.query_tile - 1, key + self.variant.key_tile - 1
        )
        state = Int32(0)
        for row in cutlass.range(first_row, last_row + 1, unroll=1):
            for column in cutlass.range(first_column, last_column + 1, unroll=1):
                state |= self._state(first, row, column)
        return state

    def tile_bits(self, query: Query, tile: Int32, first_column: Int32) -> list[Uint32]:
        """A thread owns only 8 of every 32 keys, so all its bits are interleaved in one word."""

        def walk(number: Any) -> Element:
            column = (number >> 1) * 8 + (number & 1)
            return Element(0, column, (column & 31) + 2 * (column >> 5))

        keys = self.variant.key_tile
        bits = self._bits(query, tile * keys + first_column, walk, keys // 4, "kv")
        return [bits >> Uint32(2 * word) for word in range(keys // 32)]

    @cute.jit
    def run_bits(self, query: Query, key: Int32) -> Uint32:
        """Skips the mask_mod in hidden blocks, since a paged cache hides most of its keys."""
        bits = Uint32(0)
        if cutlass.const_expr(self.variant.rung.odd_blocks) or self._state_of(query, key) != HIDES:
            bits = self._bits(query, key, _along_a_run, RUN, "kv")
        return bits

    def transposed_bits(self, place: Place, ahead: Uint32) -> Uint32:
        tiling = Tiling(self.variant)

        def walk(position: Any) -> Element:
            row, column = fragment.row_of(position), fragment.column_of(position)
            return Element(column, 8 * row, tiling.bit_of(position))

        return self._bits(place.query, place.key, walk, tiling.score_columns // 2, "q")

    def _bits(self, query: Query, key: Int32, walk: Walk, count: int, along: str) -> Uint32:
        """Returns a word with a bit for each of a walk's first `count` elements that is visible."""
        group = self.variant.mask_function.group_size(along)
        if group or self.variant.rung.odd_blocks:
            return self._bits_in_a_loop(query, key, walk, count, 2 * (group or 2))
        # The elements in one square of `RUN` queries and keys are in one block.
        squares: dict[tuple[int, int], list[Element]] = {}
        for element in map(walk, range(count)):
            squares.setdefault((element.query // RUN, element.key // RUN), []).append(element)
        bits = Uint32(0)
        for elements in squares.values():
            state = self._state_of(*_moved(query, key, elements[0]))
            allowed = sum(self._allowed_bits(query, key, elements), Uint32(0))
            bits |= _by_state(state, allowed, Uint32(sum(1 << each.bit for each in elements)))
        return bits

    @cute.jit
    def _bits_in_a_loop(
        self,
        query: Query,
        key: Int32,
        walk: cutlass.Constexpr[Walk],
        count: cutlass.Constexpr[int],
        group: cutlass.Constexpr[int],
    ) -> Uint32:
        """The rolled form of `_bits`, for a mask_mod too long to unroll or for odd block sizes."""
        bits = Uint32(0)
        for number in cutlass.range(0, count, group, unroll=1):
            first = walk(number)
            own = self._bits_one_by_one(*_moved(query, key, first), [*map(walk, range(group))])
            bits |= own << Uint32(first.bit)
        return bits

    def _bits_one_by_one(self, query: Query, key: Int32, elements: list[Element]) -> Uint32:
        bits = Uint32(0)
        for each, allowed in zip(elements, self._allowed_bits(query, key, elements), strict=True):
            state = self._state_of(*_moved(query, key, each))
            bits |= _by_state(state, allowed, Uint32(1 << each.bit))
        return bits

    def _allowed_bits(self, query: Query, key: Int32, elements: list[Element]) -> list[Uint32]:
        """Each element's bit if the function allows it, and otherwise 0."""
        rows = {
            each.query: query.row + each.query if each.query else query.row for each in elements
        }
        keys = {each.key: key + each.key for each in elements}
        points = [(query.batch, query.head, rows[each.query], keys[each.key]) for each in elements]
        allowed = self.variant.mask_function.values(self.call.mask.captured, points)
        return [
            choose(x, Uint32(1 << each.bit), 0) for x, each in zip(allowed, elements, strict=True)
        ]

    def _block_of(self, row: Int32, key: Int32) -> tuple[Int32, Int32]:
        return _divided(row, self.layout.height), _divided(key, self.layout.width)

    def _state_of(self, query: Query, key: Int32) -> Int32:
        return self._state(query, *self._block_of(query.row, key))

    def _state(self, query: Query, row: Int32, column: Int32) -> Int32:
        grid = self.layout.grid
        column = cutlass.min(column, grid.columns - 1)
        return Int32(as_array(state_at(self.call.scratch, grid, query, row, column))[0])


def _along_a_run(number: Any) -> Element:
    return Element(0, number, number)


def _moved(query: Query, key: Int32, element: Element) -> tuple[Query, Int32]:
    return query._replace(row=query.row + element.query), key + element.key


def _by_state(state: Int32, allowed: Uint32, everything: Uint32) -> Uint32:
    return choose(state == PARTIAL, allowed, choose(state == SHOWS, everything, 0))


def _divided(index: Int32, by: Divisor) -> Int32:
    product = Uint64(Uint32(2 * index)) * Uint64(Uint32(by.multiplier))
    return Int32(high_word(product) >> Uint32(by.shift))
