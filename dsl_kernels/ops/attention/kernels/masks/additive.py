"""A tensor of floats that is added to the scores."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Uint16, Uint32, cute

from dsl_kernels.ops.attention.kernels.backward.tiling import Tiling
from dsl_kernels.ops.attention.kernels.call import Query, Variant
from dsl_kernels.ops.attention.kernels.masks import faint
from dsl_kernels.ops.attention.kernels.masks.base import PARTIAL, Place
from dsl_kernels.ops.attention.kernels.masks.dense import DenseMask
from dsl_kernels.ops.attention.kernels.masks.faint import FaintTiles, MeasureGaps
from dsl_kernels.ops.attention.kernels.masks.gather import GatherMask
from dsl_kernels.ops.device import elements
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.launch import placeholder
from dsl_kernels.ops.device.memory import global_pointer, load_vector, prefetch
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.attention.arguments import AdditiveArguments

_LINE_BITS = 1024


@dataclass(frozen=True)
class AdditiveMask(DenseMask):
    """-inf hides a key. `faint.py` decides whether large finite values hide a whole tile."""

    adds_to_scores: ClassVar[bool] = True

    @classmethod
    def placeholder(cls, variant: Variant) -> Any:
        return placeholder(AdditiveArguments)

    @property
    def addend(self) -> type[cutlass.Numeric]:
        return elements.FLOATS[self.variant.rung.mask]

    @property
    def storage(self) -> type[cutlass.Numeric]:
        return Uint32 if self.addend.width == 32 else Uint16

    def classify(self, words: list[Uint32]) -> tuple[Uint32, Uint32]:
        visible, plain = Uint32(0), Uint32(0)
        for i, value in enumerate(self._values(words)):
            visible |= choose(value == -math.inf, Uint32(0), 1 << i)
            plain |= choose(value == 0, Uint32(1 << i), 0)
        return visible, plain

    @cute.jit
    def launch_first(self, stream: CUstream) -> None:
        if self.call.mask.gather.source != 0:
            GatherMask(type(self), self.variant).launch(self.call, stream)

    def launch_after_prepare(self, stream: CUstream) -> None:
        MeasureGaps(type(self), self.variant).launch(self.call, stream)

    def flags(self, words: list[Uint32]) -> Int32:
        return faint.flags(self._values(words))

    def keep(
        self, queries: list[Query], key: Int32, runs: list[list[Uint32]], thread: Int32
    ) -> None:
        for query, words in zip(queries, runs, strict=True):
            FaintTiles(self).keep_peak(query, key, self._values(words), thread)

    def bias(self, query: Query, key: Int32) -> Float32:
        return Float32(self.element(self.row_pointer(query), key).bitcast(self.addend))

    @cute.jit
    def prefetch_tile(self, first: Query, tile: Int32) -> None:
        height, width = self.variant.query_tile, self.variant.key_tile
        rows = cutlass.min(self.layout.queries, height)
        for down in cutlass.range(cute.arch.lane_idx(), rows, WARP, unroll=1):
            row = self.row_pointer(first._replace(row=first.row + down))
            for across in cutlass.range_constexpr(0, width, _LINE_BITS // self.addend.width):
                prefetch(self.element_pointer(row, tile * width + across))

    def addend_words(self, columns: int) -> int:
        return columns // 2 * self.addend.width // 32

    @cute.jit
    def addends(
        self, queries: list[Query], key: Int32, columns: cutlass.Constexpr[int]
    ) -> list[Uint32]:
        rows = [self.row_pointer(query) for query in queries]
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
    def transposed_addends(self, place: Place) -> list[Uint32]:
        columns = Tiling(self.variant).score_columns
        words = [Uint32(0)] * self.addend_words(columns)
        if cutlass.const_expr(self.addend.width == 16):
            runs = place.runs(columns)
            rows, key = [self.row_pointer(query) for query, _ in runs], runs[0][1]
            whole = (self.call.problem.kv_len & 7) == 0
            if cute.arch.vote_all_sync(self.adjacent_and_aligned(rows, 16) & whole):
                words = self._read_and_transpose(rows, key, place.thread)
            else:
                words = self._read_elements(place, columns)
        else:
            words = self._read_elements(place, columns)
        return words

    def _read_and_transpose(
        self, rows: list[cute.Pointer], key: Int32, lane: Int32
    ) -> list[Uint32]:
        key = cutlass.min(key, self.call.problem.kv_len - 8)
        runs = [self._read_vectors(row + key, 4) for row in rows]
        return [word for run in runs for word in fragment.from_runs_across(run, lane)]

    def _read_elements(self, place: Place, columns: int) -> list[Uint32]:
        pairs = place.elements(columns // 2)
        read = [self.element(self.row_pointer(query), key) for query, key in pairs]
        return elements.pack(read, self.addend.width)

    def read_ahead(self, place: Place) -> Uint32:
        """Only prefetches into L2, since holding the values would take too many registers."""
        for query, key in place.runs(Tiling(self.variant).score_columns):
            prefetch(self.element_pointer(self.row_pointer(query), key))
        return Uint32(0)

    @cute.jit
    def tile_state(self, first: Query, tile: Int32) -> Int32:
        """All tiles count as partial in a call where classifying them is not worth the launches."""
        state = Int32(PARTIAL)
        if self.call.plan.prepares != 0:
            state = FaintTiles(self).state(self.number_at(first, tile))
        return state

    def _read_pair(self, start: cute.Pointer) -> list[Uint32]:
        return load_vector(global_pointer(Uint32, start.toint()), self.addend.width // 16)

    def _values(self, words: list[Uint32]) -> list[Float32]:
        return elements.to_float32(words, self.addend)
