"""The interface through which the kernels read a mask. The base class `Mask` hides nothing."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint8, Uint32, cute

from dsl_kernels.ops.attention.kernels.call import Query, Variant
from dsl_kernels.ops.device.memory import global_pointer
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.attention.arguments import COUNTER_BYTES, Grid

# A tile's state. With SHOWS alone it is full, with HIDES alone empty, and with both partial.
SHOWS, HIDES = 1, 2
PARTIAL = SHOWS | HIDES

PREPARE_THREADS = 256


class Place(NamedTuple):
    """The position of a transposed fragment in the backward: rows are keys, and columns queries."""

    query: Query
    key: Int32
    """The query and the key of the fragment's first element."""
    query_tile: Int32
    key_tile: Int32
    thread: Int32

    def element(self, position: int) -> tuple[Query, Int32]:
        return self.elements(position + 1)[position]

    def runs(self, columns: int) -> list[tuple[Query, Int32]]:
        """The query and first key of each of this thread's `fragment.runs_across`."""
        down, across = fragment.run_origin(self.thread & (WARP - 1))
        rows = [self.query.row + across + column for column in range(0, columns, 16)]
        return [(self.query._replace(row=row), self.key + down) for row in rows]

    def elements(self, count: int) -> list[tuple[Query, Int32]]:
        """Returns the query and the key of each of the fragment's first `count` positions.

        Equal indices are the same object, so a traced function reuses what it computes from them.
        """
        keys = [self.key, self.key + 8]
        columns = [fragment.column_of(position) for position in range(count)]
        queries = {i: self.query._replace(row=self.query.row + i) for i in dict.fromkeys(columns)}
        return [(queries[column], keys[fragment.row_of(i)]) for i, column in enumerate(columns)]


@dataclass(frozen=True)
class Mask:
    variant: Variant
    call: Any
    """The arguments of the forward or the backward launch."""

    adds_to_scores: ClassVar[bool] = False

    @classmethod
    def placeholder(cls, variant: Variant) -> Any:
        """Stands for `Call.mask` at compile time."""
        return (Int32(0),)

    def launch_first(self, stream: CUstream) -> None:
        """Starts any launch that must come before the mask is read."""

    def launch_after_prepare(self, stream: CUstream) -> None:
        """Starts any launch that needs the states of all tiles."""

    def prepare_blocks(self) -> Int32:
        return Int32(1)

    def prepare(self, block: Int32, thread: Int32) -> None:
        """Writes the tiles' states to scratch, in a launch before the main one."""

    def tile_state(self, first: Query, tile: Int32) -> Int32:
        """Returns the state of key tile `tile` for the query tile that starts at `first`."""
        return Int32(SHOWS)

    def tile_bits(self, query: Query, tile: Int32, first_column: Int32) -> list[Uint32]:
        """For one row of a partial tile, a bit for each visible key, 32 keys to a word.

        Each word is shifted down by `first_column`; only the thread's own columns must be right.
        """
        return [Uint32(0xFFFFFFFF)] * (self.variant.key_tile // 32)

    def run_bits(self, query: Query, key: Int32) -> Uint32:
        """Returns a visibility bit for each of the `RUN` keys that start at `key`."""
        return Uint32(0xFFFF)

    def is_shared_by_batch(self) -> cutlass.Boolean:
        return cutlass.Boolean(True)

    def is_one_row(self) -> cutlass.Boolean:
        """Whether all of a sequence's heads and queries have the same mask."""
        return cutlass.Boolean(True)

    def bias(self, query: Query, key: Int32) -> Float32:
        """What the mask adds to one score. That is -inf for a hidden key."""
        return Float32(0)

    def prefetch_tile(self, first: Query, tile: Int32) -> None:
        """Has a warp prefetch into L2 the partial tile that `addends` will read."""

    def addends(self, queries: list[Query], key: Int32, columns: int) -> list[Uint32]:
        """Reads what `add_to` adds to a fragment of scores whose first column is `key`."""
        return []

    def addend_words(self, columns: int) -> int:
        return 0

    def add_to(self, scores: cute.Tensor, addends: list[Uint32]) -> None:
        pass

    def transposed_bits(self, place: Place, ahead: Uint32) -> Uint32:
        """For the backward, in a partial tile: a bit for each visible score, at `Tiling.bit_of`."""
        return Uint32(0xFFFFFFFF)

    def transposed_addends(self, place: Place) -> list[Uint32]:
        """`addends` for the backward, in a partial tile."""
        return []

    def read_ahead(self, place: Place) -> Uint32:
        """Starts to read a partial tile a step early. `transposed_bits` gets what this returns."""
        return Uint32(0)


def state_at(scratch: Int64, grid: Grid, query: Query, row: Int32, column: Int32) -> cute.Pointer:
    """Returns a pointer to one entry in the table of tile states for a query's batch and head."""
    rows = plane_of(grid, query) * Int64(grid.rows) + Int64(cutlass.min(row, grid.rows - 1))
    index = rows * Int64(grid.columns) + Int64(column)
    return global_pointer(Uint8, scratch + COUNTER_BYTES + index)


def plane_of(grid: Grid, query: Query) -> Int64:
    batch, head = (
        cutlass.min(query.batch, grid.batches - 1),
        cutlass.min(query.head, grid.heads - 1),
    )
    return Int64(batch * grid.heads + head)
