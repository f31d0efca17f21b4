"""Softmax and log-softmax on the torch side.

The forward and the backward are each hooked at the CUDA dispatch key, below stock's autograd node.
For a bfloat16 input with `dtype=torch.float32`, stock converts the input before the call reaches
that hook. This *widening* form is therefore a separate op, hooked above autograd.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dsl_kernels import (
    Backward,
    Buffer,
    Decline,
    Gradient,
    Gradients,
    LaunchRecord,
    Op,
    Spec,
    register,
)
from dsl_kernels.ops import host, rowwise
from dsl_kernels.policy import softmax as policy
from dsl_kernels.policy.rows import plans
from dsl_kernels.policy.softmax import SoftmaxCall
from dsl_kernels.policy.spec import Moot

BUILDER = "dsl_kernels.ops.softmax.kernels:build"
_BENCHMARKS = "dsl_kernels.ops.softmax.benchmarks"


def describe(x: Tensor, dim: int, half_to_float: bool = False) -> SoftmaxCall | Decline:
    if half_to_float and x.dtype != torch.float16:
        return Decline("half_to_float requires a float16 input")
    strides = host.strides_of(x)
    return SoftmaxCall(tuple(x.shape), host.dtype_name(x.dtype), dim, half_to_float, strides)


def describe_function(
    input: Tensor, dim: int, dtype: torch.dtype | None = None
) -> SoftmaxCall | Decline:
    """PyTorch converts the input before the hook, unless that is from float16 to float32."""
    widens = (input.dtype, dtype) == (torch.float16, torch.float32)
    if widens or dtype in (None, input.dtype):
        return describe(input, dim, widens)
    return SoftmaxCall(tuple(input.shape), host.dtype_name(dtype), dim)


def launch_record(
    spec: Spec, call: SoftmaxCall, device: torch.device, x: Tensor, *_: Any
) -> LaunchRecord:
    """Only the widening form needs gradients here. It keeps its result, as stock does."""
    matrix, out = (
        call.matrix,
        Buffer.dense(call.shape, torch.float32 if call.to_float32 else x.dtype),
    )
    work = plans.Work(matrix.rows, matrix.n, (x.element_size(),)).by_dense_result()
    plan = plans.for_two_passes(work, host.gpu(device), spec.arch)
    gradients = Gradients(of=[x], arguments=(Gradient(out), out, call.dim, x.dtype))
    return LaunchRecord(
        arguments=(x, out, matrix.locate(call.strides), plan, LaunchRecord.STREAM),
        results=[out],
        gradients=gradients if call.gradients else None,
    )


def describe_backward(
    grad: Tensor, out: Tensor, dim: int, input_dtype: torch.dtype
) -> SoftmaxCall | Decline:
    widened = out.dtype != input_dtype
    if (
        grad.shape != out.shape
        or grad.dtype != out.dtype
        or (widened and out.dtype != torch.float32)
    ):
        return Decline("the gradient, the result and input_dtype do not go together")
    strides = host.strides_of(out), host.strides_of(grad)
    return SoftmaxCall(tuple(out.shape), host.dtype_name(input_dtype), dim, widened, *strides)


def backward_record(
    spec: Spec, call: SoftmaxCall, device: torch.device, grad: Tensor, out: Tensor, *_: Any
) -> LaunchRecord:
    matrix, dx = call.matrix, Buffer.dense(call.shape, getattr(torch, call.dtype))
    work = plans.Work(matrix.rows, matrix.n, (out.element_size(),) * 2).by_dense_result()
    plan = plans.for_two_passes(work, host.gpu(device), spec.arch)
    rows = map(matrix.locate, (call.grad_strides, call.strides))
    return LaunchRecord(arguments=(grad, out, dx, *rows, plan, LaunchRecord.STREAM), results=[dx])


def describe_widening(
    input: Tensor, dim: int, dtype: torch.dtype | None = None
) -> SoftmaxCall | Decline:
    if (input.dtype, dtype) != (torch.bfloat16, torch.float32):
        return Decline(Moot("the call does not convert bfloat16 to float32"))
    strides, gradients = host.strides_of(input), bool(host.needed_gradients("x", input))
    return SoftmaxCall(tuple(input.shape), "bfloat16", dim, True, strides, gradients=gradients)


def _backward_op(name: str, **fields: Any) -> Op:
    return rowwise.op(
        f"{name}_backward",
        policy,
        launch_record=backward_record,
        call=SoftmaxCall,
        builder=BUILDER,
        describe=describe_backward,
        **fields,
    )


def _widening_op(function: str) -> Op:
    name, stock_backward = f"{function}_to_float32", getattr(torch, f"_{function}_backward_data")

    def gradient(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        wide: Tensor = stock_backward(grad, out.float(), dim, torch.float32)
        return wide.to(dtype)

    schema = "(Tensor grad, Tensor out, int dim, ScalarType dtype) -> Tensor"
    backward = _backward_op(name, stock=gradient, schema=schema)
    return rowwise.op(
        name,
        policy,
        launch_record=launch_record,
        call=SoftmaxCall,
        builder=BUILDER,
        describe=describe_widening,
        stock=getattr(torch.ops.aten, function).int,
        backward=Backward(op=backward),
        overrides=(f"aten::{function}.int",),
        bypasses=(f"aten::_{function}", f"aten::_{function}_backward_data"),
        dispatch_keys=("AutogradCUDA", "CUDA"),
        trials=f"{_BENCHMARKS}:{name.upper()}_TRIALS",
    )


def _op(name: str) -> Op:
    backward = _backward_op(
        name,
        stock=getattr(torch.ops.aten, f"_{name}_backward_data").default,
        overrides=(f"aten::_{name}_backward_data",),
        trials=f"{_BENCHMARKS}:{name.upper()}_BACKWARD_TRIALS",
    )
    return rowwise.op(
        name,
        policy,
        launch_record=launch_record,
        call=SoftmaxCall,
        builder=BUILDER,
        describe=describe,
        describe_function=describe_function,
        stock=getattr(torch.ops.aten, f"_{name}").default,
        overrides=(f"aten::_{name}",),
        companions=(backward, _widening_op(name)),
        benchmarks=f"{_BENCHMARKS}:{name}_cases",
        trials=f"{_BENCHMARKS}:{name.upper()}_TRIALS",
    )


SOFTMAX, LOG_SOFTMAX = register(_op("softmax")), register(_op("log_softmax"))
