"""RMS norm on the torch side.

The forward and the backward of stock's fused op are each hooked at the CUDA dispatch key, below
stock's autograd node.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Decline, LaunchRecord, Spec, register
from dsl_kernels.ops import rowwise
from dsl_kernels.ops.norm import general_rms, launches
from dsl_kernels.policy import norm as policy
from dsl_kernels.policy.norm import NormCall
from dsl_kernels.runtime import compat


def describe(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    **form: object,
) -> NormCall | Decline:
    """Ignores `form`, which `explain` passes for a direct call that `general_rms_norm` declined."""
    call = launches.describe(input, normalized_shape, weight)
    return call if isinstance(call, Decline) else replace(call, eps=launches.rms_eps(eps))


def launch_record(
    spec: Spec, call: NormCall, device: torch.device, x: Tensor, shape: Any, weight: Any, *_: Any
) -> LaunchRecord:
    rstd = launches.statistic(call)
    arguments, out = launches.forward(spec, call, device, (x, weight, None), (None, rstd))
    return LaunchRecord(arguments=arguments, results=[out, rstd])


def describe_backward(
    grad: Tensor,
    x: Tensor,
    normalized_shape: Sequence[int],
    rstd: Tensor,
    weight: Tensor | None,
    output_mask: Sequence[bool],
) -> NormCall | Decline:
    if output_mask[1] and weight is None:
        return Decline("output_mask asks for the gradient of a weight that is None")
    call = launches.describe(x, normalized_shape, weight)
    return launches.describe_backward(call, grad, x, rowwise.chosen("xw", output_mask), rstd)


def backward_record(spec: Spec, call: NormCall, device: torch.device, *args: Any) -> LaunchRecord:
    grad, x, _, rstd, weight, _ = args
    return launches.backward(call, device, grad, x, None, rstd, weight, results=2)


BACKWARD = rowwise.op(
    "rms_norm_backward",
    policy,
    launch_record=backward_record,
    call=NormCall,
    builder=launches.BUILDER,
    describe=describe_backward,
    features=policy.backward_features,
    stock=compat.overload_named("aten::_fused_rms_norm_backward"),
    overrides=("aten::_fused_rms_norm_backward",),
    trials="dsl_kernels.ops.norm.benchmarks:RMS_NORM_BACKWARD_TRIALS",
)
OP = register(
    rowwise.op(
        "rms_norm",
        policy,
        launch_record=launch_record,
        call=NormCall,
        builder=launches.BUILDER,
        describe=describe,
        describe_function=describe,
        stock=compat.overload_named("aten::_fused_rms_norm"),
        overrides=("aten::_fused_rms_norm",),
        companions=(BACKWARD, general_rms.OP),
        benchmarks="dsl_kernels.ops.norm.benchmarks:rms_norm_cases",
        trials="dsl_kernels.ops.norm.benchmarks:RMS_NORM_TRIALS",
    )
)
