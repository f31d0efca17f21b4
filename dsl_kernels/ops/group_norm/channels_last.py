"""Group norm of channels-last images on the torch side.

Stock's composite op makes the images contiguous before it calls its kernel, so this op hooks the
composite, above autograd. Like stock, this op returns a contiguous result, and saves a contiguous
copy of the input.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import (
    Backward,
    Buffer,
    Decline,
    Gradient,
    Gradients,
    LaunchRecord,
    Spec,
    misalignment,
)
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.group_norm import contiguous
from dsl_kernels.policy import group_norm as policy
from dsl_kernels.policy.group_norm import GroupNormCall
from dsl_kernels.policy.rows.layouts import Matrix
from dsl_kernels.policy.spec import Moot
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
    if x.ndim < 3 or x.is_contiguous() or not Matrix.along(tuple(x.shape), 1).is_dense(x.stride()):
        return Decline(Moot("the input is not channels-last, so the group_norm op handles it"))
    if compat.RELEASE > LAST_RELEASE:
        return Decline("this PyTorch has a kernel of its own for channels-last")
    if misalignment(x):
        return Decline("the input is not aligned to 16 bytes")
    if isinstance(call := contiguous.describe_parameters(x, num_groups, weight, bias), Decline):
        return call
    return replace(call, eps=eps, gradients=host.needed_gradients("xwb", x, weight, bias))


def launch_record(
    spec: Spec,
    call: GroupNormCall,
    device: torch.device,
    x: Any,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    *_: Any,
) -> LaunchRecord:
    images = policy.images(call, host.gpu(device))
    out, *statistics = contiguous.results(call)
    kept = [Buffer.dense(call.shape, x.dtype, stands_for=x), *statistics]
    moments = Buffer.dense((images.size, call.groups, images.chunks, 4), torch.float32)
    terms = Buffer.dense((images.size, 3, images.channels), torch.float32)
    tensors = x, weight, bias, out, *(kept if call.gradients else [None] * 3), moments, terms
    arguments = Gradient(out), *kept, weight, call.groups, call.eps, call.gradients
    return LaunchRecord(
        arguments=(*tensors, call.eps, images, LaunchRecord.STREAM),
        results=[out],
        gradients=Gradients(of=(x, weight, bias), arguments=arguments) if call.gradients else None,
    )


def describe_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    groups: int,
    eps: float,
    needed: str,
) -> GroupNormCall | Decline:
    sizes, mask = (
        (x.shape[0], x.shape[1], math.prod(x.shape[2:])),
        [each in needed for each in "xwb"],
    )
    return contiguous.describe_backward(grad, x, mean, rstd, weight, *sizes, groups, mask)


def gradients(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    groups: int,
    eps: float,
    needed: str,
) -> list[Tensor | None]:
    """The gradients in stock ops. They recompute mean and rstd, to allow a second derivative."""
    by_group, by_channel = (x.shape[0], groups, -1), (*x.shape[:2], -1)
    wide, dy = x.float().reshape(by_group), grad.float().reshape(by_channel)
    variance, mean = torch.var_mean(wide, -1, correction=0, keepdim=True)
    rstd = torch.rsqrt(variance + eps)
    normal = (wide - mean) * rstd
    g = (dy if weight is None else dy * weight.unsqueeze(-1)).reshape(by_group)
    dx = (g - g.mean(-1, keepdim=True) - normal * (g * normal).mean(-1, keepdim=True)) * rstd
    dweight, dbias = (dy * normal.reshape(by_channel)).sum((0, 2)), dy.sum((0, 2))
    wanted = rowwise.if_needed(needed, x=dx.reshape(x.shape), w=dweight, b=dbias)
    return [each if each is None else each.to(x.dtype) for each in wanted]


BACKWARD = rowwise.op(
    f"{policy.CHANNELS_LAST}_backward",
    policy,
    launch_record=contiguous.backward_record,
    schema="(Tensor grad, Tensor x, Tensor mean, Tensor rstd, Tensor? weight, int groups, "
    "float eps, str needed) -> (Tensor?, Tensor?, Tensor?)",
    call=GroupNormCall,
    builder=contiguous.BUILDER,
    describe=describe_backward,
    stock=gradients,
)
OP = rowwise.op(
    policy.CHANNELS_LAST,
    policy,
    launch_record=launch_record,
    call=GroupNormCall,
    builder="dsl_kernels.ops.group_norm.channels_last_kernels:build",
    describe=describe,
    stock=torch.group_norm,
    backward=Backward(op=BACKWARD),
    overrides=("aten::group_norm",),
    bypasses=("aten::native_group_norm", "aten::native_group_norm_backward"),
    dispatch_keys=("AutogradCUDA", "CUDA"),
    benchmarks="dsl_kernels.ops.group_norm.benchmarks:channels_last_cases",
    trials="dsl_kernels.ops.group_norm.benchmarks:CHANNELS_LAST_TRIALS",
)
