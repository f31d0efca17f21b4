"""The custom ops that stand for the convolution in compiled graphs."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from dsl_kernels import Decline, custom_op
from dsl_kernels.ops import rowwise
from dsl_kernels.ops.causal_conv1d.binding import BACKWARD, OP, describe


def _like_result(x: Tensor, *args: Any) -> Tensor:
    call = describe(x, *args)
    return (
        x.new_empty(x.shape)
        if isinstance(call, Decline)
        else x.new_empty_strided(call.shape, call.strides)
    )


def _like_gradients(grad: Tensor, x: Tensor, weight: Tensor, *args: Any) -> list[Tensor]:
    like = {"x": _like_result(x, weight, *args[:-1]), "w": weight.new_empty(weight.shape)}
    like["b"] = weight.new_empty(weight.shape[:1])
    return [each for letter, each in like.items() if letter in args[-1]]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.silu = inputs
    ctx.save_for_backward(*tensors)


def _pull(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    letters = rowwise.chosen("xwb", ctx.needs_input_grad)
    found = dict(zip(letters, _backward(grad, *ctx.saved_tensors, ctx.silu, letters), strict=True))
    return *map(found.get, "xwb"), None, None


causal_conv1d = custom_op(OP, fake=_like_result, autograd=(_remember, _pull))
_backward = custom_op(
    BACKWARD,
    f"{BACKWARD.name}{str(BACKWARD.schema).partition(' ->')[0]} -> Tensor[]",
    fake=_like_gradients,
)
