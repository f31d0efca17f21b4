"""Describes q, k and v as plain sizes, and gives results the strides that stock's would have."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from dsl_kernels import Decline
from dsl_kernels.ops import host
from dsl_kernels.ops.attention.folding import Folding, broadcasts
from dsl_kernels.policy.attention import DTYPES, AttentionCall, MaskGradient
from dsl_kernels.policy.strided import dense_strides

HALF = tuple(getattr(torch, name) for name in DTYPES)


def summary(tensor: Tensor | None) -> Hashable:
    """Returns every property of a tensor that a routing decision or a launch plan depends on."""
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.requires_grad


def autocast_dtype() -> torch.dtype | None:
    """Returns autocast's dtype, if it is on.

    Only a direct call sees autocast on, since the dispatcher casts before it reaches a hook.
    """
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


def is_served_scale(scale: float | None) -> bool:
    """Whether the scale is positive and safely within float32's normal range.

    The kernels multiply masked scores, which are -inf, by the scale and by log2(e) in float32.
    """
    return scale is None or 2.0**-126 <= scale <= 2.0**126


def wanted_gradients(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str:
    """Returns the letters, out of "qkvm", of the inputs that need gradients."""
    if not torch.is_grad_enabled():
        return ""
    named = zip("qkvm", (query, key, value, mask), strict=True)
    return "".join(name for name, each in named if each is not None and each.requires_grad)


def awaited_cast(tensors: Sequence[Tensor | None]) -> Decline | None:
    cast = autocast_dtype()
    if cast and any(t is not None and t.is_floating_point() and t.dtype != cast for t in tensors):
        return Decline("autocast has yet to cast the inputs")
    return None


def call_of(
    operands: Sequence[Any],
    mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    wanted: str,
) -> AttentionCall | Decline:
    """Describes a forward or a backward call. `operands` are q, k and v."""
    if (dims := operands[0].ndim) != 4:
        if isinstance(folding := Folding.of(operands, mask), Decline):
            return folding
        operands = [folding.outline(each) for each in operands]
        mask = None if mask is None else folding.mask_outline(mask)
        # Stock broadcasts a single key head over the query heads, which is the same as GQA.
        enable_gqa = enable_gqa or math.prod(operands[1].shape[:2]) == math.prod(
            folding.leading[:-1]
        )
    sizes = sizes_of(operands, scale, enable_gqa)
    if isinstance(sizes, Decline):
        return sizes
    if not 0 <= dropout_p < 1:
        return Decline("dropout_p is not from 0 to under 1")
    mask_gradient: MaskGradient | None = None
    scores = *operands[0].shape[:3], operands[1].shape[2]
    if mask is not None and not broadcasts(mask, scores):
        return Decline("attn_mask does not broadcast to the scores")
    if mask is not None and "m" in wanted:
        mask_gradient = "full" if math.prod(mask.shape) == math.prod(scores) else "summed"
    return AttentionCall(
        **sizes,
        mask_dtype=None if mask is None else host.dtype_name(mask.dtype),
        causal=bool(is_causal),
        dropout=dropout_p > 0,
        gradients=wanted.removesuffix("m"),
        mask_gradient=mask_gradient,
        dims=dims,
    )


def sizes_of(
    operands: Sequence[Any], scale: float | None, enable_gqa: bool
) -> dict[str, Any] | Decline:
    """The fields of a `policy.attention.Shape`, from q, k and v."""
    query, key, value = operands
    if not is_served_scale(scale):
        return Decline("scale is not a positive number within float32's normal range")
    if not all(len(each.shape) == 4 for each in operands):
        return Decline("query, key and value must each have four dimensions")
    if not query.dtype == key.dtype == value.dtype:
        return Decline("query, key and value differ in dtype")
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, value_dim) = query.shape, value.shape
    if key.shape != (batch, kv_heads, kv_len, head_dim) or value.shape[0] != batch:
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


def with_layouts(call: AttentionCall, key: Tensor, mask: Tensor | None) -> AttentionCall:
    """Adds the stride features that a profile's rules test. They do not affect the kernel."""

    def varies(tensor: Tensor, dim: int) -> bool:
        return tensor.ndim >= -dim and tensor.shape[dim] != 1 and tensor.stride()[dim] != 0

    layout = call.mask_layout
    if mask is not None:
        if varies(mask, -1) and mask.stride()[-1] != 1:
            layout = "strided"
        elif not varies(mask, -2):
            layout = "keys"
        elif varies(mask, -3):
            layout = "heads"
    expanded = key.shape[-3] != 1 and not varies(key, -3)
    return dataclasses.replace(call, mask_layout=layout, expanded_keys=expanded)


def new_result(query: Tensor, value: Tensor) -> Tensor:
    """Allocates a custom op's result.

    A traced program records this layout, so it must not depend on the backend that runs.
    """
    shape = result_shape(query, value)
    return torch.empty_like(query) if shape == query.shape else query.new_empty(shape)


def traced_strides(query: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of `new_result`."""
    return strides_like(query, shape) if shape == query.shape else dense_strides(shape)


def result_shape(query: Tensor, value: Tensor) -> tuple[int, ...]:
    return *query.shape[:-1], value.shape[-1]


def strides_like(query: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns dense strides for `shape`, with the same dimension order as the query's."""
    if shape == query.shape:
        return torch.empty_like(query, device="meta").stride()
    return dense_strides(shape, sorted(range(len(shape)), key=lambda dim: query.stride(dim) or 1))


def stock_strides(query: Tensor, shape: tuple[int, ...], backend: SDPBackend) -> tuple[int, ...]:
    """Returns the strides of the result from stock's `backend`.

    Each backend has its own layout, and the caller may rely on it to `view` the result.
    """
    if backend == SDPBackend.MATH:
        return dense_strides(shape)
    if backend != SDPBackend.EFFICIENT_ATTENTION:
        return strides_like(query, shape)
    heads, q_len, size = shape[-3:]
    return (q_len * heads * size, size, heads * size, 1)[-len(shape) :]
