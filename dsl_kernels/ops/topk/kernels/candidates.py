"""Chooses groups by their best keys, and then filters their elements down to a short list.

The elements of the chosen groups are *candidates*. An entry *passes* a bound if it is less than or
equal to the bound, and the candidates that pass are *survivors*.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, Uint32, Uint64, cute

from dsl_kernels.ops.device.bits import choose, high_word, highest_bit
from dsl_kernels.ops.device.histogram import Window
from dsl_kernels.ops.device.memory import as_array, count_up, load_vector
from dsl_kernels.ops.topk.kernels.groups import NO_KEY, GroupedRow
from dsl_kernels.ops.topk.kernels.workspace import Workspace

_GATHERS_IN_FLIGHT, _KEY_LOADS_IN_FLIGHT = 2, 4
_LINE_VECTORS = 8


class _Listed(NamedTuple):
    """What one thread has listed: its best and worst key, and its latest slot."""

    best: Uint32
    worst: Uint32
    slot: Int32


@dataclass(frozen=True)
class GroupBests:
    """Each group's best key, in shared or global memory. A thread takes four at a time."""

    row: GroupedRow
    keys: cute.Pointer
    space: Workspace

    @cute.jit
    def own_best(self) -> Uint32:
        best = Uint32(NO_KEY)
        start, stop, step = self._share()
        for first in cutlass.range(start, stop, _KEY_LOADS_IN_FLIGHT * step, unroll=1):
            firsts = [first + i * step for i in range(_KEY_LOADS_IN_FLIGHT)]
            loaded = [self._keys(choose(each < stop, each, first)) for each in firsts]
            best = cutlass.min(best, *(key for keys in loaded for key in keys))
        return best

    @cute.jit
    def tally(self, window: Window) -> None:
        start, stop, step = self._share()
        for first in cutlass.range(start, stop, step, unroll=1):
            entries = self._entries(first)
            for i in cutlass.range_constexpr(4):
                window.tally(entries[i])

    @cute.jit
    def choose(self, bound: Uint64) -> Int32:
        """Lists the groups that pass `bound`, in any order, and returns their count."""
        space, chosen = self.space, as_array(self.space.chosen_groups)
        start, stop, step = self._share()
        for first in cutlass.range(start, stop, step, unroll=1):
            passes = [entry <= bound for entry in self._entries(first)]
            count = sum(Int32(passed) for passed in passes)
            if count > 0:
                slot = count_up(space.group_count, count)
                for i in cutlass.range_constexpr(4):
                    if passes[i]:
                        chosen[slot] = first + i
                    slot += Int32(passes[i])
        cute.arch.sync_threads()
        return as_array(space.group_count)[0]

    def _share(self) -> tuple[Int32, Int32, Int32]:
        return self.space.thread * 4, self.row.groups, self.space.threads * 4

    def _keys(self, first: Int32) -> list[Uint32]:
        keys = load_vector(self.keys + first, 4)
        return [keys[0], *(choose(first + i < self.row.groups, keys[i], NO_KEY) for i in (1, 2, 3))]

    def _entries(self, first: Int32) -> list[Uint64]:
        return [self.row.group_entry(key, first + i) for i, key in enumerate(self._keys(first))]


@dataclass(frozen=True)
class Candidates:
    """The elements of the chosen groups, read again through the cache, and the loose ones."""

    row: GroupedRow
    groups: Int32
    loose: Uint64
    space: Workspace

    @cute.jit
    def prefetch(self) -> None:
        """Prefetches the candidates all at once, since in a long row they have left the cache."""
        row, space = self.row, self.space
        start = space.threads * _GATHERS_IN_FLIGHT + space.thread * _LINE_VECTORS
        if 1 << row.group_bits >= _LINE_VECTORS:
            for slot in cutlass.range(start, self._slots, space.threads * _LINE_VECTORS, unroll=1):
                row.prefetch(cutlass.min(self._vector(slot), row.vectors - 1))

    @cute.jit
    def tally(self, window: Window) -> None:
        row, order = self.row, self.row.row.order
        window.tally(self.loose)
        for slot in cutlass.range(self.space.thread, self._slots, self.space.threads, unroll=1):
            vector = self._vector(slot)
            if vector < row.vectors:
                elements = order.elements(row.words(vector))
                for i in cutlass.range_constexpr(order.per_vector):
                    window.tally(row.entry(order.key(elements[i]), row.first_index(vector) + i))

    @cute.jit
    def collect(self, bound: Uint64) -> tuple[Uint32, Uint32]:
        """Appends the candidates that pass `bound` to the list of survivors.

        If the list overflows, this stops early, and the survivor count is left above `room`.
        Returns the best and worst key that this thread listed.
        """
        row, order, space = self.row, self.row.row.order, self.space
        listed = self._offer(self.loose, bound, _Listed(Uint32(NO_KEY), Uint32(0), Int32(0)))
        slot = space.thread
        while (slot < self._slots) & (listed.slot < space.room):
            vectors = [self._vector(slot + i * space.threads) for i in range(_GATHERS_IN_FLIGHT)]
            loaded = [row.words(cutlass.min(vector, row.vectors - 1)) for vector in vectors]
            slot += space.threads * _GATHERS_IN_FLIGHT
            for i in cutlass.range_constexpr(_GATHERS_IN_FLIGHT):
                mask = self._contenders(vectors[i], loaded[i], bound)
                while mask != 0:
                    bit = highest_bit(mask)
                    mask ^= Uint32(1) << Uint32(bit)
                    key = order.key(order.element(loaded[i], bit))
                    entry = row.entry(key, row.first_index(vectors[i]) + bit)
                    listed = self._offer(entry, bound, listed)
        return listed.best, listed.worst

    def _contenders(self, vector: Int32, words: list[Uint32], bound: Uint64) -> Uint32:
        """Returns a mask of the vector's elements that may pass `bound`.

        Past the bound's index only strictly better keys can pass, which rejects a long run of ties
        cheaply.
        """
        order, (key, last) = self.row.row.order, self.row.unpack(bound)
        past = Uint32(self.row.first_index(vector) > last)
        everything = Uint32((1 << order.per_vector) - 1)
        limit = key - past
        mask = choose(order.may_need_nans(limit), everything, order.contenders(words, limit))
        return choose((vector < self.row.vectors) & (key >= past), mask, 0)

    @cute.jit
    def _offer(self, entry: Uint64, bound: Uint64, listed: _Listed) -> _Listed:
        survivors, key = as_array(self.space.survivors), high_word(entry)
        if entry <= bound:
            slot = count_up(self.space.survivor_count)
            if slot < self.space.room:
                survivors[slot] = entry
            listed = _Listed(cutlass.min(listed.best, key), cutlass.max(listed.worst, key), slot)
        return listed

    @property
    def _slots(self) -> Int32:
        return self.groups << self.row.group_bits

    def _vector(self, slot: Int32) -> Int32:
        """The number of the vector in `slot`, or `row.vectors` (out of range) for an empty slot."""
        bits = self.row.group_bits
        listed = cutlass.min(slot >> bits, self.groups - 1)
        group = as_array(self.space.chosen_groups)[listed]
        return choose(slot < self._slots, group << bits | slot & (1 << bits) - 1, self.row.vectors)
