"""Which kernel serves the backward of `torch.minimum` or `torch.maximum`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dsl_kernels.policy import strided
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.strided import Strides, Sweep
from dsl_kernels.policy.wording import described

ITEM_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


@dataclass(frozen=True)
class MinMaxCall:
    """Strides are those of a tensor expanded to `shape`, and None where it is contiguous."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    grad_strides: tuple[int, ...] | None = None
    a_strides: tuple[int, ...] | None = None
    b_strides: tuple[int, ...] | None = None
    grad_a_strides: tuple[int, ...] | None = None
    grad_b_strides: tuple[int, ...] | None = None
    aligned: bool = True
    """Whether every tensor starts at a multiple of 16 bytes."""
    awaited_gradients: int = 0
    """For a forward call, how many of its inputs need a gradient. For a backward call, 0."""

    def layouts(self) -> tuple[Strides | None, ...]:
        """Every tensor's strides, in the order in which the kernel takes their addresses."""
        inputs = self.grad_strides, self.a_strides, self.b_strides
        return self.grad_a_strides, self.grad_b_strides, *inputs


def decide(op: str, call: MinMaxCall, arch: str) -> Spec | Decline:
    """The spec does not depend on layouts, so the backward's spec is known at the forward call."""
    if call.dtype not in ITEM_SIZES:
        return Decline(f"{op} serves {', '.join(ITEM_SIZES)}, not {call.dtype}")
    if problem := strided.malformed(call.shape, call.layouts()):
        return Decline(problem)
    if 0 in call.shape:
        return Decline("the tensors are empty")
    if plan(call) is None:
        return Decline(strided.OUT_OF_REACH)
    return Spec.of(op, call.dtype, arch)


@described(gradient_bytes="the gradients' size in bytes", gradients="the number of gradients")
def features(call: MinMaxCall) -> dict[str, int] | None:
    """What a profile's rules can test, or None for a backward call.

    The route is chosen at the forward call, where our autograd node takes more host time than
    stock's does.
    """
    if not (gradients := call.awaited_gradients):
        return None
    size = math.prod(call.shape) * ITEM_SIZES[call.dtype]
    return {"gradient_bytes": gradients * size, "gradients": gradients}


def grid(op: str, arch: str) -> Iterator[Spec]:
    return (Spec.of(op, dtype, arch) for dtype in ITEM_SIZES)


def plan(call: MinMaxCall) -> Sweep | None:
    item_size, contiguous = ITEM_SIZES[call.dtype], strided.dense_strides(call.shape)
    dimensions = strided.merge(call.shape, [each or contiguous for each in call.layouts()])
    return strided.sweep(dimensions, item_size, strided.VECTOR_BYTES if call.aligned else item_size)


def result_strides(shape: Sequence[int], a: Strides, b: Strides) -> Strides:
    """The layout that stock gives `a == b`, and so both gradients.

    Matching stock's values is not enough: the layout decides the order of any later sum, such as
    the one that undoes a broadcast. This is an insertion sort of the dimensions by stride. `a`
    takes precedence over `b`, and strides of 0 are ignored.
    """

    def compare(first: int, second: int) -> int:
        for strides in (a, b):
            if strides[first] and strides[second]:
                if strides[first] != strides[second]:
                    return strides[first] - strides[second]
                if shape[first] > shape[second]:
                    return 1
        return 0

    order = list(reversed(range(len(shape))))
    for moving in range(1, len(order)):
        for before in reversed(range(moving)):
            comparison = compare(order[before], order[moving])
            if comparison < 0:
                break
            if comparison > 0:
                order[before], order[moving] = order[moving], order[before]
                moving = before
    return strided.dense_strides(shape, order)
