"""A tensor of any rank and strides, seen as the rows that top-k selects from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dsl_kernels.policy.sizes import Wide

MOST_ROW_DIMENSIONS = 4


class Layout(NamedTuple):
    """A kernel argument. Strides count elements, and dimension 0 varies fastest with the row."""

    rows: int
    n: int
    k: int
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
    """None where the other dimensions do not merge into four. `dim` must not be negative."""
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
