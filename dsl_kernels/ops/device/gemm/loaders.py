"""The ways in which a GEMM's operand reaches shared memory."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint32, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.memory import as_array, global_pointer
from dsl_kernels.ops.device.tensor_cores import wgmma
from dsl_kernels.ops.device.tensor_cores.fragment import ITEM_SIZE
from dsl_kernels.ops.device.tensor_cores.ring import Ring
from dsl_kernels.ops.device.tensor_cores.swizzled import Tiles
from dsl_kernels.ops.device.tensor_cores.tma import TensorMap
from dsl_kernels.ops.device.tensor_cores.wgmma import WARPGROUP
from dsl_kernels.policy.gemm import DEPTH

_BOX = 128
"""How much of an operand's own dimension one TMA copy takes."""
_STRIP, _PIECE = 64, 8
_ROWS_AT_ONCE = WARPGROUP // (_STRIP // _PIECE)


class Matrices(NamedTuple):
    """Contiguous matrices, one for each group."""

    address: Int64
    rows: Int32
    columns: Int32
    groups: Int32


class IndexedRows(NamedTuple):
    """Row i is row `index[i]` of a contiguous matrix, or zeros if that is negative."""

    address: Int64
    columns: Int32
    index: Int64


class Share(NamedTuple):
    """One operand's part in a tile."""

    number: Int32
    """The tile's place along the operand's own dimension."""
    group: Int32


@dataclass(frozen=True)
class Loader:
    size: int
    """The tile's extent along the operand's own dimension, which the product does not sum over."""
    transposed: bool
    """Whether that dimension is the matrix's columns. Otherwise it is the rows."""

    def tiles(self, dtype: Any, stages: int, size: int | None = None) -> Tiles:
        return Tiles(dtype, *self._ordered(size or self.size, DEPTH), stages)

    def operand(self, tile: cute.Tensor, count: int, number: Int32 | int) -> wgmma.Operand:
        """Slice `number` of the tile, cut along its own dimension into slices of `count`."""
        if self.transposed:
            return wgmma.transposed(wgmma.columns_of(tile, count, number))
        return wgmma.plain(wgmma.rows_of(tile, count, number))

    def _ordered(self, own: Any, summed: Any) -> tuple[Any, Any]:
        return (summed, own) if self.transposed else (own, summed)


@dataclass(frozen=True)
class Tiled(Loader):
    """TMA loads it, and gives zeros past the matrix's edges."""

    is_grouped: bool = False
    is_paired: bool = False
    """Whether a tile's halves come from the same place in the two halves of the matrix."""

    loading_warps = 1

    @property
    def writers(self) -> int:
        return self.size // _BOX

    def source(self, dtype: Any, given: Matrices) -> TensorMap:
        parts, pitch = 1 + self.is_paired, Int64(given.columns)
        rows, columns = given.rows, given.columns
        rows, columns = (rows, columns // parts) if self.transposed else (rows // parts, columns)
        part_stride = Int64(columns) if self.transposed else Int64(rows) * pitch
        shape, strides = (rows, columns, Int32(parts), given.groups), (pitch, part_stride)
        box = self.tiles(dtype, 1, _BOX)
        return TensorMap.of(box, given.address, shape, (*strides, Int64(given.rows) * pitch))

    def look_up(self, source: TensorMap, share: Share, step: Int32 | None) -> list[Int32]:
        return []

    @cute.jit
    def load(
        self, source: TensorMap, ring: Ring, count: Uint32, share: Share, step: Int32, rows: Any
    ) -> None:
        if cute.arch.warp_idx() == 0:
            self._load_boxes(source, ring, count, share, step)

    def _load_boxes(
        self, source: TensorMap, ring: Ring, count: Uint32, share: Share, step: Int32
    ) -> None:
        shape, group = (
            (*self._ordered(_BOX, DEPTH), ring.stages),
            share.group if self.is_grouped else 0,
        )
        for box in range(self.writers):
            tiles = cute.local_tile(ring.tiles, shape, (*self._ordered(box, 0), 0))
            own, part = (
                (share.number, box) if self.is_paired else (self.writers * share.number + box, 0)
            )
            source.load(replace(ring, tiles=tiles), count, (*self._ordered(own, step), part, group))


@dataclass(frozen=True)
class Gathered(Loader):
    """A warpgroup copies it with `cp.async`. Eight threads take 128 bytes of a row."""

    loading_warps, writers = 4, WARPGROUP

    def source(self, dtype: Any, given: IndexedRows) -> IndexedRows:
        return given

    def look_up(self, source: IndexedRows, share: Share, step: Int32 | None) -> list[Int32]:
        """The thread's rows: once for a tile, when `step` is None, or else once for each step."""
        if self.transposed == (step is None):
            return []
        number, count = (share.number, self.size) if step is None else (step, DEPTH)
        first = number * count + (cute.arch.thread_idx()[0] >> 3)
        index = as_array(global_pointer(Int32, source.index) + first)
        return [Int32(index[row]) for row in range(0, count, _ROWS_AT_ONCE)]

    def load(
        self, source: IndexedRows, ring: Ring, count: Uint32, share: Share, step: Int32, rows: Any
    ) -> None:
        thread, (height, width) = cute.arch.thread_idx()[0], self._ordered(self.size, DEPTH)
        row, piece = thread >> 3, thread & 7
        stage = Int32(ring.tiles.iterator.toint()) + ring.stage(count) * (
            height * width * ITEM_SIZE
        )
        into = stage + (row * _STRIP + (piece ^ (row & 7)) * _PIECE) * ITEM_SIZE
        first = (share.number if self.transposed else step) * width + piece * _PIECE
        for strip in range(0, width, _STRIP):
            is_inside = first + strip < source.columns
            start = source.address + Int64(choose(is_inside, first + strip, 0) * ITEM_SIZE)
            for i, index in enumerate(rows):
                offset = Int64(Uint32(choose(index < 0, Int32(0), index))) * Int64(
                    Uint32(source.columns * ITEM_SIZE)
                )
                size = choose(is_inside & (index >= 0), Int32(16), 0)
                _copy(
                    into + (strip * height + i * _ROWS_AT_ONCE * _STRIP) * ITEM_SIZE,
                    start + offset,
                    size,
                )
        cute.arch.inline_ptx(
            "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{$r0}];",
            read_only_args=[Int32(ring.full(count).toint())],
        )


def _copy(into: Int32, address: Int64, size: Int32) -> None:
    """Copies 16 bytes, or writes zeros if `size` is 0."""
    cute.arch.inline_ptx(
        "cp.async.cg.shared.global.L2::128B [{$r0}], [{$r1}], 16, {$r2};",
        read_only_args=[into, address, size],
    )
