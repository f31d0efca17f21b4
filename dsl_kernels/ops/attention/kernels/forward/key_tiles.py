"""One warp's copies of 16 keys and values, and its products with them."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from dsl_kernels.ops.attention.kernels.call import ITEM_SIZE, Variant, offset_of
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.tensor_cores import fragment, mma
from dsl_kernels.policy.attention.arguments import SHORT_KEYS, Call, RowStrides

STAGES = 3


def warp_bytes(variant: Variant) -> int:
    return STAGES * 2 * SHORT_KEYS * mma.row_bytes(variant.width)


@dataclass(frozen=True)
class KeyTiles:
    variant: Variant
    call: Call
    batch: Int32
    key_head: Int32
    shared: Int32
    """The address of this warp's stages."""
    lane: Int32

    def start_copy(self, key: Int32, stage: Int32) -> None:
        call, problem = self.call, self.call.problem
        self._copy(call.key, problem.key, problem.head_dim, key, self._tile(stage, 0))
        self._copy(call.value, problem.value, problem.value_dim, key, self._tile(stage, 1))

    def scores(self, queries: list[Uint32], stage: Int32) -> cute.Tensor:
        """S = Q @ K.T"""
        scores, keys = fragment.zeros(SHORT_KEYS), self._tile(stage, 0)
        mma.add_product_with_transpose(self.variant.dtype, scores, queries, keys, self.lane)
        return scores

    def add_values(self, acc_o: cute.Tensor, p: list[Uint32], stage: Int32) -> None:
        """O += P @ V"""
        mma.add_product(self.variant.dtype, acc_o, p, self._tile(stage, 1), self.lane)

    def _tile(self, stage: Int32, tensor: int) -> mma.Tile:
        return mma.Tile(self.shared, self.variant.width).from_row((2 * stage + tensor) * SHORT_KEYS)

    def _copy(
        self, tensor: Int64, strides: RowStrides, size: Int32, key: Int32, tile: mma.Tile
    ) -> None:
        """Zero-fills columns past `size` and keys past the end, so that P @ V cannot give NaN."""
        row, column = self.lane >> 3, 8 * (self.lane & 7)
        into = tile._replace(address=tile.at(row, column))
        for down in range(0, SHORT_KEYS, 4):
            own = cutlass.min(key + row + down, self.call.problem.kv_len - 1)
            own_size = choose(key + row + down < self.call.problem.kv_len, size, 0)
            start = tensor + offset_of(strides, self.batch, self.key_head, own) * ITEM_SIZE
            for across in range(0, self.variant.width, 64):
                inside = column + across < own_size
                mma.start_copy(into.at(down, across), start, column + across, inside)
