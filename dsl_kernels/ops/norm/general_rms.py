"""The RMS norms that stock's fused kernel never sees, on the torch side.

These calls have mixed dtypes, strided rows or a `Form`. They are hooked above autograd, so they use
our own autograd node, which is written in Python.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Backward, Decline, direct
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.norm import formula, launches
from dsl_kernels.ops.norm.formula import Form
from dsl_kernels.ops.rowwise import Binding, Launch, Operands, summary
from dsl_kernels.policy import norm as policy
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.norm import NormCall


def signature(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, *options: Any
) -> Hashable:
    return summary(x), *shape, summary(weight), options, torch.is_grad_enabled()


def describe(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    form: Form | None = None,
) -> NormCall | Decline:
    """Only the direct function passes `form`. It is None for a hooked call."""
    if isinstance(call := launches.describe(x, normalized_shape, weight), Decline):
        return call
    gradients = rowwise.needed_gradients("xw", x, weight)
    call = replace(call, eps=launches.rms_eps(eps), gradients=gradients)
    if form is None:
        is_general = call.strides or call.weight_dtype
        return call if is_general else Decline("rms_norm handles contiguous inputs of one dtype")
    return replace(
        call,
        order=call.strides and policy.result_order(call.strides[: -call.dims]),
        out_dtype=None if form.out_dtype in (None, x.dtype) else host.dtype_name(form.out_dtype),
        weight_offset=float(form.weight_offset),
        round_before_weight=bool(form.round_before_weight),
    )


def describe_function(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    **form: Any,
) -> NormCall | Decline:
    return describe(input, normalized_shape, weight, eps, Form(**form) if form else None)


def arrange(call: NormCall, gpu: Gpu, arch: str) -> Launch:
    if not call.gradients:
        return launches.forward(call, gpu, arch, [None, None])

    def node(operands: Operands, buffers: list[Any]) -> Any:
        return RmsNorm.record(rowwise.Done(buffers[0], buffers[2:], call), *operands[:2])

    rstd = rowwise.dense([call.matrix.rows])
    return launches.forward(call, gpu, arch, [None, rstd])._replace(node=node)


def backward_signature(
    grad: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor, forward: NormCall
) -> Hashable:
    return grad.stride(), grad.dtype, x.stride(), x.dtype, summary(weight), summary(rstd), forward


def describe_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor, forward: NormCall
) -> NormCall | Decline:
    """Checks the saved tensors again, because a saved-tensor hook may have changed them."""
    if isinstance(now := launches.describe(x, x.shape[-forward.dims :], weight), Decline):
        return now
    dtypes = now.dtype, now.weight_dtype, host.dtype_name(grad.dtype), rstd.dtype
    expected = (
        forward.dtype,
        forward.weight_dtype,
        forward.out_dtype or forward.dtype,
        torch.float32,
    )
    if dtypes != expected or not rstd.is_contiguous():
        return Decline("a saved-tensor hook has changed a dtype")
    return replace(forward, strides=now.strides, grad_strides=rowwise.strides_of(grad))


BACKWARD = rowwise.op(
    "general_rms_norm_backward",
    policy,
    Binding(lambda grad, x, weight, rstd, _: (grad, x, None, rstd, weight), launches.backward),
    call=NormCall,
    builder=launches.BUILDER,
    signature=backward_signature,
    describe=describe_backward,
    stock=formula.gradients,
)
_run_backward = direct(BACKWARD)


class RmsNorm(rowwise.Node):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_run_backward(grad, *ctx.saved_tensors, ctx.options)[:2]


OP = rowwise.op(
    "general_rms_norm",
    policy,
    Binding(lambda x, shape, weight=None, *_: (x, weight, None), arrange),
    call=NormCall,
    builder=launches.BUILDER,
    signature=signature,
    describe=describe,
    describe_function=describe_function,
    stock=formula.result,
    backward=Backward(op=BACKWARD, call=lambda call: call if call.gradients else None),
    overrides=("aten::rms_norm",),
    dispatch_keys=("AutogradCUDA", "CUDA"),
    trials="dsl_kernels.ops.norm.benchmarks:GENERAL_RMS_NORM_TRIALS",
)
