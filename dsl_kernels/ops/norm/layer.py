"""Layer norm on the torch side.

The forward and the backward are each hooked at the CUDA dispatch key, below stock's autograd node.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Decline, LaunchRecord, Spec, register
from dsl_kernels.ops import rowwise
from dsl_kernels.ops.norm import launches
from dsl_kernels.policy import norm as policy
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


def launch_record(
    spec: Spec,
    call: NormCall,
    device: torch.device,
    x: Tensor,
    shape: Any,
    weight: Any,
    bias: Any,
    *_: Any,
) -> LaunchRecord:
    statistics = launches.statistic(call), launches.statistic(call)
    arguments, out = launches.forward(spec, call, device, (x, weight, bias), statistics)
    return LaunchRecord(arguments=arguments, results=[out, *statistics])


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


def backward_record(spec: Spec, call: NormCall, device: torch.device, *args: Any) -> LaunchRecord:
    grad, x, _, mean, rstd, weight, *_ = args
    return launches.backward(call, device, grad, x, mean, rstd, weight)


BACKWARD = rowwise.op(
    "layer_norm_backward",
    policy,
    launch_record=backward_record,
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
        launch_record=launch_record,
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
