"""How the kernels read a mask that is a tensor, and what they keep of it in scratch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dsl_kernels.policy.attention.arguments import (
    BACKWARD_BIT_BYTES,
    NO_GATHER,
    RUN,
    DenseLayout,
    Gather,
    GatherAxis,
    Grid,
    RowStrides,
    Rung,
)
from dsl_kernels.policy.attention.plans import NO_SUMMARY, MaskSummary
from dsl_kernels.policy.sizes import ceil_div, round_up
from dsl_kernels.policy.strided import dense_strides

_LEAST_USES = 4
"""The fewest query rows that must share each row of an additive mask to classify its tiles.

Classifying costs an extra read of the mask, which pays off only with this much reuse.
"""
_LEAST_SCORES_TO_ALIGN = 1 << 25
"""Under this, the copy's launch would be a noticeable part of the call."""


class MaskPlan(NamedTuple):
    layout: DenseLayout
    summary: MaskSummary
    gather: Gather = NO_GATHER
    """Its `source` address is left 0, for the launch to fill in."""
    copy_elements: int = 0


def plan(scores: Sequence[int], strides: Sequence[int], rung: Rung) -> MaskPlan:
    """Plans how to read a mask. `strides` are the mask's once expanded to the shape `scores`."""
    *steps, key_stride = (
        stride if size > 1 else 0 for size, stride in zip(scores, strides, strict=True)
    )
    batches, heads, queries = sizes = [scores[i] if steps[i] else 1 for i in range(3)]
    rows, columns = ceil_div(queries, rung.query_tile), ceil_div(scores[3], rung.key_tile)
    grid = Grid(batches, heads, rows, columns)
    layout = DenseLayout(grid, queries, RowStrides(*steps), key_stride)
    if rung.family in ("short", "window"):
        return MaskPlan(layout, NO_SUMMARY)
    if not rung.is_additive:
        return MaskPlan(layout, _boolean_summary(layout, rung))

    uses = scores[0] * scores[1] * scores[2] // (batches * heads * queries)
    # Every element of a full gradient is written, so there are no tiles to skip.
    is_sorted = uses >= _LEAST_USES and rung.mask_gradient != "full"
    summary = _additive_summary(grid, rung) if is_sorted else NO_SUMMARY
    is_copied = key_stride > 1 or (
        key_stride == 1 and _is_worth_aligning(scores, steps, uses, rung)
    )
    if not is_copied:
        return MaskPlan(layout, summary)
    keys = round_up(scores[3], RUN)
    dense = dense_strides((*sizes, keys))
    copy = RowStrides(*(dense[i] if steps[i] else 0 for i in range(3)))
    axes = sorted(map(GatherAxis, sizes, steps, copy), key=lambda x: (x.size == 1, x.source_stride))
    layout = layout._replace(strides=copy, key_stride=1)
    return MaskPlan(layout, summary, Gather(0, key_stride, *axes), batches * heads * queries * keys)


def _is_worth_aligning(scores: Sequence[int], steps: Sequence[int], uses: int, rung: Rung) -> bool:
    """Whether to copy a 16-bit mask so that TMA can read it, as an odd number of keys requires."""
    if rung.mask == "float32" or not steps[2] or math.prod(scores) < _LEAST_SCORES_TO_ALIGN:
        return False
    return uses >= _LEAST_USES and any(step % 8 for step in steps)


def _boolean_summary(layout: DenseLayout, rung: Rung) -> MaskSummary:
    """The scratch for a boolean mask, which is packed to one bit per element."""
    grid = layout.grid
    if rung.is_backward:
        return MaskSummary(grid.size, grid.size * BACKWARD_BIT_BYTES)
    rows = grid.batches * grid.heads * layout.queries
    return MaskSummary(grid.size, rows * grid.columns * rung.key_tile // 8)


def _additive_summary(grid: Grid, rung: Rung) -> MaskSummary:
    """The scratch for an additive mask: each tile's row maxima, and then a gap per tile.

    All are floats. `ops/attention/kernels/masks/faint.py` defines the gap.
    """
    return MaskSummary(grid.size, round_up(4 * grid.size * (rung.query_tile + 1), 16))
