"""`scaled_dot_product_attention` on the torch side: describes a call, and launches."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Decline, Op, Spec, address, register
from dsl_kernels.ops import aliasing, host
from dsl_kernels.ops.attention import shapes
from dsl_kernels.ops.attention.launcher import Launcher
from dsl_kernels.ops.attention.shapes import summary
from dsl_kernels.policy import attention as policy
from dsl_kernels.policy.attention import AttentionCall
from dsl_kernels.policy.attention.arguments import Rung
from dsl_kernels.policy.attention.plans import dense_layout, dense_summary
from dsl_kernels.runtime import compat


def signature(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    out: Tensor | None = None,
) -> Hashable:
    # Every call of a training job comes this way, so those are turned away first.
    if dropout_p:
        return "dropout"
    if query.requires_grad and torch.is_grad_enabled():
        return "gradients"
    return (
        *(summary(query), summary(key), summary(value), summary(attn_mask), summary(out)),
        *(is_causal, shapes.is_served_scale(scale), enable_gqa),
        *(torch.is_grad_enabled(), shapes.autocast_dtype(), _backend_is_forced()),
        # These two change stock's choice of backend, and with it the result's strides.
        *(compat.is_deterministic(), *compat.sdp_priority_order()),
    )


def describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    out: Tensor | None = None,
) -> AttentionCall | Decline:
    if dropout_p:
        return Decline("the call has dropout")
    given = [each for each in (query, key, value, attn_mask, out) if each is not None]
    sizes = shapes.sizes_of(given, scale, enable_gqa)
    if isinstance(sizes, Decline):
        return sizes
    if _backend_is_forced():
        return Decline("sdpa_kernel or a torch.backends switch has chosen among stock's backends")
    if attn_mask is not None and not _broadcasts(attn_mask, (*query.shape[:3], key.shape[2])):
        return Decline("attn_mask does not broadcast to the scores")
    if out is not None and not _can_hold_result(out, query, value):
        return Decline("out= has the wrong shape or dtype, or elements that share memory")
    mask_dtype = None if attn_mask is None else host.dtype_name(attn_mask.dtype)
    return AttentionCall(**sizes, mask_dtype=mask_dtype, causal=bool(is_causal))


def bind(kernel: Callable[..., Any], spec: Spec, call: AttentionCall, device: torch.device) -> Any:
    # RowStrides are no part of a call, so the first launch plans for all that share its signature.
    planned: tuple[Launcher, Any] | None = None

    def launch(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        nonlocal planned
        operands = query, key, value
        planned = planned or _plan(kernel, spec, operands, attn_mask, is_causal, enable_gqa, out)
        launcher, layout = planned
        mask = None if attn_mask is None else (address(attn_mask), layout)
        if out is None:
            return launcher(query, key, value, scale, mask=mask)
        read = operands if attn_mask is None else (*operands, attn_mask)
        if any(aliasing.overlaps(out, each) for each in read):
            return out.copy_(launcher(query, key, value, scale, mask=mask))
        aliasing.mark_written(out)
        return launcher(query, key, value, scale, mask=mask, out=out)

    return launch


def _plan(
    kernel: Callable[..., Any],
    spec: Spec,
    operands: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    causal: bool,
    enable_gqa: bool,
    out: Tensor | None,
) -> tuple[Launcher, Any]:
    """The launcher, and the mask's layout as the kernel takes it."""
    if out is None:
        strides = shapes.stock_strides(*operands, mask, 0.0, causal, enable_gqa=enable_gqa)
    else:
        strides = out.stride()
    if mask is None:
        return Launcher(kernel, spec, operands, strides, causal=causal), None
    scores = (*operands[0].shape[:3], operands[1].shape[2])
    layout = dense_layout(scores, mask.expand(scores).stride(), rung := Rung.of(spec))
    launcher = Launcher(kernel, spec, operands, strides, summary=dense_summary(layout, rung))
    return launcher, host.pack(layout)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Stock's function, with `out=`."""
    result = compat.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return deliver(result, out)


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise ValueError(
            f"out must be {tuple(result.shape)}, {result.dtype}, on {result.device}; "
            f"it is {tuple(out.shape)}, {out.dtype}, on {out.device}"
        )
    return out.copy_(result)


def _can_hold_result(out: Tensor, query: Tensor, value: Tensor) -> bool:
    fits = out.shape == shapes.result_shape(query, value) and out.dtype == query.dtype
    return fits and not aliasing.overlaps_itself(out)


def _broadcasts(mask: Tensor, scores: tuple[int, ...]) -> bool:
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    return 2 <= mask.dim() <= len(scores) and all(size in (1, full) for size, full in pairs)


def _backend_is_forced() -> bool:
    return not (
        compat.cudnn_sdp_enabled()
        and compat.flash_sdp_enabled()
        and compat.efficient_sdp_enabled()
        and compat.math_sdp_enabled()
    )


OP = register(
    Op(
        name="attention",
        call=AttentionCall,
        decide=policy.decide,
        grid=policy.grid,
        common=policy.common,
        builder="dsl_kernels.ops.attention.kernels.forward.build:build",
        signature=signature,
        describe=describe,
        bind=bind,
        stock=scaled_dot_product_attention,
        overrides=("aten::scaled_dot_product_attention",),
        dispatch_keys=("AutogradCUDA", "CUDA"),
        benchmarks="dsl_kernels.ops.attention.benchmarks:cases",
        needs=(compat.SDPA_BACKENDS,),
    )
)
