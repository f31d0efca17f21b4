"""The backward call, `(grad, a, b)`: its layouts, its buffers and its launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Decline, Spec, address, stream
from dsl_kernels.ops import aliasing, host
from dsl_kernels.ops.minmax import stock
from dsl_kernels.ops.minmax.stock import BOTH, Pair, Wanted
from dsl_kernels.policy import minmax as policy
from dsl_kernels.policy.minmax import MinMaxCall
from dsl_kernels.policy.strided import VECTOR_BYTES, Strides, dense_strides


def signature(
    grad: Tensor, a: Tensor, b: Tensor, out: Pair | None = None, wanted: Wanted = BOTH
) -> Hashable:
    buffers = out is not None and (type(out), *(each is None or _summary(each) for each in out))
    return _summary(grad), _summary(a), _summary(b), buffers


def describe(
    name: str, grad: Tensor, a: Tensor, b: Tensor, out: Pair | None = None, wanted: Wanted = BOTH
) -> MinMaxCall | Decline:
    stock.check(name, grad, a, b, out)
    return mismatch(grad, a, b) or _describe_layouts((grad, a, b), out or (None, None))


def mismatch(first: Tensor, *others: Tensor) -> Decline | None:
    """Returns a `Decline` if the tensors differ in dtype or device, and otherwise None."""
    if any(each.dtype != first.dtype for each in others):
        return Decline("the tensors differ in dtype")
    if any(each.device != first.device for each in others):
        return Decline("the tensors are on different devices")
    return None


def _describe_layouts(inputs: tuple[Tensor, ...], out: Pair) -> MinMaxCall:
    shape = tuple(inputs[0].shape)
    grad, a, b = (_expanded_strides(each, shape) for each in inputs)
    fresh = policy.result_strides(shape, a, b)
    buffers = [each if each is not None and each.shape == shape else None for each in out]
    grad_a, grad_b = (fresh if each is None else each.stride() for each in buffers)
    contiguous = dense_strides(shape)

    def brief(strides: Strides) -> Strides | None:
        return None if strides == contiguous else strides

    aligned = all(address(x) % VECTOR_BYTES == 0 for x in (*inputs, *buffers) if x is not None)
    dtype = host.dtype_name(inputs[0].dtype)
    return MinMaxCall(
        shape, dtype, brief(grad), brief(a), brief(b), brief(grad_a), brief(grad_b), aligned
    )


def bind(
    kernel: Callable[..., Any], spec: Spec, call: MinMaxCall, device: torch.device
) -> Callable[..., Pair]:
    plan = policy.plan(call)
    assert plan is not None
    sweep, index = host.pack(plan), device.index
    shape, dtype, allocate = call.shape, getattr(torch, call.dtype), host.allocate
    a_strides, b_strides = (strides or dense_strides(shape) for strides in call.layouts()[:2])

    def run(inputs: tuple[Tensor, ...], grad_a: Tensor | None, grad_b: Tensor | None) -> None:
        """The kernel skips a gradient at address 0."""
        target_a = 0 if grad_a is None else grad_a.data_ptr()
        target_b = 0 if grad_b is None else grad_b.data_ptr()
        kernel((target_a, target_b), tuple(map(address, inputs)), sweep, stream(index))

    def run_into(inputs: tuple[Tensor, ...], out: Pair) -> Pair:
        stock.check_buffers_apart(spec.op, out)
        grad_a, grad_b = (
            buffer if _can_write(buffer, inputs) else allocate(shape, strides, dtype)
            for buffer, strides in zip(out, (a_strides, b_strides), strict=True)
        )
        for buffer in out:
            if buffer is not None:
                aliasing.mark_written(buffer)
        run(inputs, grad_a, grad_b)
        return stock.fill(out[0], grad_a), stock.fill(out[1], grad_b)

    def backward(
        grad: Tensor, a: Tensor, b: Tensor, out: Pair | None = None, wanted: Wanted = BOTH
    ) -> Pair:
        inputs = grad, a, b
        if out is not None:
            return run_into(inputs, out)
        grad_a = allocate(shape, a_strides, dtype) if wanted[0] else None
        grad_b = allocate(shape, b_strides, dtype) if wanted[1] else None
        run(inputs, grad_a, grad_b)
        return grad_a, grad_b

    return backward


def _can_write(buffer: Tensor | None, inputs: tuple[Tensor, ...]) -> bool:
    """Whether the kernel can write a gradient directly to `buffer`.

    The buffer may be exactly one of the inputs, because a thread reads an element before it writes
    it. Any other overlap with an input rules the buffer out.
    """
    if buffer is None or buffer.shape != inputs[0].shape:
        return False
    return all(not aliasing.overlaps(buffer, each) or buffer.is_set_to(each) for each in inputs)


def _expanded_strides(tensor: Tensor, shape: tuple[int, ...]) -> Strides:
    """The strides of `tensor` when it is broadcast to `shape`.

    Unlike `expand`, this gives every added dimension a stride of 0, as stock's loops do.
    """
    added = len(shape) - tensor.ndim
    own = zip(tensor.shape, tensor.stride(), shape[added:], strict=True)
    return (0,) * added + tuple(stride if size == full else 0 for size, stride, full in own)


def _summary(tensor: Tensor) -> Hashable:
    misalignment = address(tensor) % VECTOR_BYTES
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), misalignment
