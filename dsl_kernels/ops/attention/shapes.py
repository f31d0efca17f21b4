"""Reads q, k and v as plain sizes, and gives results the strides that stock's would have."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from dsl_kernels import Decline
from dsl_kernels.ops import host
from dsl_kernels.policy.attention import DTYPES
from dsl_kernels.policy.strided import dense_strides
from dsl_kernels.runtime import compat

HALF = tuple(getattr(torch, name) for name in DTYPES)
NEEDS_GRADIENTS = Decline("the call needs gradients, and attention's kernels are forward only")


def summary(tensor: Tensor | None) -> Hashable:
    """All of a tensor that a decision or a launch plan depends on."""
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.requires_grad


def autocast_dtype() -> torch.dtype | None:
    """Only a direct call sees one: the dispatcher casts before it reaches a hook."""
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


def is_served_scale(scale: float | None) -> bool:
    """Kernels multiply hidden scores, which are -inf, by the scale and by log2(e) in float32."""
    return scale is None or 2.0**-126 <= scale <= 2.0**126


def sizes_of(
    tensors: list[Tensor], scale: float | None, enable_gqa: bool
) -> dict[str, Any] | Decline:
    """The fields of a `policy.attention.Shape`. `tensors` are q, k and v, then any others."""
    query, key, value, *_ = tensors
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return NEEDS_GRADIENTS
    cast = autocast_dtype()
    if cast and any(each.is_floating_point() and each.dtype != cast for each in tensors):
        return Decline("autocast has yet to cast the inputs")
    if not is_served_scale(scale):
        return Decline("scale is not a positive number within float32's normal range")
    if not query.dim() == key.dim() == value.dim() == 4:
        return Decline("query, key and value must each have four dimensions")
    if not query.dtype == key.dtype == value.dtype:
        return Decline("query, key and value differ in dtype")
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, value_dim) = query.shape, value.shape
    if key.shape != (batch, kv_heads, kv_len, head_dim) or len(value) != batch:
        return Decline("key and value must have the query's batch, and sizes that match")
    if kv_heads != heads and not enable_gqa:
        return Decline("the numbers of heads differ, and enable_gqa is not set")
    return {
        "batch": batch,
        "heads": heads,
        "q_len": q_len,
        "kv_len": kv_len,
        "head_dim": head_dim,
        "dtype": host.dtype_name(query.dtype),
        "kv_heads": None if kv_heads == heads else kv_heads,
        "value_dim": None if value_dim == head_dim else value_dim,
    }


def result_shape(query: Tensor, value: Tensor) -> tuple[int, ...]:
    return *query.shape[:-1], value.shape[-1]


def strides_like(query: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Dense, with dimensions in the order that the query's have in memory."""
    if shape == query.shape:
        return torch.empty_like(query, device="meta").stride()
    return dense_strides(shape, sorted(range(len(shape)), key=lambda dim: query.stride(dim) or 1))


def stock_strides(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[int, ...]:
    """Each of stock's backends has its own layout, and the caller may be about to `view` it."""
    _, heads, q_len, size = shape = result_shape(query, value)
    backend = SDPBackend(compat.fused_sdp_choice(query, key, value, *args, **kwargs))
    if backend == SDPBackend.MATH:
        return dense_strides(shape)
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        return q_len * heads * size, size, heads * size, 1
    return strides_like(query, shape)
