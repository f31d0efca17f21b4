"""`index_add`, its in-place form and an embedding's backward, on the torch side."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Decline, Op, register
from dsl_kernels.ops import aliasing, host, outputs, rowwise
from dsl_kernels.ops.rowwise import Binding, Launch, Operands
from dsl_kernels.policy import scatter as policy
from dsl_kernels.policy.gpu import Gpu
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
        strides=rowwise.strides_of(x),
        source_strides=rowwise.strides_of(source),
        alpha=float(alpha),
        deterministic=compat.is_deterministic(),
    )
    if (tuple(source.shape), source.dtype) != (call.source_shape, x.dtype):
        return Decline("the source's shape or dtype does not fit the input and the index")
    return outputs.objection(x, x.shape, (out, x.dtype)) or call


def arrange(call: ScatterCall, gpu: Gpu, arch: str) -> Launch:
    constants, scratch_bytes = plans.constants(call, gpu, in_place=False)
    out = rowwise.dense(call.shape, getattr(torch, call.dtype))
    buffers = out, rowwise.dense([scratch_bytes], torch.uint8)
    return Launch(buffers, constants, prepare=_made_dense if call.copies else None)


def describe_in_place(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1
) -> ScatterCall | Decline:
    return describe(x, dim, index, source, alpha=alpha, out=x)


def arrange_in_place(call: ScatterCall, gpu: Gpu, arch: str) -> Launch:
    constants, scratch_bytes = plans.constants(call, gpu, in_place=True)
    scratch = rowwise.dense([scratch_bytes], torch.uint8)
    return Launch([scratch], constants, prepare=_checked_apart, node=lambda given, _: given[0])


def _checked_apart(x: Tensor, index: Tensor, source: Tensor, out: Tensor) -> Operands:
    """Raises if `out` overlaps the index or the source.

    The call then falls back to stock, which raises its own error for the overlap.
    """
    if aliasing.overlaps(out, index) or aliasing.overlaps(out, source):
        raise ValueError("the tensor shares memory with the index or the source")
    return x, index, source, out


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


def _made_dense(base: None, indices: Tensor, grad: Tensor) -> Operands:
    return base, indices.contiguous(), grad.contiguous()


def _op(name: str, binding: Binding, **fields: Any) -> Op:
    return rowwise.op(
        name,
        policy,
        binding,
        call=ScatterCall,
        builder="dsl_kernels.ops.scatter.kernels.build:build",
        trials=f"{_BENCHMARKS}:{name.upper()}_TRIALS",
        **fields,
    )


IN_PLACE = _op(
    "index_add_in_place",
    Binding(lambda x, dim, index, source, **_: (x, index, source, x), arrange_in_place),
    describe=describe_in_place,
    stock=torch.ops.aten.index_add_.default,
    overrides=("aten::index_add_",),
    benchmarks=f"{_BENCHMARKS}:in_place_cases",
)
INDEX_ADD = register(
    _op(
        "index_add",
        outputs.WritingBinding(
            lambda x, dim, index, source, **_: (x, index, source), arrange, ("out",)
        ),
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
        Binding(lambda grad, indices, *_: (None, indices, grad), arrange),
        describe=describe_embedding,
        stock=torch.ops.aten.embedding_dense_backward.default,
        overrides=("aten::embedding_dense_backward",),
        benchmarks=f"{_BENCHMARKS}:embedding_cases",
    )
)
