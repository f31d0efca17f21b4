"""`dsl_kernels.cross_entropy`."""

from __future__ import annotations

import torch
from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.ops.cross_entropy.binding import OP
from dsl_kernels.policy.rows.arguments import REDUCTIONS

_run = direct(OP)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.cross_entropy` on our kernels, with no need for `cutedsl.enabled()`.

    `dtype=torch.float32` gives the loss of `input.float()`, without making that float32 copy.
    """
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    options = REDUCTIONS.index(reduction), ignore_index, label_smoothing, dtype
    loss: Tensor = _run(input, target, weight, *options)
    return loss
