"""The autograd node that takes the place of stock's."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.ops.attention import backward
from dsl_kernels.ops.attention.backward import Gradients
from dsl_kernels.runtime import compat

run_backward = direct(backward.OP)


class Options(NamedTuple):
    """Arguments of the backward op."""

    seed: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float | None
    wanted: str


class Forward(NamedTuple):
    """The results of a forward launch.

    The launch happens before the autograd node is built, so that any error in building the node
    comes from a saved-tensor hook.
    """

    out: Tensor
    statistics: Tensor
    tile_states: Tensor | None
    options: Options
    has_second_derivative: bool
    """Whether the backend that stock would have chosen can be differentiated twice."""


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, done: Forward
    ) -> Tensor:
        if mask is not None and mask.is_inference():  # Autograd cannot save inference tensors.
            mask = mask.clone()
        saved = query, key, value, done.out, done.statistics, mask, done.tile_states
        ctx.save_for_backward(*saved)
        ctx.dtypes = [None if each is None else each.dtype for each in saved]
        ctx.options, ctx.has_second_derivative = done.options, done.has_second_derivative
        if mask is not None:
            ctx.mask_state = weakref.ref(mask.untyped_storage()), compat.version_of(mask)
            ctx.mask_strides = mask.stride()
        return done.out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        # A saved-tensor hook may give back another dtype.
        query, key, value, out, statistics, mask, tile_states = (
            each if each is None or each.dtype == dtype else each.to(dtype)
            for each, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        )
        if mask is not None:
            _check_unchanged(mask, *ctx.mask_state)
            if mask.stride() != ctx.mask_strides:  # A hook's copy may broadcast differently.
                tile_states = None
        inputs = query, key, value, out, grad_out
        options = *ctx.options, tile_states
        if torch.is_grad_enabled() and not ctx.has_second_derivative:
            return *_LastDerivative.apply(options, statistics, mask, *inputs), None
        return *run_backward(inputs, statistics, mask, *options), None


class _LastDerivative(torch.autograd.Function):
    """Runs the backward under `create_graph=True`, and raises only if that is differentiated.

    Stock's fused kernels behave the same way.
    """

    @staticmethod
    def forward(
        ctx: Any, options: tuple[Any, ...], statistics: Tensor, mask: Tensor | None, *inputs: Tensor
    ) -> tuple[Tensor | None, ...]:
        gradients: Gradients = run_backward(inputs, statistics, mask, *options)
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "derivative for the backward of scaled_dot_product_attention is not implemented; "
            "call it under sdpa_kernel(SDPBackend.MATH) to differentiate it twice"
        )


def _check_unchanged(mask: Tensor, storage: weakref.ref[Any], version: int) -> None:
    """Autograd checks this itself, except for tensors that went through saved-tensor hooks."""
    if compat.version_of(mask) != version and mask.untyped_storage() is storage():
        raise RuntimeError(
            "attn_mask is needed for gradient computation, "
            "and has been modified by an inplace operation since the forward pass"
        )


# `Attention.apply` without its `torch.func` handling, which costs microseconds. Calls under
# `torch.func` never reach this node.
record = super(torch.autograd.Function, Attention).apply
