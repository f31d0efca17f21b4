"""Rings of shared-memory stages between producer and consumer warps, and TMA loads into them."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint32, cute
from cutlass.cute.nvgpu import cpasync, warpgroup

from dsl_kernels.ops.attention.kernels.call import ITEM_SIZE, Variant
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.attention.arguments import RowStrides

CONSUMER_WARPS = 8


@dataclass(frozen=True)
class Ring:
    """A pipeline with a full and an empty barrier for each stage.

    The producer and the consumers each count their uses of the ring. Use number n takes stage n
    modulo `stages`.
    """

    tiles: cute.Tensor
    barriers: cute.Pointer
    stages: int
    read_by_lanes: bool = False
    """Whether each lane reads the stage and must release it. Otherwise one lane per warp does."""

    def stage(self, count: Uint32) -> Int32:
        return Int32(count % self.stages)

    def tile(self, count: Uint32) -> cute.Tensor:
        return self.tiles[None, None, self.stage(count)]

    def full(self, count: Uint32) -> cute.Pointer:
        return self.barriers + self.stage(count)

    def initialise(self, writers: int = 1, reading_warps: int = CONSUMER_WARPS) -> None:
        readers = reading_warps * (WARP if self.read_by_lanes else 1)
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self.barriers + stage, writers)
            cute.arch.mbarrier_init(self.barriers + self.stages + stage, readers)

    def await_full(self, count: Uint32) -> None:
        cute.arch.mbarrier_wait(self.full(count), self._phase(count))

    def await_empty(self, count: Uint32) -> None:
        cute.arch.mbarrier_wait(self.full(count) + self.stages, self._phase(count) ^ 1)

    def release(self, count: Uint32) -> None:
        """Each reading warp calls this when it has finished with the tile."""
        with nullcontext() if self.read_by_lanes else cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.full(count) + self.stages)

    def _phase(self, count: Uint32) -> Int32:
        return Int32(count // self.stages) & 1


class Tiles(NamedTuple):
    """The shape of a ring's stages. Rows are swizzled as TMA writes them and `wgmma` reads them."""

    dtype: Any
    rows: int
    columns: int
    stages: int
    swizzle_bytes: int = 128

    @classmethod
    def of_heads(cls, variant: Variant, rows: int, stages: int) -> "Tiles":
        """Tiles of q, k, v or dO, swizzled so that each product reads whole swizzle atoms."""
        halved = variant.rung.is_backward and variant.width > 128
        columns = variant.width // 2 if halved else variant.width
        return cls(variant.dtype, rows, variant.width, stages, 64 if columns % 64 else 128)

    @property
    def layout(self) -> cute.ComposedLayout:
        kinds = warpgroup.SmemLayoutAtomKind
        kind = kinds.K_SW64 if self.swizzle_bytes == 64 else kinds.K_SW128
        atom = warpgroup.make_smem_layout_atom(kind, self.dtype)
        return cute.tile_to_shape(atom, (self.rows, self.columns, self.stages), (0, 1, 2))

    @property
    def field(self) -> Any:
        """The type of these tiles as a field of a `cute.struct`."""
        return array_field(self.dtype, self.rows * self.columns * self.stages, alignment=1024)

    def view(self, storage: Any) -> cute.Tensor:
        return storage.get_tensor(self.layout.outer, swizzle=self.layout.inner)

    def ring(self, storage: Any, barriers: Any, *, read_by_lanes: bool = False) -> Ring:
        return Ring(self.view(storage), barriers.data_ptr(), self.stages, read_by_lanes)


def array_field(dtype: Any, count: int, alignment: int = 16) -> Any:
    return cute.struct.Align[cute.struct.MemRange[dtype, count], alignment]


def barrier_field(stages: int) -> Any:
    return array_field(Int64, 2 * stages)


def shared_struct(**fields: Any) -> Any:
    """A `cute.struct` whose fields' sizes depend on the variant."""
    return cute.struct(type("Shared", (), {"__annotations__": fields}))


class TensorMap(NamedTuple):
    """A TMA descriptor for q, k, v, dO or a bias, with its coordinate tensor."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor

    @classmethod
    def of_heads(
        cls,
        variant: Variant,
        address: Int64,
        shape: tuple[Any, ...],
        strides: RowStrides,
        rows: int,
    ) -> "TensorMap":
        return cls.of(Tiles.of_heads(variant, rows, 1), address, shape, strides)

    @classmethod
    def of(
        cls, tiles: Tiles, address: Int64, shape: tuple[Any, ...], strides: RowStrides
    ) -> "TensorMap":
        """`shape` is the rows, the columns, the heads and the batch."""
        start = cute.make_ptr(tiles.dtype, address, cute.AddressSpace.gmem, assumed_align=16)
        batch, head, row = (cute.assume(stride, divby=8) for stride in strides)
        tensor = cute.make_tensor(start, cute.make_layout(shape, stride=(row, 1, head, batch)))
        layout, box = cute.select(tiles.layout, (0, 1)), (tiles.rows, tiles.columns)
        operation = cpasync.CopyBulkTensorTileG2SOp()
        return cls(*cpasync.make_tiled_tma_atom(operation, tensor, layout, box))

    def load(
        self,
        ring: Ring,
        count: Uint32,
        tile: Int32,
        head: Int32,
        batch: Int32,
        extra_bytes: int = 0,
        column: Int32 | int = 0,
    ) -> None:
        """Fills an empty stage. TMA writes zeros for what is out of bounds.

        The stage is full once `extra_bytes` from another copy have arrived too.
        """
        shape = cute.product_each(ring.tiles.shape)[:2]
        tiles = cute.local_tile(self.coordinates, shape, (None, column, None, None))
        into, out_of = cpasync.tma_partition(
            self.atom,
            0,
            cute.make_layout(1),
            cute.group_modes(ring.tiles, 0, 2),
            cute.group_modes(tiles, 0, 2),
        )
        full, size = ring.full(count), cute.size(shape) * ITEM_SIZE + extra_bytes
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, size)
        stage = ring.stage(count)
        cute.copy(self.atom, out_of[None, tile, head, batch], into[None, stage], tma_bar_ptr=full)


def operand_maps(variant: Variant, call: Any) -> list[TensorMap]:
    """Returns the tensor maps of q, k and v, for a forward or a backward call."""
    problem = call.problem
    key_heads = problem.heads // problem.group
    query_shape = (problem.q_len, problem.head_dim, problem.heads, problem.batch)
    key_shape = (problem.kv_len, problem.head_dim, key_heads, problem.batch)
    value_shape = (problem.kv_len, problem.value_dim, key_heads, problem.batch)
    return [
        TensorMap.of_heads(variant, call.query, query_shape, problem.query, variant.query_tile),
        TensorMap.of_heads(variant, call.key, key_shape, problem.key, variant.key_tile),
        TensorMap.of_heads(variant, call.value, value_shape, problem.value, variant.key_tile),
    ]
