"""A tensor of any rank and strides, seen as rows that run along one of its dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dsl_kernels.policy import wording
from dsl_kernels.policy.sizes import Wide
from dsl_kernels.policy.spec import Decline
from dsl_kernels.policy.strided import Strides, dense_strides, malformed
from dsl_kernels.policy.wording import described

MOST_ROW_DIMENSIONS = 4
MOST_N = 1 << 28
MOST_ROWS = (1 << 31) - 1024
MOST_STEP = (1 << 28) - 1

_STOCKS_MOST_DIMENSIONS = 24


class Layout(NamedTuple):
    """A kernel argument that locates rows. Strides count elements.

    A row's index is split over up to four dimensions, of which dimension 0 varies fastest.
    """

    rows: int
    n: int
    k: int
    """The length of a row of the outputs."""
    step: Wide
    """The stride along a row."""
    inner: int
    """The stride along a row of the contiguous outputs."""
    size0: int
    size1: int
    size2: int
    stride0: Wide
    stride1: Wide
    stride2: Wide
    stride3: Wide


def layout_of(shape: Sequence[int], strides: Sequence[int], dim: int, k: int) -> Layout | None:
    """The rows along `dim` (not negative), or None if the other dimensions merge to over four."""
    sizes: list[int] = []
    steps: list[int] = []
    for i in reversed(range(len(shape))):
        if i == dim or shape[i] == 1:
            continue
        if sizes and strides[i] == sizes[-1] * steps[-1]:
            sizes[-1] *= shape[i]
        else:
            sizes.append(shape[i])
            steps.append(strides[i])
    spare = MOST_ROW_DIMENSIONS - len(sizes)
    if spare < 0:
        return None
    sizes += [1] * spare
    steps += [0] * spare
    inner = math.prod(shape[dim + 1 :])
    return Layout(math.prod(sizes), shape[dim], k, strides[dim], inner, *sizes[:3], *steps)


def locate(
    shape: Sequence[int], strides: Strides | None, dim: int, k: int | None = None
) -> Layout | Decline:
    """`layout_of`, with the arguments and the kernels' limits checked. `k` defaults to `n`."""
    if problem := outside_contract(shape, strides, dim):
        return Decline(problem)
    dim = range(len(shape))[dim]
    layout = layout_of(shape, strides or dense_strides(shape), dim, k or shape[dim])
    if layout is None:
        return Decline("the input's other dimensions do not merge into four; make it contiguous")
    if layout.n > MOST_N or layout.rows > MOST_ROWS:
        return Decline(f"the kernels serve up to {MOST_ROWS:,} rows of up to {MOST_N:,} elements")
    if layout.step > MOST_STEP or layout.inner > MOST_STEP:
        return Decline(f"a row's elements may be up to {MOST_STEP:,} elements apart")
    return layout


def outside_contract(shape: Sequence[int], strides: Strides | None, dim: int) -> str | None:
    if problem := malformed(shape, [strides]):
        return problem
    if not shape or 0 in shape:
        return "the input is empty or a scalar"
    if len(shape) > _STOCKS_MOST_DIMENSIONS:
        return f"the input has more than {_STOCKS_MOST_DIMENSIONS} dimensions"
    return None if -len(shape) <= dim < len(shape) else "dim is out of range"


def accepted(layout: Layout | Decline) -> Layout:
    """The layout of a call that `decide` has accepted."""
    assert not isinstance(layout, Decline)
    return layout


@described(
    n=wording.ROW_LENGTH,
    rows=wording.ROWS,
    elements=wording.ELEMENTS,
    item_size=wording.ITEM_SIZE,
    strided=wording.STRIDED,
)
def features(layout: Layout, item_size: int) -> dict[str, int | bool]:
    return {
        "n": layout.n,
        "rows": layout.rows,
        "elements": layout.rows * layout.n,
        "item_size": item_size,
        "strided": layout.step != 1,
    }
