"""Brings a 16-bit additive mask's partial tiles to the consumers through shared memory.

A per-head bias is most of the memory that a call reads, and TMA reads it far faster than threads
do. Each warpgroup's half of a tile takes one stage of the ring. A mask whose rows are not aligned
for TMA is read by the consumers themselves.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from dsl_kernels.ops.attention.kernels import operands
from dsl_kernels.ops.attention.kernels.call import ITEM_SIZE, Query, Variant
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.tensor_cores import swizzled
from dsl_kernels.ops.device.tensor_cores.swizzled import Tiles
from dsl_kernels.ops.device.tensor_cores.tma import TensorMap
from dsl_kernels.ops.device.tensor_cores.wgmma import ROWS
from dsl_kernels.policy.attention.arguments import Call, RowStrides


def applies(variant: Variant) -> bool:
    return variant.rung.is_additive and variant.rung.mask != "float32"


def is_aligned(call: Call) -> Boolean:
    layout = call.mask.layout
    batch, head, row = layout.strides
    offsets = call.mask.address | (batch | head | row) * ITEM_SIZE
    return (layout.key_stride == 1) & ((offsets & 15) == 0)


def tensor_map(variant: Variant, call: Call) -> TensorMap | None:
    """Returns the bias's TMA descriptor.

    The descriptor must be valid even if it goes unused, so a misaligned address and strides of 0
    are replaced.
    """
    if not applies(variant):
        return None
    layout, aligned = call.mask.layout, is_aligned(call)
    address = choose(aligned, call.mask.address, call.query)
    strides = RowStrides(*(choose(aligned & (x != 0), x, Int64(8)) for x in layout.strides))
    shape = layout.queries, call.problem.kv_len, layout.grid.heads, layout.grid.batches
    return operands.tensor_map(
        Tiles(variant.dtype, ROWS, variant.key_tile), address, shape, strides
    )


@dataclass(frozen=True)
class BiasTiles:
    call: Call
    ring: Any

    def send(self, source: Any, first: Query, tile: Int32, number: Uint32) -> None:
        """Loads both halves of a bias tile. `number` counts this block's partial tiles."""
        grid = self.call.mask.layout.grid
        head = cutlass.min(first.head, grid.heads - 1)
        batch = cutlass.min(first.batch, grid.batches - 1)
        for group in range(2):
            row_tile = self._own_row(Int32(Uint32(first.row) // ROWS) + group)
            self.ring.await_empty(2 * number + group)
            source.load(self.ring, 2 * number + group, (row_tile, tile, head, batch))

    def read(self, number: Uint32, group: Int32, thread: Int32) -> list[Uint32]:
        """Returns a consumer thread's bias values, in the order of its fragment of scores."""
        count = 2 * number + Uint32(group)
        row = self._own_row((thread >> 5 & 3) * 16 + (thread & 15))
        return swizzled.receive(self.ring, count, row, thread)

    def release(self, number: Uint32, group: Int32) -> None:
        """Without the fence, TMA may refill the stage while `ldmatrix` is still reading it."""
        cute.arch.fence_view_async_shared()
        self.ring.release(2 * number + Uint32(group))

    def _own_row(self, index: Int32) -> Int32:
        return choose(self.call.mask.layout.queries == 1, Int32(0), index)
