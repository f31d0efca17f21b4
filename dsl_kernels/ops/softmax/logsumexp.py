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

from dsl_kernels import (
    Backward,
    Buffer,
    Computed,
    Decline,
    Gradient,
    Gradients,
    LaunchRecord,
    Op,
    Spec,
    register,
)
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.softmax.binding import BUILDER
from dsl_kernels.policy import softmax as policy
from dsl_kernels.policy.rows import plans
from dsl_kernels.policy.softmax import SoftmaxCall
from dsl_kernels.policy.spec import Moot


def describe(x: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> SoftmaxCall | Decline:
    dims = dim if isinstance(dim, Sequence) else [dim]
    if len(dims) != 1:
        return Decline("logsumexp is served along one dimension")
    dtype, strides = host.dtype_name(x.dtype), host.strides_of(x)
    return SoftmaxCall(tuple(x.shape), dtype, dims[0], strides=strides, keepdim=keepdim)


def launch_record(
    spec: Spec, call: SoftmaxCall, device: torch.device, x: Tensor, *_: Any
) -> LaunchRecord:
    matrix = call.matrix
    kept = [1 if i in matrix.inner else size for i, size in enumerate(call.shape)]
    out = Buffer.dense(kept if call.keepdim else matrix.outer_shape, x.dtype)
    work = plans.Work(matrix.rows, matrix.n, (x.element_size(),), may_lead=True)
    plan = plans.for_reducing(work, host.gpu(device), spec.arch)
    arguments = x, out, matrix.locate(call.strides), plan, LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=[out])


def gradient(grad: Tensor, x: Tensor, out: Tensor, dim: int, keepdim: bool) -> Tensor:
    if not keepdim:
        grad, out = grad.unsqueeze(dim), out.unsqueeze(dim)
    return grad * (x - out).exp()


def backward_record(
    spec: Spec,
    call: SoftmaxCall,
    device: torch.device,
    grad: Tensor,
    x: Tensor,
    out: Tensor,
    *_: Any,
) -> LaunchRecord:
    matrix = call.matrix
    dx = Buffer(call.shape, matrix.dense_strides(), x.dtype)
    work = plans.Work(matrix.rows, matrix.n, (x.element_size(),)).by_dense_result()
    tensors = host.contiguous(grad), x, host.contiguous(out), dx
    plan = plans.for_mapping(work, host.gpu(device))
    arguments = *tensors, matrix.locate(call.strides), plan, LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=[dx])


BACKWARD = rowwise.op(
    "logsumexp_backward",
    policy,
    launch_record=backward_record,
    call=SoftmaxCall,
    builder=BUILDER,
    describe=lambda grad, x, out, *options: describe(x, *options),
    stock=gradient,
)


def describe_node(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> SoftmaxCall | Decline:
    if not host.needed_gradients("x", x):
        return Decline(Moot("the input needs no gradient, so there is no backward to serve"))
    return describe(x, dim, keepdim)


def node_record(
    spec: None, call: SoftmaxCall, device: torch.device, x: Tensor, *_: Any
) -> LaunchRecord:
    out = Computed(torch.ops.aten.logsumexp.default, x, [call.dim], call.keepdim)
    gradients = Gradients(of=[x], arguments=(Gradient(out), x, out, call.dim, call.keepdim))
    return LaunchRecord(results=[out], gradients=gradients)


NODE = Op(
    name="logsumexp_node",
    call=SoftmaxCall,
    features=policy.features,
    trials="dsl_kernels.ops.softmax.benchmarks:LOGSUMEXP_NODE_TRIALS",
    transparent=True,
    describe=describe_node,
    launch_record=node_record,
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
        launch_record=launch_record,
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
