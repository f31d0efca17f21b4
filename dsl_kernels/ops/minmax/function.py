"""`dsl_kernels.minimum_backward` and `maximum_backward`, and their custom ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Op, custom_op, direct
from dsl_kernels.ops.minmax import formula
from dsl_kernels.ops.minmax.binding import MAXIMUM, MINIMUM
from dsl_kernels.ops.minmax.formula import Pair


def minimum_backward(
    grad: Tensor, a: Tensor, b: Tensor, out: Pair | None = None
) -> tuple[Tensor, Tensor]:
    """The gradients of `a` and `b`, given that of `torch.minimum(a, b)`, exactly as autograd's.

    `out` is a pair of buffers with the shapes and dtypes of `a` and `b`. Either may be None.
    """
    grad_a, grad_b = _minimum(grad, a, b, out=out)
    return formula.fit(grad_a, a), formula.fit(grad_b, b)


def maximum_backward(
    grad: Tensor, a: Tensor, b: Tensor, out: Pair | None = None
) -> tuple[Tensor, Tensor]:
    """`minimum_backward` for `torch.maximum(a, b)`."""
    grad_a, grad_b = _maximum(grad, a, b, out=out)
    return formula.fit(grad_a, a), formula.fit(grad_b, b)


def _custom_op(op: Op) -> Callable[..., tuple[Tensor, Tensor]]:
    name = op.name

    def fake(grad: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        formula.check(name, grad, a, b)
        return torch.empty_like(a), torch.empty_like(b)

    def remember(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.shape, ctx.dtype = inputs[0].shape, formula.result_dtype(*inputs[1:])
        ctx.save_for_backward(*inputs[1:])

    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        """The results are linear in `grad`, and piecewise constant in `a` and `b`."""
        a, b = ctx.saved_tensors
        for_a, for_b = (each.to(ctx.dtype).expand(ctx.shape) for each in upstream)
        return (
            formula.share_of_a(name, for_a, a, b) + formula.share_of_b(name, for_b, a, b),
            None,
            None,
        )

    schema = f"{name}(Tensor grad, Tensor a, Tensor b) -> (Tensor, Tensor)"
    return custom_op(op, schema, fake=fake, autograd=(remember, backward))


def _entry(op: Op) -> Callable[..., Any]:
    name, in_graph = op.name, _custom_op(op)

    def traced(grad: Tensor, a: Tensor, b: Tensor, out: Pair | None) -> Pair:
        formula.check(name, grad, a, b, out)
        formula.check_buffers_apart(name, out)
        (grad_a, grad_b), (out_a, out_b) = in_graph(grad, a, b), out or (None, None)
        return formula.fill(out_a, grad_a), formula.fill(out_b, grad_b)

    return direct(op, traced=traced)


_minimum, _maximum = _entry(MINIMUM), _entry(MAXIMUM)
