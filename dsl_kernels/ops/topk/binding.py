"""Top-k on the torch side: describes a call, and states its launch."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, Decline, LaunchRecord, Op, Packaged, Spec, register
from dsl_kernels.ops import host, outputs
from dsl_kernels.policy import topk as policy
from dsl_kernels.policy.topk import TopKCall
from dsl_kernels.policy.topk.large_plan import large_plan
from dsl_kernels.policy.topk.plan import plan
from dsl_kernels.runtime.compat import is_deterministic, topk


def signature(
    x: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    values: Tensor | None = None,
    indices: Tensor | None = None,
) -> Hashable:
    written = values is not None and (_summary(values), _summary(indices))
    deterministic = is_deterministic()
    return (
        x.shape,
        x.stride(),
        x.dtype,
        x.get_device(),
        k,
        dim,
        largest,
        sorted,
        deterministic,
        written,
    )


def describe(
    x: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    values: Tensor | None = None,
    indices: Tensor | None = None,
) -> TopKCall | Decline:
    strides = None if x.is_contiguous() else x.stride()
    dtype, deterministic = host.dtype_name(x.dtype), is_deterministic()
    call = TopKCall(tuple(x.shape), k, dtype, dim, largest, sorted, strides, deterministic)
    if values is None:
        return call
    given = (values, x.dtype), (indices, torch.int64)
    return outputs.objection(x, _result_shape(call), *given) or call


def launch_record(
    spec: Spec,
    call: TopKCall,
    device: torch.device,
    x: Tensor,
    *_: Any,
    values: Tensor | None = None,
    indices: Tensor | None = None,
) -> LaunchRecord:
    layout, family, shape = call.layout(), dict(spec.rung)["family"], _result_shape(call)
    assert layout is not None
    results = (
        Buffer.dense(shape, x.dtype, into=values, may_overlap=[x]),
        Buffer.dense(shape, torch.int64, into=indices, may_overlap=[x]),
    )
    if family == "team":
        return LaunchRecord(arguments=(x, *results, layout, LaunchRecord.STREAM), results=results)
    chosen: tuple[Any, ...]
    if family == "large":
        chosen, size = large_plan(layout, x.element_size(), host.gpu(device))
    else:
        chosen = plan(layout, x.element_size(), host.gpu(device))
        size = layout.rows * chosen.scratch_pitch if chosen.splits else 0
    scratch = Buffer([size], [1], torch.uint8) if size else None
    arguments = x, *results, scratch, layout, chosen, LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=results)


def _result_shape(call: TopKCall) -> tuple[int, ...]:
    dim = call.dim % max(len(call.shape), 1)
    return tuple(call.k if i == dim else size for i, size in enumerate(call.shape))


def _summary(out: Any) -> Hashable:
    return out.shape, out.stride(), out.dtype, out.get_device()


OP = register(
    Op(
        name="topk",
        call=TopKCall,
        decide=policy.decide,
        features=policy.features,
        trials="dsl_kernels.ops.topk.trials:TRIALS",
        grid=policy.grid,
        common=policy.common,
        builder="dsl_kernels.ops.topk.kernels.build:build",
        signature=signature,
        transparent=True,
        describe=describe,
        launch_record=launch_record,
        schema="(Tensor x, SymInt k, SymInt dim, bool largest, bool sorted) -> (Tensor, Tensor)",
        packaged=Packaged(),
        stock=topk,
        overrides=("aten::topk", "aten::topk.values"),
        benchmarks="dsl_kernels.ops.topk.benchmarks:cases",
    )
)
