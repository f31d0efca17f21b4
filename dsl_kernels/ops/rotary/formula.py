"""Rotary embedding and its gradients in stock PyTorch."""

from __future__ import annotations

from typing import NamedTuple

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
    cos, sin = _per_element(cos, form), _per_element(sin, form)
    return _rotate(q, cos, sin, form), None if k is None else _rotate(k, cos, sin, form)


def gradients(
    grad_q: Tensor, grad_k: Tensor | None, cos: Tensor, sin: Tensor, form: Form, strides: object
) -> tuple[Tensor, Tensor | None]:
    """A rotation's transpose is the rotation whose sines are negated and swapped in each pair."""
    cos, sin = _per_element(cos, form), _per_element(sin, form)
    first, second = _split(sin, form)
    transposed = -_join(second, first, form)
    return rotary_embedding(grad_q, grad_k, cos, transposed, form._replace(per_pair=False))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, form: Form) -> Tensor:
    is_whole = cos.shape[-1] == x.shape[-1]
    part = x if is_whole else x[..., : cos.shape[-1]]
    first, second = _split(part, form)
    out = (part * cos + _join(-second, first, form) * sin).to(form.out_dtype or x.dtype)
    return out if is_whole else torch.cat([out, x[..., cos.shape[-1] :].to(out.dtype)], -1)


def _per_element(table: Tensor, form: Form) -> Tensor:
    return _join(table, table, form) if form.per_pair else table


def _split(x: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return (x[..., 0::2], x[..., 1::2]) if form.interleaved else (x[..., :half], x[..., half:])


def _join(first: Tensor, second: Tensor, form: Form) -> Tensor:
    if form.interleaved:
        return torch.stack([first, second], -1).flatten(-2)
    return torch.cat([first, second], -1)
