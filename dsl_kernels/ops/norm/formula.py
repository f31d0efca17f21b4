"""RMS norm in all its forms, and its gradients, in stock PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Form(NamedTuple):
    """What the direct function can do beyond `F.rms_norm`."""

    weight_offset: float = 0.0
    round_before_weight: bool = False
    out_dtype: torch.dtype | None = None
    keeps_input: bool = False
    """Whether the code that the kernel replaces keeps the input itself for its backward."""


def result(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None, form: Form
) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"rms_norm: the input must be floating point, not {x.dtype}")
    if not shape or tuple(x.shape[-len(shape) :]) != tuple(shape):
        raise ValueError(
            f"rms_norm: an input of shape {list(x.shape)} does not end in {list(shape)}"
        )
    if weight is not None and tuple(weight.shape) != tuple(shape):
        raise ValueError(f"rms_norm: the weight has shape {list(weight.shape)}, not {list(shape)}")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    out = wide * _rstd(wide, len(shape), torch.finfo(wide.dtype).eps if eps is None else eps)
    if form.round_before_weight:
        out = out.to(x.dtype)
    if weight is not None:
        out = out * _scale(weight.to(wide.dtype), form.weight_offset)
    return out.to(form.out_dtype or x.dtype)


def gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    dims: int,
    eps: float,
    weight_offset: float,
    gradients: str,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients in stock ops. They recompute rstd, to allow a second derivative."""
    inner, wide, g = tuple(range(-dims, 0)), x.float(), grad.float()
    rstd = _rstd(wide, dims, eps)
    normal, dweight = wide * rstd, None
    if weight is not None:
        dweight = (g * normal).sum_to_size(weight.shape).to(weight.dtype)
        g = g * _scale(weight.float(), weight_offset)
    dx = (g - normal * (g * normal).mean(inner, keepdim=True)) * rstd
    return dx.to(x.dtype), dweight


def _rstd(x: Tensor, dims: int, eps: float) -> Tensor:
    return torch.rsqrt(x.square().mean(tuple(range(-dims, 0)), keepdim=True) + eps)


def _scale(weight: Tensor, offset: float) -> Tensor:
    return weight + offset if offset else weight
