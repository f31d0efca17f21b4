"""Reads and writes rows of q, k, v, the output and their gradients directly in global memory."""

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.attention.kernels.call import ITEM_SIZE, Query, Variant, offset_of
from dsl_kernels.ops.device import elements, warp
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.memory import global_pointer, load_vector, store_vector
from dsl_kernels.policy.attention.arguments import RowStrides

LANES = 4
"""The number of neighbouring lanes that share a row."""
RUN = 8
"""The number of elements in one vector load or store."""


def read(
    variant: Variant, tensor: Int64, strides: RowStrides, at: Query, size: Int32, lane: Int32
) -> list[Float32]:
    """One lane's share of a row of `size` elements, padded with zeros."""
    row, words = global_pointer(Uint32, tensor + offset_of(strides, *at) * ITEM_SIZE), []
    for start in range(0, variant.width, LANES * RUN):
        column = start + lane * RUN
        run = load_vector(row + (choose(column < size, column, 0) >> 1), RUN // 2)
        words += [choose(column < size, word, 0) for word in run]
    return elements.to_float32(words, variant.dtype)


def dot(first: list[Float32], second: list[Float32]) -> Float32:
    """Returns the dot product of two rows, given this lane's share of each."""
    total = sum(a * b for a, b in zip(first, second, strict=True))
    for level in range(LANES.bit_length() - 1):
        total += warp.from_partner(total, 1 << level)
    return total


@cute.jit
def write(
    tensor: Int64,
    strides: RowStrides,
    at: Query,
    shape: tuple[Int32, Int32],
    column: Int32,
    runs: list[list[Uint32]],
) -> None:
    """Stores one lane's runs, starting at `column`. Runs that lie outside `shape` are skipped."""
    start = global_pointer(Uint32, tensor + (offset_of(strides, *at) + Int64(column)) * ITEM_SIZE)
    for i in cutlass.range_constexpr(len(runs)):
        if (at.row < shape[0]) & (column + i * LANES * RUN < shape[1]):
            store_vector(start + i * LANES * RUN // 2, runs[i])
