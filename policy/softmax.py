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
    """The dtype of the forward's input."""
    dim: int = -1
    to_float32: bool = False
    """Whether the forward's result is float32, though its input has 16 bits."""
    strides: tuple[int, ...] | None = None
    """The strides of the forward's input, or in a softmax's backward, of the forward's result.

    None means contiguous.
    """
    grad_strides: tuple[int, ...] | None = None
    """The strides of the incoming gradient, in a softmax's backward."""
    keepdim: bool = False
    """For log-sum-exp."""
    gradients: bool = False
    """Used only by a bfloat16 softmax with a float32 result, which has its own autograd node."""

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
    if ("to_float32" in op) != (call.to_float32 and call.dtype == "bfloat16"):
        return Decline("the ops named to_float32 serve float32 results of bfloat16, and no others")
    if problem := call.matrix.problem(*given):
        return Decline(problem)
    return Spec.of(op, call.dtype, arch, to_float32=call.to_float32)


def grid(op: str, arch: str) -> Iterator[Spec]:
    kinds = [(dtype, widens) for dtype in ITEM_SIZES for widens in (False, dtype != "float32")]
    specs = (decide(op, SoftmaxCall((1,), dtype, -1, widens), arch) for dtype, widens in kinds)
    return (spec for spec in specs if isinstance(spec, Spec))


def features(call: SoftmaxCall) -> dict[str, int | bool | str]:
    return layouts.features(call.matrix, call.dtype, call.strides, call.grad_strides)
