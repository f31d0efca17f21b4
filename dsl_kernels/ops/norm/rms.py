"""RMS norm on the torch side.

The forward and the backward of stock's fused op are each hooked at the CUDA dispatch key, below
stock's autograd node.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from dsl_kernels import Decline, register
from dsl_kernels.ops import rowwise
from dsl_kernels.ops.norm import general_rms, launches
from dsl_kernels.ops.rowwise import Binding, Launch
from dsl_kernels.policy import norm as policy
from dsl_kernels.policy.gpu import Gpu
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


def arrange(call: NormCall, gpu: Gpu, arch: str) -> Launch:
    launch = launches.forward(call, gpu, arch, [None, launches.statistic(call)])
    return launch._replace(results=(0, 2))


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


def arrange_backward(call: NormCall, gpu: Gpu, arch: str) -> Launch:
    return launches.backward(call, gpu, arch)._replace(results=(0, 1))


BACKWARD = rowwise.op(
    "rms_norm_backward",
    policy,
    Binding(lambda grad, x, _, rstd, weight, __: (grad, x, None, rstd, weight), arrange_backward),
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
        Binding(lambda x, shape, weight, eps: (x, weight, None), arrange),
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
