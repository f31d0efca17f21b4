"""Layer norm on the torch side.

Each direction is hooked at the backend's key, beneath stock's own autograd node.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dsl_kernels import Decline, register
from dsl_kernels.ops import rowwise
from dsl_kernels.ops.norm import launches
from dsl_kernels.ops.rowwise import Binding, Launch, Operands
from dsl_kernels.policy import norm as policy
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.norm import NormCall


def describe(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> NormCall | Decline:
    call = launches.describe(input, normalized_shape, weight, bias)
    return call if isinstance(call, Decline) else replace(call, eps=eps)


def arrange(call: NormCall, gpu: Gpu, arch: str) -> Launch:
    shape = *call.matrix.outer_shape, *[1] * call.dims
    launch = launches.forward(call, gpu, arch, [rowwise.dense(shape), rowwise.dense(shape)])
    return launch._replace(results=3)


def describe_backward(
    grad: Tensor,
    x: Tensor,
    normalized_shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> NormCall | Decline:
    if isinstance(call := launches.describe(x, normalized_shape, weight, bias), Decline):
        return call
    if (output_mask[1] and weight is None) or (output_mask[2] and bias is None):
        return Decline("output_mask asks for the gradient of a parameter that is None")
    if not rowwise.fit_for_backward(grad, x, call.matrix.rows, torch.float32, mean, rstd):
        return Decline("the gradient or the statistics do not fit the input")
    gradients = rowwise.chosen("xwb", output_mask)
    return replace(call, gradients=gradients, grad_strides=rowwise.strides_of(grad))


def _backward_operands(
    grad: Tensor,
    x: Tensor,
    _shape: object,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    *_: object,
) -> Operands:
    return grad, x, mean, rstd, weight


BACKWARD = rowwise.op(
    "layer_norm_backward",
    policy,
    Binding(_backward_operands, launches.backward),
    call=NormCall,
    builder=launches.BUILDER,
    describe=describe_backward,
    stock=torch.ops.aten.native_layer_norm_backward.default,
    overrides=("aten::native_layer_norm_backward",),
    trials="dsl_kernels.ops.norm.benchmarks:LAYER_NORM_BACKWARD_TRIALS",
)
OP = register(
    rowwise.op(
        "layer_norm",
        policy,
        Binding(lambda x, shape, weight, bias, eps: (x, weight, bias), arrange),
        call=NormCall,
        builder=launches.BUILDER,
        describe=describe,
        stock=torch.native_layer_norm,
        overrides=("aten::native_layer_norm",),
        companions=(BACKWARD,),
        benchmarks="dsl_kernels.ops.norm.benchmarks:layer_norm_cases",
        trials="dsl_kernels.ops.norm.benchmarks:LAYER_NORM_TRIALS",
    )
)
