"""The softmaxes that `dsl-kernels bench` times, and those that `dsl-kernels tune` tries."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from dsl_kernels.cases import Case, Trials
from dsl_kernels.cases.passes import random_tensor
from dsl_kernels.ops import rowwise_cases as cases
from dsl_kernels.policy.softmax import SoftmaxCall


def softmax_cases() -> Iterator[Case]:
    for name, shape, dtype in (
        ("sample-1", (1, 151936), "float32"),
        ("sample-32", (32, 151936), "float32"),
        ("vocabulary", (4096, 131072), "bfloat16"),
        ("scores", (65536, 2048), "bfloat16"),
        ("experts", (32768, 128), "float32"),
    ):
        yield forward("softmax", SoftmaxCall(shape, dtype), name)


def log_softmax_cases() -> Iterator[Case]:
    yield forward("log_softmax", SoftmaxCall((4096, 151936), "bfloat16"), "vocabulary")


def logsumexp_cases() -> Iterator[Case]:
    yield forward("logsumexp", SoftmaxCall((4096, 151936), "float32"), "vocabulary")


def forward(op: str, call: SoftmaxCall, name: str = "trial") -> Case:
    options = {"dtype": torch.float32} if call.to_float32 else {}
    run = functools.partial(getattr(torch, op), dim=call.dim, **options)
    if call.gradients:
        step = cases.ForwardAndBackward(run)
        return cases.case(
            call, lambda: (_input(call), random_tensor(call.shape, "float32")), step, 5
        )
    return cases.case(call, lambda: (_input(call),), run, 1 if op == "logsumexp" else 2, name)


def backward(op: str, call: SoftmaxCall) -> Case:
    dtype = "float32" if call.to_float32 else call.dtype

    def inputs() -> tuple[object, ...]:
        out = random_tensor(call.shape, dtype, call.strides)
        out.copy_(getattr(torch, op)(out, call.dim))
        grad = random_tensor(call.shape, dtype, call.grad_strides)
        return grad, out, call.dim, getattr(torch, call.dtype)

    return cases.case(call, inputs, getattr(torch, f"_{op}_backward_data"), 3)


def logsumexp_step(call: SoftmaxCall) -> Case:
    """A forward and a backward of log-sum-exp.

    The tolerance is wide because, in bfloat16, a difference in the last bit of a long row's result
    changes that row's whole gradient by 13%.
    """

    def inputs() -> tuple[Tensor, Tensor]:
        return _input(call), random_tensor(call.matrix.outer_shape, call.dtype)

    run = cases.ForwardAndBackward(lambda x: x.logsumexp(call.dim))
    return cases.case(call, inputs, run, 3, narrow_tolerance=0.2)


def _input(call: SoftmaxCall) -> Tensor:
    return random_tensor(call.shape, call.dtype, call.strides)


def _draw(rng: Random, most_n: int = 1 << 21) -> SoftmaxCall:
    shape, strides = cases.draw_rows(rng, most_n)
    return SoftmaxCall(shape, cases.draw_dtype(rng), strides=strides)


def _draw_any_length(rng: Random) -> SoftmaxCall:
    """Includes very long rows, which stock spreads over the whole GPU and we over one cluster."""
    return _draw(rng, cases.MOST_ELEMENTS)


def _draw_widening(rng: Random) -> SoftmaxCall:
    return replace(_draw(rng), dtype="bfloat16", to_float32=True, gradients=rng.random() < 0.7)


def _trials(
    case: Callable[..., Case], *op: str, draw: Callable[..., SoftmaxCall] = _draw
) -> Trials:
    return cases.trials(draw, functools.partial(case, *op), has_node=draw is _draw_widening)


SOFTMAX_TRIALS = _trials(forward, "softmax")
SOFTMAX_BACKWARD_TRIALS = _trials(backward, "softmax")
LOG_SOFTMAX_TRIALS = _trials(forward, "log_softmax")
LOG_SOFTMAX_BACKWARD_TRIALS = _trials(backward, "log_softmax")
SOFTMAX_TO_FLOAT32_TRIALS = _trials(forward, "softmax", draw=_draw_widening)
LOG_SOFTMAX_TO_FLOAT32_TRIALS = _trials(forward, "log_softmax", draw=_draw_widening)
LOGSUMEXP_TRIALS = _trials(forward, "logsumexp", draw=_draw_any_length)
LOGSUMEXP_NODE_TRIALS = _trials(logsumexp_step, draw=_draw_any_length)
