"""Several strided tensors of one shape, seen as a loop nest that a kernel can walk."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

MOST_DIMENSIONS = 8
MOST_ACCESSES = (1 << 31) - 1
VECTOR_BYTES = 16

Strides = tuple[int, ...]


class Dimension(NamedTuple):
    size: int
    strides: Strides
    """This dimension's stride in each tensor."""


class Divisor(NamedTuple):
    """`n // value` is `(n + (n * multiplier >> 32)) >> shift` for n below 2**31."""

    value: int
    multiplier: int
    shift: int

    @classmethod
    def of(cls, value: int) -> Divisor:
        shift = (value - 1).bit_length()
        return cls(value, (((1 << shift) - value) << 32) // value + 1, shift)


class Axis(NamedTuple):
    size: Divisor
    strides: Sequence[int]


class Walk(NamedTuple):
    """A kernel argument that maps a linear index to an offset in each tensor."""

    steps: int
    rank: int
    axes: Sequence[Any]
    """The axes, fastest first. They are padded past `rank`, since the argument's size is fixed."""

    @classmethod
    def along(cls, axes: Sequence[Any]) -> Walk:
        padding = [axes[0]] * (MOST_DIMENSIONS - len(axes))
        return cls(math.prod(axis.size.value for axis in axes), len(axes), (*axes, *padding))

    @classmethod
    def over(cls, dimensions: Sequence[Dimension]) -> Walk:
        return cls.along([Axis(Divisor.of(size), strides) for size, strides in dimensions])


class Sweep(NamedTuple):
    """A kernel argument: one pass over tensors, by single elements or by vectors."""

    walk: Walk
    by_vectors: int
    """If set, offsets count vectors, except in a tensor whose fastest stride is 0."""
    tail: int
    """The elements after the last whole vector, which only a walk of rank 1 can have."""


def merge(shape: Sequence[int], layouts: Sequence[Strides]) -> list[Dimension]:
    """The fewest dimensions that cover `shape`, fastest first in the first layout."""
    merged: list[Dimension] = []
    for strides, size in sorted(zip(zip(*layouts, strict=True), shape, strict=True)):
        if size == 1:
            continue
        if merged and strides == tuple(merged[-1].size * each for each in merged[-1].strides):
            merged[-1] = Dimension(merged[-1].size * size, merged[-1].strides)
        else:
            merged.append(Dimension(size, strides))
    return merged or [Dimension(1, (1,) * len(layouts))]


def group(dimensions: Sequence[Dimension], width: int) -> list[Dimension] | None:
    """`dimensions` counted in vectors of `width` elements along the first. None if misaligned."""
    (size, steps), *outer = dimensions
    if size < width or max(steps) > 1 or (outer and size % width):
        return None
    scales = [width if step else 1 for step in steps]
    grouped = [Dimension(size // width, steps)]
    for size, strides in outer:
        pairs = list(zip(strides, scales, strict=True))
        if any(stride % scale for stride, scale in pairs):
            return None
        grouped.append(Dimension(size, tuple(stride // scale for stride, scale in pairs)))
    return grouped


def sweep(dimensions: Sequence[Dimension], item_size: int, alignment: int) -> Sweep | None:
    """A sweep, by vectors if possible. None if it exceeds a `Walk`'s rank or 32-bit offsets."""
    width = VECTOR_BYTES // item_size
    vectors = group(dimensions, width) if alignment % VECTOR_BYTES == 0 else None
    if not within_reach(vectors or dimensions):
        return None
    if vectors:
        return Sweep(Walk.over(vectors), 1, dimensions[0].size % width)
    return Sweep(Walk.over(dimensions), 0, 0)


def within_reach(dimensions: Sequence[Dimension]) -> bool:
    """Whether the dimensions fit a `Walk`, which has a fixed rank and 32-bit arithmetic."""
    reaches = [[(size - 1) * stride for stride in strides] for size, strides in dimensions]
    farthest = max(map(sum, zip(*reaches, strict=True)))
    steps = math.prod(size for size, _ in dimensions)
    return len(dimensions) <= MOST_DIMENSIONS and max(steps, farthest) <= MOST_ACCESSES


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Strides:
    """`order` lists the dimensions from the fastest. Without it, the strides are contiguous."""
    strides, stride = [0] * len(shape), 1
    for dimension in reversed(range(len(shape))) if order is None else order:
        strides[dimension] = stride
        stride *= shape[dimension]
    return tuple(strides)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements of storage that a tensor covers, if it is not empty."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def malformed(shape: Sequence[int], layouts: Sequence[Strides | None]) -> str | None:
    """Why no real tensors could have this shape and strides, or None. Workload files may err."""
    given = [strides for strides in layouts if strides is not None]
    if any(len(strides) != len(shape) for strides in given):
        return "strides and shape differ in length"
    if any(number < 0 for numbers in (shape, *given) for number in numbers):
        return "a size or a stride is negative"
    return None


OUT_OF_REACH = (
    f"the tensors have over {MOST_DIMENSIONS} dimensions that do not merge, "
    "or span 2**31 accesses or more"
)
