"""A tensor of any rank, seen as rows whose elements are adjacent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dsl_kernels.policy import wording
from dsl_kernels.policy.dtypes import FLOAT_SIZES
from dsl_kernels.policy.rows.arguments import Rows
from dsl_kernels.policy.strided import Strides, dense_strides, malformed
from dsl_kernels.policy.wording import Meaning, described

ITEM_SIZES = FLOAT_SIZES
MOST_N = 1 << 30
MOST_ROWS = (1 << 31) - (1 << 24)


def rows_at(sizes: Sequence[int], strides: Sequence[int]) -> Rows | None:
    """Merges the outer dimensions, given slowest first. None if more than three remain."""
    merged: list[int] = []
    steps: list[int] = []
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size == 1:
            continue
        if merged and stride == merged[-1] * steps[-1]:
            merged[-1] *= size
        else:
            merged.append(size)
            steps.append(stride)
    spare = 3 - len(merged)
    return None if spare < 0 else Rows(*(merged + [1] * spare)[:2], *steps, *[0] * spare)


class Matrix(NamedTuple):
    """A shape, with some of its dimensions counting the rows and the others the columns."""

    shape: tuple[int, ...]
    outer: tuple[int, ...]
    inner: tuple[int, ...]
    """`outer` indexes the rows and `inner` the columns. Both list dimensions slowest first."""

    @classmethod
    def along(cls, shape: tuple[int, ...], dim: int) -> Matrix:
        inner = range(len(shape))[dim]
        return cls(shape, tuple(i for i in range(len(shape)) if i != inner), (inner,))

    @property
    def outer_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[i] for i in self.outer)

    @property
    def rows(self) -> int:
        return math.prod(self.outer_shape)

    @property
    def n(self) -> int:
        return math.prod(self.shape[i] for i in self.inner)

    def dense_strides(self) -> Strides:
        """The strides of a dense tensor that stores these rows one after another."""
        return dense_strides(self.shape, (*self.outer, *self.inner)[::-1])

    def is_dense(self, strides: Strides | None) -> bool:
        """Whether these strides store the rows one after another. No strides mean contiguous."""
        triples = zip(
            self.shape, strides or dense_strides(self.shape), self.dense_strides(), strict=True
        )
        return all(size == 1 or actual == dense for size, actual, dense in triples)

    def locate(self, strides: Strides | None) -> Rows | None:
        """Where the rows start, or None if no kernel can read them. No strides mean contiguous."""
        strides, step = strides or dense_strides(self.shape), 1
        for i in reversed(self.inner):
            if strides[i] != step and self.shape[i] != 1:
                return None
            step *= self.shape[i]
        return rows_at(self.outer_shape, [strides[i] for i in self.outer])

    def problem(self, *layouts: Strides | None) -> str | None:
        if self.n > MOST_N or self.rows > MOST_ROWS:
            return f"kernels serve up to {MOST_ROWS:,} rows of up to {MOST_N:,} elements"
        if not all(map(self.locate, layouts)):
            return (
                "the reduced dimension must have a stride of 1, "
                "and the others must merge into three"
            )
        return None


def outside_contract(
    shape: Sequence[int], layouts: Sequence[Strides | None], *dtypes: str | None
) -> str | None:
    """Why no row-wise kernel can serve these arguments, or None."""
    for dtype in filter(None, dtypes):
        if dtype not in ITEM_SIZES:
            return f"kernels serve float32, bfloat16 and float16, not {dtype}"
    if not shape or min(shape) == 0:
        return "the input is empty or a scalar"
    return malformed(shape, layouts)


@described(
    bytes=wording.BYTES,
    rows=wording.ROWS,
    n=wording.ROW_LENGTH,
    item_size=wording.ITEM_SIZE,
    strided=wording.STRIDED,
    aligned=Meaning("each row", true="aligned to 16 bytes"),
)
def features(matrix: Matrix, dtype: str, *layouts: Strides | None) -> dict[str, int | bool | str]:
    """What a card's profile may test of any row-wise call."""
    item_size, steps = ITEM_SIZES[dtype], matrix.n
    for rows in filter(None, map(matrix.locate, layouts)):
        steps |= rows.stride0 | rows.stride1 | rows.stride2
    return {
        "bytes": matrix.rows * matrix.n * item_size,
        "rows": matrix.rows,
        "n": matrix.n,
        "item_size": item_size,
        "strided": any(layouts),
        "aligned": steps * item_size % 16 == 0,
    }
