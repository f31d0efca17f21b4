"""Loads tiles of a strided tensor into a ring, with the TMA unit."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Int32, Int64, Uint32, cute
from cutlass.cute.nvgpu import cpasync

from dsl_kernels.ops.device.tensor_cores.ring import Ring
from dsl_kernels.ops.device.tensor_cores.swizzled import Tiles

_ALIGNMENT = 16


class TensorMap(NamedTuple):
    """A TMA descriptor, with its coordinate tensor. The host makes it for a kernel."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor

    @classmethod
    def of(
        cls, tiles: Tiles, address: Int64, shape: Sequence[Int32], strides: Sequence[Int64]
    ) -> "TensorMap":
        """`shape` is the rows, the contiguous columns, and up to three outer dimensions.

        `strides` counts elements, for the rows and the outer dimensions. Each stride and the
        address must be a multiple of 16 bytes.
        """
        start = cute.make_ptr(
            tiles.dtype, address, cute.AddressSpace.gmem, assumed_align=_ALIGNMENT
        )
        multiple = 8 * _ALIGNMENT // tiles.dtype.width
        row, *outer = (cute.assume(stride, divby=multiple) for stride in strides)
        tensor = cute.make_tensor(start, cute.make_layout(tuple(shape), stride=(row, 1, *outer)))
        layout, box = cute.select(tiles.layout, (0, 1)), (tiles.rows, tiles.columns)
        operation = cpasync.CopyBulkTensorTileG2SOp()
        return cls(*cpasync.make_tiled_tma_atom(operation, tensor, layout, box))

    def prefetch(self) -> None:
        """Fetches the descriptor, so that the first load does not wait for it."""
        cpasync.prefetch_descriptor(self.atom)

    def load(
        self, ring: Ring, count: Uint32, at: Sequence[Int32 | int], extra_bytes: int = 0
    ) -> None:
        """One warp fills an empty stage. TMA writes zeros for what is out of bounds.

        `at` has a coordinate for each dimension, and counts the rows and columns in tiles. The
        stage is full once `extra_bytes` from another copy have arrived too.
        """
        (row, column, *outer), shape = at, cute.product_each(ring.tiles.shape)[:2]
        tiles = cute.local_tile(self.coordinates, shape, (None, column, *[None] * len(outer)))
        into, out_of = cpasync.tma_partition(
            self.atom,
            0,
            cute.make_layout(1),
            cute.group_modes(ring.tiles, 0, 2),
            cute.group_modes(tiles, 0, 2),
        )
        full, size = ring.full(count), cute.size(shape) * ring.tiles.element_type.width // 8
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, size + extra_bytes)
        stage = ring.stage(count)
        cute.copy(self.atom, out_of[(None, row, *outer)], into[None, stage], tma_bar_ptr=full)
