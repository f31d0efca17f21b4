"""FlexAttention on the torch side: traces the user's functions, describes the call, launches."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import CallerError, Decline, Op, Spec, register
from dsl_kernels.ops import host
from dsl_kernels.ops.attention import shapes
from dsl_kernels.ops.attention.launcher import Launcher
from dsl_kernels.ops.attention.shapes import summary
from dsl_kernels.ops.flex_attention import blocks
from dsl_kernels.ops.flex_attention.trace import (
    Traced,
    UnsupportedMod,
    trace_mask_mod,
    trace_score_mod,
)
from dsl_kernels.policy import flex_attention as policy
from dsl_kernels.policy.attention.plans import MaskSummary
from dsl_kernels.policy.flex_attention import FlexCall
from dsl_kernels.policy.strided import dense_strides
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.tensors import are_plain

_UNUSUAL_TENSOR = Decline("a captured tensor is on another device, or is not a plain tensor")


class Mods:
    """One call's traces. They go along as an argument, so that the functions run only once."""

    score: Traced | None = None
    mask: Traced | None = None
    error: UnsupportedMod | None = None

    def trace(self, query: Tensor, score_mod: Any, block_mask: Any) -> Mods:
        if query.is_cuda and query.dtype in shapes.HALF:
            try:
                if score_mod is not None:
                    self.score = trace_score_mod(score_mod, query.device)
                if block_mask is not None:
                    self.mask = trace_mask_mod(block_mask.mask_mod, query.device)
            except UnsupportedMod as error:
                self.error = error
        return self

    @property
    def expressions(self) -> tuple[str | None, str | None]:
        score, mask = self.score, self.mask
        return score.expression if score else None, mask.expression if mask else None

    def problem(self, query: Tensor) -> Decline | None:
        """What is wrong with the tensors that the functions captured."""
        captured = [each for traced in (self.score, self.mask) if traced for each in traced.tensors]
        if captured and not are_plain(captured):
            return _UNUSUAL_TENSOR
        for tensor in captured:
            if tensor.requires_grad and torch.is_grad_enabled():
                return shapes.NEEDS_GRADIENTS
            if tensor.device != query.device and not (tensor.is_cpu and tensor.dim() == 0):
                return _UNUSUAL_TENSOR
        return None


def signature(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    mods: Mods,
) -> Hashable:
    mods.trace(query, score_mod, block_mask)
    return (
        *(summary(query), summary(key), summary(value), shapes.is_served_scale(scale), enable_gqa),
        *(torch.is_grad_enabled(), shapes.autocast_dtype()),
        *(mods.expressions, mods.error is None, mods.problem(query)),
        None if block_mask is None else blocks.summary(block_mask),
    )


def describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    mods: Mods | None = None,
) -> FlexCall | Decline:
    traces = mods or Mods().trace(query, score_mod, block_mask)
    if shapes.wanted_gradients(query, key, value, None):
        return shapes.NEEDS_GRADIENTS
    problem = traces.problem(query) or shapes.awaited_cast([query, key, value])
    sizes = problem or shapes.sizes_of([query, key, value], scale, enable_gqa)
    if isinstance(sizes, Decline):
        return sizes
    if block_mask is not None and (reason := blocks.problem_with(block_mask, query, key.shape[2])):
        return Decline(reason)
    if traces.error and mods:
        raise CallerError from traces.error
    if traces.error:  # Only `explain` comes with no `mods`, and no router stands in between.
        raise traces.error
    score, mask = traces.expressions
    return FlexCall(**sizes, score_mod=score, mask_mod=mask)


def bind(kernel: Callable[..., Any], spec: Spec, call: FlexCall, device: torch.device) -> Any:
    planned: tuple[Launcher, Any] | None = None
    rows = (call.batch, call.heads, call.q_len)
    row_strides = dense_strides(rows)

    def launch(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any,
        block_mask: Any,
        scale: float | None,
        enable_gqa: bool,
        return_lse: bool,
        mods: Mods,
    ) -> Tensor | tuple[Tensor, Tensor]:
        nonlocal planned
        planned = planned or _plan(kernel, spec, (query, key, value), block_mask)
        launcher, layout = planned
        mask = (*blocks.addresses(block_mask), layout, mods.mask.arguments()) if mods.mask else None
        captured = mods.score.arguments() if mods.score else None
        if not return_lse:
            return launcher(query, key, value, scale, mask=mask, captured=captured)
        lse = host.allocate(rows, row_strides, torch.float32)
        return launcher(
            query, key, value, scale, mask=mask, captured=captured, lse=lse.data_ptr()
        ), lse

    return launch


def _plan(
    kernel: Callable[..., Any], spec: Spec, operands: tuple[Tensor, Tensor, Tensor], block_mask: Any
) -> tuple[Launcher, Any]:
    """The launcher, and the block mask's layout as the kernel takes it."""
    query, key, value = operands
    shape = shapes.result_shape(query, value)
    strides = shapes.strides_like(query, shape)
    if strides[-1] != 1:
        strides = dense_strides(shape)
    if block_mask is None:
        return Launcher(kernel, spec, operands, strides), None
    layout = blocks.layout(block_mask, query.shape[2], key.shape[2])
    launcher = Launcher(kernel, spec, operands, strides, summary=MaskSummary(layout.grid.size))
    return launcher, host.pack(layout)


def stock(*arguments: Any) -> Any:
    from dsl_kernels.ops.flex_attention.stock import flex_attention  # Importing it takes a second.

    return flex_attention(*arguments[:-1])


OP = register(
    Op(
        name="flex_attention",
        call=FlexCall,
        decide=policy.decide,
        grid=policy.grid,
        common=lambda spec: False,
        builder="dsl_kernels.ops.flex_attention.kernels.build:build",
        signature=signature,
        describe=describe,
        bind=bind,
        stock=stock,
        benchmarks="dsl_kernels.ops.flex_attention.benchmarks:cases",
        needs=(compat.FUNCTION_MODES,),
    )
)
