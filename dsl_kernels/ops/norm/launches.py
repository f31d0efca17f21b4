"""What the launches of layer norm and RMS norm have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, Decline, LaunchRecord, Spec
from dsl_kernels.ops import host, rowwise
from dsl_kernels.policy.norm import NormCall
from dsl_kernels.policy.rows import plans
from dsl_kernels.policy.rows.arguments import Affine
from dsl_kernels.policy.rows.layouts import ITEM_SIZES

BUILDER = "dsl_kernels.ops.norm.kernels:build"


def describe(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> NormCall | Decline:
    given = [each for each in parameters if each is not None]
    if not shape or tuple(x.shape[-len(shape) :]) != tuple(shape):
        return Decline("normalized_shape is not the end of the input's shape")
    if not rowwise.fit_as_parameters(shape, *given):
        return Decline("the weight and the bias must be contiguous, and have normalized_shape")
    others = [host.dtype_name(each.dtype) for each in given if each.dtype != x.dtype]
    return NormCall(
        tuple(x.shape),
        host.dtype_name(x.dtype),
        len(shape),
        host.strides_of(x),
        parameters=len(given),
        weight_dtype=others[0] if others else None,
    )


def describe_backward(
    call: NormCall | Decline, grad: Tensor, x: Tensor, needed: str, *statistics: Tensor
) -> NormCall | Decline:
    """Describes a backward call that stock's autograd node makes. `call` describes its forward."""
    if isinstance(call, Decline):
        return call
    if not rowwise.fit_for_backward(grad, x, call.matrix.rows, torch.float32, *statistics):
        return Decline("the gradient or the statistics do not fit the input")
    return replace(call, gradients=needed, grad_strides=host.strides_of(grad))


def rms_eps(eps: float | None) -> float:
    return torch.finfo(torch.float32).eps if eps is None else float(eps)


def statistic(call: NormCall) -> Buffer:
    """The buffer for each row's mean or rstd, in the shape that stock gives it."""
    return Buffer.dense((*call.matrix.outer_shape, *[1] * call.dims), torch.float32)


def forward(
    spec: Spec,
    call: NormCall,
    device: torch.device,
    inputs: Sequence[Tensor | None],
    statistics: Sequence[Buffer | None],
    copies: tuple[Buffer | None, Buffer | None] = (None, None),
) -> tuple[tuple[Any, ...], Buffer]:
    """The kernel's arguments, and its result.

    `inputs` are x, the weight and the bias, and `statistics` the buffers for the mean and rstd.
    `copies` are those that the kernel makes of x and of the weight.
    """
    matrix = call.matrix
    out = Buffer(call.shape, matrix.dense_strides(), getattr(torch, call.out_dtype or call.dtype))
    work = plans.Work(matrix.rows, matrix.n, (ITEM_SIZES[call.dtype],))
    plan = plans.for_two_passes(work, host.gpu(device), spec.arch)
    constants = call.eps, matrix.locate(call.strides), _affine(call), plan
    return (*inputs, out, *statistics, *copies, *constants, LaunchRecord.STREAM), out


def backward(
    call: NormCall, device: torch.device, grad: Any, *inputs: Tensor | None, results: int = 3
) -> LaunchRecord:
    """`inputs` are x, the mean, rstd and the weight."""
    matrix, weight_dtype = call.matrix, call.weight_dtype or call.dtype
    sizes = ITEM_SIZES[call.dtype], ITEM_SIZES[call.out_dtype or call.dtype]
    work = plans.Work(matrix.rows, matrix.n, sizes)
    plan = plans.for_staying(work, ITEM_SIZES[weight_dtype], host.gpu(device))
    dx = Buffer(call.shape, matrix.dense_strides(), getattr(torch, call.dtype))
    dweight, dbias = (
        Buffer.dense(call.shape[-call.dims :], getattr(torch, weight_dtype)) for _ in "wb"
    )
    gradients = rowwise.if_needed(call.gradients, x=dx, w=dweight, b=dbias)
    parts = Buffer.dense((2, plan.grid >> plan.block_bits, matrix.n), torch.float32)
    if (grad_rows := matrix.locate(call.grad_strides)) is None:
        grad, grad_rows = Buffer.copy_of(grad), matrix.locate(None)
    tensors = grad, *inputs, *gradients, parts if any(gradients[1:]) else None
    constants = grad_rows, matrix.locate(call.strides), _affine(call), plan
    arguments = *tensors, *constants, LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=gradients[:results])


def _affine(call: NormCall) -> Affine:
    return Affine(call.weight_offset, int(call.round_before_weight))
