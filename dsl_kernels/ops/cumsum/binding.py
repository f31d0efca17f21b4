"""Cumulative sums on the torch side."""

from __future__ import annotations

import torch
from torch import Tensor

from dsl_kernels import Decline, register
from dsl_kernels.ops import host, outputs, rowwise
from dsl_kernels.ops.rowwise import Launch
from dsl_kernels.policy import cumsum as policy
from dsl_kernels.policy.cumsum import CumsumCall
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.strided_rows import accepted


def describe(
    x: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> CumsumCall | Decline:
    """If `dtype` is None and `out` is given, stock sums in the dtype of `out`."""
    if dtype is None and out is not None:
        dtype = out.dtype
    out_dtype = None if dtype is None else host.dtype_name(dtype)
    call = CumsumCall(
        tuple(x.shape), host.dtype_name(x.dtype), dim, out_dtype, rowwise.strides_of(x)
    )
    return outputs.objection(x, x.shape, (out, getattr(torch, call.result_dtype))) or call


def arrange(call: CumsumCall, gpu: Gpu, arch: str) -> Launch:
    layout, plan = accepted(call.layout()), policy.plan(call, gpu)
    out = rowwise.dense(call.shape, getattr(torch, call.result_dtype))
    # No sum is wider than an int64.
    sums = rowwise.dense([plan.chunks * layout.rows], torch.int64) if plan.chunks > 1 else None
    return Launch([out, sums], (layout, plan))


OP = register(
    rowwise.op(
        "cumsum",
        policy,
        outputs.WritingBinding(lambda x, *_, **__: (x,), arrange, ("out",)),
        call=CumsumCall,
        builder="dsl_kernels.ops.cumsum.kernels:build",
        describe=describe,
        stock=torch.cumsum,
        overrides=("aten::cumsum", "aten::cumsum.out"),
        benchmarks="dsl_kernels.ops.cumsum.benchmarks:cases",
        trials="dsl_kernels.ops.cumsum.benchmarks:TRIALS",
    )
)
