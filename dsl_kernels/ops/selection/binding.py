"""The order statistics on the torch side.

Along a dimension, PyTorch serves each by allocating empty outputs and calling its `out=` form, so
only that form is hooked.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, Decline, LaunchRecord, Op, Spec, register
from dsl_kernels.ops import host, outputs, rowwise
from dsl_kernels.policy import selection as policy
from dsl_kernels.policy.dtypes import KEY_SIZES
from dsl_kernels.policy.selection import SelectCall, arguments, plans
from dsl_kernels.policy.strided_rows import accepted, outside_contract
from dsl_kernels.runtime import compat


def describe_kthvalue(
    x: Tensor,
    k: int,
    dim: int | None = -1,
    keepdim: bool = False,
    *,
    values: Tensor | None = None,
    indices: Tensor | None = None,
) -> SelectCall | Decline:
    shape, dtype, strides = tuple(x.shape), host.dtype_name(x.dtype), host.strides_of(x)
    if problem := outside_contract(shape, strides, 0 if dim is None else dim):
        return Decline(problem)
    call = SelectCall(shape, dtype, dim, keepdim, k, strides, compat.is_deterministic())
    wanted = (values, x.dtype), (indices, torch.int64)
    return outputs.objection(x, call.result_shape(), *wanted) or call


def describe_median(
    x: Tensor, dim: int | None = None, keepdim: bool = False, **out: Tensor
) -> SelectCall | Decline:
    return describe_kthvalue(x, 1, dim, keepdim, **out)


def launch_record(
    statistic: int,
    spec: Spec,
    call: SelectCall,
    device: torch.device,
    x: Tensor,
    *_: Any,
    values: Any = None,
    indices: Any = None,
) -> LaunchRecord:
    layout, shape, gpu = accepted(call.layout()), call.result_shape(), host.gpu(device)
    plan = plans.plan(statistic, call.k, layout.rows, layout.n, KEY_SIZES[call.dtype], gpu)
    words = plans.scratch_words(layout.rows, plan)
    results = (
        Buffer.dense(shape, x.dtype, into=values, may_overlap=[x]),
        Buffer.dense(shape, torch.int64, into=indices, may_overlap=[x]),
    )
    scratch = Buffer.dense([words], torch.int32) if words else None
    return LaunchRecord(
        arguments=(x, *results, scratch, layout, plan, LaunchRecord.STREAM),
        results=results[:1] if call.dim is None else results,
    )


def _op(name: str, statistic: int, **fields: Any) -> Op:
    return register(
        rowwise.op(
            name,
            policy,
            launch_record=functools.partial(launch_record, statistic),
            call=SelectCall,
            builder="dsl_kernels.ops.selection.kernels:build",
            stock=getattr(torch.ops.aten, name),
            benchmarks=f"dsl_kernels.ops.selection.benchmarks:{name}_cases",
            trials=f"dsl_kernels.ops.selection.benchmarks:{name.upper()}_TRIALS",
            **fields,
        )
    )


def _median_op(name: str, statistic: int) -> Op:
    overrides = f"aten::{name}", f"aten::{name}.dim_values"
    return _op(name, statistic, describe=describe_median, overrides=overrides)


KTHVALUE = _op(
    "kthvalue", arguments.KTH, describe=describe_kthvalue, overrides=("aten::kthvalue.values",)
)
MEDIAN = _median_op("median", arguments.MEDIAN)
NANMEDIAN = _median_op("nanmedian", arguments.NANMEDIAN)
