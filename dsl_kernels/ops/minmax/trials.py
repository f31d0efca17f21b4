"""The calls of minimum and maximum that `dsl-kernels tune` measures, forward and backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from random import Random

import torch
from torch import Tensor

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.policy.minmax import ITEM_SIZES, MinMaxCall


def draw(rng: Random) -> MinMaxCall:
    dtype = rng.choice(list(ITEM_SIZES))
    size = log_uniform(rng, rng.choice([1 << 8, 1 << 22]), 1 << 27) // ITEM_SIZES[dtype]
    return MinMaxCall((size,), dtype, awaited_gradients=rng.choice([1, 2]))


def case(function: Callable[..., Tensor], call: MinMaxCall, rng: Random) -> Case:
    dtype, count = getattr(torch, call.dtype), call.awaited_gradients

    def inputs() -> tuple[Tensor, ...]:
        grad, a, b = (torch.randn(call.shape, dtype=dtype, device="cuda") for _ in range(3))
        return grad, a.requires_grad_(), b.requires_grad_(count == 2)

    def run(grad: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(function(*operands), operands[:count], grad)

    return Case(
        name=function.__name__,
        dtype=call.dtype,
        shape=str(call.shape),
        inputs=inputs,
        run=run,
        check=lambda result, *arguments: all(map(torch.equal, result, run(*arguments))),
        bytes=(3 + count) * math.prod(call.shape) * dtype.itemsize,
    )


MINIMUM, MAXIMUM = (
    Trials(draw=draw, case=functools.partial(case, function), calls=80)
    for function in (torch.minimum, torch.maximum)
)
