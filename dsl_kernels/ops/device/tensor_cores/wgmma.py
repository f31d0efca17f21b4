"""One warpgroup's asynchronous matrix products, 64 rows at a time."""

from typing import NamedTuple, TypeAlias

from cutlass import Float32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

WARPGROUP = 128
ROWS = 64


class Operand(NamedTuple):
    """A tile in shared memory, whose second mode is the one that the product sums over."""

    tile: cute.Tensor
    major: OperandMajorMode


Left: TypeAlias = "Operand | cute.Tensor"
"""A product's left operand, which may also be a 16-bit fragment in registers."""


def plain(tile: cute.Tensor) -> Operand:
    return Operand(tile, OperandMajorMode.K)


def transposed(tile: cute.Tensor) -> Operand:
    view = cute.make_tensor(tile.iterator, cute.select(tile.layout, (1, 0)))
    return Operand(view, OperandMajorMode.MN)


def start(into: cute.Tensor, a: Left, b: Operand, *, accumulate: bool) -> None:
    """Starts `into (+)= a @ b.T` as one commit group."""
    dtype, columns = b.tile.element_type, 2 * cute.size(into)
    sources = warpgroup.OperandSource
    major, source = (a.major, sources.SMEM) if isinstance(a, Operand) else (None, sources.RMEM)
    mma = make_trivial_tiled_mma(
        dtype,
        dtype,
        major or OperandMajorMode.K,
        b.major,
        Float32,
        (1, 1, 1),
        (ROWS, columns),
        source,
    )
    share = mma.get_slice(0)
    if isinstance(a, Operand):
        left = mma.make_fragment_A(share.partition_A(a.tile))
    else:
        left = cute.make_tensor(a.iterator, cute.make_layout(((2, 2, 2), 1, cute.size(a) // 8)))
    right = mma.make_fragment_B(share.partition_B(b.tile))
    result = cute.make_tensor(into.iterator, cute.make_layout(((2, 2, columns // 8), 1, 1)))
    atom = cute.make_mma_atom(mma.op)
    warpgroup.fence()
    for k in range(cute.size(left, mode=[2])):
        atom.set(warpgroup.Field.ACCUMULATE, accumulate or k > 0)
        cute.gemm(atom, result, left[None, None, k], right[None, None, k], result)
    warpgroup.commit_group()


def wait(*, pending: int) -> None:
    """Waits for all products but the latest `pending`."""
    warpgroup.wait_group(pending)


def rows_of(tile: cute.Tensor, count: int, number: int) -> cute.Tensor:
    """Returns slice `number` of a tile that is cut into slices of `count` rows."""
    return cute.local_tile(tile, (count, cute.size(tile, mode=[1])), (number, 0))


def columns_of(tile: cute.Tensor, count: int, number: int) -> cute.Tensor:
    return cute.local_tile(tile, (cute.size(tile, mode=[0]), count), (0, number))
