"""The backward call, `(grad, a, b)`: its layouts and its launch."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, Computed, Decline, LaunchRecord, Spec, address
from dsl_kernels.ops import host
from dsl_kernels.ops.minmax import formula
from dsl_kernels.ops.minmax.formula import BOTH, Pair, Wanted
from dsl_kernels.policy import minmax as policy
from dsl_kernels.policy.minmax import MinMaxCall
from dsl_kernels.policy.strided import VECTOR_BYTES, Strides, dense_strides


def signature(
    grad: Tensor, a: Tensor, b: Tensor, out: Pair | None = None, wanted: Wanted = BOTH
) -> Hashable:
    buffers = out is not None and (type(out), *(each is None or _summary(each) for each in out))
    return _summary(grad), _summary(a), _summary(b), buffers, wanted


def describe(
    name: str, grad: Tensor, a: Tensor, b: Tensor, out: Pair | None = None, wanted: Wanted = BOTH
) -> MinMaxCall | Decline:
    formula.check(name, grad, a, b, out)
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


def launch_record(
    spec: Spec,
    call: MinMaxCall,
    device: torch.device,
    grad: Any,
    a: Any,
    b: Any,
    out: Any = None,
    wanted: Wanted = BOTH,
) -> LaunchRecord:
    """A buffer in `out` may be an input, because a thread reads an element before it writes it."""
    inputs, gradients, results = (grad, a, b), [], []
    for strides, given, is_wanted in zip(call.layouts(), out or (None, None), wanted, strict=False):
        into = given if given is not None and given.shape == call.shape else None
        strides = strides or dense_strides(call.shape)
        gradient = Buffer(
            call.shape, strides, grad.dtype, into=into, may_be=inputs, may_overlap=inputs
        )
        gradients.append(gradient if is_wanted else None)
        results.append(
            gradients[-1] if given is into else Computed(_sum_into, spec.op, out, given, gradient)
        )
    arguments = tuple(gradients), inputs, policy.plan(call), LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=results)


def _sum_into(name: str, out: Pair, buffer: Tensor, gradient: Tensor) -> Tensor:
    formula.check_buffers_apart(name, out)
    return buffer.copy_(formula.fit(gradient, buffer))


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
