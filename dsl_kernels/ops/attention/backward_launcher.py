"""Launches the backward kernels for one signature. FlexAttention's binding uses this too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Spec, address, stream
from dsl_kernels.ops import host
from dsl_kernels.ops.attention import layouts
from dsl_kernels.ops.attention.layouts import Layout, layout_of, usable_copy
from dsl_kernels.policy.attention import backward_plans
from dsl_kernels.policy.attention.arguments import NO_DROPOUT, DropoutArguments, Rung
from dsl_kernels.policy.attention.backward_arguments import (
    NO_MASK_GRADIENT,
    BackwardCall,
    GradientStrides,
    MaskGradient,
)
from dsl_kernels.policy.attention.plans import NO_SUMMARY, MaskSummary
from dsl_kernels.policy.strided import dense_strides
from dsl_kernels.runtime import compat


class BackwardLauncher:
    """Plans the backward launch once, and repeats it for calls with the same signature.

    `inputs` are q, k, v, the output and its gradient. Deterministic mode is read only when
    planning.
    """

    def __init__(
        self,
        kernel: Callable[..., Any],
        spec: Spec,
        inputs: Sequence[Tensor],
        *,
        causal: bool = False,
        summary: MaskSummary = NO_SUMMARY,
    ) -> None:
        query, rung = inputs[0], Rung.of(spec)
        self._kernel, self._device, self._causal = kernel, query.device.index, causal
        self._dtype, self._default_scale = query.dtype, query.shape[3] ** -0.5
        given = [layout_of(each) for each in inputs]
        self._usable = all(map(layouts.is_usable, given))

        problem, gpu = layouts.problem_of(given[:4], causal), host.gpu(query.device)
        deterministic = compat.is_deterministic()
        plan = backward_plans.plan(problem, rung, summary, gpu, deterministic=deterministic)
        self._plan, self._scratch_bytes = host.pack(plan), plan.scratch_bytes
        self._parts = plan.head_parts * plan.query_parts
        self._wanted = [name in rung.gradients for name in "qkv"]
        self._results = [(tuple(each.shape), _gradient_strides(each)) for each in inputs[:3]]
        self._written = [self._results[0], *map(self._in_parts, self._results[1:])]
        self._problem, self._strides = self._pack_layouts(given)
        self._nothing, self._no_dropout = host.pack((0,)), host.pack(NO_DROPOUT)
        self._no_mask_gradient = host.pack(NO_MASK_GRADIENT)

    def __call__(
        self,
        inputs: Sequence[Tensor],
        statistics: Tensor,
        scale: float | None,
        *,
        mask: Any = None,
        captured: Any = None,
        capture_gradients: Any = None,
        dropout: DropoutArguments | None = None,
        forward_states: int = 0,
        grad_lse: int = 0,
        mask_gradient: MaskGradient | None = None,
    ) -> list[Tensor | None]:
        """The gradients of q, k and v. The keywords are fields of the kernel's `BackwardCall`."""
        problem, strides = self._problem, self._strides
        q, k, v, o, do = map(address, inputs)
        if not self._usable or (q | k | v | o | do) & 15:
            inputs = [usable_copy(each) for each in inputs]
            q, k, v, o, do = map(address, inputs)
            problem, strides = self._pack_layouts([layout_of(each) for each in inputs])
        statistics = statistics.contiguous()
        gradients = [
            host.allocate(*layout, self._dtype) if wanted else None
            for wanted, layout in zip(self._wanted, self._written, strict=True)
        ]
        dq, dk, dv = (0 if each is None else each.data_ptr() for each in gradients)
        _buffer, scratch = host.scratch(self._scratch_bytes)
        call = BackwardCall(
            query=q,
            key=k,
            value=v,
            out=o,
            statistics=address(statistics),
            forward_states=forward_states,
            grad_out=do,
            grad_lse=grad_lse,
            grad_query=dq,
            grad_key=dk,
            grad_value=dv,
            scratch=scratch,
            scale=self._default_scale if scale is None else float(scale),
            problem=problem,
            gradient_strides=strides,
            plan=self._plan,
            dropout=dropout or self._no_dropout,
            mask_gradient=mask_gradient or self._no_mask_gradient,
            mask=mask or self._nothing,
            captured=captured or self._nothing,
            capture_gradients=capture_gradients or self._nothing,
        )
        self._kernel(call, stream(self._device))
        if self._parts > 1:
            gradients[1:] = map(self._sum_parts, gradients[1:], self._results[1:])
        return gradients

    def _pack_layouts(self, given: Sequence[Layout]) -> tuple[Any, Any]:
        strides = GradientStrides(*map(layouts.row_strides, (given[4], *self._written)))
        return host.pack(layouts.problem_of(given[:4], self._causal)), host.pack(strides)

    def _in_parts(self, result: Layout) -> Layout:
        if self._parts == 1:
            return result
        batch, heads, length, size = result[0]
        shape = (batch, heads * self._parts, length, size)
        return shape, dense_strides(shape)

    def _sum_parts(self, parts: Tensor | None, result: Layout) -> Tensor | None:
        if parts is None:
            return None
        out = host.allocate(*result, self._dtype)
        return torch.sum(parts.unflatten(1, (-1, self._parts)), 2, out=out)


def _gradient_strides(tensor: Tensor) -> tuple[int, ...]:
    """Returns the input's strides if the kernel can write that layout, else contiguous ones.

    Matching the input's strides saves autograd a copy.
    """
    strides = torch.empty_like(tensor, device="meta").stride()
    return strides if layouts.is_usable((tensor.shape, strides)) else dense_strides(tensor.shape)
