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
"""What the first launch leaves for each query tile: three terms for each row, and flags."""

BACKWARD_WINDOW_BLOCKS = {32: 3, 64: 2}
"""By width, the blocks of the backward window kernel that share a multiprocessor."""


def dq_shares(width: int) -> int:
    """Into how many runs of columns a tile of dQ is cut. One warpgroup computes each."""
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
    """The address of a float that terms are multiplied by to be summed as integers, or 0."""


NO_MASK_GRADIENT = MaskGradient(0, RowStrides(0, 0, 0), 0, 0)


# What a launch does with the terms of a captured tensor's gradient. Integers give the same sum in
# any order, so deterministic mode launches twice: to find the terms' size, and to add them scaled.
ADD_FLOATS, FIND_PEAKS, ADD_INTEGERS = range(3)


class CaptureBuffer(NamedTuple):
    """Where the gradient of a tensor that the score function captures is summed."""

    address: Wide
    elements: Wide
    copies: int
    """A power of two. Blocks add to different copies, so that fewer wait for one address."""
    mode: int
    factor: Wide
    """The address of a float, which scales the terms that are added as integers."""


class BackwardPlan(NamedTuple):
    """A work item is one key tile of one *unit*: a key head, or a part of the queries that see it.

    Each unit has a head of its own in dK and dV, so the parts of a key head must then be summed.
    """

    blocks: int
    prepares: int
    """Whether the first launch sorts the mask's tiles."""
    section: int
    """Units that are worked on together, so that their queries and dQ stay in L2."""
    head_parts: int
    query_parts: int
    deterministic: int
    """Whether the terms of dQ are added in a fixed order."""
    data_offset: Wide
    row_terms_offset: Wide
    progress_offset: Wide
    accumulator_offset: Wide
    """Where in scratch these start: the mask's data, the rows' terms, dQ's counters, and dQ."""
    scratch_bytes: Wide


class BackwardCall(NamedTuple):
    """One backward launch. All before `scale` are addresses, and 0 for what is absent."""

    query: Wide
    key: Wide
    value: Wide
    out: Wide
    statistics: Wide
    forward_states: Wide
    """The forward's table of a dense mask's tiles, of which only the partial are read again."""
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
