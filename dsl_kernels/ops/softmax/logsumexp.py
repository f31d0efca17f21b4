"""Log-sum-exp on the torch side.

The forward is hooked at the CUDA dispatch key. Stock's backward is a chain of elementwise ops, so a
second hook, at the autograd key, replaces stock's node with ours. It does so whether our kernel or
stock's runs the forward.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Backward, Buffer, Decline, Op, direct, register
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.rowwise import Binding, Launch
from dsl_kernels.ops.softmax.binding import BUILDER
from dsl_kernels.policy import softmax as policy
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.rows import plans
from dsl_kernels.policy.rows.layouts import ITEM_SIZES
from dsl_kernels.policy.softmax import SoftmaxCall
from dsl_kernels.runtime import compat


def describe(x: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> SoftmaxCall | Decline:
    dims = dim if isinstance(dim, Sequence) else [dim]
    if len(dims) != 1:
        return Decline("logsumexp is served along one dimension")
    dtype, strides = host.dtype_name(x.dtype), rowwise.strides_of(x)
    return SoftmaxCall(tuple(x.shape), dtype, dims[0], strides=strides, keepdim=keepdim)


def arrange(call: SoftmaxCall, gpu: Gpu, arch: str) -> Launch:
    matrix = call.matrix
    kept = [1 if i in matrix.inner else size for i, size in enumerate(call.shape)]
    out = rowwise.dense(kept if call.keepdim else matrix.outer_shape, getattr(torch, call.dtype))
    work = plans.Work(matrix.rows, matrix.n, (ITEM_SIZES[call.dtype],), may_lead=True)
    return Launch([out], (matrix.locate(call.strides), plans.for_reducing(work, gpu, arch)))


def gradient(grad: Tensor, x: Tensor, out: Tensor, dim: int, keepdim: bool) -> Tensor:
    if not keepdim:
        grad, out = grad.unsqueeze(dim), out.unsqueeze(dim)
    return grad * (x - out).exp()


def describe_backward(
    grad: Tensor, x: Tensor, out: Tensor, dim: int, keepdim: bool
) -> SoftmaxCall | Decline:
    if not grad.dtype == x.dtype == out.dtype:
        return Decline("a saved-tensor hook has changed a dtype")
    return describe(x, dim, keepdim)


def arrange_backward(call: SoftmaxCall, gpu: Gpu, arch: str) -> Launch:
    matrix = call.matrix
    work = plans.Work(matrix.rows, matrix.n, (ITEM_SIZES[call.dtype],)).by_dense_result()
    return Launch(
        [Buffer(call.shape, matrix.dense_strides(), getattr(torch, call.dtype))],
        (matrix.locate(call.strides), plans.for_mapping(work, gpu)),
        prepare=lambda grad, x, out: (grad.contiguous(), x, out.contiguous()),
    )


BACKWARD = rowwise.op(
    "logsumexp_backward",
    policy,
    Binding(lambda grad, x, out, *_: (grad, x, out), arrange_backward),
    call=SoftmaxCall,
    builder=BUILDER,
    describe=describe_backward,
    stock=gradient,
    needs=(compat.AUTOGRAD_NODES,),
)
_run_backward = direct(BACKWARD)


class LogSumExp(rowwise.Node):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _run_backward(grad, *ctx.saved_tensors, *ctx.options)


def describe_node(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> SoftmaxCall | Decline:
    if not rowwise.needed_gradients("x", x):
        return Decline("the input needs no gradient, so there is no backward to serve")
    return describe(x, dim, keepdim)


def _with_node(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    with compat.BelowAutograd():
        out = torch.ops.aten.logsumexp.default(x, dim, keepdim)
    result: Tensor = LogSumExp.record(rowwise.Done(out, [out], (dim[0], keepdim)), x)
    return result


NODE = Op(
    name="logsumexp_node",
    call=SoftmaxCall,
    features=policy.features,
    trials="dsl_kernels.ops.softmax.benchmarks:LOGSUMEXP_NODE_TRIALS",
    transparent=True,
    describe=describe_node,
    bind=lambda *_: _with_node,
    stock=torch.ops.aten.logsumexp.default,
    backward=Backward(op=BACKWARD, call=lambda call: call),
    overrides=("aten::logsumexp",),
    dispatch_keys=("AutogradCUDA",),
    waits_for_native_hook=True,
)
OP = register(
    rowwise.op(
        "logsumexp",
        policy,
        Binding(lambda x, *_: (x,), arrange),
        call=SoftmaxCall,
        builder=BUILDER,
        describe=describe,
        stock=torch.logsumexp,
        overrides=("aten::logsumexp",),
        companions=(NODE,),
        benchmarks="dsl_kernels.ops.softmax.benchmarks:logsumexp_cases",
        trials="dsl_kernels.ops.softmax.benchmarks:LOGSUMEXP_TRIALS",
    )
)
