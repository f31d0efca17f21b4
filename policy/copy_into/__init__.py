"""Which kernel serves a call to `dsl_kernels.copy_into`."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dsl_kernels.policy import dtypes, strided, wording
from dsl_kernels.policy.copy_into import tiles as copy_tiles
from dsl_kernels.policy.copy_into.tiles import DST, SRC, Cell, Tiling
from dsl_kernels.policy.profile import Word
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.strided import VECTOR_BYTES, Dimension, Sweep
from dsl_kernels.policy.wording import Meaning, described

# If both tensors share runs of at least this many bytes, accesses coalesce well without tiling.
LONG_RUN_BYTES = 128


@dataclass(frozen=True)
class CopyCall:
    """Strides are None for a contiguous tensor."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    dst_strides: tuple[int, ...] | None = None
    src_strides: tuple[int, ...] | None = None
    alignment: int = VECTOR_BYTES
    """The greatest power of two, up to 16, that divides both addresses."""


class Rows(NamedTuple):
    item_size: int
    sweep: Sweep


class Tiles(NamedTuple):
    cell: Cell
    tiling: Tiling


def decide(call: CopyCall, arch: str) -> Spec | Decline:
    if problem := strided.malformed(call.shape, (call.dst_strides, call.src_strides)):
        return Decline(problem)
    if call.alignment not in (1, 2, 4, 8, 16):
        return Decline("alignment must be a power of two up to 16")
    if 0 in call.shape:
        return Decline("the tensors are empty")
    chosen = plan(call)
    if isinstance(chosen, Decline):
        return chosen
    return _rows(chosen.item_size, arch) if isinstance(chosen, Rows) else _tiles(chosen.cell, arch)


@described(
    bytes=Meaning("the copy", "byte"),
    item_size=wording.ITEM_SIZE,
    kernel=Meaning("our kernel", rows="the one for rows", tiles="the one for tiles"),
    dst_run=Meaning("the target's innermost dimension", "element"),
    dst_step="the target's least stride",
    src_run=Meaning("the source's innermost dimension", "element"),
    src_step="the source's least stride",
    dense=Meaning("the copy", true="contiguous on both sides"),
)
def features(call: CopyCall) -> dict[str, int | bool | str]:
    dimensions, item_size = _elements(call)
    first = copy_tiles.source_order(dimensions)[0]
    return {
        "bytes": math.prod(size for size, _ in dimensions) * item_size,
        "item_size": item_size,
        "kernel": Word.of("rows" if isinstance(plan(call), Rows) else "tiles", ("rows", "tiles")),
        "dst_run": dimensions[0].size,
        "dst_step": dimensions[0].strides[DST],
        "src_run": dimensions[first].size,
        "src_step": dimensions[first].strides[SRC],
        "dense": len(dimensions) == 1 and dimensions[0].strides == (1, 1),
    }


def grid(arch: str) -> Iterator[Spec]:
    for item_size, sides in copy_tiles.SIDES.items():
        if item_size < VECTOR_BYTES:
            yield _rows(item_size, arch)
        yield from (_tiles(Cell(item_size, side), arch) for side in sides)


@functools.lru_cache(maxsize=64)
def plan(call: CopyCall) -> Rows | Tiles | Decline:
    dimensions, item_size = _elements(call)
    if call.alignment % item_size:
        return Decline("an address is not a multiple of the element size")
    wide, wide_size = _widened(dimensions, item_size, call.alignment)
    if _shared_run(dimensions) * item_size < LONG_RUN_BYTES:
        cell = copy_tiles.widest_cell(wide, wide_size, call.alignment)
        tiling = copy_tiles.tiling(wide, cell)
        return Tiles(cell, tiling) if tiling else Decline(strided.OUT_OF_REACH)
    sweep = strided.sweep(dimensions, item_size, call.alignment)
    if not (sweep and sweep.by_vectors) and wide_size < VECTOR_BYTES:
        sweep, item_size = strided.sweep(wide, wide_size, call.alignment), wide_size
    return Rows(item_size, sweep) if sweep else Decline(strided.OUT_OF_REACH)


def item_size_of(dtype: str) -> int:
    """Bytes per element, from the bit count in the name. Bool and sub-byte dtypes take 1."""
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


def _elements(call: CopyCall) -> tuple[list[Dimension], int]:
    """The merged dimensions and their item size. A complex128 counts as two elements."""
    contiguous = strided.dense_strides(call.shape)
    layouts = [call.dst_strides or contiguous, call.src_strides or contiguous]
    item_size = item_size_of(call.dtype)
    parts = max(1, item_size // 8)
    split = [(*(stride * parts for stride in strides), 1) for strides in layouts]
    return strided.merge((*call.shape, parts), split), item_size // parts


def _widened(
    dimensions: list[Dimension], item_size: int, alignment: int
) -> tuple[list[Dimension], int]:
    """Merges elements that are adjacent in both tensors. Returns new dimensions and item size."""
    size, steps = dimensions[0]
    width = alignment // item_size if steps == (1, 1) else 1
    width = math.gcd(width, size, *(stride for each in dimensions[1:] for stride in each.strides))
    wide = strided.group(dimensions, width) or dimensions
    return [each for each in wide if each.size > 1] or wide[:1], item_size * width


def _shared_run(dimensions: Sequence[Dimension]) -> float:
    """How many elements the destination's order visits before it departs from the source's."""
    order, run = iter(copy_tiles.source_order(dimensions)), 1
    for i, (size, strides) in enumerate(dimensions):
        if strides[SRC] and i != next(order):
            return run
        run *= size
    return math.inf


def _rows(item_size: int, arch: str) -> Spec:
    return Spec.of("copy_into", dtypes.ANY, arch, family="rows", item_size=item_size)


def _tiles(cell: Cell, arch: str) -> Spec:
    return Spec.of("copy_into", dtypes.ANY, arch, family="tiles", **cell._asdict())
