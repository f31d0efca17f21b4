"""The arguments of attention's backward kernels, beyond those that the forward's take too."""

from __future__ import annotations

from typing import Any, NamedTuple

from dsl_kernels.policy.attention.arguments import (
    BACKWARD_QUERY_TILE,
    DropoutArguments,
    Problem,
    RowStrides,
)
from dsl_kernels.policy.sizes import Wide

ROW_TERM_FLOATS = 3 * BACKWARD_QUERY_TILE + 4
"""Floats that the pre-pass writes per query tile: three terms per row, and then flags."""

BACKWARD_WINDOW_BLOCKS = {32: 3, 64: 2}
"""Resident blocks per SM of the backward window kernel, by padded head size."""


def dq_shares(width: int) -> int:
    """How many column ranges a dQ tile is split into. One warpgroup computes each range."""
    return 1 if width < 128 else 2


class GradientStrides(NamedTuple):
    out: RowStrides
    query: RowStrides
    key: RowStrides
    value: RowStrides


class MaskGradient(NamedTuple):
    """Where an additive mask's gradient goes. A stride is 0 where the mask is broadcast."""

    address: Wide
    strides: RowStrides
    key_stride: Wide
    fixed_point: Wide
    """The address of the float scale for summing terms in fixed point, or 0 to sum floats."""


NO_MASK_GRADIENT = MaskGradient(0, RowStrides(0, 0, 0), 0, 0)


# How a launch accumulates a captured tensor's gradient. Integer sums do not depend on order, so
# deterministic mode launches twice: FIND_PEAKS finds the terms' largest magnitude, and ADD_INTEGERS
# adds them in fixed point.
ADD_FLOATS, FIND_PEAKS, ADD_INTEGERS = range(3)


class CaptureBuffer(NamedTuple):
    """Where the gradient of a tensor that the score function captures is summed."""

    address: Wide
    elements: Wide
    copies: int
    """How many copies there are, a power of two. Blocks use different ones to ease contention."""
    mode: int
    factor: Wide
    """The address of a float, which scales the terms that are added as integers."""


class BackwardPlan(NamedTuple):
    """How the backward's work is divided. A work item is one key tile of one *unit*.

    A unit is a key head, or a part of the query heads and query rows that attend to that head. Each
    unit writes its own head of dK and dV, so the parts of a key head are summed afterwards.
    """

    blocks: int
    prepares: int
    """Whether the pre-pass classifies the mask's tiles."""
    section: int
    """How many units are scheduled together, so that their queries and dQ stay in L2."""
    head_parts: int
    query_parts: int
    deterministic: int
    """Whether the terms of dQ are added in a fixed order."""
    data_offset: Wide
    row_terms_offset: Wide
    progress_offset: Wide
    accumulator_offset: Wide
    """Scratch offsets of the mask's data, the per-row terms, dQ's counters and its accumulator."""
    scratch_bytes: Wide


class BackwardCall(NamedTuple):
    """The arguments of one backward launch. Fields before `scale` are addresses, or 0 if absent."""

    query: Wide
    key: Wide
    value: Wide
    out: Wide
    statistics: Wide
    forward_states: Wide
    """The forward's tile states for a dense mask. Only tiles marked partial are read again."""
    grad_out: Wide
    grad_lse: Wide
    grad_query: Wide
    grad_key: Wide
    grad_value: Wide
    scratch: Wide
    scale: float
    problem: Problem
    gradient_strides: GradientStrides
    plan: BackwardPlan
    dropout: DropoutArguments
    mask_gradient: MaskGradient
    mask: Any
    captured: Any
    capture_gradients: Any
    """A `CaptureBuffer` for each of the score function's tensors that needs a gradient."""
