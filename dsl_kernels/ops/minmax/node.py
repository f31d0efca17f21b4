"""The autograd node that takes the place of stock's under `cutedsl.enabled()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels.ops.minmax.stock import Pair, share_of_a, share_of_b
from dsl_kernels.runtime import compat


class Rules(NamedTuple):
    name: str
    forward: Callable[[Tensor, Tensor], Tensor]
    backward: Callable[..., Pair]
    """A direct function, so it turns to torch ops for double backward and batched gradients."""


class MinMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, rules: Rules) -> Tensor:
        ctx.rules = rules
        ctx.set_materialize_grads(False)
        # In stock's order: a checkpoint pairs saved tensors by position, and may have run stock's
        # node forward and ours to recompute, or the other way round.
        ctx.save_for_backward(b, a)
        with compat.BelowAutograd():
            return rules.forward(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        b, a = ctx.saved_tensors
        if grad is None:
            return None, None, None
        if not a.dtype == b.dtype == grad.dtype:
            # A saved-tensor hook has changed a dtype. The direct function would cast `grad` too.
            name = ctx.rules.name
            return share_of_a(name, grad, a, b), share_of_b(name, grad, a, b), None
        return *ctx.rules.backward(grad, a, b, wanted=ctx.needs_input_grad[:2]), None


# `MinMax.apply`, less the microseconds that it spends on `torch.func`, which never comes this far.
record: Callable[[Tensor, Tensor, Rules], Tensor]
record = super(torch.autograd.Function, MinMax).apply
