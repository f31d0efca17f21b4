"""The op `attention_backward`, which the forward's autograd node calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Decline, Op, Spec, address
from dsl_kernels.ops.attention import dropout, shapes
from dsl_kernels.ops.attention.backward_launcher import BackwardLauncher
from dsl_kernels.ops.attention.dense_mask import DenseMask
from dsl_kernels.ops.attention.formula import Formula
from dsl_kernels.ops.attention.mask_gradient import MaskGradientBuffer
from dsl_kernels.ops.attention.shapes import summary
from dsl_kernels.policy import attention as policy
from dsl_kernels.policy.attention import AttentionCall
from dsl_kernels.policy.attention.arguments import Rung
from dsl_kernels.runtime import compat

# The functions below take these arguments. The op returns a gradient or None for q, k, v and mask.
#   inputs      q, k, v, the forward's output, and the output's gradient
#   statistics  for each row, the maximum score and the LSE minus that maximum
#   seed        the forward's dropout seed, or None without dropout
#   wanted      the letters of the gradients to compute, out of "qkvm"
#   tile_states the forward's scratch, if it classified the mask's tiles with our key tile size
Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
Gradients = list[Tensor | None]


def signature(
    inputs: Inputs,
    statistics: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    wanted: str,
    tile_states: Tensor | None = None,
) -> Hashable:
    options = seed is None, is_causal, shapes.is_served_scale(scale), wanted
    return *map(summary, (*inputs, statistics, mask)), *options, compat.is_deterministic()


def describe(
    inputs: Inputs,
    statistics: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    wanted: str,
    tile_states: Tensor | None = None,
) -> AttentionCall | Decline:
    query, key, value, out, grad_out = inputs
    call = shapes.call_of([query, key, value], mask, dropout_p, is_causal, scale, True, wanted)
    if isinstance(call, Decline):
        return call
    expected = [(shapes.result_shape(query, value), query.dtype)] * 2
    expected.append(((*query.shape[:3], 2), torch.float32))
    if [(each.shape, each.dtype) for each in (out, grad_out, statistics)] != expected:
        return Decline("the output, its gradient or the statistics do not match the inputs")
    return call


def bind(kernel: Callable[..., Any], spec: Spec, call: AttentionCall, device: torch.device) -> Any:
    planned: tuple[BackwardLauncher, DenseMask | None] | None = None

    def launch(
        inputs: Inputs,
        statistics: Tensor,
        mask: Tensor | None,
        seed: Tensor | None,
        dropout_p: float,
        is_causal: bool,
        scale: float | None,
        wanted: str,
        tile_states: Tensor | None = None,
    ) -> Gradients:
        nonlocal planned
        planned = planned or _plan(kernel, spec, inputs, mask, is_causal)
        launcher, dense = planned
        arguments, _copy = dense.arguments(mask) if dense and mask is not None else (None, None)
        buffer = None
        if mask is not None and call.mask_gradient:
            buffer = MaskGradientBuffer(mask, inputs, dropout_p)
        gradients = launcher(
            inputs,
            statistics,
            scale,
            mask=arguments,
            dropout=dropout.arguments(seed, dropout_p),
            forward_states=0 if tile_states is None else address(tile_states),
            mask_gradient=buffer.argument if buffer else None,
        )
        return [*gradients, buffer.result() if buffer else None]

    return launch


def _plan(
    kernel: Callable[..., Any], spec: Spec, inputs: Inputs, mask: Tensor | None, causal: bool
) -> tuple[BackwardLauncher, DenseMask | None]:
    if mask is None:
        return BackwardLauncher(kernel, spec, inputs, causal=causal), None
    dense = DenseMask(mask, inputs[0], inputs[1], Rung.of(spec))
    return BackwardLauncher(kernel, spec, inputs, summary=dense.summary), dense


def stock(
    inputs: Inputs,
    statistics: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    wanted: str,
    tile_states: Tensor | None = None,
) -> Gradients:
    query, key, value, _, grad_out = inputs
    formula = Formula(query, key, value, mask, seed, dropout_p, is_causal, scale)
    gradients = formula.backward(grad_out, of_mask="m" in wanted)
    return [each if name in wanted else None for name, each in zip("qkvm", gradients, strict=True)]


OP = Op(
    name="attention_backward",
    call=AttentionCall,
    decide=policy.decide_backward,
    grid=policy.backward_grid,
    common=policy.common,
    builder="dsl_kernels.ops.attention.kernels.backward.build:build",
    signature=signature,
    describe=describe,
    bind=bind,
    stock=stock,
    benchmarks="dsl_kernels.ops.attention.training_benchmarks:cases",
)
