"""Softmax and log-softmax on the torch side.

The forward and the backward are each hooked at the CUDA dispatch key, below stock's autograd node.
For a bfloat16 input with `dtype=torch.float32`, stock converts the input before the call reaches
that hook. This *widening* form is therefore a separate op, hooked above autograd.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Backward, Decline, Op, direct, register
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.rowwise import Binding, Launch, Operands
from dsl_kernels.policy import softmax as policy
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.rows import plans
from dsl_kernels.policy.rows.layouts import ITEM_SIZES
from dsl_kernels.policy.softmax import SoftmaxCall

BUILDER = "dsl_kernels.ops.softmax.kernels:build"
_BENCHMARKS = "dsl_kernels.ops.softmax.benchmarks"


def describe(x: Tensor, dim: int, half_to_float: bool = False) -> SoftmaxCall | Decline:
    if half_to_float and x.dtype != torch.float16:
        return Decline("half_to_float requires a float16 input")
    strides = rowwise.strides_of(x)
    return SoftmaxCall(tuple(x.shape), host.dtype_name(x.dtype), dim, half_to_float, strides)


def describe_function(
    input: Tensor, dim: int, dtype: torch.dtype | None = None
) -> SoftmaxCall | Decline:
    """PyTorch converts the input before the hook, unless that is from float16 to float32."""
    widens = (input.dtype, dtype) == (torch.float16, torch.float32)
    if widens or dtype in (None, input.dtype):
        return describe(input, dim, widens)
    return SoftmaxCall(tuple(input.shape), host.dtype_name(dtype), dim)


def arrange(call: SoftmaxCall, gpu: Gpu, arch: str) -> Launch:
    matrix = call.matrix
    out = rowwise.dense(call.shape, getattr(torch, "float32" if call.to_float32 else call.dtype))
    work = plans.Work(matrix.rows, matrix.n, (ITEM_SIZES[call.dtype],)).by_dense_result()
    return Launch([out], (matrix.locate(call.strides), plans.for_two_passes(work, gpu, arch)))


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
    strides = rowwise.strides_of(out), rowwise.strides_of(grad)
    return SoftmaxCall(tuple(out.shape), host.dtype_name(input_dtype), dim, widened, *strides)


def arrange_backward(call: SoftmaxCall, gpu: Gpu, arch: str) -> Launch:
    matrix, size = call.matrix, 4 if call.to_float32 else ITEM_SIZES[call.dtype]
    work = plans.Work(matrix.rows, matrix.n, (size, size)).by_dense_result()
    rows = map(matrix.locate, (call.grad_strides, call.strides))
    dx = rowwise.dense(call.shape, getattr(torch, call.dtype))
    return Launch([dx], (*rows, plans.for_two_passes(work, gpu, arch)))


def describe_widening(
    input: Tensor, dim: int, dtype: torch.dtype | None = None
) -> SoftmaxCall | Decline:
    if (input.dtype, dtype) != (torch.bfloat16, torch.float32):
        return Decline("the call does not convert bfloat16 to float32")
    strides, gradients = rowwise.strides_of(input), bool(rowwise.needed_gradients("x", input))
    return SoftmaxCall(tuple(input.shape), "bfloat16", dim, True, strides, gradients=gradients)


class Softmax(rowwise.Node):
    """The autograd node of the widening form. It saves only the result, as stock's node does."""

    @staticmethod
    def forward(ctx: Any, done: rowwise.Done, *inputs: Tensor | None) -> Tensor:
        return rowwise.Node.forward(ctx, done)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        run, dim = ctx.options
        return None, run(grad, *ctx.saved_tensors, dim, torch.bfloat16)


def _backward_op(name: str, **fields: Any) -> Op:
    return rowwise.op(
        f"{name}_backward",
        policy,
        Binding(lambda grad, out, *_: (grad, out), arrange_backward),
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

    backward = _backward_op(name, stock=gradient)
    run_backward = direct(backward)

    def arrange_with_node(call: SoftmaxCall, gpu: Gpu, arch: str) -> Launch:
        def node(operands: Operands, buffers: list[Any]) -> Any:
            return Softmax.record(
                rowwise.Done(buffers[0], buffers, (run_backward, call.dim)), *operands
            )

        return arrange(call, gpu, arch)._replace(node=node if call.gradients else None)

    return rowwise.op(
        name,
        policy,
        Binding(lambda x, *_: (x,), arrange_with_node),
        call=SoftmaxCall,
        builder=BUILDER,
        describe=describe_widening,
        stock=getattr(torch.ops.aten, function).int,
        backward=Backward(op=backward, call=lambda call: call if call.gradients else None),
        overrides=(f"aten::{function}.int",),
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
        Binding(lambda x, *_: (x,), arrange),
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
