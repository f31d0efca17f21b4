"""The gated RMS norm and its gradients in stock PyTorch."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dsl_kernels.ops.rowwise import if_needed


class Form(NamedTuple):
    eps: float
    groups: int = 1
    gate_first: bool = False
    out_dtype: torch.dtype | None = None
    keeps_inputs: bool = True
    """Whether the code that the kernel replaces keeps x and the gate, and not copies of them."""


def result(x: Tensor, gate: Tensor, weight: Tensor, form: Form) -> Tensor:
    """x and the gate are widened only by promotion, so the backward keeps them as they are."""
    activated = _widened(F.silu(gate))
    u = _grouped(x * activated if form.gate_first else x, form.groups)
    out = (u * _rstd(_widened(u), form.eps)).flatten(-2) * weight
    return (out if form.gate_first else out * activated).to(form.out_dtype or x.dtype)


def gradients(
    grad: Tensor,
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    groups: int,
    gate_first: bool,
    gradients: str,
) -> tuple[Tensor | None, ...]:
    """The gradients of x, the gate and the weight, from ops that can be differentiated again."""
    dy, wide, z, w = (_grouped(_widened(each), groups) for each in (grad, x, gate, weight))
    activated, sigmoid = F.silu(z), z.sigmoid()
    u, h = (wide * activated, dy) if gate_first else (wide, dy * activated)
    rstd = _rstd(u, eps)
    normal = u * rstd
    du = (h * w - normal * (h * w * normal).mean(-1, keepdim=True)) * rstd
    dx, dgate = (du * activated, du * wide) if gate_first else (du, dy * w * normal)
    dz, dw = dgate * sigmoid * (1 + z * (1 - sigmoid)), (h * normal).sum_to_size(w.shape)
    dx, dz, dw = (a.flatten(-2).to(b.dtype) for a, b in ((dx, x), (dz, gate), (dw, weight)))
    return tuple(if_needed(gradients, x=dx, g=dz, w=dw))


def _grouped(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(-1, (groups, x.shape[-1] // groups))


def _rstd(u: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(u.square().mean(-1, keepdim=True) + eps)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
