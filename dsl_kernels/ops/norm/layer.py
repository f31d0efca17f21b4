"""Layer norm on the torch side.

The forward and the backward are each hooked at the CUDA dispatch key, below stock's autograd node.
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
    launch = launches.forward(call, gpu, arch, [launches.statistic(call) for _ in range(2)])
    return launch._replace(results=(0, 1, 2))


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
    if (output_mask[1] and weight is None) or (output_mask[2] and bias is None):
        return Decline("output_mask asks for the gradient of a parameter that is None")
    call = launches.describe(x, normalized_shape, weight, bias)
    return launches.describe_backward(call, grad, x, rowwise.chosen("xwb", output_mask), mean, rstd)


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
    features=policy.backward_features,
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
