"""Group norm of channels-last images on the torch side.

Stock's composite op makes the images contiguous before it calls its kernel, so this op hooks the
composite, above autograd. Like stock, this op returns a contiguous result, and saves a contiguous
copy of the input.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Backward, Decline, address, direct
from dsl_kernels.ops import rowwise
from dsl_kernels.ops.group_norm import contiguous
from dsl_kernels.ops.rowwise import Binding, Launch, Operands
from dsl_kernels.policy import group_norm as policy
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.group_norm import GroupNormCall
from dsl_kernels.policy.rows.layouts import Matrix
from dsl_kernels.policy.strided import VECTOR_BYTES
from dsl_kernels.runtime import compat

LAST_RELEASE = (2, 14)
"""The last PyTorch release that this op serves. Later ones have their own channels-last kernel."""


def describe(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> GroupNormCall | Decline:
    if x.ndim < 3 or x.is_contiguous() or not _has_channels_last(x):
        return Decline("the input is not channels-last, so the group_norm op handles it")
    if compat.RELEASE > LAST_RELEASE:
        return Decline("this PyTorch has a kernel of its own for channels-last")
    if address(x) % VECTOR_BYTES if isinstance(x, Tensor) else x.misalignment:
        return Decline("the input is not aligned to 16 bytes")
    if isinstance(call := contiguous.describe_parameters(x, num_groups, weight, bias), Decline):
        return call
    return replace(call, eps=eps, gradients=rowwise.needed_gradients("xwb", x, weight, bias))


def _has_channels_last(x: Tensor) -> bool:
    dense = Matrix.along(tuple(x.shape), 1).dense_strides()
    return all(a == b or size == 1 for a, b, size in zip(x.stride(), dense, x.shape, strict=True))


def arrange(call: GroupNormCall, gpu: Gpu, arch: str) -> Launch:
    images = policy.images(call, gpu)
    out, *statistics = contiguous.results(call)
    saved = [rowwise.dense(call.shape, out.dtype), *statistics] if call.gradients else [None] * 3
    moments = rowwise.dense((images.size, call.groups, images.chunks, 4))
    terms = rowwise.dense((images.size, 3, images.channels))

    def node(operands: Operands, buffers: list[Any]) -> Any:
        return GroupNorm.record(rowwise.Done(buffers[0], buffers[1:4], call), *operands)[0]

    buffers = [out, *saved, moments, terms]
    return Launch(buffers, (call.eps, images), node=node if call.gradients else None)


class GroupNorm(rowwise.Node):
    """Returns the saved contiguous copy of the input as a second result.

    A second derivative can then reach the input through that copy.
    """

    @staticmethod
    def forward(ctx: Any, done: rowwise.Done, *inputs: Tensor | None) -> Any:
        ctx.set_materialize_grads(False)
        return rowwise.Node.forward(ctx, done, inputs[1]), done.saved[0]

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor | None, of_copy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        (weight, x, mean, rstd), call = ctx.saved_tensors, ctx.options
        if grad is None:
            return None, of_copy, None, None
        dx, dweight, dbias = _run_backward(grad, x, mean, rstd, weight, call)
        if dx is not None and of_copy is not None:
            dx = dx + of_copy
        return None, dx, dweight, dbias


def describe_backward(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, call: GroupNormCall
) -> GroupNormCall | Decline:
    sizes = call.shape[0], call.shape[1], call.pixels
    mask = [each in call.gradients for each in "xwb"]
    return contiguous.describe_backward(grad, x, mean, rstd, weight, *sizes, call.groups, mask)


def gradients(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, call: GroupNormCall
) -> list[Tensor | None]:
    """The gradients in stock ops. They recompute mean and rstd, to allow a second derivative."""
    by_group, by_channel = (call.shape[0], call.groups, -1), (*call.shape[:2], -1)
    wide, dy = x.float().reshape(by_group), grad.float().reshape(by_channel)
    variance, mean = torch.var_mean(wide, -1, correction=0, keepdim=True)
    rstd = torch.rsqrt(variance + call.eps)
    normal = (wide - mean) * rstd
    g = (dy if weight is None else dy * weight.unsqueeze(-1)).reshape(by_group)
    dx = (g - g.mean(-1, keepdim=True) - normal * (g * normal).mean(-1, keepdim=True)) * rstd
    dweight, dbias = (dy * normal.reshape(by_channel)).sum((0, 2)), dy.sum((0, 2))
    wanted = rowwise.if_needed(call.gradients, x=dx.reshape(call.shape), w=dweight, b=dbias)
    return [each if each is None else each.to(x.dtype) for each in wanted]


BACKWARD = rowwise.op(
    f"{policy.CHANNELS_LAST}_backward",
    policy,
    contiguous.BACKWARD,
    call=GroupNormCall,
    builder=contiguous.BUILDER,
    describe=describe_backward,
    stock=gradients,
)
_run_backward = direct(BACKWARD)
OP = rowwise.op(
    policy.CHANNELS_LAST,
    policy,
    Binding(lambda x, groups, weight=None, bias=None, *_: (x, weight, bias), arrange),
    call=GroupNormCall,
    builder="dsl_kernels.ops.group_norm.channels_last_kernels:build",
    describe=describe,
    stock=torch.group_norm,
    backward=Backward(op=BACKWARD, call=lambda call: call if call.gradients else None),
    overrides=("aten::group_norm",),
    dispatch_keys=("AutogradCUDA", "CUDA"),
    benchmarks="dsl_kernels.ops.group_norm.benchmarks:channels_last_cases",
    trials="dsl_kernels.ops.group_norm.benchmarks:CHANNELS_LAST_TRIALS",
)
