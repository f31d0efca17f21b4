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
    """A direct function. It falls back to torch ops for double backward and batched gradients."""


class MinMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, rules: Rules) -> Tensor:
        ctx.rules = rules
        ctx.set_materialize_grads(False)
        # Save in stock's order, because a checkpoint matches saved tensors by position. It may run
        # stock's node in the forward and ours in the recomputation, or the reverse.
        ctx.save_for_backward(b, a)
        with compat.BelowAutograd():
            return rules.forward(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        b, a = ctx.saved_tensors
        if grad is None:
            return None, None, None
        if not a.dtype == b.dtype == grad.dtype:
            # A saved-tensor hook has changed a dtype. Avoid the direct function, which would cast
            # `grad` to the new dtype as well.
            name = ctx.rules.name
            return share_of_a(name, grad, a, b), share_of_b(name, grad, a, b), None
        return *ctx.rules.backward(grad, a, b, wanted=ctx.needs_input_grad[:2]), None


# This is `MinMax.apply` without its handling of `torch.func`, which costs microseconds. Calls under
# a `torch.func` transform never get here.
record: Callable[[Tensor, Tensor, Rules], Tensor]
record = super(torch.autograd.Function, MinMax).apply
