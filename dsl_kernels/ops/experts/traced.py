"""The custom ops that stand for a layer of experts in compiled graphs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dsl_kernels import custom_op
from dsl_kernels.ops.experts.binding import ARGUMENTS, BACKWARD, BACKWARD_ARGUMENTS, OP
from dsl_kernels.ops.experts.formula import DIFFERENTIABLE, Arguments, split_backward

_TENSORS = Arguments._fields.index("activation")


def experts(*args: Any) -> list[Tensor]:
    tensors = [each for each in args if isinstance(each, Tensor)]
    is_learning = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return _forward(*args[:-1], is_learning)


def _like_results(*args: Any) -> list[Tensor]:
    given, gives_kept = Arguments(*args[:-1]), args[-1]
    new, call = given.x.new_empty, given.call
    if not gives_kept:
        return [new(given.x.shape)]
    tables = (new(size, dtype=torch.int32) for size in call.table_sizes)
    return [new(given.x.shape), new(call.slots, call.outer), *tables]


def _like_gradients(*passed: Any) -> list[Tensor]:
    *_, letters, given = split_backward(*passed)
    inputs = [getattr(given, DIFFERENTIABLE[each]) for each in letters]
    return [torch.empty_like(x) if x.ndim == 3 else x.new_empty(x.shape) for x in inputs]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    given, (_, *kept) = Arguments(*inputs[:-1]), output
    ctx.form = given[_TENSORS:]
    ctx.letters = "".join(
        letter
        for letter, name in DIFFERENTIABLE.items()
        if getattr(getattr(given, name), "requires_grad", False)
    )
    ctx.mark_non_differentiable(*kept)
    ctx.save_for_backward(*inputs[:_TENSORS], *kept)


def _pull(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    found = _backward(grads[0], *saved[_TENSORS:], ctx.letters, *saved[:_TENSORS], *ctx.form)
    by_name = dict(zip(map(DIFFERENTIABLE.get, ctx.letters), found, strict=True))
    return *map(by_name.get, Arguments._fields), None


_forward = custom_op(
    OP, f"{OP.name}({ARGUMENTS}) -> Tensor[]", fake=_like_results, autograd=(_remember, _pull)
)
_backward = custom_op(
    BACKWARD, f"{BACKWARD.name}({BACKWARD_ARGUMENTS}) -> Tensor[]", fake=_like_gradients
)
