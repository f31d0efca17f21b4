"""The `team` family, for short rows and k up to 32: a team of lanes holds a row in registers.

Each lane finds its best element. The k-th best of those is a bound on the row's k-th best, and few
elements pass that bound. The team sorts the elements that pass, one per lane. If more pass than the
team has lanes, as happens with ties, it merges them in one batch at a time, so no input can
overflow a buffer.
"""

from dataclasses import dataclass
from typing import TypeAlias

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint16, Uint32, Uint64, cute

from dsl_kernels.ops.device import elements, warp
from dsl_kernels.ops.device.bits import choose, high_word, highest_bit, join
from dsl_kernels.ops.device.launch import await_previous_kernel
from dsl_kernels.ops.device.memory import as_array
from dsl_kernels.ops.topk.kernels.order import WordOrder
from dsl_kernels.ops.topk.kernels.rows import Row, locate_results, locate_row
from dsl_kernels.policy.strided_rows import Layout

THREADS = 128
_LOOK_AHEAD = 4
"""How many batches are fetched at once, so that a long run of losing ties is skipped quickly."""

Entry: TypeAlias = Uint32 | Uint64
"""A key in the high bits and an index in the low bits, so that one comparison orders by both."""


@dataclass(frozen=True)
class TeamTopK:
    order: WordOrder
    lanes: int
    per_lane: int
    early: bool

    @property
    def per_load(self) -> int:
        return min(self.per_lane, self.order.per_vector)

    @cute.jit
    def __call__(
        self, source: Int64, values: Int64, indices: Int64, layout: Layout, stream: CUstream
    ) -> None:
        blocks = (layout.rows - 1) // (THREADS // self.lanes) + 1
        self.kernel(source, values, indices, layout).launch(
            grid=blocks, block=THREADS, stream=stream, use_pdl=self.early
        )

    @cute.kernel
    def kernel(self, source: Int64, values: Int64, indices: Int64, layout: Layout) -> None:
        thread = Uint32(cute.arch.thread_idx()[0])
        team, lane = Int32(thread // self.lanes), Int32(thread % self.lanes)
        wanted = cute.arch.block_idx()[0] * (THREADS // self.lanes) + team
        # A team past the last row repeats that row, because the whole warp must run the shuffles.
        number = cutlass.min(wanted, layout.rows - 1)
        row = locate_row(self.order, source, layout, number, layout.step)
        await_previous_kernel(self.early)

        if cutlass.const_expr(self.per_lane == 1):
            entry = warp.sort(self.fetch(row, lane), lane, self.lanes)
        else:
            room = self.lanes * self.per_lane
            slots = as_array(cute.arch.alloc_smem(Uint16, THREADS * self.per_lane) + team * room)
            words = self.load(row, lane)
            bests = warp.sort(self.order.best_number_key(words), lane, self.lanes)
            bound = warp.from_lane(bests, layout.k - 1, self.lanes)
            count = self.list_contenders(words, bound, layout.k, slots, lane)
            entry = self.best_listed(row, slots, count, layout.k, lane)

        if (lane < layout.k) & (wanted == number):
            results = locate_results(row, values, indices, layout, number)
            results.write(lane, *self.unpack(entry))

    def index_of(self, lane: Int32, position: Int32 | int) -> Int32:
        """The index of the element at `position` in `lane`. Adjacent lanes load adjacent bytes."""
        within = position & (self.per_load - 1)
        return (position - within) * self.lanes + lane * self.per_load + within

    @cute.jit
    def load(self, row: Row, lane: Int32) -> list[Uint32]:
        """This lane's part of the row, padded to a fixed length."""
        order, per_load = self.order, self.per_load
        words_per_load = per_load // order.per_word
        words = cute.make_rmem_tensor(self.per_lane // order.per_word, Uint32)
        words.fill(order.padding_word)
        size = order.width // 8
        misfit = (Int32(row.address) | row.length * size) & (per_load * size - 1)
        if (misfit == 0) & (row.step == 1):
            dense = Row(order, row.address, row.length, 1)
            for load in cutlass.range_constexpr(self.per_lane // per_load):
                first = self.index_of(lane, load * per_load)
                if first < row.length:
                    loaded = dense.words(first, per_load)
                    for i in cutlass.range_constexpr(words_per_load):
                        words[load * words_per_load + i] = loaded[i]
        else:
            words.store(self.load_singly(row, lane))
        return [Uint32(words[i]) for i in range(cute.size(words))]

    def load_singly(self, row: Row, lane: Int32) -> cute.TensorSSA:
        padding = self.order.padding_word >> (32 - self.order.width)
        indices = [self.index_of(lane, position) for position in range(self.per_lane)]
        bits = [
            choose(i < row.length, row.bits(cutlass.min(i, row.length - 1)), padding)
            for i in indices
        ]
        packed = elements.pack(bits, self.order.width)
        words = cute.make_rmem_tensor(len(packed), Uint32)
        for i, word in enumerate(packed):
            words[i] = word
        return words.load()

    @cute.jit
    def list_contenders(
        self, words: list[Uint32], bound: Uint32, k: Int32, slots: cute.Tensor, lane: Int32
    ) -> Int32:
        """Lists the lane and position of each element that passes. Returns the team's count."""
        per_mask = 32 // self.order.per_word
        masks = [
            self.order.contenders(words[i : i + per_mask], bound)
            for i in range(0, len(words), per_mask)
        ]
        # If NaNs are needed to fill the k results, the earliest NaNs are chosen, and those lie
        # among the row's first k elements.
        early = self.order.may_need_nans(bound) & (self.index_of(lane, 0) < k)
        masks[0] |= choose(early, Uint32((1 << self.per_load) - 1), 0)
        own = sum(Int32(cute.arch.popc(mask)) for mask in masks)
        end = warp.running_sum(own, self.lanes)
        slot = end - own
        for part in cutlass.range_constexpr(len(masks)):
            mask = masks[part]
            while mask != 0:
                bit = highest_bit(mask)
                slots[slot] = Uint16(lane * self.per_lane + part * 32 + bit)
                mask ^= Uint32(1) << Uint32(bit)
                slot += 1
        cute.arch.sync_warp()
        return warp.from_lane(end, self.lanes - 1, self.lanes)

    @cute.jit
    def best_listed(
        self, row: Row, slots: cute.Tensor, count: Int32, k: Int32, lane: Int32
    ) -> Entry:
        """The best listed elements, in order by lane."""
        best = warp.sort(self.fetch_listed(row, slots, count, lane), lane, self.lanes)
        done = Int32(self.lanes)
        while cute.arch.vote_any_sync(done < count):
            starts = range(0, _LOOK_AHEAD * self.lanes, self.lanes)
            batches = [
                self.fetch_listed(row, slots, count, done + start + lane) for start in starts
            ]
            last = warp.from_lane(best, k - 1, self.lanes)
            if cute.arch.vote_any_sync(batches[0] < last):
                batch = warp.sort(batches[0], lane, self.lanes)
                best = warp.merge_least(best, batch, lane, self.lanes)
            ahead = cute.arch.vote_any_sync(cutlass.min(batches[1:]) < last)
            done += choose(ahead, Int32(self.lanes), _LOOK_AHEAD * self.lanes)
        return best

    def fetch_listed(self, row: Row, slots: cute.Tensor, count: Int32, slot: Int32) -> Entry:
        listed = Uint32(slots[cutlass.min(slot, count - 1)])
        index = self.index_of(Int32(listed // self.per_lane), Int32(listed % self.per_lane))
        return self.fetch(row, choose(slot < count, index, row.length))

    def fetch(self, row: Row, index: Int32) -> Entry:
        """The entry for `index`. Past the row's end, it is padding that sorts after all others.

        Reading the element again through the cache is cheaper than indexing registers at run time.
        """
        key = self.order.key(row.bits(cutlass.min(index, row.length - 1)))
        return self.pack(choose(index < row.length, key, 0xFFFFFFFF), Uint32(index))

    def pack(self, key: Uint32, index: Uint32) -> Entry:
        return join(key, index) if self.order.width == 32 else key << Uint32(16) | index

    def unpack(self, entry: Entry) -> tuple[Uint32, Int32]:
        if self.order.width == 32:
            return high_word(entry), Int32(entry)
        return entry >> Uint32(16), Int32(entry & Uint32(0xFFFF))
