"""The calls and launches of group norm for contiguous images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, Decline, LaunchRecord, Spec
from dsl_kernels.ops import host, rowwise
from dsl_kernels.policy.group_norm import GroupNormCall
from dsl_kernels.policy.rows import plans
from dsl_kernels.policy.rows.arguments import Channels
from dsl_kernels.policy.rows.layouts import ITEM_SIZES
from dsl_kernels.policy.strided import Divisor

BUILDER = "dsl_kernels.ops.group_norm.kernels:build"


def describe_parameters(
    x: Tensor, groups: int, *parameters: Tensor | None
) -> GroupNormCall | Decline:
    given = [each for each in parameters if each is not None]
    if not rowwise.fit_as_parameters(x.shape[1:2], *given) or any(
        p.dtype != x.dtype for p in given
    ):
        return Decline(
            "the weight and the bias must be contiguous, and fit the input's channels and dtype"
        )
    return GroupNormCall(tuple(x.shape), groups, host.dtype_name(x.dtype), affine=bool(given))


def describe(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    images: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float = 1e-5,
) -> GroupNormCall | Decline:
    if not x.is_contiguous():
        return Decline("the input is not contiguous")
    if isinstance(call := describe_parameters(x, groups, weight, bias), Decline):
        return call
    if (images, channels, pixels) != (*call.shape[:2], call.pixels):
        return Decline("N, C and HxW are not the input's sizes")
    return replace(call, eps=eps)


def describe_function(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> GroupNormCall | Decline:
    """PyTorch makes the input contiguous before the hook."""
    return describe_parameters(input, num_groups, weight, bias)


def results(call: GroupNormCall) -> list[Buffer]:
    """The buffers for the output, mean and rstd. Stock gives all three the input's dtype."""
    shapes = call.shape, *[(call.shape[0], call.groups)] * 2
    return [Buffer.dense(shape, getattr(torch, call.dtype)) for shape in shapes]


def launch_record(
    spec: Spec, call: GroupNormCall, device: torch.device, *args: Any
) -> LaunchRecord:
    plan, made = (
        plans.for_two_passes(_groups(call, tensors=1), host.gpu(device), spec.arch),
        results(call),
    )
    arguments = *args[:3], *made, call.eps, _channels(call), plan, LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=made)


def describe_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    images: int,
    channels: int,
    pixels: int,
    groups: int,
    output_mask: Sequence[bool],
) -> GroupNormCall | Decline:
    if isinstance(call := describe(x, weight, None, images, channels, pixels, groups), Decline):
        return call
    if not rowwise.fit_for_backward(grad, x, images * groups, x.dtype, mean, rstd):
        return Decline("the gradient or the statistics do not fit the input")
    gradients = rowwise.chosen("xwb", output_mask)
    return replace(call, gradients=gradients, copies_grad=not grad.is_contiguous())


def backward_record(
    spec: Spec, call: GroupNormCall, device: torch.device, grad: Tensor, *args: Any
) -> LaunchRecord:
    """`args` start with x, the mean, rstd and the weight."""
    (images, channels), gpu = call.shape[:2], host.gpu(device)
    dx, dweight, dbias = (Buffer.dense(x, grad.dtype) for x in (call.shape, [channels], [channels]))
    gradients = rowwise.if_needed(call.gradients, x=dx, w=dweight, b=dbias)
    by_group = _groups(call, tensors=2)
    by_channel = by_group._replace(rows=images * channels, n=call.pixels, may_lead=True)
    sums = Buffer.dense((2, images, channels), torch.float32)
    both = plans.for_reducing(by_channel, gpu, spec.arch), plans.for_mapping(by_group, gpu)
    tensors = host.contiguous(grad), *args[:4], *gradients, sums
    arguments = *tensors, _channels(call), *both, LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=gradients)


def _groups(call: GroupNormCall, tensors: int) -> plans.Work:
    sizes = (ITEM_SIZES[call.dtype],) * tensors
    return plans.Work(call.shape[0] * call.groups, call.per_group * call.pixels, sizes)


def _channels(call: GroupNormCall) -> Channels:
    return Channels(call.groups, call.per_group, Divisor.of(call.pixels))
