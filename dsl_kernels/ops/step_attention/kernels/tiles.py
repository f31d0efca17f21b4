"""One warp's tiles of the cache: which they are, their copies, and the products with them.

A warp works in rounds of 32 tiles. Each lane reads the mask for one of them, and the warp then
copies only those that have a visible key. A set of a round's tiles is a word with a bit for each.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from dsl_kernels.ops.attention.kernels.forward.softmax import Softmax
from dsl_kernels.ops.attention.kernels.scores import first_bits, hide
from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, lowest_bit, split_index
from dsl_kernels.ops.device.memory import global_pointer, load_vector, store_vector
from dsl_kernels.ops.device.tensor_cores import fragment, mma
from dsl_kernels.ops.device.tensor_cores.fragment import ITEM_SIZE
from dsl_kernels.ops.device.walk import Words
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.ops.step_attention.kernels.share import Share
from dsl_kernels.policy.step_attention.arguments import KEYS, MOST_STAGES

VECTOR = 8
"""The elements in 16 bytes."""


@dataclass(frozen=True)
class Tiles:
    share: Share
    slot: Int32

    @property
    def newest(self) -> Int32:
        """The first key of this warp's first tile. It is negative if the warp has no tile."""
        number = self.share.warp * cute.arch.grid_dim()[0] + self.share.split
        return (self.slot & -KEYS) - number * KEYS

    def key_of(self, first: Int32, tile: Int32 | int) -> Int32:
        """The first key of a tile, in the round whose first tile starts at key `first`."""
        return first - tile * (self.share.call.plan.warps * cute.arch.grid_dim()[0] * KEYS)

    def start_newest(self) -> Uint32:
        """Fills the stages without a look at the mask, and returns the tiles that they hold."""
        exists = self.key_of(self.newest, self.share.lane) >= 0
        started = Uint32(cute.arch.vote_ballot_sync(exists))
        started &= first_bits(self.share.call.plan.stages)
        self._fill_stages(self.newest, started)
        return started

    @cute.jit
    def load_mask(self, first: Int32) -> Words:
        """The mask's bytes for this lane's tile of a round."""
        mask, key = self.share.call.mask, self.key_of(first, self.share.lane)
        words = [Uint32(0x01010101)] * (KEYS // 4)
        if (mask.address != 0) & (key >= 0):
            start = mask.address + Int64(self.share.batch) * mask.batch_stride + Int64(key)
            words = load_vector(global_pointer(Uint32, start), KEYS // 4)
        return words

    @cute.jit
    def insert_new(self) -> None:
        """The warp with the newest tile writes the new key and value to it, and to the cache."""
        share, cache = self.share, self.share.call.cache
        self._await_oldest()
        column = share.lane * VECTOR
        if column < share.variant.size:
            for which in cutlass.range_constexpr(2):
                words = load_vector(_shared_words(share.heads.at(share.rows + which, column)), 4)
                place = self._tile(0, which).at(self.slot & (KEYS - 1), column)
                store_vector(_shared_words(place), words)
                row = self._row_in((cache.keys, cache.values)[which], self.slot)
                store_vector(global_pointer(Uint32, row + Int64(column * ITEM_SIZE)), words)

    @cute.jit
    def attend(self, started: Uint32, mask: Words, acc_o: cute.Tensor, softmax: Softmax) -> None:
        """Attends to all of the warp's tiles. `started` and `mask` are those of the first round."""
        first = self.newest
        visible = self._visible(first, mask)
        to_use = _with_keys(visible) | started
        to_copy = to_use ^ started
        while first >= 0:
            stage = Int32(0)
            while to_use != 0:
                self._await_oldest()
                self._use(
                    stage, Uint32(warp.from_lane(visible, lowest_bit(to_use))), acc_o, softmax
                )
                cute.arch.sync_warp()
                to_use, to_copy = _without_lowest(to_use), self._copy_next(first, to_copy, stage)
                stage = choose(stage + 1 < self.share.call.plan.stages, stage + 1, 0)
            first = self.key_of(first, WARP)
            if first >= 0:
                visible = self._visible(first, self.load_mask(first))
                to_use = _with_keys(visible)
                to_copy = self._fill_stages(first, to_use)

    def _visible(self, first: Int32, mask: Words) -> Uint32:
        """A bit for each key that counts, in this lane's tile of a round."""
        key, bits = self.key_of(first, self.share.lane), Uint32(0)
        for i, word in enumerate(mask):
            # The multiplication gathers four bytes of 0 or 1 into the word's top byte.
            bits |= (word * Uint32(0x01020408)) >> Uint32(24) << Uint32(4 * i)
        return bits & first_bits(choose(key >= 0, self.slot + 1 - key, 0))

    def _use(self, stage: Int32, visible: Uint32, acc_o: cute.Tensor, softmax: Softmax) -> None:
        share, dtype, lane = self.share, self.share.variant.dtype, self.share.lane
        # Each lane names a row for `ldmatrix`. Those past the last query repeat it.
        queries = mma.load_left(share.heads, cutlass.min(lane & 15, share.rows - 1) | lane & 16)
        scores = fragment.zeros(KEYS)
        mma.add_product_with_transpose(dtype, scores, queries, self._tile(stage, 0), lane)
        hide(scores, [[visible >> Uint32(fragment.first_column(lane))]] * 2)
        p = cute.make_fragment_like(scores, dtype)
        softmax.exponentiate(scores, softmax.raise_maxima(scores), p, acc_o)
        mma.add_product(dtype, acc_o, fragment.words_of(p), self._tile(stage, 1), lane)

    @cute.jit
    def _fill_stages(self, first: Int32, to_copy: Uint32) -> Uint32:
        for stage in cutlass.range(self.share.call.plan.stages, unroll=1):
            to_copy = self._copy_next(first, to_copy, stage)
        return to_copy

    @cute.jit
    def _copy_next(self, first: Int32, to_copy: Uint32, stage: Int32) -> Uint32:
        """Commits a group that copies the first of these tiles, if any. Returns the others."""
        if to_copy != 0:
            key, cache = self.key_of(first, lowest_bit(to_copy)), self.share.call.cache
            self._copy(self._row_in(cache.keys, key), self._tile(stage, 0))
            self._copy(self._row_in(cache.values, key), self._tile(stage, 1))
        cute.arch.cp_async_commit_group()
        return _without_lowest(to_copy)

    def _copy(self, start: Int64, tile: mma.Tile) -> None:
        """The lanes form a patch of whole sectors, which moves across the tile and then down."""
        vectors = tile.columns // VECTOR
        width = vectors & -vectors
        across, down = split_index(self.share.lane, width)
        into = tile._replace(address=tile.at(down, across * VECTOR))
        start += Int64((down * vectors + across) * (VECTOR * ITEM_SIZE))
        for row in range(0, KEYS, WARP // width):
            for column in range(0, tile.columns, width * VECTOR):
                source = start + (row * tile.columns + column) * ITEM_SIZE
                mma.start_copy(into.at(row, column), source, Int32(0), Boolean(True))

    @cute.jit
    def _await_oldest(self) -> None:
        """Waits for the oldest copy. Each stage has one group of copies outstanding."""
        for pending in cutlass.range_constexpr(MOST_STAGES):
            if self.share.call.plan.stages == pending + 1:
                cute.arch.cp_async_wait_group(pending)
        cute.arch.sync_warp()

    def _tile(self, stage: Int32 | int, which: int) -> mma.Tile:
        """A stage's keys for 0, and its values for 1."""
        tiles = mma.Tile(self.share.stages, self.share.variant.size)
        return tiles.from_row((2 * stage + which) * KEYS)

    def _row_in(self, cache: Int64, key: Int32) -> Int64:
        share, call = self.share, self.share.call
        head = Int64(share.batch) * Int64(call.key_heads) + Int64(share.key_head)
        row = head * Int64(call.cache.capacity) + Int64(key)
        return cache + row * (share.variant.size * ITEM_SIZE)


def _with_keys(visible: Uint32) -> Uint32:
    return Uint32(cute.arch.vote_ballot_sync(visible != 0))


def _without_lowest(tiles: Uint32) -> Uint32:
    return tiles & (tiles - Uint32(1))


def _shared_words(address: Int32) -> cute.Pointer:
    return cute.make_ptr(Uint32, address, cute.AddressSpace.smem)
