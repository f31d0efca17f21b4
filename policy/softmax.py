"""Which kernel serves a softmax, a log-softmax or a log-sum-exp, or its backward."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy.rows import layouts
from dsl_kernels.policy.rows.layouts import ITEM_SIZES, Matrix
from dsl_kernels.policy.spec import Decline, Spec


@dataclass(frozen=True)
class SoftmaxCall:
    shape: tuple[int, ...]
    dtype: str = "float32"
    """That of the forward's input."""
    dim: int = -1
    to_float32: bool = False
    """Whether the forward's result is float32, though its input has 16 bits."""
    strides: tuple[int, ...] | None = None
    """Of the forward's input, or in a softmax's backward, of its result. None is contiguous."""
    grad_strides: tuple[int, ...] | None = None
    """In a softmax's backward."""
    keepdim: bool = False
    """For log-sum-exp."""

    @property
    def matrix(self) -> Matrix:
        return Matrix.along(self.shape, self.dim)


def decide(op: str, call: SoftmaxCall, arch: str) -> Spec | Decline:
    given = call.strides, call.grad_strides
    if problem := layouts.outside_contract(call.shape, given, call.dtype):
        return Decline(problem)
    if not -len(call.shape) <= call.dim < len(call.shape):
        return Decline("dim is out of range")
    if op.startswith("logsumexp"):
        problem = call.matrix.problem(call.strides)
        return Decline(problem) if problem else Spec.of(op, call.dtype, arch)
    if math.prod(call.shape[call.matrix.inner[0] + 1 :]) > 1:
        return Decline("a softmax is served along the last dimension only")
    if call.to_float32 and call.dtype != "float16":
        return Decline("only float16 is converted to float32 on the way")
    if problem := call.matrix.problem(*given):
        return Decline(problem)
    return Spec.of(op, call.dtype, arch, to_float32=call.to_float32)


def grid(op: str, arch: str) -> Iterator[Spec]:
    calls = [SoftmaxCall((1,), dtype) for dtype in ITEM_SIZES]
    specs = (decide(op, call, arch) for call in (*calls, SoftmaxCall((1,), "float16", -1, True)))
    return (spec for spec in specs if isinstance(spec, Spec))


def features(call: SoftmaxCall) -> dict[str, int | bool | str]:
    return layouts.features(call.matrix, call.dtype, call.strides)
