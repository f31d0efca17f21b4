"""What a block of either pass does with each of its windows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint8, cute

from dsl_kernels.ops.attention.kernels import rows
from dsl_kernels.ops.attention.kernels.call import ITEM_SIZE, Query, keys_in_reach, offset_of
from dsl_kernels.ops.attention.kernels.scores import Scoring, product
from dsl_kernels.ops.device.bits import choose, split_index
from dsl_kernels.ops.device.tensor_cores import fragment, mma
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.attention.arguments import WINDOW, RowStrides

THREADS = WINDOW // mma.STEP * WARP
STAGES = 2
CARVEOUT = 85
"""The percentage of L1 that is shared memory. The rest caches the mask."""


class Operand(NamedTuple):
    """One of q, k, v, the output and their gradients."""

    address: Int64
    strides: RowStrides
    length: Int32
    size: Int32


def operands_of(call: Any) -> list[Operand]:
    problem = call.problem
    return [
        Operand(call.query, problem.query, problem.q_len, problem.head_dim),
        Operand(call.key, problem.key, problem.kv_len, problem.head_dim),
        Operand(call.value, problem.value, problem.kv_len, problem.value_dim),
    ]


def tile_bytes(columns: int) -> int:
    return WINDOW * mma.row_bytes(columns)


class Place(NamedTuple):
    """The position of a thread's fragment of scores: the query and key of its first element."""

    query: Query
    key: Int32

    @property
    def queries(self) -> list[Query]:
        return [self.query, self.query._replace(row=self.query.row + 8)]

    def elements(self, count: int) -> list[tuple[Query, Int32]]:
        queries = self.queries
        return [
            (queries[fragment.row_of(i)], self.key + fragment.column_of(i)) for i in range(count)
        ]


@dataclass(frozen=True)
class Block:
    scoring: Scoring
    head: Int32
    first: Int32
    step: Int32
    """The block's first window, and the distance to its next."""
    thread: Int32
    shared: Int32

    @classmethod
    def of(cls, scoring: Scoring) -> "Block":
        heads = scoring.call.problem.heads
        head, first = split_index(cute.arch.block_idx()[0], heads)
        step = split_index(cute.arch.grid_dim()[0], heads)[1]
        shared = Int32(cute.arch.get_dyn_smem(Uint8, alignment=16).toint())
        return cls(scoring, head, first, step, cute.arch.thread_idx()[0], shared)

    @property
    def lane(self) -> Int32:
        return self.thread & (WARP - 1)

    @property
    def first_row(self) -> Int32:
        """The first of this warp's 16 rows."""
        return (self.thread >> 5) * mma.STEP

    def place(self, window: Int32) -> Place:
        query = Query(window, self.head, fragment.first_row(self.thread))
        return Place(query, fragment.first_column(self.thread))

    @cute.jit
    def for_each_window(
        self, operands: cutlass.Constexpr[Sequence[Operand]], visit: cutlass.Constexpr[Callable]
    ) -> None:
        """Calls `visit(place, tiles, bias)`, with a tile for each operand."""
        batch, stage, bias = self.scoring.call.problem.batch, Int32(0), fragment.empty(WINDOW)
        self._start_copies(operands, self.first, stage)
        self._read_bias(bias, self.first)
        for window in cutlass.range(self.first, batch, self.step, unroll=1):
            cute.arch.cp_async_wait_group(0)
            cute.arch.sync_threads()
            following = window + self.step
            if following < batch:
                self._start_copies(operands, following, stage ^ 1)
            visit(self.place(window), self._tiles(len(operands), stage), bias)
            if (following < batch) & ~self.scoring.mask.is_shared_by_batch():
                self._read_bias(bias, following)
            stage ^= 1

    def scores(self, queries: mma.Tile, keys: mma.Tile, bias: cute.Tensor) -> cute.Tensor:
        """S = scale * Q @ K.T + bias"""
        scores = self.own_rows_times_transpose(queries, keys)
        for position in range(cute.size(scores)):
            scores[position] = product(scores[position], self.scoring.call.scale) + bias[position]
        return scores

    def own_rows_times_transpose(self, left: mma.Tile, right: mma.Tile) -> cute.Tensor:
        result, own = (
            fragment.zeros(WINDOW),
            mma.load_left(left.from_row(self.first_row), self.lane),
        )
        mma.add_product_with_transpose(self.scoring.variant.dtype, result, own, right, self.lane)
        return result

    def write(self, into: Operand, place: Place, values: cute.Tensor) -> None:
        """Stores this warp's rows of `values`."""
        both = fragment.in_runs(values, self.scoring.variant.dtype, self.thread)
        for at, runs in zip(place.queries, both, strict=True):
            shape, column = (into.length, into.size), rows.RUN * (self.thread & 3)
            rows.write(into.address, into.strides, at, shape, column, runs)

    def _read_bias(self, bias: cute.Tensor, window: Int32) -> None:
        problem, mask = self.scoring.call.problem, self.scoring.mask
        for position, (query, key) in enumerate(self.place(window).elements(cute.size(bias))):
            is_in_reach = key < keys_in_reach(problem, query.row)
            bias[position] = choose(is_in_reach, mask.bias(query, key), -math.inf)

    def _tiles(self, count: int, stage: Int32) -> list[mma.Tile]:
        all_tiles = mma.Tile(self.shared, self.scoring.variant.width)
        return [all_tiles.from_row((stage * count + i) * WINDOW) for i in range(count)]

    def _start_copies(self, operands: Sequence[Operand], window: Int32, stage: Int32) -> None:
        """Rows and columns that are only padding become zeros."""
        lanes = self.scoring.variant.width // rows.RUN
        run, first = split_index(self.thread, lanes)
        for operand, tile in zip(operands, self._tiles(len(operands), stage), strict=True):
            for down in range(0, WINDOW, THREADS // lanes):
                row, column = first + down, run * rows.RUN
                at = window, self.head, cutlass.min(row, operand.length - 1)
                start = operand.address + offset_of(operand.strides, *at) * ITEM_SIZE
                is_inside = (row < operand.length) & (column < operand.size)
                mma.start_copy(tile.at(row, column), start, column, is_inside)
        cute.arch.cp_async_commit_group()
