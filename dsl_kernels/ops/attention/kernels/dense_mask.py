"""Masks that are tensors. They are read afresh on every call, and never past their ends."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import cutlass
from cutlass import Float32, Int32, Int64, Uint8, Uint16, Uint32, cute

from dsl_kernels.ops.attention.kernels import fragment
from dsl_kernels.ops.attention.kernels.call import Query, Variant, offset_of
from dsl_kernels.ops.attention.kernels.mask import (
    HIDES,
    PARTIAL,
    PREPARE_THREADS,
    SHOWS,
    Mask,
    plane_of,
    state_at,
)
from dsl_kernels.ops.device.bits import choose, split_index
from dsl_kernels.ops.device.launch import placeholder
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.attention_launch import QUERY_TILE, DenseLayout

RUN = 16
"""Keys that one thread reads at once."""

_ADDENDS = {"bfloat16": cutlass.BFloat16, "float16": cutlass.Float16, "float32": Float32}


@dataclass(frozen=True)
class DenseMask(Mask):
    """What boolean and additive masks share: reading runs of keys, and sorting tiles by them."""

    @classmethod
    def placeholder(cls, variant: Variant) -> Any:
        return Int64(0), placeholder(DenseLayout)

    @property
    def layout(self) -> DenseLayout:
        return self.call.mask[1]

    @property
    def storage(self) -> type[cutlass.Numeric]:
        raise NotImplementedError

    def classify(self, words: list[Uint32]) -> tuple[Uint32, Uint32]:
        """For a run, the bits of the keys that show, and of those that keep their score."""
        raise NotImplementedError

    def keep(self, query: Query, key: Int32, visible: Uint32) -> None:
        """Stores what `tile_bits` will need of a run in a partial tile."""

    def prepare_blocks(self) -> Int32:
        return self.layout.grid.size

    @cute.jit
    def prepare(self, block: Int32, thread: Int32) -> None:
        """A block sorts one tile."""
        grid, runs = self.layout.grid, self.variant.key_tile // RUN
        column, row, head, batch = split_index(block, grid.columns, grid.rows, grid.heads)
        key = (column * runs + (thread & (runs - 1))) * RUN
        first, step = row * QUERY_TILE + Int32(Uint32(thread) // runs), PREPARE_THREADS // runs
        queries = [Query(batch, head, first + i) for i in range(0, QUERY_TILE, step)]
        found = [self.classify(words) for words in self.read_runs(queries, key)]

        state = Int32(0)
        for i in cutlass.range_constexpr(len(found)):
            state |= choose(found[i][0] != 0, Int32(SHOWS), 0)
            state |= choose(found[i][1] != 0xFFFF, Int32(HIDES), 0)
        state = _or_across_block(state, thread)
        slot = as_array(state_at(self.call.scratch, grid, queries[0], row, column))
        if thread == 0:
            slot[0] = Uint8(state)
        if state == PARTIAL:
            for i in cutlass.range_constexpr(len(found)):
                self.keep(queries[i], key, found[i][0])

    def tile_state(self, first: Query, tile: Int32) -> Int32:
        row = Int32(Uint32(first.row) // QUERY_TILE)
        return Int32(as_array(state_at(self.call.scratch, self.layout.grid, first, row, tile))[0])

    def run_bits(self, query: Query, key: Int32) -> Uint32:
        return self.classify(self.read_runs([query], key)[0])[0]

    def row_pointer(self, query: Query) -> cute.Pointer:
        row = cutlass.min(query.row, self.layout.queries - 1)
        offset = offset_of(self.layout.strides, query.batch, query.head, row)
        return global_pointer(self.storage, self.call.mask[0]) + offset

    def adjacent_and_aligned(self, rows: list[cute.Pointer], size: int) -> cutlass.Boolean:
        low_bits = Int32(0)
        for row in rows:
            low_bits |= Int32(row.toint())
        return (self.layout.key_stride == 1) & ((low_bits & (size - 1)) == 0)

    def element(self, row: cute.Pointer, key: Int32) -> cutlass.Numeric:
        """Past the last key it is read again, which changes no tile's state."""
        key = cutlass.min(key, self.call.problem.kv_len - 1)
        return self.storage(as_array(row + Int64(Uint32(key)) * self.layout.key_stride)[0])

    @cute.jit
    def read_runs(self, queries: list[Query], key: Int32) -> list[list[Uint32]]:
        """The words of a run from each query's row."""
        rows = [self.row_pointer(query) for query in queries]
        count = RUN * self.storage.width // 32
        words = [[Uint32(0)] * count for _ in rows]
        if self.adjacent_and_aligned(rows, 16) & (key + RUN <= self.call.problem.kv_len):
            words = [self._read_vectors(row + key, count) for row in rows]
        else:
            words = [self._read_singly(row, key, RUN) for row in rows]
        return words

    def _read_vectors(self, start: cute.Pointer, count: int) -> list[Uint32]:
        words = global_pointer(Uint32, start.toint())
        return [word for i in range(0, count, 4) for word in load_vector(words + i, 4)]

    def _read_singly(self, row: cute.Pointer, key: Int32, count: int) -> list[Uint32]:
        width = self.storage.width
        words = [Uint32(0)] * (count * width // 32)
        for i in range(count):
            words[i * width // 32] |= Uint32(self.element(row, key + i)) << Uint32(i * width % 32)
        return words


@dataclass(frozen=True)
class BooleanMask(DenseMask):
    """Partial tiles are packed into bits, which every head that shares the mask then reads."""

    @property
    def storage(self) -> type[cutlass.Numeric]:
        return Uint8

    def classify(self, words: list[Uint32]) -> tuple[Uint32, Uint32]:
        visible = Uint32(0)
        for i, word in enumerate(words):
            low = Uint32(0x7F7F7F7F)
            nonzero = ((word & low) + low | word) & Uint32(0x80808080)
            # The product gathers the four bytes' top bits in the top four.
            visible |= (nonzero * Uint32(0x00204081)) >> Uint32(28) << Uint32(4 * i)
        return visible, visible

    @cute.jit
    def keep(self, query: Query, key: Int32, visible: Uint32) -> None:
        slot = as_array(global_pointer(Uint16, self._bits_address(query, key)))
        if query.row < self.layout.queries:
            slot[0] = Uint16(visible)

    def tile_bits(self, query: Query, tile: Int32, first_column: Int32) -> list[Uint32]:
        start = global_pointer(Uint32, self._bits_address(query, tile * self.variant.key_tile))
        words = load_vector(start, self.variant.key_tile // 32)
        return [word >> Uint32(first_column) for word in words]

    def _bits_address(self, query: Query, key: Int32) -> Int64:
        grid, queries = self.layout.grid, self.layout.queries
        row = plane_of(grid, query) * Int64(queries) + Int64(cutlass.min(query.row, queries - 1))
        offset = row * Int64(grid.columns * (self.variant.key_tile // 8)) + Int64(key >> 3)
        return self.call.scratch + self.call.plan.data_offset + offset


@dataclass(frozen=True)
class AdditiveMask(DenseMask):
    """Only -inf hides a key. A large finite value cannot: it is all that some rows have."""

    adds_to_scores: ClassVar[bool] = True

    @property
    def addend(self) -> type[cutlass.Numeric]:
        return _ADDENDS[self.variant.mask]

    @property
    def storage(self) -> type[cutlass.Numeric]:
        return Uint32 if self.addend.width == 32 else Uint16

    def classify(self, words: list[Uint32]) -> tuple[Uint32, Uint32]:
        visible, plain = Uint32(0), Uint32(0)
        for i, value in enumerate(self._values(words)):
            visible |= choose(value == -math.inf, Uint32(0), 1 << i)
            plain |= choose(value == 0, Uint32(1 << i), 0)
        return visible, plain

    def addend_words(self, columns: int) -> int:
        return columns // 2 * self.addend.width // 32

    @cute.jit
    def addends(
        self, queries: list[Query], key: Int32, columns: cutlass.Constexpr[int]
    ) -> list[Uint32]:
        rows = [self.row_pointer(query) for query in queries]
        words = [Uint32(0)] * self.addend_words(columns)
        if cutlass.const_expr(self.addend.width == 16 and columns >= 32):
            whole = (self.call.problem.kv_len & 7) == 0
            if cute.arch.vote_all_sync(self.adjacent_and_aligned(rows, 16) & whole):
                words = self._read_and_trade(rows, key, columns)
            else:
                words = self._read_own(rows, key, columns)
        else:
            words = self._read_own(rows, key, columns)
        return words

    def _read_and_trade(self, rows: list[cute.Pointer], key: Int32, columns: int) -> list[Uint32]:
        """Each lane of a quad reads eight keys, which takes a quarter of the loads."""
        lane, last = key >> 1 & 3, self.call.problem.kv_len - 8
        starts = [cutlass.min((key & -8) + 8 * lane + run, last) for run in range(0, columns, 32)]
        runs = [[self._read_vectors(row + start, 4) for row in rows] for start in starts]
        traded = [[fragment.transposed_in_quad(words, lane) for words in run] for run in runs]
        return [word for run in traded for pair in zip(*run, strict=True) for word in pair]

    @cute.jit
    def _read_own(
        self, rows: list[cute.Pointer], key: Int32, columns: cutlass.Constexpr[int]
    ) -> list[Uint32]:
        pairs = range(0, columns // 2, 2)
        places = [(rows[fragment.row_of(pair)], fragment.column_of(pair)) for pair in pairs]
        words = [Uint32(0)] * self.addend_words(columns)
        inside = key + fragment.column_of(columns // 2 - 1) < self.call.problem.kv_len
        if self.adjacent_and_aligned(rows, self.addend.width // 4) & inside:
            words = [word for row, at in places for word in self._read_pair(row + key + at)]
        else:
            words = [word for row, at in places for word in self._read_singly(row, key + at, 2)]
        return words

    def add_to(self, scores: cute.Tensor, addends: list[Uint32]) -> None:
        for position, value in enumerate(self._values(addends)):
            scores[position] += value

    @cute.jit
    def tile_state(self, first: Query, tile: Int32) -> Int32:
        """A small call is not worth a launch to find tiles to skip."""
        state = Int32(PARTIAL)
        if self.call.plan.prepares != 0:
            state = DenseMask.tile_state(self, first, tile)
        return state

    def _read_pair(self, start: cute.Pointer) -> list[Uint32]:
        return load_vector(global_pointer(Uint32, start.toint()), self.addend.width // 16)

    def _values(self, words: list[Uint32]) -> list[Float32]:
        if self.addend.width == 32:
            return [word.bitcast(Float32) for word in words]
        halves = [Uint16(word >> Uint32(shift)) for word in words for shift in (0, 16)]
        return [half.bitcast(self.addend).to(Float32) for half in halves]


@cute.jit
def _or_across_block(value: Int32, thread: Int32) -> Int32:
    warps = PREPARE_THREADS // WARP
    posted = as_array(cute.arch.alloc_smem(Int32, warps))
    value = cute.arch.warp_redux_sync(value, "or")
    if thread & (WARP - 1) == 0:
        posted[thread >> 5] = value
    cute.arch.sync_threads()
    return cute.arch.warp_redux_sync(posted[thread & (warps - 1)], "or")
