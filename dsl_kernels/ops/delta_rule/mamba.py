"""Mamba-2's scan as a gated delta rule that erases nothing: C is q, B is k, and dt is beta."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from dsl_kernels.ops.delta_rule.formula import Arguments


def time_steps(
    dt: Tensor, bias: Tensor | None, softplus: bool, limits: tuple[float, float]
) -> Tensor:
    dt = dt.to(torch.promote_types(dt.dtype, torch.float32))
    dt = dt if bias is None else dt + bias
    dt = functional.softplus(dt) if softplus else dt
    is_within = limits[0] <= (0 if softplus else -math.inf) and limits[1] == math.inf
    return dt if is_within else dt.clamp(*limits)


def as_delta_rule(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    state: Tensor | None,
    seq_idx: Tensor | None,
    gives_state: bool,
) -> Arguments:
    """The state is forgotten wherever `seq_idx` changes."""
    g = a * dt
    if seq_idx is not None:
        starts = seq_idx.diff(prepend=seq_idx[:, :1]) != 0
        g = g.masked_fill(starts[..., None], -math.inf)
    return Arguments(c, b, x, g, dt, 1.0, state, bool(gives_state), False, None, False, True)


def with_skip(out: Tensor, x: Tensor, d: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`out + d x`. It keeps a copy of x for d's gradient, as transformers' code does."""
    if d is None:
        return out.to(dtype)
    kept = x.clone() if d.requires_grad and torch.is_grad_enabled() else x
    wide = torch.promote_types(dtype, d.dtype)
    return torch.addcmul(out, kept, d.to(wide, copy=True).reshape(len(d), -1)).to(dtype)
