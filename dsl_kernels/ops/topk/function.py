"""`dsl_kernels.topk`, and the custom op that stands for it under tracing and autograd."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import custom_op, direct
from dsl_kernels.ops.topk.binding import OP


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.shape, ctx.dim = inputs[0].shape, inputs[2]
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    (indices,) = ctx.saved_tensors
    return grad.new_zeros(ctx.shape).scatter(ctx.dim, indices, grad), None, None, None, None


_entry = direct(OP, traced=custom_op(OP, autograd=(_remember, _backward)))


def topk(
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> torch.return_types.topk:
    """`torch.topk` on our kernels, with no need for `cutedsl.enabled()`.

    Where no kernel applies, with `out=`, and inside `cutedsl.disabled()`, it is `torch.topk`.
    """
    if out is not None:
        return OP.stock(input, k, dim, largest, sorted, out=out)
    if not isinstance(k, (int, torch.SymInt)):
        k = operator.index(k)
    result = _entry(input, k, operator.index(dim), bool(largest), bool(sorted))
    return torch.return_types.topk(result)
