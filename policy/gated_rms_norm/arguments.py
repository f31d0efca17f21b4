"""The arguments that the gated norm's kernels take. They import this, so it holds no tuning."""

from __future__ import annotations

from typing import NamedTuple

from dsl_kernels.policy.rows.arguments import RowPlan, Rows
from dsl_kernels.policy.sizes import Wide


class Input(NamedTuple):
    address: Wide
    rows: Rows


class Call(NamedTuple):
    x: Input
    gate: Input
    weight: Wide
    eps: float
    groups: int
    plan: RowPlan
    """Its `n` is the size of a group. Its clusters take the groups in turn."""


class Results(NamedTuple):
    """Each is contiguous. A copy at address 0 is left out."""

    out: Wide
    x_copy: Wide
    gate_copy: Wide


class BackwardCall(NamedTuple):
    grad: Input
    dx: Wide
    dgate: Wide
    parts: Wide
    """Each cluster's part of the weight's gradient, in float32. Both are at 0 if it is frozen."""
    dweight: Wide
