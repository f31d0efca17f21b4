"""Rotary embedding and its gradients in stock PyTorch."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Form(NamedTuple):
    interleaved: bool = False
    per_pair: bool = False
    out_dtype: torch.dtype | None = None
    contiguous: bool = False
    """If true, the results are contiguous. Otherwise they keep their inputs' dimension order."""


def rotary_embedding(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, form: Form | None = None
) -> tuple[Tensor, Tensor | None]:
    form = form or Form()
    return _rotate(q, cos, sin, form), None if k is None else _rotate(k, cos, sin, form)


def gradients(
    grad_q: Tensor | None, grad_k: Tensor | None, cos: Tensor, sin: Tensor, *options: Any
) -> tuple[Tensor | None, Tensor | None]:
    """A rotation's transpose is the rotation whose sines are negated and swapped in each pair."""
    form = Form(*options[:3])
    transposed = -sin if form.per_pair else -_join(*_split(sin, form)[::-1], form)
    q, k = (x if x is None else _rotate(x, cos, transposed, form) for x in (grad_q, grad_k))
    return q, k


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, form: Form) -> Tensor:
    rotated = cos.shape[-1] * (2 if form.per_pair else 1)
    part = x if rotated == x.shape[-1] else x[..., :rotated]
    first, second = _split(part, form)
    if form.per_pair:
        out = _join(first * cos - second * sin, second * cos + first * sin, form)
    else:
        out = part * cos + _join(-second, first, form) * sin
    out = out.to(form.out_dtype or x.dtype)
    return out if part is x else torch.cat([out, x[..., rotated:].to(out.dtype)], -1)


def _split(x: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return (x[..., 0::2], x[..., 1::2]) if form.interleaved else (x[..., :half], x[..., half:])


def _join(first: Tensor, second: Tensor, form: Form) -> Tensor:
    if form.interleaved:
        return torch.stack([first, second], -1).flatten(-2)
    return torch.cat([first, second], -1)
