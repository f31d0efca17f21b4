"""Tiles in shared memory, with rows swizzled as TMA writes them and `wgmma` reads them.

A tile is kept in strips of columns. A row's number swizzles its 16-byte pieces within a strip.
"""

from typing import Any, NamedTuple

from cutlass import Int32, Uint32, cute
from cutlass.cute.nvgpu import warpgroup

from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.ops.device.tensor_cores.ring import Ring
from dsl_kernels.ops.device.tensor_cores.storage import array_field

_STRIP_BYTES = 128


class Tiles(NamedTuple):
    """The shape of a ring's stages."""

    dtype: Any
    rows: int
    columns: int
    stages: int = 1
    swizzle_bytes: int = _STRIP_BYTES
    """The width of a strip, 128 or 64. Each product must read whole strips."""

    @property
    def layout(self) -> cute.ComposedLayout:
        kinds = warpgroup.SmemLayoutAtomKind
        kind = kinds.K_SW64 if self.swizzle_bytes == 64 else kinds.K_SW128
        atom = warpgroup.make_smem_layout_atom(kind, self.dtype)
        return cute.tile_to_shape(atom, (self.rows, self.columns, self.stages), (0, 1, 2))

    @property
    def field(self) -> Any:
        """The type of these tiles as a field of a `shared_struct`."""
        return array_field(self.dtype, self.rows * self.columns * self.stages, alignment=1024)

    def view(self, storage: Any) -> cute.Tensor:
        return storage.get_tensor(self.layout.outer, swizzle=self.layout.inner)

    def ring(self, storage: Any, barriers: Any, *, read_by_lanes: bool = False) -> Ring:
        return Ring(self.view(storage), barriers.data_ptr(), self.stages, read_by_lanes)


def store(narrow: cute.Tensor, tile: cute.Tensor, row: Int32, column: Int32, lane: Int32) -> None:
    """Stores a warp's 16-bit fragments at (`row`, `column`) of a tile with one 128-byte strip."""
    words = fragment.words_of(narrow)
    start = Int32(tile.iterator.toint()) + (row + (lane & 15)) * _STRIP_BYTES
    first = ((column >> 3) + (lane >> 4)) ^ (lane & 7)
    for i in range(0, len(words), 4):
        fragment.store_matrices(start + ((first ^ (i // 2)) << 4), words[i : i + 4])


def receive(ring: Ring, count: Uint32, row: Int32, thread: Int32) -> list[Uint32]:
    """Waits for a stage with 128-byte strips, and loads 16 of its rows as a 16-bit fragment.

    Lanes i and i + 16 both give the `row` of the tile that becomes the fragment's row i. Call
    `fence_view_async_shared` before releasing the stage, or TMA may refill it during the loads.
    """
    rows, columns = (cute.size(ring.tiles, mode=[mode]) for mode in (0, 1))
    stage = ring.stage(count) * (rows * columns * fragment.ITEM_SIZE)
    start = Int32(ring.tiles.iterator.toint()) + stage + row * _STRIP_BYTES
    first_piece = (thread >> 4 & 1) ^ (row & 7)
    ring.await_full(count)
    words = []
    for column in range(0, columns, 16):
        strip, piece = divmod(column // 8, 8)
        address = start + strip * rows * _STRIP_BYTES + ((first_piece ^ piece) << 4)
        words += fragment.load_matrices(address, transposed=False)
    return words
