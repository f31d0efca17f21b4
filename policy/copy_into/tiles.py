"""How a copy between layouts that disagree is cut into tiles.

A tile is a box that is long along both tensors' fastest dimensions. A block reads it in the
source's order and writes it in the destination's. Its unit is a cell: a square of elements that
one thread transposes in registers, so that it can load and store vectors. Where sizes or
alignment rule that out, a cell is one element.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dsl_kernels.policy import strided
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.sizes import ceil_div
from dsl_kernels.policy.strided import Dimension, Divisor, Walk

DST, SRC = 0, 1
"""The indices of the destination and the source in `Dimension.strides`."""

# For each item size, the sides that a cell may have, widest first.
SIDES = {1: (8, 4, 1), 2: (8, 4, 2, 1), 4: (4, 1), 8: (1,), 16: (1,)}


class Cell(NamedTuple):
    item_size: int
    side: int

    @property
    def row_bytes(self) -> int:
        return self.item_size * self.side

    @property
    def threads(self) -> int:
        return 512 if self.row_bytes < 4 else 256

    @property
    def per_thread(self) -> int:
        """Cells per thread: enough for 64 bytes in flight, but at most 8.

        Each cell's offsets take registers, which sets the cap.
        """
        return max(1, min(64 // (self.row_bytes * self.side), 8))

    @property
    def resident_blocks(self) -> int:
        """The blocks that must fit on an SM, which caps the registers per thread."""
        return (1024 if self.side < 8 else 768) // self.threads

    @property
    def per_tile(self) -> int:
        return self.threads * self.per_thread

    @property
    def banks(self) -> int:
        """How many cell rows shared memory serves at once. A narrow row still takes a word."""
        return 128 // max(self.row_bytes, 4)


class TileAxis(NamedTuple):
    size: Divisor
    strides: Sequence[int]
    extent: int
    last: int
    """Where the last tile starts. It overlaps the one before, so no tile needs a bounds check."""


class Tiling(NamedTuple):
    """A kernel argument. Offsets into both tensors are in units of one cell row."""

    tiles: Walk
    """Maps a tile's index to its offsets in the destination and the source."""
    reading: Walk
    """Maps a shared-memory slot of the tile to its offset in the source."""
    writing: Walk
    """Maps a step of the write phase to its offset in the destination, and to its slot."""
    dst_pitch: int
    src_pitch: int
    """The strides between the rows of a cell, in each tensor."""
    skew: Divisor
    """Shared memory is padded every `skew` slots, to avoid bank conflicts in the write phase."""
    dst_has_gaps: int


def source_order(dimensions: Sequence[Dimension]) -> list[int]:
    """The dimensions by source stride, fastest first. Broadcast ones add no reads, so go last."""
    steps = [dimension.strides[SRC] or math.inf for dimension in dimensions]
    return sorted(range(len(steps)), key=steps.__getitem__)


def widest_cell(dimensions: Sequence[Dimension], item_size: int, alignment: int) -> Cell:
    sides = (side for side in SIDES[item_size] if alignment % (side * item_size) == 0)
    return Cell(item_size, next((side for side in sides if _divides(side, dimensions)), 1))


def tiling(dimensions: Sequence[Dimension], cell: Cell) -> Tiling | None:
    """The tiling, or None if the tensors exceed a `Walk`'s rank or its 32-bit offsets."""
    order = source_order(dimensions)
    pitches = dimensions[order[0]].strides[DST], dimensions[0].strides[SRC]
    cells = _in_cells(dimensions, cell.side, order[0])
    if not strided.within_reach(cells) or max(pitches) > strided.MOST_ACCESSES:
        return None
    extents = _box([size for size, _ in cells], order, cell)
    slots = strided.dense_strides(extents, order)
    inside = [i for i, extent in enumerate(extents) if extent > 1] or [0]
    reading = [Dimension(extents[i], (cells[i].strides[SRC],)) for i in order if i in inside]
    writing = [Dimension(extents[i], (cells[i].strides[DST], slots[i])) for i in inside]
    jump = next((slots[i] for i in inside if slots[i] > 1), 1)
    return Tiling(
        _tiles(cells, extents),
        Walk.over(reading),
        Walk.over(writing),
        pitches[DST] // cell.side,
        pitches[SRC] // cell.side,
        Divisor.of(math.lcm(jump, cell.banks)),
        int(dimensions[0].strides[DST] > 1),
    )


def blocks(tiles: int, cell: Cell, gpu: Gpu) -> int:
    """The grid size.

    A thread computes its cells' offsets within a tile only once. The smaller the cells, the more
    tiles a block must copy to amortise that.
    """
    resident = cell.resident_blocks * gpu.multiprocessors
    if cell.row_bytes < 4:
        return min(tiles, resident)
    return min(tiles, max(resident, tiles // 2 if cell == Cell(4, 1) else tiles))


def _divides(side: int, dimensions: Sequence[Dimension]) -> bool:
    """Whether the tensors are made of whole cells, with every row aligned."""
    fastest = {DST: 0, SRC: source_order(dimensions)[0]}
    return fastest[DST] != fastest[SRC] and all(
        (strides[tensor] == 1 and size % side == 0) if i == along else strides[tensor] % side == 0
        for tensor, along in fastest.items()
        for i, (size, strides) in enumerate(dimensions)
    )


def _in_cells(dimensions: Sequence[Dimension], side: int, fastest_in_src: int) -> list[Dimension]:
    """`dimensions` with sizes counted in cells, and strides counted in cell rows.

    The cell's own two dimensions keep their strides: a step along either passes `side` elements,
    and a cell row is `side` elements too.
    """
    return [
        Dimension(size // side, strides)
        if i in (0, fastest_in_src)
        else Dimension(size, tuple(stride // side for stride in strides))
        for i, (size, strides) in enumerate(dimensions)
    ]


def _box(sizes: Sequence[int], src_order: Sequence[int], cell: Cell) -> list[int]:
    """A tile's extents. They grow along the tensor with the shorter run until the tile is full."""
    extents = [1] * len(sizes)
    # With narrow cell rows, runs end in partial sectors, which cost more to write than to read.
    src_weight = 4 if cell.row_bytes < strided.VECTOR_BYTES else 1

    def run(order: Sequence[int], length: int) -> tuple[int, int]:
        """The weighted length of a run, and the dimension that cuts it short."""
        for i in order:
            length *= extents[i]
            if extents[i] < sizes[i]:
                break
        return length, i

    while True:
        for _, i in sorted([run(range(len(sizes)), 1), run(src_order, src_weight)]):
            most = min(2 * extents[i], cell.per_tile * extents[i] // math.prod(extents))
            if (extent := _even_extent(sizes[i], most)) > extents[i]:
                extents[i] = extent
                break
        else:
            return extents


def _even_extent(size: int, most: int) -> int:
    """The tile extent for a dimension of `size`, up to `most`.

    `most` itself keeps tiles aligned. The dimension is divided evenly instead if the last tile
    would overlap the one before it too much.
    """
    count = ceil_div(size, most)
    return most if count > 1 and count * most - size <= size // 16 else ceil_div(size, count)


def _tiles(cells: Sequence[Dimension], extents: Sequence[int]) -> Walk:
    axes = [
        TileAxis(Divisor.of(ceil_div(size, extent)), strides, extent, size - extent)
        for (size, strides), extent in zip(cells, extents, strict=True)
    ]
    return Walk.along([axis for axis in axes if axis.last] or axes[:1])
