"""Group norm on the torch side.

The forward and the backward are each hooked at the CUDA dispatch key, below stock's autograd node.
"""

from __future__ import annotations

import torch

from dsl_kernels import register
from dsl_kernels.ops import rowwise
from dsl_kernels.ops.group_norm import channels_last, contiguous
from dsl_kernels.policy import group_norm as policy
from dsl_kernels.policy.group_norm import GroupNormCall

BACKWARD = rowwise.op(
    "group_norm_backward",
    policy,
    launch_record=contiguous.backward_record,
    call=GroupNormCall,
    builder=contiguous.BUILDER,
    describe=contiguous.describe_backward,
    stock=torch.ops.aten.native_group_norm_backward.default,
    overrides=("aten::native_group_norm_backward",),
    trials="dsl_kernels.ops.group_norm.benchmarks:BACKWARD_TRIALS",
)
OP = register(
    rowwise.op(
        "group_norm",
        policy,
        launch_record=contiguous.launch_record,
        call=GroupNormCall,
        builder=contiguous.BUILDER,
        describe=contiguous.describe,
        describe_function=contiguous.describe_function,
        stock=torch.native_group_norm,
        overrides=("aten::native_group_norm",),
        companions=(BACKWARD, channels_last.OP),
        benchmarks="dsl_kernels.ops.group_norm.benchmarks:cases",
        trials="dsl_kernels.ops.group_norm.benchmarks:TRIALS",
    )
)
