"""`index_add`, its in-place form and an embedding's backward, on the torch side."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, Decline, LaunchRecord, Op, Spec, register
from dsl_kernels.ops import host, outputs, rowwise
from dsl_kernels.policy import scatter as policy
from dsl_kernels.policy.scatter import ScatterCall, plans
from dsl_kernels.runtime import compat

_BENCHMARKS = "dsl_kernels.ops.scatter.benchmarks"


def describe(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1, out: Tensor | None = None
) -> ScatterCall | Decline:
    if index.ndim != 1 or not -x.ndim <= dim < x.ndim or isinstance(alpha, (bool, complex)):
        return Decline("the index must be a vector, dim in range, and alpha a real number")
    call = ScatterCall(
        tuple(x.shape),
        index.numel(),
        host.dtype_name(x.dtype),
        dim,
        index_dtype=host.dtype_name(index.dtype),
        index_step=index.stride(0),
        strides=host.strides_of(x),
        source_strides=host.strides_of(source),
        alpha=float(alpha),
        deterministic=compat.is_deterministic(),
    )
    if (tuple(source.shape), source.dtype) != (call.source_shape, x.dtype):
        return Decline("the source's shape or dtype does not fit the input and the index")
    return outputs.objection(x, x.shape, (out, x.dtype)) or call


def launch_record(
    spec: Spec,
    call: ScatterCall,
    device: torch.device,
    x: Any,
    dim: int,
    index: Any,
    source: Any,
    *,
    out: Any = None,
    in_place: bool = False,
    alpha: Any = 1,
) -> LaunchRecord:
    """`x` is None for sums that start from zero."""
    constants, scratch_bytes = plans.constants(call, host.gpu(device), in_place=in_place)
    if in_place:
        result = Buffer(x.shape, x.stride(), x.dtype, into=x)
    else:
        result = Buffer.dense(call.shape, source.dtype, into=out)
    scratch = Buffer.dense([scratch_bytes], torch.uint8)
    arguments = x, index, source, result, scratch, *constants, LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=[result])


def describe_in_place(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1
) -> ScatterCall | Decline:
    return describe(x, dim, index, source, alpha=alpha, out=x)


def describe_embedding(
    grad: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> ScatterCall | Decline:
    if not indices.ndim or tuple(grad.shape[:-1]) != tuple(indices.shape):
        return Decline("the gradient must have the indices' shape, and one more dimension")
    return ScatterCall(
        (num_weights, grad.shape[-1]),
        indices.numel(),
        host.dtype_name(grad.dtype),
        index_dtype=host.dtype_name(indices.dtype),
        padding_idx=padding_idx,
        scale_grad_by_freq=scale_grad_by_freq,
        copies=not (grad.is_contiguous() and indices.is_contiguous()),
    )


def embedding_record(
    spec: Spec, call: ScatterCall, device: torch.device, grad: Tensor, indices: Tensor, *_: Any
) -> LaunchRecord:
    return launch_record(spec, call, device, None, 0, *map(host.contiguous, (indices, grad)))


def _op(name: str, **fields: Any) -> Op:
    return rowwise.op(
        name,
        policy,
        call=ScatterCall,
        builder="dsl_kernels.ops.scatter.kernels.build:build",
        trials=f"{_BENCHMARKS}:{name.upper()}_TRIALS",
        **fields,
    )


IN_PLACE = _op(
    "index_add_in_place",
    launch_record=functools.partial(launch_record, in_place=True),
    describe=describe_in_place,
    stock=torch.ops.aten.index_add_.default,
    overrides=("aten::index_add_",),
    benchmarks=f"{_BENCHMARKS}:in_place_cases",
)
INDEX_ADD = register(
    _op(
        "index_add",
        launch_record=launch_record,
        describe=describe,
        stock=torch.index_add,
        overrides=("aten::index_add", "aten::index_add.out"),
        companions=(IN_PLACE,),
        benchmarks=f"{_BENCHMARKS}:index_add_cases",
    )
)
EMBEDDING_BACKWARD = register(
    _op(
        "embedding_backward",
        launch_record=embedding_record,
        describe=describe_embedding,
        stock=torch.ops.aten.embedding_dense_backward.default,
        overrides=("aten::embedding_dense_backward",),
        benchmarks=f"{_BENCHMARKS}:embedding_cases",
    )
)
