"""A block's place in the launch, and the layout of its shared memory."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dsl_kernels.ops.attention.kernels.call import LOG2_E
from dsl_kernels.ops.device.bits import split_index, tile_count
from dsl_kernels.ops.device.rows.vectors import Dtype
from dsl_kernels.ops.device.tensor_cores import mma
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.step_attention.arguments import KEYS, PART_EXTRA, ROWS, Call

NEW_ROWS = 2
"""The new key and the new value, which follow the queries in shared memory."""


@dataclass(frozen=True)
class Variant:
    """What is fixed at compile time."""

    dtype: Dtype
    table: Dtype
    size: int

    @property
    def stage_bytes(self) -> int:
        """A tile of keys and one of values. There is room in it for a part of each row."""
        return 2 * KEYS * mma.row_bytes(self.size)

    @property
    def part_floats(self) -> int:
        return self.size + PART_EXTRA


@dataclass(frozen=True)
class Layout:
    """Offsets in shared memory, which has each warp's stages, the token's heads and the inbox."""

    variant: Variant
    call: Call

    @property
    def warp_bytes(self) -> Int32:
        return self.call.plan.stages * self.variant.stage_bytes

    @property
    def heads(self) -> Int32:
        return self.call.plan.warps * self.warp_bytes

    @property
    def inbox(self) -> Int32:
        return self.heads + (self._rows + NEW_ROWS) * mma.row_bytes(self.variant.size)

    @property
    def end(self) -> Int32:
        """A cluster's blocks divide the rows, and each gets a part of its own from every block."""
        bits = self.call.plan.block_bits
        parts = (((self._rows - 1) >> bits) + 1 << bits) * cutlass.min(bits, 1)
        return self.inbox + parts * (4 * self.variant.part_floats)

    @property
    def _rows(self) -> Int32:
        return cutlass.min(self.call.group, ROWS)


def grid_of(call: Call) -> tuple[Int32, Int32, Int32]:
    splits = call.plan.clusters << call.plan.block_bits
    return splits, call.key_heads * tile_count(call.group, ROWS), call.batch


def scale_log2(call: Call) -> Float32:
    """The factor that turns a score into an argument of `exp2`."""
    return call.scale * LOG2_E


@dataclass(frozen=True)
class Share:
    """A block's share: up to 16 query heads, and one split of their keys."""

    variant: Variant
    call: Call
    batch: Int32
    key_head: Int32
    first_head: Int32
    rows: Int32
    split: Int32
    warp: Int32
    lane: Int32
    shared: Int32
    """The address of the block's shared memory."""

    @classmethod
    def of(cls, variant: Variant, call: Call) -> "Share":
        split, number, batch = cute.arch.block_idx()
        row_tile, key_head = split_index(number, tile_count(call.group, ROWS))
        first_row = row_tile * ROWS
        return cls(
            variant,
            call,
            batch,
            key_head,
            key_head * call.group + first_row,
            cutlass.min(call.group - first_row, ROWS),
            split,
            cute.arch.warp_idx(),
            cute.arch.thread_idx()[0] & (WARP - 1),
            Int32(cute.arch.get_dyn_smem(Float32, alignment=16).toint()),
        )

    @property
    def layout(self) -> Layout:
        return Layout(self.variant, self.call)

    @property
    def stages(self) -> Int32:
        """The address of this warp's stages."""
        return self.shared + self.warp * self.layout.warp_bytes

    @property
    def heads(self) -> mma.Tile:
        """The block's queries, and then the new key and value if it has the first split."""
        return mma.Tile(self.shared + self.layout.heads, self.variant.size)

    @property
    def has_new_key(self) -> Boolean:
        return self.split == 0

    def head_number(self, row: Int32) -> Int64:
        """A row's number among the query heads of the whole batch."""
        heads = self.call.key_heads * self.call.group
        return Int64(self.batch) * Int64(heads) + Int64(self.first_head + row)
