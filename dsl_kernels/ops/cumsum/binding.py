"""Cumulative sums on the torch side."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, Decline, LaunchRecord, Spec, register
from dsl_kernels.ops import host, outputs, rowwise
from dsl_kernels.policy import cumsum as policy
from dsl_kernels.policy.cumsum import CumsumCall
from dsl_kernels.policy.strided_rows import accepted


def describe(
    x: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> CumsumCall | Decline:
    """If `dtype` is None and `out` is given, stock sums in the dtype of `out`."""
    if dtype is None and out is not None:
        dtype = out.dtype
    out_dtype = None if dtype is None else host.dtype_name(dtype)
    call = CumsumCall(tuple(x.shape), host.dtype_name(x.dtype), dim, out_dtype, host.strides_of(x))
    return outputs.objection(x, x.shape, (out, getattr(torch, call.result_dtype))) or call


def launch_record(
    spec: Spec,
    call: CumsumCall,
    device: torch.device,
    x: Tensor,
    *_: Any,
    out: Any = None,
    **__: Any,
) -> LaunchRecord:
    layout, plan = accepted(call.layout()), policy.plan(call, host.gpu(device))
    result = Buffer.dense(call.shape, getattr(torch, call.result_dtype), into=out, may_overlap=[x])
    # No sum is wider than an int64.
    sums = Buffer.dense([plan.chunks * layout.rows], torch.int64) if plan.chunks > 1 else None
    arguments = x, result, sums, layout, plan, LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=[result])


OP = register(
    rowwise.op(
        "cumsum",
        policy,
        launch_record=launch_record,
        call=CumsumCall,
        builder="dsl_kernels.ops.cumsum.kernels:build",
        describe=describe,
        stock=torch.cumsum,
        overrides=("aten::cumsum", "aten::cumsum.out"),
        benchmarks="dsl_kernels.ops.cumsum.benchmarks:cases",
        trials="dsl_kernels.ops.cumsum.benchmarks:TRIALS",
    )
)
