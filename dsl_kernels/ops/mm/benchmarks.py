"""The products that `dsl-kernels bench` times, and those that `dsl-kernels tune` tries."""

from __future__ import annotations

from collections.abc import Iterator
from random import Random

import torch
from torch import Tensor

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.cases.passes import as_accurate, random_tensor
from dsl_kernels.ops.mm.binding import stock
from dsl_kernels.policy.mm import DTYPES, ProductCall

_MOST_ELEMENTS, _MOST_MULTIPLIES = 1 << 28, 1 << 39
_CHECKED_ROWS = 64


def linear_layer(tokens: int, inputs: int, outputs: int, bias: bool) -> dict[str, ProductCall]:
    """The three products of a linear layer's training step."""
    return {
        "forward": ProductCall(m=tokens, k=inputs, n=outputs, bias=bias),
        "input-gradient": ProductCall(m=tokens, k=outputs, n=inputs, b_transposed=False),
        "weight-gradient": ProductCall(
            m=outputs, k=tokens, n=inputs, a_transposed=True, b_transposed=False
        ),
    }


def cases() -> Iterator[Case]:
    for model, sizes in ("bert", (16384, 1024, 30522, True)), ("gpt2", (8192, 768, 50257, False)):
        yield from (case(f"{model}-{name}", call) for name, call in linear_layer(*sizes).items())


def case(name: str, call: ProductCall) -> Case:
    m, k, n = call.m, call.k, call.n

    def inputs() -> tuple[Tensor, ...]:
        a = random_tensor((m, k), call.dtype, (1, m) if call.a_transposed else None)
        b = random_tensor((k, n), call.dtype, (1, k) if call.b_transposed else None)
        return (random_tensor((n,), call.dtype), a, b) if call.bias else (a, b)

    def check(result: Tensor, *tensors: Tensor) -> bool:
        *biases, a, b = tensors
        rows = torch.linspace(0, m - 1, _CHECKED_ROWS, device=a.device).long()
        return as_accurate(lambda *each: [stock(*each)], [result[rows]], *biases, a[rows], b)

    return Case(
        name=name,
        dtype=call.dtype,
        shape=f"{m} x {k} x {n}",
        inputs=inputs,
        run=stock,
        check=check,
        bytes=2 * (m * k + k * n + m * n),
        flops=2 * m * k * n,
    )


def _draw(rng: Random) -> ProductCall:
    while True:
        m, k, n = (8 * log_uniform(rng, 2, 16384) + rng.choice([0, 0, 0, 1, 2, 4]) for _ in "mkn")
        if max(m * k, k * n, m * n) <= _MOST_ELEMENTS and 1 << 28 < m * k * n <= _MOST_MULTIPLIES:
            break
    a_transposed, b_transposed, bias = (rng.random() < chance for chance in (0.35, 0.5, 0.3))
    options = {"a_transposed": a_transposed, "b_transposed": b_transposed, "bias": bias}
    return ProductCall(m=m, k=k, n=n, dtype=rng.choice(DTYPES), **options)


TRIALS = Trials(draw=_draw, case=lambda call, rng: case("trial", call), calls=400, worthwhile=1.1)
