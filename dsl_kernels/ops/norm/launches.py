"""What the launches of layer norm and RMS norm have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dsl_kernels import Buffer, Decline
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.rowwise import Launch
from dsl_kernels.policy.gpu import Gpu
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
        rowwise.strides_of(x),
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
    return replace(call, gradients=needed, grad_strides=rowwise.strides_of(grad))


def rms_eps(eps: float | None) -> float:
    return torch.finfo(torch.float32).eps if eps is None else float(eps)


def statistic(call: NormCall) -> Buffer:
    """The buffer for each row's mean or rstd, in the shape that stock gives it."""
    return rowwise.dense((*call.matrix.outer_shape, *[1] * call.dims))


def forward(call: NormCall, gpu: Gpu, arch: str, statistics: Sequence[Buffer | None]) -> Launch:
    """`statistics` are the buffers for the mean and for rstd."""
    matrix = call.matrix
    out = Buffer(call.shape, matrix.dense_strides(), getattr(torch, call.out_dtype or call.dtype))
    work = plans.Work(matrix.rows, matrix.n, (ITEM_SIZES[call.dtype],))
    plan = plans.for_two_passes(work, gpu, arch)
    return Launch([out, *statistics], (call.eps, matrix.locate(call.strides), _affine(call), plan))


def backward(call: NormCall, gpu: Gpu, arch: str) -> Launch:
    matrix, weight_dtype = call.matrix, call.weight_dtype or call.dtype
    sizes = ITEM_SIZES[call.dtype], ITEM_SIZES[call.out_dtype or call.dtype]
    plan = plans.for_staying(
        plans.Work(matrix.rows, matrix.n, sizes), ITEM_SIZES[weight_dtype], gpu
    )
    dx = Buffer(call.shape, matrix.dense_strides(), getattr(torch, call.dtype))
    dweight, dbias = (
        rowwise.dense(call.shape[-call.dims :], getattr(torch, weight_dtype)) for _ in "wb"
    )
    gradients = rowwise.if_needed(call.gradients, x=dx, w=dweight, b=dbias)
    parts = (
        rowwise.dense((2, plan.grid >> plan.block_bits, matrix.n)) if any(gradients[1:]) else None
    )
    grad_rows = matrix.locate(call.grad_strides)
    return Launch(
        [*gradients, parts],
        (grad_rows or matrix.locate(None), matrix.locate(call.strides), _affine(call), plan),
        results=(0, 1, 2),
        prepare=None if grad_rows else rowwise.with_contiguous_gradient,
    )


def _affine(call: NormCall) -> Affine:
    return Affine(call.weight_offset, int(call.round_before_weight))
