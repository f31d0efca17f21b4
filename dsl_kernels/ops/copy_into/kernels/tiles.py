"""A transposing copy, tiled through shared memory. See `policy.copy_into.tiles`."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int64, Uint8, Uint32, cute

from dsl_kernels.ops.copy_into.kernels.cells import transpose
from dsl_kernels.ops.device.bits import opaque
from dsl_kernels.ops.device.launch import await_previous_kernel
from dsl_kernels.ops.device.memory import global_pointer, load_vector, prefetch, store_vector
from dsl_kernels.ops.device.walk import Words, divide, load_bytes, locate, store_bytes
from dsl_kernels.policy.copy_into.tiles import Cell, TileAxis, Tiling


class Place(NamedTuple):
    """The offsets of one of a thread's cells, in the tile and in shared memory.

    They are the same for every tile.
    """

    in_tile: Uint32
    in_shared: Uint32


@dataclass(frozen=True)
class TiledCopy:
    cell: Cell
    early: bool

    @property
    def row_words(self) -> int:
        return max(1, self.cell.row_bytes // 4)

    @property
    def plane_words(self) -> int:
        """The words in one plane of shared memory, including the padding that the skew adds.

        Plane r holds row r of every cell in the tile.
        """
        return (self.cell.per_tile + self.cell.per_tile // self.cell.banks) * self.row_words

    @cute.jit
    def __call__(
        self, dst: Int64, src: Int64, tiling: Tiling, blocks: Uint32, stream: CUstream
    ) -> None:
        self.kernel(dst, src, tiling).launch(
            grid=blocks,
            block=self.cell.threads,
            min_blocks_per_mp=self.cell.resident_blocks,
            # In percent. If this is left unset, the compiler needs a GPU to work it out.
            preferred_smem_carveout=50,
            stream=stream,
            use_pdl=self.early,
        )

    @cute.kernel
    def kernel(self, dst: Int64, src: Int64, tiling: Tiling) -> None:
        shared = cute.arch.alloc_smem(Uint32, self.cell.side * self.plane_words, alignment=16)
        reads, writes = self.places(tiling)
        tile = Uint32(cute.arch.block_idx()[0])
        target, source = self.corners(dst, src, tiling, tile)
        await_previous_kernel(self.early)
        cells = self.load(source, tiling, reads)
        while tile < tiling.tiles.steps:
            tile += Uint32(cute.arch.grid_dim()[0])
            next_target, source = self.corners(dst, src, tiling, tile)
            self.prefetch_gaps(target, tiling, writes)
            self.stage(shared, reads, cells)
            if tile < tiling.tiles.steps:  # These loads are in flight while this tile is written.
                cells = self.load(source, tiling, reads)
            cute.arch.sync_threads()
            self.write(target, tiling, shared, writes)
            target = next_target
            cute.arch.sync_threads()

    def own_steps(self) -> list[Uint32]:
        thread = Uint32(cute.arch.thread_idx()[0])
        return [thread + i * self.cell.threads for i in range(self.cell.per_thread)]

    def places(self, tiling: Tiling) -> tuple[list[Place], list[Place]]:
        """Returns the places of the cells that this thread reads, and of those that it writes."""

        def place(offset: Uint32, slot: Uint32) -> Place:
            return Place(offset, (slot + divide(slot, tiling.skew)) * self.row_words)

        steps = self.own_steps()
        reading = zip(locate(tiling.reading, steps), steps, strict=True)
        reads = [place(offset, slot) for (offset,), slot in reading]
        return reads, [place(offset, slot) for offset, slot in locate(tiling.writing, steps)]

    def corners(self, dst: Int64, src: Int64, tiling: Tiling, tile: Uint32) -> list[Int64]:
        """A tile's address in the destination and in the source."""
        (offsets,) = locate(tiling.tiles, [tile], _start_along)
        pairs = zip((dst, src), offsets, strict=True)
        return [opaque(base + Int64(at) * self.cell.row_bytes) for base, at in pairs]

    def load(self, source: Int64, tiling: Tiling, reads: list[Place]) -> list[list[Words]]:
        rows, size = range(self.cell.side), self.cell.row_bytes
        return [
            [load_bytes(source, place.in_tile + row * tiling.src_pitch, size) for row in rows]
            for place in reads
        ]

    @cute.jit
    def prefetch_gaps(self, target: Int64, tiling: Tiling, writes: list[Place]) -> None:
        """Prefetches the destination if it has gaps.

        L2 has to read any sector that is only partly written, and a prefetch starts that read
        sooner.
        """
        if cutlass.const_expr(self.cell.side == 1):  # noqa: SIM102 (one is compile-time)
            if tiling.dst_has_gaps != 0:
                for i in cutlass.range_constexpr(len(writes)):
                    address = target + Int64(writes[i].in_tile) * self.cell.row_bytes
                    prefetch(global_pointer(Uint8, address))

    def stage(self, shared: cute.Pointer, reads: list[Place], cells: list[list[Words]]) -> None:
        for place, rows in zip(reads, cells, strict=True):
            for row, words in enumerate(transpose(rows, self.cell.item_size)):
                store_vector(self.row_in(shared, place, row), words)

    @cute.jit
    def write(
        self, target: Int64, tiling: Tiling, shared: cute.Pointer, writes: list[Place]
    ) -> None:
        steps, cells = self.own_steps(), [self.unstage(shared, place) for place in writes]
        for i in cutlass.range_constexpr(len(writes)):
            if steps[i] < tiling.writing.steps:
                for row in cutlass.range_constexpr(self.cell.side):
                    offset = writes[i].in_tile + row * tiling.dst_pitch
                    store_bytes(target, offset, self.cell.row_bytes, cells[i][row])

    def unstage(self, shared: cute.Pointer, place: Place) -> list[Words]:
        rows = range(self.cell.side)
        return [load_vector(self.row_in(shared, place, row), self.row_words) for row in rows]

    def row_in(self, shared: cute.Pointer, place: Place, row: int) -> cute.Pointer:
        return shared + cutlass.Int32(place.in_shared) + row * self.plane_words


def _start_along(axis: TileAxis, number: Uint32) -> Uint32:
    return Uint32(cutlass.min(number * axis.extent, axis.last))
