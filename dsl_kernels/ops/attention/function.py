"""`dsl_kernels.attention`, and the custom op that stands for it under tracing."""

from __future__ import annotations

import torch
from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.ops.attention.binding import OP, deliver
from dsl_kernels.ops.attention.shapes import HALF, autocast_dtype

_run = direct(OP)


@torch.library.custom_op("dsl_kernels::attention", mutates_args=())
def _custom_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    out = _new_result(query, key, value)
    return _run(query, key, value, attn_mask, 0.0, is_causal, scale, enable_gqa, out)


@_custom_op.register_fake
def _new_result(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    """A traced program records this layout, so it must not depend on the backend that runs."""
    shape = (*query.shape[:-1], value.shape[-1])
    return torch.empty_like(query) if shape == query.shape else query.new_empty(shape)


def _traced(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    out: Tensor | None,
) -> Tensor:
    """Stock takes what needs a backward, or may give another shape or dtype than the custom op."""
    inputs = [each for each in (query, key, value, attn_mask) if each is not None]
    if (
        dropout_p
        or (torch.is_grad_enabled() and any(each.requires_grad for each in inputs))
        or not (query.is_cuda and query.dtype in HALF)
        or not (query.dim() == key.dim() == value.dim() == 4 and key.shape[0] == query.shape[0])
        or autocast_dtype() not in (None, query.dtype)
    ):
        return OP.stock(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, out)
    return deliver(_custom_op(query, key, value, attn_mask, is_causal, scale, enable_gqa), out)


_entry = direct(OP, traced=_traced)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`scaled_dot_product_attention` on our kernels, with no need for `cutedsl.enabled()`.

    Where no kernel applies, and inside `cutedsl.disabled()`, it is PyTorch's function. `out` must
    have the result's shape, dtype and device, and may have any strides.
    """
    return _entry(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, out)
