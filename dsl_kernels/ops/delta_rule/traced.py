"""The custom ops that stand for the gated delta rule in compiled graphs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dsl_kernels import custom_op
from dsl_kernels.ops.delta_rule.binding import ARGUMENTS, BACKWARD, OP
from dsl_kernels.ops.delta_rule.formula import DIFFERENTIABLE, Arguments


def gated_delta_rule(*args: Any) -> tuple[Tensor, Tensor | None]:
    """A custom op cannot return None, so it always gives the final state."""
    out, state = _forward(*args[:7], True, *args[8:])
    return out, state if args[7] else None


def _like_results(*args: Any) -> tuple[Tensor, Tensor]:
    given = Arguments(*args)
    dtype = torch.promote_types(given.v.dtype, torch.float32)
    return given.v.new_empty(given.v.shape), given.v.new_empty(given.state_shape, dtype=dtype)


def _like_gradients(grad_out: Tensor, grad_state: Tensor, *args: Any) -> list[Tensor]:
    inputs = (getattr(Arguments(*args), name) for name in DIFFERENTIABLE)
    return [x.new_empty(x.shape) for x in inputs if x is not None]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))


def _pull(ctx: Any, grad_out: Tensor, grad_state: Tensor) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    grads = _backward(grad_out, grad_state, *(other if x is None else x for x, other in pairs))
    return tuple(map(dict(zip(DIFFERENTIABLE, grads, strict=False)).get, Arguments._fields))


_forward = custom_op(OP, fake=_like_results, autograd=(_remember, _pull))
_backward = custom_op(
    BACKWARD,
    f"{BACKWARD.name}(Tensor grad_out, Tensor grad_state, {ARGUMENTS}) -> Tensor[]",
    fake=_like_gradients,
)
