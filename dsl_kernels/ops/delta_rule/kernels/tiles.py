"""A chunk's rows in shared memory: their copies by TMA, and their transposes in registers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint32, cute
from cutlass.cute.nvgpu import cpasync

from dsl_kernels.ops.delta_rule.kernels.chunks import Span
from dsl_kernels.ops.device.bits import tile_count
from dsl_kernels.ops.device.tensor_cores import fragment, swizzled, wgmma
from dsl_kernels.ops.device.tensor_cores.fragment import ITEM_SIZE
from dsl_kernels.ops.device.tensor_cores.ring import Ring
from dsl_kernels.ops.device.tensor_cores.swizzled import Tiles
from dsl_kernels.ops.device.tensor_cores.tma import TensorMap
from dsl_kernels.policy.delta_rule.arguments import CHUNK, STRIP, Call, Problem, Rows

SHARED_BYTES = 227 << 10
"""What a block can have on the one arch that these kernels run on."""
ROW_BYTES = STRIP * ITEM_SIZE
STRIP_BYTES = CHUNK * ROW_BYTES


class Variant(NamedTuple):
    dtype: Any
    width: int
    """The key size, rounded up to whole strips. TMA fills the rest with zeros."""

    def keys(self, stages: int = 1) -> Tiles:
        return Tiles(self.dtype, CHUNK, self.width, stages)

    def strips(self, stages: int = 1) -> Tiles:
        return Tiles(self.dtype, CHUNK, STRIP, stages)


class TensorSink(TensorMap):
    """A TMA descriptor for stores, which drop what is out of bounds."""

    @classmethod
    def of(
        cls, tiles: Tiles, address: Int64, shape: Sequence[Int32], strides: Sequence[Int64]
    ) -> "TensorSink":
        start = cute.make_ptr(tiles.dtype, address, cute.AddressSpace.gmem, assumed_align=16)
        row, *outer = (cute.assume(stride, divby=8) for stride in strides)
        tensor = cute.make_tensor(start, cute.make_layout(tuple(shape), stride=(row, 1, *outer)))
        layout, box = cute.select(tiles.layout, (0, 1)), (tiles.rows, tiles.columns)
        operation = cpasync.CopyBulkTensorTileS2GOp()
        return cls(*cpasync.make_tiled_tma_atom(operation, tensor, layout, box))

    def store(self, tile: cute.Tensor, at: Sequence[Int32 | int]) -> None:
        """One warp starts a store, in the next bulk group that it commits."""
        row, column, *outer = at
        shape = cute.product_each(tile.shape)
        into = cute.local_tile(self.coordinates[(None, None, *outer)], shape, (row, column))
        grouped = (cute.group_modes(each, 0, 2) for each in (tile, into))
        cute.copy(self.atom, *cpasync.tma_partition(self.atom, 0, cute.make_layout(1), *grouped))


def token_map(
    kind: Any, tiles: Tiles, problem: Problem, rows: Rows, heads: Int32, size: Int32
) -> Any:
    """A map whose bounds can be put at the end of any chunk, so no sequence sees the next.

    Tokens have two coordinates with the same stride. One says where a window of 64 rows ends, and
    the other counts the rows in that window. A short chunk starts late in its window, and so the
    rest of its tile is out of bounds.
    """
    address = rows.address - rows.token_stride * (CHUNK * ITEM_SIZE)
    shape = Int32(CHUNK), size, heads, problem.length + 1, problem.batch
    strides = rows.token_stride, rows.head_stride, rows.token_stride, rows.batch_stride
    return kind.of(tiles, address, shape, strides)


def key_map(variant: Variant, problem: Problem, rows: Rows, kind: Any = TensorMap) -> Any:
    return token_map(kind, variant.keys(), problem, rows, problem.key_heads, problem.key_size)


def value_map(variant: Variant, problem: Problem, rows: Rows, kind: Any = TensorMap) -> Any:
    return token_map(kind, variant.strips(), problem, rows, problem.heads, problem.value_size)


def load_chunk(
    source: TensorMap, ring: Ring, count: Uint32, chunk: Span, head: Int32, strip: Int32 | int = 0
) -> None:
    window, at = _window(source, chunk, head, strip)
    window.load(ring, count, at)


def store_chunk(
    sink: TensorSink, tile: cute.Tensor, chunk: Span, head: Int32, strip: Int32 | int = 0
) -> None:
    window, at = _window(sink, chunk, head, strip)
    window.store(tile, at)


def _window(tokens: Any, chunk: Span, head: Int32, strip: Int32 | int) -> tuple[Any, Any]:
    moved = cute.domain_offset((CHUNK - chunk.length, 0, 0, 0, 0), tokens.coordinates)
    at = 0, strip, head, chunk.start + chunk.length, chunk.batch
    return type(tokens)(tokens.atom, moved), at


def snapshot_map(kind: Any, variant: Variant, call: Call) -> Any:
    """Its outer dimensions are the strip and the chunk's record."""
    strips, size = tile_count(call.problem.value_size, STRIP), Int64(STRIP * variant.width)
    shape = Int32(STRIP), Int32(variant.width), strips, call.problem.slots * call.problem.heads
    strides = Int64(variant.width), size, size * Int64(strips)
    return kind.of(variant.keys(), call.snapshots, shape, strides)


def part_of(ring: Ring, number: Int32 | int) -> Ring:
    """One of several rings whose tiles lie one after another, and which share their barriers."""
    shape = CHUNK, cute.size(ring.tiles, mode=[1]), ring.stages
    return replace(ring, tiles=cute.local_tile(ring.tiles, shape, (0, 0, number)))


def address_of(ring: Ring, count: Uint32) -> Int32:
    stage_bytes = CHUNK * cute.size(ring.tiles, mode=[1]) * ITEM_SIZE
    return Int32(ring.tiles.iterator.toint()) + ring.stage(count) * stage_bytes


def store_fragment(tile: cute.Tensor, narrow: cute.Tensor, first: int, thread: Int32) -> None:
    """A warpgroup stores a 16-bit fragment of whole strips, from column `first` of a tile."""
    for column in range(0, 2 * cute.size(narrow), STRIP):
        strip = wgmma.columns_of(tile, STRIP, (first + column) // STRIP)
        part = columns_of(narrow, column, STRIP)
        swizzled.store(part, strip, (thread >> 5) * 16, Int32(0), thread & 31)


def load_transposed(strip: Int32, thread: Int32) -> list[Uint32]:
    """A warpgroup loads the transpose of the strip at this address, as a 16-bit fragment."""
    addresses = _transposing_addresses(strip, thread)
    return [word for each in addresses for word in fragment.load_matrices(each, transposed=True)]


def store_transposed(strip: Int32, thread: Int32, words: list[Uint32]) -> None:
    for i, address in enumerate(_transposing_addresses(strip, thread)):
        cute.arch.inline_ptx(
            "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [{$r0}], "
            "{ {$r1}, {$r2}, {$r3}, {$r4} };",
            read_only_args=[address, *words[4 * i : 4 * i + 4]],
        )


def _transposing_addresses(strip: Int32, thread: Int32) -> list[Int32]:
    """Warp i takes columns 16i to 16i + 15, in squares of 16 tokens."""
    token, piece = (thread & 7) + (thread >> 1 & 8), 2 * (thread >> 5) + (thread >> 3 & 1)
    start = strip + token * ROW_BYTES + ((piece ^ (thread & 7)) << 4)
    return [start + first * ROW_BYTES for first in range(0, CHUNK, 16)]


def shared_at(dtype: Any, address: Int32) -> cute.Pointer:
    return cute.make_ptr(dtype, address, cute.AddressSpace.smem)


def columns_of(values: cute.Tensor, first: int, count: int) -> cute.Tensor:
    """A view of some columns of a fragment."""
    return cute.make_tensor(values.iterator + first // 2, cute.make_layout(count // 2))


def fragment_of(values: Sequence[Any], dtype: Any) -> cute.Tensor:
    registers = cute.make_rmem_tensor(len(values), dtype)
    for position, value in enumerate(values):
        registers[position] = value
    return registers
