"""Softmax and log-softmax on the torch side.

Each direction is hooked at the backend's key, beneath stock's own autograd node.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Decline, Op, register
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.rowwise import Binding, Launch
from dsl_kernels.policy import softmax as policy
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.rows import plans
from dsl_kernels.policy.rows.layouts import ITEM_SIZES
from dsl_kernels.policy.softmax import SoftmaxCall

BUILDER = "dsl_kernels.ops.softmax.kernels:build"


def describe(
    x: Tensor, dim: int, half_to_float: bool = False, dtype: torch.dtype | None = None
) -> SoftmaxCall:
    """Only `explain` gives `dtype`. PyTorch converts to it before the hook, or sets the flag."""
    if dtype is not None and dtype != x.dtype:
        if (x.dtype, dtype) != (torch.float16, torch.float32):
            return SoftmaxCall(tuple(x.shape), host.dtype_name(dtype), dim)
        half_to_float = True
    strides = rowwise.strides_of(x)
    return SoftmaxCall(tuple(x.shape), host.dtype_name(x.dtype), dim, half_to_float, strides)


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
    strides = map(rowwise.strides_of, (out, grad))
    return SoftmaxCall(tuple(out.shape), host.dtype_name(input_dtype), dim, widened, *strides)


def arrange_backward(call: SoftmaxCall, gpu: Gpu, arch: str) -> Launch:
    matrix, size = call.matrix, 4 if call.to_float32 else ITEM_SIZES[call.dtype]
    work = plans.Work(matrix.rows, matrix.n, (size, size)).by_dense_result()
    rows = map(matrix.locate, (call.grad_strides, call.strides))
    dx = rowwise.dense(call.shape, getattr(torch, call.dtype))
    return Launch([dx], (*rows, plans.for_two_passes(work, gpu, arch)))


def _op(name: str) -> Op:
    shared: dict[str, Any] = {"call": SoftmaxCall, "builder": BUILDER}
    backward = rowwise.op(
        f"{name}_backward",
        policy,
        Binding(lambda grad, out, *_: (grad, out), arrange_backward),
        describe=describe_backward,
        stock=getattr(torch.ops.aten, f"_{name}_backward_data").default,
        overrides=(f"aten::_{name}_backward_data",),
        trials=f"dsl_kernels.ops.softmax.benchmarks:{name.upper()}_BACKWARD_TRIALS",
        **shared,
    )
    return rowwise.op(
        name,
        policy,
        Binding(lambda x, *_: (x,), arrange),
        describe=describe,
        stock=getattr(torch.ops.aten, f"_{name}").default,
        overrides=(f"aten::_{name}",),
        companion=backward,
        benchmarks=f"dsl_kernels.ops.softmax.benchmarks:{name}_cases",
        trials=f"dsl_kernels.ops.softmax.benchmarks:{name.upper()}_TRIALS",
        **shared,
    )


SOFTMAX, LOG_SOFTMAX = register(_op("softmax")), register(_op("log_softmax"))
